"""Where a run's arrays live: NumPy on the host, PyTorch on a CUDA device, or pyopencl on Xe."""

import ctypes
import importlib.util
import math
import platform
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.bench.arrays import Array, is_integer, numpy_dtype
from tilewright.bench.calls import Call, Operand
from tilewright.errors import DeviceError
from tilewright.runtime.machines import is_xe

_CACHE_LINE_BYTES = 64


class Device(ABC):
    @property
    @abstractmethod
    def name(self) -> str:
        """The processor's or the card's name, for reports."""

    @abstractmethod
    def dtype_named(self, name: str) -> Any:
        """This library's type for a NumPy type name."""

    @abstractmethod
    def empty(self, operand: Operand) -> Array:
        """A new array of the operand's type and strides."""

    @abstractmethod
    def laid_out(self, values: Array, operand: Operand) -> Array:
        """A new array of the operand's type and strides, holding `values`."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work that has been launched."""

    @abstractmethod
    def release_memory(self) -> None:
        """Give back what an allocator has cached, for other processes to use."""

    @abstractmethod
    def _normal(self, operand: Operand, seed: int) -> Array: ...

    @abstractmethod
    def _integers(self, operand: Operand, low: int, high: int, seed: int) -> Array: ...

    def random_inputs(self, call: Call) -> list[Array]:
        """The call's inputs, with values that are the same on every run and in every layout."""
        largest = math.isqrt((2**31 - 1) // (call.terms + 1))  # so that int32 sums cannot overflow
        arrays = []
        for seed, operand in enumerate(call.inputs):
            if operand.dtype == "bool":  # a mask, which hides up to half of each row's keys
                *rows, keys = operand.shape
                hidden = np.random.default_rng(seed).integers(0, keys // 2 + 1, (*rows, 1))
                values = np.arange(keys) < keys - hidden
            elif is_integer(operand.dtype):
                limits = np.iinfo(operand.dtype)
                low, high = max(limits.min, -largest), min(limits.max, largest)
                values = self._integers(operand, low, high + 1, seed)
            else:
                values = self._normal(operand, seed)
            arrays.append(self.laid_out(values, operand))
        return arrays


class Host(Device):
    @property
    def name(self) -> str:
        cpuinfo = Path("/proc/cpuinfo")
        text = cpuinfo.read_text() if cpuinfo.exists() else ""
        model = re.search(r"^model name\s*: (.+)$", text, re.MULTILINE)
        return model[1] if model else platform.processor() or platform.machine()

    def dtype_named(self, name: str) -> Any:
        return numpy_dtype(name)

    def empty(self, operand: Operand) -> Array:
        # Aligned as PyTorch aligns, or times would depend on where malloc happened to put things.
        dtype = numpy_dtype(operand.dtype)
        memory = np.empty(operand.size_bytes + _CACHE_LINE_BYTES, np.uint8)
        offset = -memory.ctypes.data % _CACHE_LINE_BYTES
        strides_bytes = [stride * dtype.itemsize for stride in operand.strides]
        return np.ndarray(operand.shape, dtype, memory.data, offset, strides_bytes)

    def laid_out(self, values: Array, operand: Operand) -> Array:
        array = self.empty(operand)
        array[...] = values
        return array

    def synchronize(self) -> None:
        """Calls on the host have finished when they return."""

    def release_memory(self) -> None:
        """NumPy frees large arrays at once."""

    def _normal(self, operand: Operand, seed: int) -> Array:
        dtype: Any = np.float64 if operand.dtype == "float64" else np.float32
        return np.random.default_rng(seed).standard_normal(operand.shape, dtype)

    def _integers(self, operand: Operand, low: int, high: int, seed: int) -> Array:
        return np.random.default_rng(seed).integers(low, high, operand.shape, np.int32)


class Cuda(Device):
    def __init__(self) -> None:
        if not has_torch():
            raise DeviceError("running on a GPU from the command line needs PyTorch for its arrays")
        import torch

        if not torch.cuda.is_available():
            raise DeviceError(f"PyTorch {torch.__version__} finds no CUDA device")
        self._torch = torch

    @property
    def name(self) -> str:
        return str(self._torch.cuda.get_device_name())

    def dtype_named(self, name: str) -> Any:
        return getattr(self._torch, name)

    def empty(self, operand: Operand) -> Array:
        dtype = self.dtype_named(operand.dtype)
        return self._torch.empty_strided(operand.shape, operand.strides, dtype=dtype, device="cuda")

    def laid_out(self, values: Array, operand: Operand) -> Array:
        return self.empty(operand).copy_(self._torch.as_tensor(values))

    def synchronize(self) -> None:
        self._torch.cuda.synchronize()

    def release_memory(self) -> None:
        self._torch.cuda.empty_cache()

    def _normal(self, operand: Operand, seed: int) -> Array:
        dtype = self.dtype_named("float64" if operand.dtype == "float64" else "float32")
        return self._torch.randn(operand.shape, dtype=dtype, **self._seeded(seed))

    def _integers(self, operand: Operand, low: int, high: int, seed: int) -> Array:
        dtype = self._torch.int32
        return self._torch.randint(low, high, operand.shape, dtype=dtype, **self._seeded(seed))

    def _seeded(self, seed: int) -> dict[str, Any]:
        return {"device": "cuda", "generator": self._torch.Generator("cuda").manual_seed(seed)}


class OpenCl(Host):
    """Values are drawn on the host and copied over once, so that times leave the copies out."""

    def __init__(self) -> None:
        from tilewright.targets.xe import devices

        self._queue = devices.default_queue()
        self._name = devices.label_of(self._queue.device)
        self.is_emulated = devices.is_emulated(self._queue.device)

    @property
    def name(self) -> str:
        return self._name

    def empty(self, operand: Operand) -> Array:
        import pyopencl.array

        dtype = numpy_dtype(operand.dtype)
        strides_bytes = tuple(stride * dtype.itemsize for stride in operand.strides)
        return pyopencl.array.Array(self._queue, operand.shape, dtype, strides=strides_bytes)

    def laid_out(self, values: Array, operand: Operand) -> Array:
        import pyopencl.array

        order = np.argsort(operand.strides, kind="stable")[::-1].tolist()
        dense = np.ascontiguousarray(values.transpose(order), numpy_dtype(operand.dtype))
        return pyopencl.array.to_device(self._queue, dense).transpose(np.argsort(order).tolist())

    def synchronize(self) -> None:
        self._queue.finish()


def device_for(target: str) -> Device:
    if is_xe(target):
        return OpenCl()
    return Cuda() if target.startswith("cuda") else Host()


def is_simulated(target: str) -> bool:
    """Whether times on this target would measure an interpreter and not a kernel."""
    return target in ("interpreter", "xe-sim")


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def has_cuda_device() -> bool:
    """Asks the driver, because importing PyTorch to ask would be too early for `pin_threads`."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False
