# For trying examples/two_skills.py on `dpa standin`. Both skills are the bundled policy, with its pixels mapped to
# two joints, so the motion means nothing: do not give this to a real arm.
checkpoint: pusht
skills:
  place: {checkpoint: pusht}
wait_for_start: true
episode_duration: 20
allow_idle_publishers: true

rate: 10
action_space: joint_position
joints: [shoulder, elbow]
controllers:
  arm: {topic: /arm_controller/joint_trajectory}
max_tracking_error: 0.3
per_joint:
  shoulder: {scale: 200, offset: 256, min: -1.5, max: 1.5}
  elbow: {scale: 200, offset: 256, min: -1.5, max: 1.5, start: 1.2}
