"""tilewright's kernels in JAX, under `jit`, `grad` and `vmap`.

    import tilewright.jax as twj

    y = twj.conv(x, w, bias, padding="same", channels_last=True, epilogue=tw.relu)

A kernel is compiled when JAX lowers the call. XLA then runs it through its foreign function
interface, with no Python.
"""

from tilewright.jax.functions import attention, conv, conv_transpose, matmul

__all__ = ["attention", "conv", "conv_transpose", "matmul"]
