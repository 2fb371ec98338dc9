"""Every public name, gathered for the package to load on first use."""

from tilewright.api.attention import attention, attention_backward
from tilewright.api.control import cache_info, get_num_threads, set_num_threads
from tilewright.api.explain import explain
from tilewright.api.functions import (
    abs,
    clip,
    erf,
    exp,
    gelu,
    leaky_relu,
    log,
    maximum,
    minimum,
    relu,
    round,
    sigmoid,
    silu,
    sin,
    sqrt,
    tanh,
    where,
)
from tilewright.api.grouped import grouped_matmul
from tilewright.api.layers import Conv, ConvTranspose, Matmul
from tilewright.api.operations import (
    conv,
    conv_backward_data,
    conv_backward_weights,
    conv_transpose,
    matmul,
    reduce,
    reorder,
)
from tilewright.api.quantize import quantize
from tilewright.api.tune import tune
from tilewright.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceError,
    ExecutionError,
    KernelError,
    LoadedIndexError,
    TilewrightError,
)
from tilewright.runtime.composites import Quantized, Tensor

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Conv",
    "ConvTranspose",
    "DeviceError",
    "ExecutionError",
    "KernelError",
    "LoadedIndexError",
    "Matmul",
    "Quantized",
    "Tensor",
    "TilewrightError",
    "abs",
    "attention",
    "attention_backward",
    "cache_info",
    "clip",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "erf",
    "exp",
    "explain",
    "gelu",
    "get_num_threads",
    "grouped_matmul",
    "leaky_relu",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "quantize",
    "reduce",
    "relu",
    "reorder",
    "round",
    "set_num_threads",
    "sigmoid",
    "silu",
    "sin",
    "sqrt",
    "tanh",
    "tune",
    "where",
]
