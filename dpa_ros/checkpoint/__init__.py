"""Reading and writing checkpoints."""

from dpa_ros.checkpoint.load import BUNDLED, load_checkpoint, load_model

__all__ = ["BUNDLED", "load_checkpoint", "load_model"]
