"""Findings on the controllers: their topics, their contracts, their frames and their action servers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from dpa_ros.check.findings import FAIL, OK, WARN, Finding, Topic
from dpa_ros.config.fields import suggestion
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.outputs.contracts import unmet_contract
from dpa_ros.control.outputs.publisher import ControllerInfo

BASE_PARAMETER = "robot_base_link"  # of FZI's controllers, which drop a pose in any other frame


def command_topic(topic: Topic, controller: ControllerSettings | None, its_joints: Sequence[str] | None) -> Finding:
    """`its_joints` is the subscriber's `joints` parameter, if it has one."""
    if problem := topic.missing("listens to it", "start the controller"):
        return Finding(FAIL, topic.name, problem)
    if topic.publishers:
        others = " and ".join(topic.publishers[:3])
        cure = "end that, or for a teleoperator set allow_idle_publishers"
        return Finding(FAIL, topic.name, f"it is already published by {others}, and the node must be alone; {cure}")
    if topic.needs_durability:
        return Finding(FAIL, topic.name, "its subscriber asks for transient-local durability; make it volatile")
    if controller is not None and its_joints is not None and controller.type != "twist":
        arrange = sorted if controller.type == "trajectory" else list
        if arrange(its_joints) != arrange(controller.joints):
            return Finding(
                FAIL,
                topic.name,
                f"the controller has the joints {', '.join(its_joints)}, but would be sent "
                f"{', '.join(controller.joints)}; list its joints, in its order, under `controllers`",
            )
    return Finding(OK, topic.name, "has a subscriber")


def command_timeout(name: str) -> Finding:
    cure = "make sure that the controller or the driver stops when commands do, as with `cmd_vel_timeout: 0.2`"
    return Finding(WARN, name, f"it takes velocities, so the robot drives on if the node stalls or is killed; {cure}")


def contract(name: str, controller: ControllerSettings, info: ControllerInfo, has_sent_state: bool) -> Finding:
    """It fails for whatever the node would wait for."""
    if problem := unmet_contract(controller, info):
        return Finding(FAIL, name, problem)
    if info.has_state and not has_sent_state:
        cure = "activate it with `ros2 control switch_controllers`"
        return Finding(FAIL, name, f"its controller_state is silent, so it is inactive and drops every command; {cure}")
    unknown = []
    if not (info.is_active or has_sent_state):
        unknown.append("whether it is active")
    if not (info.enforces_limits or controller.limited_by_driver):
        unknown.append("whether a command that comes late is limited")
    if not unknown:
        limiter = "manager" if info.enforces_limits else "driver"
        return Finding(OK, name, f"active, and its {limiter} limits the commands")
    cure = "make sure of that yourself, and set its limited_by_driver if the driver limits commands"
    return Finding(WARN, name, f"no controller manager tells {', or '.join(unknown)}; {cure}")


def speed_scaling(name: str, factor: float | None) -> Iterator[Finding]:
    if factor and factor < 1:  # a controller that is older than its message type leaves it at 0
        yield Finding(WARN, name, f"its speed scaling is at {factor:.0%}, so the policy will play no faster than that")


def tolerance_parameter(joint: str) -> str:
    return f"constraints.{joint}.trajectory"


def path_tolerance(name: str, joints: Sequence[str], parameters: Mapping[str, object]) -> Iterator[Finding]:
    """The controller's tolerance is a second guard, which needs neither the node nor its joint states."""
    if unguarded := [joint for joint in joints if parameters.get(tolerance_parameter(joint)) == 0]:
        yield Finding(
            WARN,
            name,
            f"it has no path tolerance for {', '.join(unguarded[:8])}; set its {tolerance_parameter('<joint>')} a "
            "little above max_tracking_error, so that the controller itself gives up on a blocked arm",
        )


def pose_frame(topic: str, frame_id: str, its_frame: str) -> Finding:
    """`its_frame` is the base that the controller's parameters name, if any."""
    sent = f"commands will be in the measured pose's frame, {frame_id!r}"
    if not frame_id:
        return Finding(WARN, topic, "no measured pose has named a frame, so commands will have an empty frame_id")
    if its_frame and frame_id != its_frame:
        return Finding(FAIL, topic, f"{sent}, but the controller's base is {its_frame!r}; measure the pose in that one")
    return Finding(OK, topic, f"{sent}; make sure that the controller takes that frame, and moves the measured link")


def gripper_server(action: str, served: Sequence[str], known: Sequence[str], others: Sequence[str]) -> Finding:
    """`served` has the type of each of its servers, and `others` the graph's actions of a `known` type."""
    if not served:
        hint = suggestion(action, [name for name in others if name != action])
        return Finding(FAIL, action, f"it has no action server; activate its controller, and check the name{hint}")
    if len(served) > 1:
        return Finding(FAIL, action, f"it has {len(served)} action servers; end all but one")
    if served[0] not in known:
        return Finding(FAIL, action, f"it takes {served[0]}, not {' or '.join(known)}; name another action")
    return Finding(OK, action, f"takes {served[0]}; a server does not tell whether its controller is still active")
