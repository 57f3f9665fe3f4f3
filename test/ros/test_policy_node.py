"""The policy node's wiring, through real rclpy."""

import gc
import threading
import weakref

import cv2
import numpy as np
import pytest

pytest.importorskip("rclpy")

from diagnostic_msgs.msg import DiagnosticStatus
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rclpy.parameter import Parameter
from rclpy.qos import qos_profile_sensor_data
from robots import JOINTS, PERIOD, Scripted, arm_spec
from ros_rig import PICTURE
from sensor_msgs.msg import CompressedImage, Image, JointState
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory

from dpa_ros.errors import DeviceError, InputError
from dpa_ros.observe.feeds import read_frame
from dpa_ros.ros.messages import compressed_message, image_message, joint_state_message, read_time
from dpa_ros.spec import ImageInput, VectorInput


def moving(rig, **changes):
    chunks = rig.listen(JointTrajectory, "action_chunk")
    assert rig.start(**{"max_tracking_error": np.inf} | changes)  # the joints stay where they are
    rig.step(2)
    rig.until(lambda: chunks)
    return chunks


def until_braked(rig, chunks):
    """A brake has fewer points than a chunk, and is sent more than once."""

    def brakes():
        return [chunk for chunk in chunks if len(chunk.points) < 15]

    rig.until(lambda: len(brakes()) >= 2)
    return brakes()[-1]


def transition(rig, name):
    step = Transition(id=getattr(Transition, f"TRANSITION_{name.upper()}"))
    return rig.call("change_state", ChangeState, transition=step).success


@pytest.mark.parametrize("qos", [5, qos_profile_sensor_data], ids=["reliable", "best-effort"])
@pytest.mark.parametrize("publisher_first", [True, False])
def test_a_chunk_comes_from_either_kind_of_publisher(rig, qos, publisher_first):
    chunks = rig.listen(JointTrajectory, "action_chunk")
    assert publisher_first or rig.start(ramp_time=0)
    rig.publisher(Image, "image", qos)
    rig.publisher(JointState, "joint_states", qos)
    assert not publisher_first or rig.start(ramp_time=0)
    rig.step()
    (chunk,) = rig.until(lambda: chunks)
    assert read_time(chunk.header.stamp) == rig.now and chunk.joint_names == list(JOINTS)
    times = [read_time(point.time_from_start) for point in chunk.points][:15]
    np.testing.assert_allclose(times, PERIOD * np.arange(1, 16), atol=PERIOD / 2)  # it starts from rest
    np.testing.assert_allclose(chunk.points[4].positions, [0.1, 0.2, 0.3], atol=1e-4)
    np.testing.assert_allclose(chunk.points[4].velocities, 0.2, atol=1e-3)
    assert not any(chunk.points[-1].velocities)


def test_compressed_raw_split_and_array_inputs_reach_the_policy(rig):
    cameras = (ImageInput("a.top", (32, 32), crop=(16, 16)), ImageInput("wrist", (32, 32)))
    vectors = (VectorInput("state", (1.0,) * 3, (0.0,) * 3), VectorInput("force", (1.0,) * 2, (0.0,) * 2))
    topics = {"inputs.a.top.topic": "top/compressed", "inputs.wrist.topic": "wrist", "inputs.force.topic": "force"}
    chunks, seen = rig.listen(JointTrajectory, "action_chunk"), rig.listen(Image, "policy_node/seen/a_top")
    changes = topics | {"inputs.state.joints": list(JOINTS), "joint_state_topics": ["arm", "hand"]}
    assert rig.start(Scripted(arm_spec(inputs=cameras + vectors)), **changes)
    rig.set_clock(rig.now)
    padded = image_message(np.pad(PICTURE[..., ::-1], ((0, 0), (0, 3), (0, 0))), rig.now)
    padded.width, padded.encoding = 32, "bgr8"
    rig.publish("wrist", padded)
    rig.publish("top/compressed", compressed_message(cv2.imencode(".png", PICTURE[..., ::-1])[1].tobytes(), rig.now))
    rig.publish("arm", joint_state_message(["elbow", "wheel", "shoulder"], [0.2, 9, 0.1], rig.now))
    rig.publish("hand", joint_state_message(["gripper"], [0.3], rig.now))
    rig.until(lambda: rig.status.get("message") == "waiting: no message from force (input force)")
    rig.publish("force", Float64MultiArray(data=[4.0, 5.0]))
    rig.until(lambda: chunks and seen)
    observation = rig.policy.calls[-1][0]
    for name, expected in {"a.top": PICTURE, "wrist": PICTURE, "state": [0.1, 0.2, 0.3], "force": [4, 5]}.items():
        np.testing.assert_array_equal(observation[name], [expected] * 2)
    np.testing.assert_array_equal(read_frame(seen[0]).rgb(), PICTURE[8:24, 8:24])


def test_malformed_messages_are_counted_and_kill_nothing(rig):
    chunks = moving(rig)
    short, unknown = image_message(PICTURE, rig.now + 1), image_message(PICTURE, rig.now + 2)
    short.data, unknown.encoding = short.data[:10], "bayer_rggb8"
    for message in (short, unknown, Image()):
        rig.publish("image", message)
    rig.publish("joint_states", joint_state_message(JOINTS, [0.0], rig.now + 1))
    rig.until(lambda: rig.status.get("drops") == "4")
    rig.step(9)
    rig.until(lambda: len(chunks) == 2)
    expected = {"state": "running", "engine": "scripted", "chunks": "2", "stamp_to_command_p99_ms": "0.00"}
    assert rig.next_status()["clamps"] == "0" and float(rig.status["pace"]) > 0.8
    assert expected.items() <= rig.status.items() and rig.status["age_ms image (input camera)"] == "0"


def test_an_empty_jpeg_is_dropped(rig):
    assert rig.start(**{"inputs.camera.topic": "image/compressed"})
    rig.publish("image/compressed", CompressedImage())
    assert rig.until_status("not a whole JPEG")["drops"] == "1"


def test_a_silent_camera_brakes_until_resume(rig):
    chunks = moving(rig)
    rig.step(6, camera=False)
    assert rig.until_status("stopped: image (input camera) has been silent")["level"] == DiagnosticStatus.ERROR
    until_braked(rig, chunks)
    assert not rig.call("resume").success
    count = len(rig.policy.calls)
    rig.step(10)
    assert len(rig.policy.calls) == count and rig.call("resume").success
    rig.until(lambda: len(chunks[-1].points) >= 15)


def test_the_watchdog_runs_while_inference_hangs(rig):
    chunks, release = moving(rig, input_timeout=60, inference_timeout=0.7), threading.Event()
    rig.callback(release.set)
    rig.step(6)
    rig.policy.tamper = lambda actions: release.wait() and actions
    rig.set_clock(rig.now + 2 * PERIOD)
    rig.publish("image", image_message(PICTURE, rig.now))
    rig.publish("joint_states", joint_state_message(JOINTS, [0, 0.1, 0.2], rig.now))
    rig.until(lambda: rig.node.runner._pending)
    rig.set_clock(rig.now + 8 * PERIOD)
    rig.until_status("outlasted inference_timeout")
    assert not any(chunks[-1].points[-1].velocities)


def test_a_cuda_error_brakes_and_refuses_to_resume(rig):
    def fail(_):
        raise DeviceError("an illegal memory access", needs_restart=True)

    chunks = moving(rig)
    rig.policy.tamper = fail
    rig.step(9)
    until_braked(rig, chunks)
    reply = rig.call("resume")
    assert not reply.success and "restart the node" in reply.message


def test_rewound_time_starts_afresh(rig):
    chunks = moving(rig)
    rig.until_status("running")
    rig.set_clock(rig.now - 50 * PERIOD)
    rig.until(lambda: rig.status["state"] == "waiting")  # a frame from before this is dropped with the old ones
    rig.step()
    rig.until(lambda: read_time(chunks[-1].header.stamp) == rig.now)
    assert len(chunks[-1].points) >= 15


def test_the_gripper_streams_to_its_own_controller(rig):
    arm, gripper = rig.listen(JointTrajectory, "arm"), rig.listen(Float64MultiArray, "hand")
    hand = {"controllers.hand.topic": "hand", "controllers.hand.type": "stream", "controllers.hand.joints": "gripper"}
    assert rig.start(ramp_time=0, stream_rate=20, **hand, **{"controllers.arm.topic": "arm"})
    rig.until(lambda: all(publisher.info.listens for publisher in rig.node.runner.publishers.all))
    rig.step(12)
    rig.until(lambda: arm and gripper and gripper[-1].data[0] > 0.2)
    assert arm[0].joint_names == ["shoulder", "elbow"] and list(arm[0].points[0].positions) == [0, 0.1]
    assert len(gripper[-1].data) == 1


def test_other_action_spaces_go_out_raw_only(rig):
    raw = rig.listen(Float64MultiArray, "raw_chunk")
    stamped = rig.listen(JointTrajectory, "raw_chunk_stamped")
    assert rig.start(action_space="end_effector_delta")
    rig.step()
    rig.until(lambda: raw and stamped)
    assert [dim.size for dim in raw[0].layout.dim] == [15, 3] and raw[0].data[3] == pytest.approx(0.04)
    assert [value for point in stamped[0].points for value in point.positions] == list(raw[0].data)
    assert [read_time(point.time_from_start) for point in stamped[0].points] == [PERIOD * row for row in range(1, 16)]
    assert read_time(stamped[0].header.stamp) == rig.now
    assert rig.probe.count_publishers("action_chunk") == 0
    assert transition(rig, "deactivate")
    rig.until(lambda: len(raw) >= 2 and not raw[-1].data and not stamped[-1].points)


def test_shadow_computes_everything_and_commands_nothing(rig):
    shadow = rig.listen(JointTrajectory, "policy_node/shadow_chunk")
    assert rig.start(shadow=True, **{"controllers.arm.topic": "arm"})
    rig.step()
    rig.until(lambda: shadow)
    assert rig.probe.count_publishers("arm") == rig.probe.count_publishers("action_chunk") == 0


def test_the_lifecycle_by_hand(rig):
    chunks = rig.listen(JointTrajectory, "action_chunk")
    assert rig.start(autostart=False)
    assert rig.call("get_state", GetState).current_state.label == "unconfigured"
    assert transition(rig, "configure") and len(rig.policy.calls) == 2  # warmed up
    rig.step(2)
    assert not chunks and transition(rig, "activate")
    rig.until(lambda: chunks)
    assert not rig.node.set_parameters([Parameter("rate", value=20)])[0].successful
    assert transition(rig, "deactivate")
    until_braked(rig, chunks)

    assert transition(rig, "cleanup")
    assert "must be from" in rig.node.set_parameters([Parameter("rate", value=-1)])[0].reason
    assert rig.node.set_parameters([Parameter("rate", value=20)])[0].successful
    assert transition(rig, "configure") and transition(rig, "activate")
    rig.step()
    rig.until(lambda: read_time(chunks[-1].header.stamp) == rig.now)
    assert read_time(chunks[-1].points[0].time_from_start) == pytest.approx(PERIOD // 2, abs=10)


def test_a_clean_up_frees_the_policy_and_leaves_no_threads_to_pile_up(rig):
    others, rig.checkpoints["own"] = set(threading.enumerate()), Scripted()
    moving(rig, checkpoint="own")
    policy, threads = weakref.ref(rig.checkpoints.pop("own")), set(threading.enumerate()) - others
    gc.collect()  # which makes the runner old, as any long run does
    assert threads and transition(rig, "deactivate") and transition(rig, "cleanup")
    assert policy() is None
    assert transition(rig, "configure") and transition(rig, "cleanup")  # the executor held the runner during the first
    rig.until(lambda: not any(thread.is_alive() for thread in threads))


def test_parameters_come_from_the_config_and_are_described(rig, tmp_path):
    (config := tmp_path / "robot.yaml").write_text("max_speed: 2\nramp_time: 3\nper_joint: {elbow: {max: 1}}")
    assert rig.start(config=str(config), ramp_time=1)
    values = [rig.node.get_parameter(name).value for name in ("rate", "max_speed", "ramp_time", "per_joint.elbow.max")]
    assert values == [10, 2, 1, 1] and {type(value) for value in values} == {float}
    descriptor = rig.node.describe_parameter("input_timeout")
    assert descriptor.description and descriptor.floating_point_range[0].to_value == 600


def test_use_sim_time_given_as_false_wins_over_the_config(rig, tmp_path):
    (config := tmp_path / "robot.yaml").write_text("use_sim_time: true")
    assert rig.start(config=str(config), use_sim_time=False)
    assert not rig.node.get_clock().ros_time_is_active


def test_a_misspelt_parameter_is_an_error(rig):
    with pytest.raises(InputError, match="did you mean 'shadow'"):
        rig.start(shaddow=True)


@pytest.mark.parametrize("name", ["inputs.camera.topic", "controllers.arm.topic"])
def test_a_failed_configure_says_why_and_leaves_nothing_behind(rig, caplog, name):
    assert not rig.start(**{name: "my topic"})
    assert "'my topic' is not a valid topic name" in caplog.text
    assert not list(rig.node.timers) and not list(rig.node.guards)


def test_a_transition_that_is_not_open_is_refused_and_kills_nothing(rig):
    chunks = moving(rig)
    assert not transition(rig, "activate") and not transition(rig, "configure")
    rig.step(9)
    rig.until(lambda: len(chunks) == 2)
    assert len(chunks[1].points) > 1
