"""The array libraries. None is imported here unless the caller has imported it already."""

from __future__ import annotations

import sys

import numpy as np

from tilewright.runtime.arrays import Placeholder
from tilewright.runtime.frameworks.base import Framework
from tilewright.runtime.frameworks.numpy import NUMPY
from tilewright.runtime.frameworks.placeholder import PLACEHOLDERS


def framework_of(array: object) -> Framework | None:
    if isinstance(array, np.ndarray):
        return NUMPY
    if isinstance(array, Placeholder):
        return PLACEHOLDERS
    if _is_instance(array, "torch", "Tensor"):
        from tilewright.runtime.frameworks.torch import TORCH

        return TORCH
    if _is_instance(array, "cupy", "ndarray"):
        from tilewright.runtime.frameworks.cupy import CUPY

        return CUPY
    if _is_instance(array, "jax", "Array"):
        from tilewright.runtime.frameworks.jax import JAX

        return JAX
    if _is_instance(array, "pyopencl.array", "Array"):
        from tilewright.runtime.frameworks.pyopencl import PYOPENCL

        return PYOPENCL
    return None


def _is_instance(array: object, module: str, class_name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), class_name, ()))
