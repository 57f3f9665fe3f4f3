"""What `dpa check` concludes from a controller's parameters, its `controller_state` and its action server."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from dpa_ros.check.findings import FAIL, OK, WARN, Finding
from dpa_ros.config.fields import suggestion

BASE_PARAMETER = "robot_base_link"  # of FZI's controllers, which drop a pose in any other frame


class State(Enum):
    """Of its `controller_state`."""

    UNPUBLISHED = auto()
    UNREADABLE = auto()  # there is no control_msgs here
    SILENT = auto()
    HEARD = auto()


@dataclass(frozen=True)
class Observed:
    name: str
    state: State
    unmet_contract: str
    tolerances: Mapping[str, object]  # by joint; None where it has no such parameter


def tolerance_parameter(joint: str) -> str:
    return f"constraints.{joint}.trajectory"


def trajectory_controller(controller: Observed) -> Iterator[Finding]:
    yield _activity(controller)
    if controller.unmet_contract and controller.state is not State.SILENT:
        yield Finding(FAIL, controller.name, controller.unmet_contract)
    if unguarded := [joint for joint, tolerance in controller.tolerances.items() if tolerance == 0]:
        yield Finding(
            WARN,
            controller.name,
            f"it has no path tolerance for {', '.join(unguarded[:8])}; set its {tolerance_parameter('<joint>')} a "
            "little above the arm's usual distance from its command, so that it holds a blocked arm by itself",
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


def _activity(controller: Observed) -> Finding:
    unknown = "so whether it is active or slowed cannot be told"
    level, text = {
        State.UNPUBLISHED: (WARN, f"it has no controller_state, {unknown}; see `ros2 control list_controllers`"),
        State.UNREADABLE: (WARN, f"control_msgs is not installed here, {unknown}; install it, or run on a ROS install"),
        State.SILENT: (
            FAIL,
            "it is inactive, and drops every command: its controller_state is silent; "
            "activate it with `ros2 control switch_controllers --activate`",
        ),
        State.HEARD: (OK, "active"),
    }[controller.state]
    return Finding(level, controller.name, text)
