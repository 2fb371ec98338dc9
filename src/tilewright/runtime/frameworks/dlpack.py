"""Arrays of any other library, which DLPack lets a known one view without a copy."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import sys
from types import SimpleNamespace

import numpy as np

from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.types import BF16, E4M3, E5M2
from tilewright.runtime.arrays import Array
from tilewright.runtime.frameworks.numpy import numpy_dtype

_HOST_DEVICES, _CUDA_DEVICES = (1, 3), (2, 13)  # DLDeviceType: plain or pinned; plain or managed
_TYPES_UNKNOWN_TO_NUMPY = {(4, 16): BF16, (10, 8): E4M3, (12, 8): E5M2}  # by code and bits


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


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def adopt(array: Array, argument: str) -> Array:
    """A NumPy, CuPy or PyTorch array over the same memory."""
    device_type, _ = array.__dlpack_device__()
    if device_type in _HOST_DEVICES:
        try:
            return np.from_dlpack(array)
        except (BufferError, RuntimeError):
            return _view_of_capsule(array.__dlpack__(), argument)
    if device_type not in _CUDA_DEVICES:
        raise ArgumentError(f"{argument} is on a device (DLPack type {device_type}) with no target")
    # Results and workspaces need an allocator, which DLPack does not give.
    for library in sorted(("cupy", "torch"), key=lambda name: name not in sys.modules):
        if importlib.util.find_spec(library):
            return importlib.import_module(library).from_dlpack(array)
    raise ArgumentTypeError(f"{argument} is a DLPack array on a GPU, which needs CuPy or PyTorch")


def hand_back(result: Array, like: Array) -> Array:
    """The result as an array of the library that `like` is from, if that says how to make one."""
    if not hasattr(like, "__array_namespace__"):
        return result
    return like.__array_namespace__().from_dlpack(result)


def _view_of_capsule(capsule: object, argument: str) -> Array:
    """The capsule is left unconsumed, so it holds the memory for as long as the view holds it."""
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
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
