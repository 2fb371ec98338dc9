"""The little that differs between NumPy and PyTorch arrays, so that one reference serves both."""

import sys
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = Any  # a NumPy array or a PyTorch tensor


def library_of(array: Array) -> Any:
    """The `numpy` or `torch` module. A tensor can exist only if PyTorch is already imported."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def computable(array: Array) -> Array:
    """A pyopencl array as NumPy's, which has the arithmetic to check it; others as they are."""
    if not type(array).__module__.startswith("pyopencl"):
        return array
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    return array.transpose(order).get().transpose(np.argsort(order))


def to_float64(array: Array) -> Array:
    """The same values as float64, on the same device if that is PyTorch's."""
    array = computable(array)
    return np.asarray(array, np.float64) if library_of(array) is np else array.double()


def each_of(results: Array | tuple[Array, ...]) -> tuple[Array, ...]:
    """What a function returned, whether that is one array or several."""
    return results if isinstance(results, tuple) else (results,)


def type_name(array: Array) -> str:
    """The element type, as NumPy and ml_dtypes spell it."""
    return str(array.dtype).removeprefix("torch.")


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy type of that name, those of ml_dtypes included."""
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
    return dtype


def float_limits(name: str) -> Any:
    """`finfo` for any float type, those of ml_dtypes included."""
    finfo: Any = ml_dtypes.finfo
    return finfo(numpy_dtype(name))


def is_integer(name: str) -> bool:
    return name.startswith(("int", "uint"))
