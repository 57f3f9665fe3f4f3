"""Reading and writing checkpoints."""

from __future__ import annotations

import os
from pathlib import Path

from dpa_ros.checkpoint.native import load_native
from dpa_ros.model.diffusion_policy import DiffusionPolicy

BUNDLED = Path(__file__).parent / "pusht"


def load_model(source: str | os.PathLike[str]) -> DiffusionPolicy:
    """The model that `source` names, in float32 on the CPU, ready for inference."""
    return load_native(BUNDLED if source == "pusht" else Path(source))
