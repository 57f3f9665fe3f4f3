"""Diffusion Policy for ROS 2, on its own CUDA and CPU kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpa_ros.policy import Policy, load_policy

__all__ = ["Policy", "load_policy"]
__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which the simulator and `--help` should not pay.
    if name in __all__:
        from dpa_ros import policy

        return getattr(policy, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
