"""PyTorch models on tilewright's kernels.

    fast = torch.compile(model, backend="tilewright")  # which needs no import
    fast = tilewright.torch.optimize(model)            # which needs no compiler
    print(tilewright.torch.report(fast, x))

The functions have the signatures of `torch.nn.functional`'s, and record gradients. Importing this
package registers the operators in `torch.ops.tilewright`.
"""

from tilewright.torch import explaining
from tilewright.torch.attention.function import scaled_dot_product_attention
from tilewright.torch.eager import stored
from tilewright.torch.eager.handles import optimize
from tilewright.torch.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    linear,
    matmul,
)
from tilewright.torch.reporting import report

stored.register_names()
explaining.register()

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "linear",
    "matmul",
    "optimize",
    "report",
    "scaled_dot_product_attention",
]
