"""Whether a controller may be commanded, by what it and its manager declare. docs/safety.md has the rules."""

from __future__ import annotations

from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.outputs.publisher import ControllerInfo, Replacement


def leads_in(controller: ControllerSettings, info: ControllerInfo) -> bool:
    """Whether a trajectory begins at the reported reference. If not, the controller's own spline joins it."""
    return info.has_state and controller.lead_in and info.replacement is not Replacement.REPLAYS


def unmet_contract(controller: ControllerSettings, info: ControllerInfo) -> str:
    """What must change before it is commanded, or nothing."""
    topic = controller.topic
    if not info.listens:
        return f"no controller listens to {topic}"
    if info.has_silent_manager:
        return f"the controller manager of {topic} has not answered yet"
    if info.is_active is False:
        return f"the controller of {topic} is not active; activate it with `ros2 control switch_controllers`"
    if info.enforces_limits is False and not controller.limited_by_driver:
        return (
            f"nothing would limit a command that reaches {topic} late; add `enforce_command_limits: true` to the "
            "controller manager's parameters, or if the driver limits its commands set the controller's "
            "limited_by_driver in this config"
        )
    if not info.interpolates:
        return f"the controller of {topic} steps from point to point; remove its `interpolation_method: none`"
    if info.replacement is Replacement.FROM_MEASURED and not leads_in(controller, info):
        other_cure = "remove `lead_in: false`" if info.has_state else "install control_msgs, to read its state"
        return (
            f"the controller of {topic} starts each trajectory from the measured state, which would pull the arm back; "
            f"add `interpolate_from_desired_state: true` to its parameters (on Humble, `open_loop_control: true`), "
            f"or {other_cure}"
        )
    return ""
