"""Settings as ROS parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor, SetParametersResult
from rclpy.node import Node
from rclpy.parameter import Parameter

from dpa_ros.config.config_file import OWN_PARAMETERS
from dpa_ros.config.fields import Declaration, flatten, parse
from dpa_ros.errors import InputError
from dpa_ros.ros.compat import was_given


class Parameters:
    """The node must be made with `automatically_declare_parameters_from_overrides`, or a misspelt name goes unseen."""

    def __init__(self, node: Node, kind: type, frozen_because: str = "") -> None:
        """With `frozen_because`, every change is refused for that reason."""
        self._node, self._kind, self._frozen_because = node, kind, frozen_because
        self.apply: Callable[[Mapping[str, object]], None] | None = None  # puts changes in force, or raises
        self._declaring = False
        self._declared = [name for name in node.get_parameters_by_prefix("") if not name.startswith(OWN_PARAMETERS)]
        self._declared.remove("use_sim_time")
        self.given: dict[str, object] = {name: node.get_parameter(name).value for name in self._declared}
        self.changed: set[str] = set()  # since the node started
        if was_given(node, "use_sim_time"):
            self.given["use_sim_time"] = node.get_parameter("use_sim_time").value
        node.add_on_set_parameters_callback(self._on_set)

    def declare(self, settings: Any) -> None:
        """Shows the values in force, each with its description and range."""
        self._declaring = True
        try:
            while self._declared:
                self._node.undeclare_parameter(self._declared.pop())
            for name, value, declaration in flatten(settings):
                if name == "use_sim_time":
                    self._node.set_parameters([Parameter(name, value=value)])
                    continue
                shown = (list(value) or [""]) if isinstance(value, tuple) else value  # an empty list has no type
                self._node.declare_parameter(name, shown, _descriptor(declaration), ignore_override=True)
                self._declared.append(name)
        finally:
            self._declaring = False

    def _on_set(self, parameters: list[Parameter]) -> SetParametersResult:
        changes: Mapping[str, object] = {parameter.name: parameter.value for parameter in parameters}
        if self._declaring:
            return SetParametersResult(successful=True)
        if self._frozen_because:
            return SetParametersResult(successful=False, reason=self._frozen_because)
        # A joint's or a skill's name is checked only on configuring, so a wrong one must be removable.
        deleted = {name for name, value in changes.items() if value is None and name in self._declared}
        if deleted and self.apply is not None:
            return SetParametersResult(successful=False, reason="a parameter can be deleted only while unconfigured")
        changes = {name: value for name, value in changes.items() if name not in deleted}
        try:
            parse(self._kind, changes)
            if self.apply is not None:
                self.apply(changes)
        except (InputError, OSError) as error:
            return SetParametersResult(successful=False, reason=str(error))
        self.given.update(changes)
        self.changed = (self.changed | set(changes)) - deleted
        for name in deleted:
            self.given.pop(name, None)
            self._declared.remove(name)
        self._declared += [name for name in changes if name not in (*self._declared, "use_sim_time")]
        return SetParametersResult(successful=True)


def _descriptor(declaration: Declaration) -> ParameterDescriptor:
    # Typed dynamically, since people write 10 for 10.0; `Declaration.checked` holds the type.
    descriptor = ParameterDescriptor(
        description=declaration.description, additional_constraints=declaration.allowed, dynamic_typing=True
    )
    if declaration.bounds is not None:
        low, high = declaration.bounds
        if isinstance(declaration.default, int):
            descriptor.integer_range = [IntegerRange(from_value=int(low), to_value=int(high))]
        elif math.isfinite(high):
            descriptor.floating_point_range = [FloatingPointRange(from_value=float(low), to_value=float(high))]
    return descriptor
