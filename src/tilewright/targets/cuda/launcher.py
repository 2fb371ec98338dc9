"""Runs a program's kernels. Arguments are packed and tensor maps encoded once; a later call only
writes the addresses that have changed."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilewright.errors import DeviceError
from tilewright.ir.expr import Advance, Expr, Var
from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.rewrite import substitute
from tilewright.ir.stmt import TensorMap
from tilewright.ir.types import F32, F64, Kind
from tilewright.targets.cuda.driver import Device, checked, cuda
from tilewright.targets.cuda.emitter import entry_name

_DATA_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
_SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}
_MAX_GROUPS = 2**31 - 1


def _encode(tensor_map: TensorMap, address: int, sizes: Mapping[Var, int]) -> Any:
    driver = cuda()

    def wide(items: Sequence[Expr]) -> list[Any]:
        return [driver.cuuint64_t(int(substitute(x, sizes))) for x in items]

    data_type = f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES[tensor_map.type.bytes]}"
    swizzle = f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[tensor_map.swizzle_bytes]}"
    surface = (
        getattr(driver.CUtensorMapDataType, data_type),
        len(tensor_map.sizes),
        address,
        wide(tensor_map.sizes),
        wide(tensor_map.strides_bytes) or [driver.cuuint64_t(0)],
    )
    style = (
        [driver.cuuint32_t(step) for step in tensor_map.steps],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, swizzle),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    gather = tensor_map.gather
    if gather is None:
        box = [driver.cuuint32_t(side) for side in tensor_map.box]
        return checked(driver.cuTensorMapEncodeTiled(*surface, box, *style))
    walk = (list(gather.lower), list(gather.upper), tensor_map.box[0], gather.rows)
    return checked(driver.cuTensorMapEncodeIm2col(*surface, *walk, *style))


class _Launch:
    """One kernel, bound to one set of sizes."""

    def __init__(
        self, kernel: Kernel, function: Any, program: Program, sizes: Sequence[int]
    ) -> None:
        bound = dict(zip(program.sizes, sizes, strict=True))
        known = bound | kernel.derive(bound)
        pointers: list[Expr] = [
            *program.arrays,
            *(workspace.pointer for workspace in program.workspaces),
        ]
        groups = int(substitute(kernel.groups, bound))
        if groups > _MAX_GROUPS:
            raise DeviceError(f"the kernel needs {groups} blocks, and CUDA allows {_MAX_GROUPS}")
        self._function, self._sizes = function, bound
        self._shape = (groups, 1, 1, kernel.subgroups * kernel.lanes, 1, 1, kernel.staging_bytes)
        # Little-endian, so a 32-bit parameter reads the start of its 64-bit cell.
        cell_types = {F32: ctypes.c_float, F64: ctypes.c_double}
        self._cells = [
            cell_types.get(p.type, ctypes.c_uint64)(known.get(p, 0)) for p in kernel.parameters
        ]
        cells = list(zip(self._cells, kernel.parameters, strict=True))
        self._pointers = [(c, pointers.index(p)) for c, p in cells if p.type.kind is Kind.POINTER]
        self._scalars = [(c, program.scalars.index(p)) for c, p in cells if p in program.scalars]
        self._maps = []
        for tensor_map in kernel.tensor_maps:
            base, shift = tensor_map.pointer, 0
            if isinstance(base, Advance):
                shift = int(substitute(base.offset_bytes, bound))
                base = base.pointer
            self._maps.append((tensor_map, pointers.index(base), shift))
        self._encoded: list[Any] = [None] * len(self._maps)
        self._mapped = [0] * len(self._maps)
        self._table = (ctypes.c_void_p * (len(cells) + len(self._maps)))(
            *map(ctypes.addressof, self._cells)
        )

    def __call__(self, addresses: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        driver = cuda()
        for cell, position in self._pointers:
            cell.value = addresses[position]
        for cell, position in self._scalars:
            cell.value = scalars[position]
        for number, (tensor_map, position, shift) in enumerate(self._maps):
            address = addresses[position] + shift
            if self._encoded[number] is None:
                self._encoded[number] = _encode(tensor_map, address, self._sizes)
                self._table[len(self._cells) + number] = self._encoded[number].getPtr()
            elif address != self._mapped[number]:
                checked(driver.cuTensorMapReplaceAddress(self._encoded[number], address))
            self._mapped[number] = address
        table = ctypes.addressof(self._table)
        checked(driver.cuLaunchKernel(self._function, *self._shape, stream, table, 0))


@contextlib.contextmanager
def _current(device: Device) -> Iterator[None]:
    checked(cuda().cuCtxPushCurrent(device.context))
    try:
        yield
    finally:
        cuda().cuCtxPopCurrent()


class CudaExecutable:
    """The module is never unloaded: a captured graph may still launch its kernels."""

    def __init__(self, program: Program, cubin: bytes, device: Device) -> None:
        driver = cuda()
        self._program, self._device, self._lock = program, device, threading.Lock()
        self._context = int(device.context)
        self._functions = []
        self._sizes: Sequence[int] | None = None
        self._launches: list[_Launch] = []
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with _current(device):
            module = checked(driver.cuModuleLoadData(cubin))
            for position, kernel in enumerate(program.kernels):
                name = entry_name(kernel, position).encode()
                self._functions.append(checked(driver.cuModuleGetFunction(module, name)))
                checked(driver.cuFuncSetAttribute(self._functions[-1], limit, kernel.staging_bytes))

    def __call__(
        self,
        addresses: Sequence[int],
        sizes: Sequence[int] = (),
        scalars: Sequence[float] = (),
        stream: int = 0,
    ) -> None:
        if int(cuda().cuCtxGetCurrent()[1]) != self._context:
            with _current(self._device):
                return self(addresses, sizes, scalars, stream)
        with self._lock:
            if tuple(sizes) != self._sizes:
                pairs = zip(self._program.kernels, self._functions, strict=True)
                self._launches = [_Launch(k, f, self._program, sizes) for k, f in pairs]
                self._sizes = tuple(sizes)
            for launch in self._launches:
                launch(addresses, scalars, stream)
        return None
