"""Episodes, take-overs, start poses, changes of limits and switches of skill, each on the mock robot's controllers."""

import numpy as np
import pytest
from pose_world import HOME, OPEN, PoseWorld, Reaching
from pytest import approx
from robots import Bench, Scripted, arm_spec, make_arm
from world import World

from dpa_ros.config import rotations
from dpa_ros.config.changes import check_live, check_shared
from dpa_ros.config.pose_limits import apart
from dpa_ros.control.outputs.publisher import ControllerInfo, OtherCommand
from dpa_ros.control.status import Cause, Ending, State
from dpa_ros.errors import InputError
from dpa_ros.spec import ActionSpec, ImageInput
from dpa_ros.util.clock import MILLISECOND

WORLDS = {"has_state": {}, "readings": {"has_state": False}, "stream": {"kind": "stream"}}
each_world = pytest.mark.parametrize("options", WORLDS.values(), ids=WORLDS)
GOAL = np.array([-0.4, 0.3, 0.1])
START_POSE = {"per_joint.shoulder.start": 1.2, "per_joint.elbow.start": -0.6}


def reach(world, state):
    return world.until(lambda: world.supervisor.state is state)


def test_an_episode_waits_for_its_start_and_ends_after_its_duration_less_any_pause():
    world = World(wait_for_start=True, episode_duration=2).run(0.5)
    supervisor = world.supervisor
    assert supervisor.state is State.IDLE and not world.messages and "call start" in supervisor.resume()
    assert not supervisor.start() and world.run(1.2).supervisor.state is State.RUNNING
    supervisor.pause()
    assert not world.run(3).supervisor.resume() and world.run(0.7).supervisor.state is State.RUNNING
    assert world.run(0.2).supervisor.state is State.IDLE and supervisor.status.ending is Ending.DURATION
    assert world.run(1).is_resting and not supervisor.status.is_commanding and world.policy.resets == 1
    assert not supervisor.start() and world.run(1.9).supervisor.state is State.RUNNING
    assert (supervisor.status.episode, supervisor.status.ending, world.policy.resets) == (2, None, 2)
    world.assert_smooth()


@pytest.mark.parametrize(("has_camera", "ending"), [(True, Ending.REQUEST), (False, Cause.INPUT)])
def test_an_episode_that_is_ended_keeps_the_cause_of_its_stop(has_camera, ending):
    world = World().run(0.5)
    world.camera_on = has_camera
    world.run(1).supervisor.end()
    world.supervisor.end()
    assert world.supervisor.state is State.IDLE and world.supervisor.status.ending is ending


def test_an_inactive_node_starts_nothing_and_activating_goes_on_with_the_episode():
    supervisor = World().run(0.3).supervisor
    supervisor.deactivate()
    supervisor.pause()
    assert "inactive" in supervisor.start() and supervisor.state is State.INACTIVE
    assert not supervisor.activate() and supervisor.status.episode == 1


@each_world
@pytest.mark.parametrize("wait", [0, 1], ids=["during the brake", "after it"])
def test_a_teleoperator_is_left_alone_and_the_policy_goes_on_from_there(options, wait):
    world = World(Scripted(speed=0.8), **options).run(1)
    world.supervisor.pause()
    count = len(world.run(wait).messages)
    assert not world.teleoperate(GOAL, 1).supervisor.resume()
    assert "is commanding arm" in world.run(0.4).supervisor.status.waiting_for and len(world.messages) == count
    assert world.commands[-1] == approx(GOAL)
    calls = len(world.policy.calls)
    reach(world, State.RUNNING).run(1)
    assert (
        world.policy.calls[calls][0]["state"][-1] == approx(GOAL, abs=1e-3) and (world.commands[-1] > GOAL + 0.3).all()
    )
    world.assert_smooth()


def test_a_stream_has_left_the_arm_only_once_its_last_point_has_had_time_to_arrive():
    world, counts = World(kind="stream").run(1), []
    world.supervisor.pause()
    while not world.supervisor.has_left_the_arm():
        counts.append(len(world.run(0.01).messages))
    assert counts[0] < counts[-50] == counts[-1] and len(counts) < 120


def test_a_resume_waits_for_a_controller_whose_clock_is_behind_to_end_its_brake():
    world = World(Scripted(speed=0.03), has_state=False, lag=0, skew=-80 * MILLISECOND).run(1.5)
    world.supervisor.pause()
    assert not world.supervisor.resume() and world.run(1).supervisor.state is State.RUNNING
    world.assert_smooth()


@each_world
def test_an_idle_publisher_is_a_fault_unless_allowed_or_paused_and_its_command_always_is(options):
    strict, shared = World(**options).run(0.5), World(allow_idle_publishers=True, **options).run(0.5)
    strict.supervisor.pause()
    for world in (strict, shared):
        world.info = ControllerInfo(**vars(world.info) | {"other_publisher": "/joy"})
        world.run(1)
    assert "allow_idle_publishers" in strict.supervisor.resume() and "/joy" in strict.supervisor.start()
    assert (strict.supervisor.state, shared.supervisor.state) == (State.PAUSED, State.RUNNING)
    assert shared.teleoperate(GOAL, 1).run(0.1).supervisor.status.stop.cause is Cause.OTHER_PUBLISHER
    assert "/joy is commanding" in shared.cause and shared.commands[-1] == approx(GOAL)


@pytest.mark.parametrize("kind", ["stream", "trajectory"])
def test_a_take_over_sets_out_from_the_teleoperators_command_so_a_grip_holds(kind):
    policy = Scripted()
    policy.tamper = lambda rows: rows * [1, 1, 0]
    own = {"per_joint.gripper.grips": True, "per_joint.gripper.action_reference": "delta"}
    world = World(policy, kind=kind, **own).run(0.5)
    world.supervisor.pause()
    move = world.arm.move
    world.arm.move = lambda command, seconds: move(np.maximum(command, [-9, -9, 0]), seconds)  # an object at 0
    world.teleoperate([0, 0, -0.3], 0.5).supervisor.resume()
    assert reach(world, State.RUNNING).run(1).commands[-1][2] == approx(-0.3, abs=0.01)
    world.assert_smooth()


@each_world
def test_each_episode_first_goes_straight_to_the_start_pose(options):
    world = World(start=(0, 0, 0.1), **START_POSE | options)
    for _ in range(2):
        calls = len(reach(world, State.MOVING_TO_START).policy.calls)
        reach(world, State.RUNNING)
        assert world.policy.calls[calls][0]["state"][-1][:2] == approx([1.2, -0.6], abs=0.005)
        if not calls:
            path = np.array(world.commands)
            assert np.abs(path[:, 0] + 2 * path[:, 1]).max() < 0.1 and path[:, 2] == approx(0.1)
        world.run(1).supervisor.start()
    world.assert_smooth()


def test_a_resume_does_not_go_back_to_the_start_pose_and_shadow_mode_never_goes():
    world = reach(World(**START_POSE), State.RUNNING).run(1)
    world.supervisor.pause()
    world.run(1).supervisor.resume()
    assert world.run(0.1).supervisor.state is State.RUNNING
    assert World(shadow=True, **START_POSE).run(0.3).supervisor.state is State.RUNNING


def test_the_way_to_the_start_pose_has_the_policys_stops_and_is_taken_up_again():
    world = World(**START_POSE).run(1)
    world.joints_on = False
    assert world.run(1.5).supervisor.status.stop.cause is Cause.INPUT and world.is_resting and world.commands[-1][0] < 1
    world.joints_on = True
    world.until(lambda: not world.supervisor.resume())
    assert reach(world, State.RUNNING).commands[-1][0] == approx(1.2, abs=0.005)
    world.assert_smooth()


def test_a_listener_that_never_gets_to_the_start_pose_is_a_stop():
    assert "is not following" in Bench(**START_POSE).run(6).cause


def test_a_hand_goes_to_its_start_pose_and_opens_its_gripper():
    place, angles = [0.3, 0.1, 0.35], [2.5, 0.4, -1.0]
    start = {"poses.hand.start_xyz": place, "poses.hand.start_rpy": angles, "per_joint.finger.start": OPEN}
    world = reach(PoseWorld(**start), State.RUNNING)
    wanted = rotations.pose(place, rotations.from_euler(np.array(angles), "xyz"))
    assert (apart(world.commands[-1], wanted) < 0.003).all() and world.peaks().max() <= 1.001
    assert world.gripper.goals[0][1] == OPEN


def test_a_hand_is_taken_over_from_the_teleoperators_last_pose():
    world = PoseWorld().run(1)
    world.supervisor.pause()
    count, point = len(world.sent_poses), world.commands[-1] * [1, 1, 1, -1, -1, -1, -1] + [0, 0.05, 0, 0, 0, 0, 0]
    world.down.put(point, world.now)
    world.info = ControllerInfo(listens=True, other_command=OtherCommand(point))
    assert not world.supervisor.resume() and len(world.run(0.4).sent_poses) == count
    world.commands[:] = world.commands[-1:]
    reach(world, State.RUNNING).run(1)
    assert (apart(world.sent_poses[count], point) < 1e-4).all() and world.peaks().max() <= 1.001


def test_what_has_no_start_stays_where_it_is():
    world = reach(PoseWorld(Reaching(), **{"poses.hand.start_xyz": [0.4, 0.1, 0.3]}), State.MOVING_TO_START)
    reach(world, State.WAITING)
    assert not world.gripper.goals and apart(world.commands[-1], np.array(HOME)) == approx([0.1, 0], abs=0.002)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"per_joint.elbow.start": 2, "per_joint.elbow.max": 1}, "outside its limits"),
        ({"per_joint.elbow.start": 0, "max_speed": np.inf}, "no speed limit"),
        ({"per_joint.elbow.start": 0, "action_space": "other"}, "does not command it"),
    ],
)
def test_a_start_pose_that_cannot_be_reached_safely_is_refused(changes, words):
    with pytest.raises(InputError, match=words):
        make_arm(**changes)


@each_world
@pytest.mark.parametrize("speed", [0.2, 2])
def test_new_limits_hold_from_a_rest_and_the_policy_goes_on(options, speed):
    world = World(Scripted(speed=3), max_first_move=0.4, max_speed=0.5, max_tracking_error=1, **options).run(1.5)
    world.change(max_speed=speed)
    assert world.supervisor.robot.limits.speed[0] == 0.5
    world.until(lambda: world.supervisor.robot.limits.speed[0] == speed, 1)
    assert np.ptp(world.commands[-3:], axis=0).max() == 0
    assert world.run(2).supervisor.state is State.RUNNING, world.cause
    assert (world.commands[-1] - world.commands[-51]) * 10 == approx(speed, rel=0.11)
    world.assert_smooth()


def test_readings_are_judged_by_the_new_limits():
    world = World(max_first_move=0.05, max_speed=0.1).run(0.3).change(max_speed=20).run(1)
    world.joints(world.now, positions=(world.arm.positions + 0.3).tolist())
    assert world.run(0.03).supervisor.state is State.RUNNING, world.cause


def test_a_change_keeps_a_grip_even_through_shadow_mode():
    policy = Scripted()
    policy.tamper = lambda rows: rows * [1, 1, 0] + [0, 0, -0.3]
    world = World(policy, kind="stream", **{"per_joint.gripper.grips": True})
    move = world.arm.move
    world.arm.move = lambda command, seconds: move(np.maximum(command, [-9, -9, -0.1]), seconds)
    since = len(world.run(1.5).commands)
    world.change(max_speed=0.5).run(1.5).change(shadow=True).run(1).change(shadow=False).run(1.5)
    assert world.supervisor.state is State.RUNNING and np.array(world.commands[since:])[:, 2] == approx(-0.3, abs=1e-3)


@each_world
def test_shadow_mode_brakes_and_then_commands_nothing_until_it_is_left(options):
    world = World(Scripted(speed=0.8), **options).run(1).change(shadow=True)
    count, chunks = (
        len(world.until(lambda: world.supervisor.robot.settings.shadow, 1).messages),
        world.supervisor.status.chunks,
    )
    assert len(world.run(2).messages) == count and world.is_resting and world.supervisor.status.chunks > chunks
    assert not world.change(shadow=False).run(1).is_resting and world.supervisor.state is State.RUNNING
    world.assert_smooth()


def test_the_limits_on_speed_cannot_be_taken_off():
    with pytest.raises(InputError, match="cannot be switched on or off"):
        World().change(max_speed=np.inf)


@pytest.mark.parametrize("horizon", [16, 32])
def test_a_switch_takes_one_inference_and_the_arm_does_not_stop(horizon):
    world = World(Scripted(speed=0.3), 100 * MILLISECOND, seam="guide").run(1.1)
    other = world.skills["other"] = Scripted(arm_spec(horizon=horizon), speed=0.6)
    since = len(world.change(skill="other").commands)
    assert world.until(lambda: other.calls, 1).policy.resets == other.resets == 1 and other.guides == [None]
    assert other.calls[0][1] is not None, "the committed actions carry over"
    speeds = np.diff(world.run(2).commands[since:], axis=0) * 500
    assert speeds.min() > 0.25 and speeds[-1] == approx(0.6, abs=0.02) and other.guides[-1] is not None
    world.assert_smooth()


@pytest.mark.parametrize("seam", ["guide", "drop"])
def test_a_skill_that_wants_to_be_elsewhere_is_a_stop(seam):
    world = World(seam=seam, delay=50 * MILLISECOND).run(1)
    world.skills["degrees"] = Scripted(speed=57)
    assert (
        world.change(skill="degrees").run(1).supervisor.status.stop.cause is Cause.FIRST_MOVE
        and world.commands[-1].max() < 0.3
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"obs_steps": 1}, "'camera' is"),
        ({"inputs": (ImageInput("camera", (32, 32)),)}, "'state' is missing in this one"),
        ({"action": ActionSpec((1.0,) * 2, (0.0,) * 2)}, "actions have 2 values"),
    ],
)
def test_skills_must_share_their_inputs_and_the_size_of_an_action(changes, words):
    with pytest.raises(InputError, match=words):
        check_shared(arm_spec(), arm_spec(**changes))


@pytest.mark.parametrize("name", ["rate", "max_command_delay", "per_joint.max.scale", "poses.hand.tool_xyz", "urdf"])
def test_what_is_no_limit_needs_a_clean_up(name):
    check_live(["max_speed", "per_joint.left/elbow.min", "poses.hand.max_angular_speed", "skills.a.checkpoint"])
    with pytest.raises(InputError, match=f"clean up the node before changing {name}"):
        check_live([name])


def rest_for_a_change(world):
    return world.run(1).change(max_speed=0.5)


def rest_at_the_start_pose(world):
    return reach(reach(world.change(**START_POSE), State.MOVING_TO_START), State.WAITING)


@pytest.mark.parametrize("rest", [rest_for_a_change, rest_at_the_start_pose])
@pytest.mark.parametrize("cause", [Cause.OTHER_PUBLISHER, Cause.INPUT, Cause.CONTROLLER])
def test_trouble_in_a_rest_that_nobody_asked_for_is_a_stop_so_nothing_moves_when_it_has_passed(rest, cause):
    world = World(Scripted(speed=0.8), allow_idle_publishers=True, input_timeout=0.2)
    if cause is Cause.INPUT:  # so that it times out just after the rest begins
        world.supervisor.buffer.problems = lambda now: [] if world.camera_on else ["the camera is silent"]
    rest(world)
    if cause is Cause.OTHER_PUBLISHER:
        world.teleoperate(GOAL, 1)
    world.camera_on = cause is not Cause.INPUT
    if cause is Cause.CONTROLLER:
        world.controller.deactivate()
    world.run(2).camera_on = True
    if cause is Cause.CONTROLLER:
        world.controller.activate()
    assert world.run(1).is_resting and world.supervisor.status.stop.cause is cause


def test_leaving_shadow_mode_waits_for_the_controller_as_a_start_does():
    world = World(shadow=True, active=False).run(0.5).change(shadow=False).run(2)
    world.controller.activate()
    assert world.run(1).supervisor.state is State.RUNNING


def test_a_resume_just_after_a_change_is_not_refused_for_what_new_outputs_have_yet_to_read():
    world = World().run(0.5)
    world.supervisor.pause()
    world.run(1).change(max_speed=0.5).until(lambda: world.supervisor.robot.limits.speed[0] == 0.5)
    assert not world.supervisor.resume() and world.run(1).supervisor.state is State.RUNNING


def test_a_reset_starts_nothing_on_a_node_that_waits_for_its_start():
    world = World(wait_for_start=True).run(0.3)
    assert not world.supervisor.reset() and world.run(0.5).supervisor.state is State.IDLE and not world.messages
    world.supervisor.start()
    assert not world.run(1).supervisor.reset() and world.run(1.5).is_resting
    assert (world.supervisor.state, world.supervisor.status.episode, world.supervisor.status.ending) == (
        State.IDLE,
        1,
        Ending.REQUEST,
    )


def test_a_start_that_waits_for_inference_that_hangs_says_so():
    world = World(delay=60_000 * MILLISECOND, inference_timeout=2).run(2.5)
    assert world.supervisor.status.stop.cause is Cause.LATE and not world.supervisor.start()
    assert "inference is still busy" in world.run(0.3).supervisor.status.waiting_for


@pytest.mark.parametrize("is_stuck", [False, True])
def test_the_policy_waits_for_a_grippers_server_to_get_to_its_start_or_to_stall(is_stuck):
    world = PoseWorld(**{"per_joint.finger.start": OPEN})
    if is_stuck:
        world.gripper.controller.deactivate()
    assert reach(world, State.RUNNING).buffer.positions()[0] == approx(OPEN / 2 if is_stuck else OPEN, abs=0.005)


@pytest.mark.parametrize("was_shadow", [False, True])
def test_a_simulator_that_waits_for_each_chunk_gets_one_after_a_change(was_shadow):
    bench = Bench(use_sim_time=True, max_speed=np.inf, shadow=was_shadow).run(0.5)
    bench.make_publishers = lambda robot: [bench.publisher]
    count = len(bench.change(shadow=False, **{"per_joint.elbow.max": 0.1}).sent)
    bench.think()  # with the clock standing still
    assert len(bench.sent) == count + 1 and bench.publisher.commands[-1].positions[:, 1].max() == approx(0.1)


@each_world
@pytest.mark.parametrize("outside", [0.2, 0.7])
def test_an_arm_that_new_limits_leave_outside_is_led_back_in_or_stopped_if_far(options, outside):
    world = World(Scripted(speed=0.1), **options).run(1)
    edge = world.commands[-1][1] - outside
    world.change(**{"per_joint.elbow.max": edge}).run(3)
    if outside > world.supervisor.robot.settings.max_first_move:
        assert "far outside its limits" in world.cause and world.commands[-1][1] > edge + outside
    else:
        assert world.supervisor.state is State.RUNNING and world.commands[-1][1] == approx(edge, abs=1e-4)
    world.assert_smooth()


def test_an_episode_that_deactivating_ends_keeps_the_cause_of_its_stop():
    world = World(wait_for_start=True).run(0.3)
    world.supervisor.start()
    world.run(0.5).camera_on = False
    world.run(1).supervisor.deactivate()
    assert (
        world.supervisor.status.ending is Cause.INPUT
        and not world.supervisor.activate()
        and world.supervisor.state is State.IDLE
    )


def test_an_arm_that_was_moved_in_shadow_mode_sets_out_from_where_it_is():
    world = World(Scripted(speed=0.5), kind="stream").run(1)
    world.arm.blocked = True
    world.until(lambda: world.cause).run(1).change(shadow=True).run(0.5).arm.blocked = False
    world.run(0.5).teleoperate(world.commands[-1] - 0.25, 0.5).run(0.5)
    world.info = ControllerInfo(listens=True)  # in shadow mode nothing listens for other commands
    since = len(world.change(shadow=False).run(0.1).commands)
    assert not world.supervisor.resume() and world.run(1).assert_smooth(since).supervisor.state is State.RUNNING


def test_an_arm_that_is_beyond_a_lowered_tracking_error_is_not_blamed_on_its_controller():
    world = World(Scripted(speed=0.8)).run(1)
    world.arm.blocked = True
    assert world.run(0.4).change(max_tracking_error=0.1).run(2).supervisor.status.stop.cause is Cause.TRACKING


@pytest.mark.parametrize("lag", [0.02, 0.05, 0.1])
@pytest.mark.parametrize("speed", [-0.8, 0.8])
def test_an_arm_that_settles_into_its_sag_goes_on_from_its_last_command(speed, lag):
    world = World(Scripted(speed=speed), kind="stream", lag=lag).run(0.5)
    move = world.arm.move
    world.arm.move = lambda command, seconds: move(np.asarray(command) - 0.05, seconds)
    world.run(1.5).change(max_speed=0.9).run(1.5).supervisor.pause()
    assert not world.run(1).supervisor.resume() and world.run(1).supervisor.state is State.RUNNING
    assert world.largest_step() < 0.011
