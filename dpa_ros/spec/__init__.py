"""What a policy takes and gives: shapes, statistics and sampler settings.

Every spec checks itself when it is made, so code that holds one can trust it, and a config that
claims absurd sizes is refused before a tensor is allocated.
"""

from dpa_ros.spec.base import MAX_HORIZON, MAX_VECTOR_SIZE
from dpa_ros.spec.networks import (
    FINAL_GROUPS,
    NORM_EPSILON,
    PRECISIONS,
    RESNET_DEPTHS,
    DitSpec,
    EncoderSpec,
    TextSpec,
    TransformerSpec,
    UnetSpec,
    VitSpec,
)
from dpa_ros.spec.policy import PolicySpec, Provenance
from dpa_ros.spec.sampler import (
    ALL_SAMPLERS,
    BETA_SCHEDULES,
    FLOW,
    FLOW_SAMPLERS,
    MAX_TRAIN_STEPS,
    PREDICTIONS,
    SAMPLERS,
    SamplerSpec,
)
from dpa_ros.spec.values import ActionSpec, ImageInput, VectorInput

__all__ = ["ActionSpec", "ImageInput", "PolicySpec", "Provenance", "SamplerSpec", "VectorInput"]
__all__ += ["DitSpec", "EncoderSpec", "TextSpec", "TransformerSpec", "UnetSpec", "VitSpec"]
__all__ += ["ALL_SAMPLERS", "BETA_SCHEDULES", "FLOW", "FLOW_SAMPLERS", "PREDICTIONS", "SAMPLERS"]
__all__ += ["FINAL_GROUPS", "NORM_EPSILON", "PRECISIONS", "RESNET_DEPTHS"]
__all__ += ["MAX_HORIZON", "MAX_TRAIN_STEPS", "MAX_VECTOR_SIZE"]
