"""Arrays of any other library, which DLPack lets a known one view without a copy."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.types import BF16, E4M3, E5M2
from tilewright.runtime.arrays import Array
from tilewright.runtime.frameworks.numpy import numpy_dtype

_HOST_DEVICES, _CUDA_DEVICES = (1, 3), (2, 13)  # DLDeviceType: plain or pinned; plain or managed
_TYPES_UNKNOWN_TO_NUMPY = {(4, 16): BF16, (10, 8): E4M3, (12, 8): E5M2}  # by code and bits
_VERSION = (1, 1)  # which added float8
_READ_ONLY, _COPIED = 1, 2
_NO_STREAM = -1


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_capsule_pointer, _is_capsule_named = (
    ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))
    for result, name in (
        (ctypes.c_void_p, "PyCapsule_GetPointer"),
        (ctypes.c_int, "PyCapsule_IsValid"),
    )
)


def _exported(array: Array, argument: str, **keywords: object) -> tuple[object, _DLTensor, int]:
    """The capsule, and the tensor and flags that last as long as it is held and not consumed."""
    try:
        try:
            capsule = array.__dlpack__(max_version=_VERSION, **keywords)
        except TypeError:  # the protocol's way to find a producer from before 1.0
            capsule = array.__dlpack__()
    except (BufferError, ValueError) as error:
        raise ArgumentError(f"{argument} cannot be shared through DLPack: {error}") from None
    return capsule, *_contents(capsule, argument)


def _contents(capsule: object, argument: str) -> tuple[_DLTensor, int]:
    if not _is_capsule_named(capsule, b"dltensor_versioned"):
        return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    managed = _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.major != _VERSION[0]:
        raise ArgumentError(f"{argument} speaks DLPack {managed.major}, not {_VERSION[0]}")
    return managed.tensor, managed.flags


def _stream_for(array: Array) -> int | None:
    """For an export that is only looked at."""
    return _NO_STREAM if array.__dlpack_device__()[0] in _CUDA_DEVICES else None


def require_writable(array: Array, argument: str) -> None:
    """CuPy and PyTorch would adopt a read-only array, and any library a copy."""
    flags = _exported(array, argument, copy=False, stream=_stream_for(array))[2]
    if flags & (_READ_ONLY | _COPIED):
        cause = "is read-only" if flags & _READ_ONLY else "can be shared only as a copy"
        raise ArgumentError(f"{argument} {cause}")


def adopt(array: Array, argument: str, beside: Iterable[object] = ()) -> Array:
    """A NumPy, CuPy or PyTorch array over the same memory; if it can be, like those `beside` it."""
    device_type, _ = array.__dlpack_device__()
    if device_type in _HOST_DEVICES:
        try:
            return np.from_dlpack(array)
        except (BufferError, RuntimeError):
            return _view_of_capsule(array, argument)
    if device_type not in _CUDA_DEVICES:
        raise ArgumentError(f"{argument} is on a device (DLPack type {device_type}) with no target")
    if (library := _gpu_library(list(beside), argument)) is None:
        raise ArgumentTypeError(
            f"{argument} is a DLPack array on a GPU, which needs CuPy or PyTorch"
        )
    return importlib.import_module(library).from_dlpack(array)


def _gpu_library(beside: list[object], argument: str) -> str | None:
    """Results and workspaces need an allocator and a stream, which DLPack does not give."""
    used = {kind.__module__ for other in beside for kind in type(other).__mro__}
    libraries = ["cupy", "torch"]
    if used.isdisjoint(libraries) and any(_is_float8(other, argument) for other in beside):
        used.add("torch")  # CuPy has no such type
    libraries.sort(key=lambda x: (x not in used, x not in sys.modules, not _is_capturing(x)))
    return next(filter(importlib.util.find_spec, libraries), None)


def _is_float8(given: Any, argument: str) -> bool:
    """`given` is an argument, or the name of the result's type."""
    if not hasattr(given, "__dlpack__"):
        return isinstance(given, str) and given.startswith("float8")
    _capsule, tensor, _ = _exported(given, argument, stream=_stream_for(given))
    return _TYPES_UNKNOWN_TO_NUMPY.get((tensor.code, tensor.bits)) in (E4M3, E5M2)


def _is_capturing(library: str) -> bool:
    """CuPy comes first otherwise, so only PyTorch's capture can change the choice."""
    torch = sys.modules.get(library) if library == "torch" else None
    return bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def hand_back(result: Array, like: Array) -> Array:
    """The result as an array of the library that `like` is from, if that says how to make one."""
    if not hasattr(like, "__array_namespace__"):
        return result
    codes = {type_.numpy_name: code for (code, _), type_ in _TYPES_UNKNOWN_TO_NUMPY.items()}
    if isinstance(result, np.ndarray) and result.dtype.name in codes:
        result = _Relabelled(result, codes[result.dtype.name])
    return like.__array_namespace__().from_dlpack(result)


class _Relabelled:
    """Exports a NumPy array of a type that NumPy cannot: as integers, with the code corrected."""

    def __init__(self, array: Array, code: int) -> None:
        self._bits, self._code = array.view(f"u{array.itemsize}"), code

    def __dlpack_device__(self) -> object:
        return self._bits.__dlpack_device__()

    def __dlpack__(self, **keywords: object) -> object:
        capsule = self._bits.__dlpack__(**keywords)
        _contents(capsule, "the result")[0].code = self._code
        return capsule


def _view_of_capsule(array: Array, argument: str) -> Array:
    capsule, tensor, _ = _exported(array, argument)
    type_ = _TYPES_UNKNOWN_TO_NUMPY.get((tensor.code, tensor.bits))
    if type_ is None or tensor.lanes != 1:
        raise ArgumentTypeError(
            f"{argument} has an unsupported type (DLPack code {tensor.code}, {tensor.bits} bits)"
        )
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    interface = {
        "version": 3,
        "typestr": f"=u{type_.bytes}",
        "data": (tensor.data + tensor.byte_offset, False),
        "shape": tuple(tensor.shape[: tensor.ndim]),
        "strides": tuple(step * type_.bytes for step in strides) if strides else None,
    }
    owner = SimpleNamespace(__array_interface__=interface, capsule=capsule)
    return np.asarray(owner).view(numpy_dtype(type_))
