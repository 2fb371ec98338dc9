"""Arrays for kernels, and a float64 check."""

import ml_dtypes
import numpy as np

from tilewright.passes.pipeline import lower_program
from tilewright.runtime.recipes import SteeredMachine
from tilewright.targets.cuda.table import SM80
from tilewright.targets.interpreter.target import InterpreterTarget

TARGETS = {
    "cpu": "cpu",
    "sm90": "interpreter",
    "sm80": InterpreterTarget(SM80),
    "xe": "xe-sim",
}
BF16 = ml_dtypes.bfloat16


def steered(target, shortlist):
    """A `target=` that tries the candidates which `shortlist` keeps, in its order."""

    def plan(recipe):
        return lower_program(recipe.program(machine, shortlist), target.capabilities)

    machine = SteeredMachine(target, object(), planner=plan)
    return machine


def aligned(values, dtype=np.float32):
    values = np.asarray(values).astype(dtype)
    memory = np.empty(values.nbytes + 64, np.uint8)
    array = np.ndarray(values.shape, values.dtype, memory.data, -memory.ctypes.data % 64)
    array[...] = values
    return array


def normal(*shape, dtype=np.float32):
    return aligned(np.random.default_rng(shape).standard_normal(shape), dtype)


def unwritten(*shape, dtype=np.float32):
    return aligned(np.full(shape, np.nan if np.dtype(dtype).kind not in "iu" else 77), dtype)


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def assert_close(got, want, share=1e-5):
    np.testing.assert_allclose(*wide(got), want, rtol=share, atol=share * abs(want).max())


def convolved(x, w, stride, padding):
    x = np.pad(x, [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[:2], (1, 2))
    return np.einsum("npqcrs,rsco->npqo", windows[:, ::stride, ::stride], w)


def pooled(x):
    n, h, w, c = x.shape
    return x[:, : h // 2 * 2, : w // 2 * 2].reshape(n, h // 2, 2, w // 2, 2, c).mean((2, 4))
