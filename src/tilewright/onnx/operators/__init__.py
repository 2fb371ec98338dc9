"""A rule for each of ONNX's operators that is supported. Importing this fills `RULES`."""

from tilewright.onnx.operators import (  # noqa: F401 (their rules)
    control,
    einsum,
    elementwise,
    fused,
    fused_attention,
    fused_quantized,
    lookups,
    norms,
    on_host,
    pooling,
    products,
    quantized,
    reductions,
    resizing,
    sampling,
    sources,
    views,
)
from tilewright.onnx.rules import RULES

# The standard defines these in terms of other operators, and the `onnx` package inlines them.
FUNCTIONS = (
    "AffineGrid",
    "Attention",
    "BlackmanWindow",
    "Celu",
    "CenterCropPad",
    "HammingWindow",
    "HannWindow",
    "MeanVarianceNormalization",
    "Mish",
    "NegativeLogLikelihoodLoss",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
    "Swish",
)

__all__ = ["FUNCTIONS", "RULES"]
