"""Runs a program's kernels. Arguments are packed and tensor maps encoded once; a later call only
writes its addresses."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from tilewright.errors import DeviceError
from tilewright.targets.compiled import Bound, NativeExecutable
from tilewright.targets.cuda.driver import Device, checked, cuda, entry_name
from tilewright.targets.host_program import (
    HostProgram,
    Launch,
    TensorMap,
    Term,
    evaluate,
    named_sizes,
    pointer_names,
    with_derived,
)

_SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}
# Little-endian, so any other 32-bit parameter reads the start of a 64-bit cell.
_CELL_TYPES: dict[str, Callable[[int], Any]] = {"f32": ctypes.c_float, "f64": ctypes.c_double}
_MAX_GROUPS = 2**31 - 1


def _encode(tensor_map: TensorMap, address: int, values: Mapping[str, int]) -> Any:
    """Measured, and not promised: the driver takes strides in any order, and a map that lies
    wherever cuda-bindings has put it, which is not always on the 64 bytes that cuda.h asks for."""
    driver = cuda()

    def wide(terms: Sequence[Term]) -> list[Any]:
        return [driver.cuuint64_t(evaluate(term, values)) for term in terms]

    data_type = f"CU_TENSOR_MAP_DATA_TYPE_{tensor_map['data_type']}"
    swizzle = f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[tensor_map['swizzle_bytes']]}"
    surface = (
        getattr(driver.CUtensorMapDataType, data_type),
        len(tensor_map["sizes"]),
        address,
        wide(tensor_map["sizes"]),
        wide(tensor_map["strides_bytes"]) or [driver.cuuint64_t(0)],
    )
    style = (
        [driver.cuuint32_t(step) for step in tensor_map["steps"]],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, swizzle),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    gather = tensor_map["gather"]
    if gather is None:
        box = [driver.cuuint32_t(side) for side in tensor_map["box"]]
        return checked(driver.cuTensorMapEncodeTiled(*surface, box, *style))
    walk = (gather["lower"], gather["upper"], tensor_map["box"][0], gather["rows"])
    return checked(driver.cuTensorMapEncodeIm2col(*surface, *walk, *style))


class _Surface:
    """A tensor map, which is encoded when it first has an address."""

    def __init__(self, tensor_map: TensorMap, values: Mapping[str, int]) -> None:
        self._tensor_map, self._values = tensor_map, values
        self._offset_bytes = evaluate(tensor_map["offset_bytes"], values)
        self._encoded: Any = None
        self.base: int | None = None

    def move_to(self, base: int) -> int:
        """Returns where the encoded map lies."""
        address = base + self._offset_bytes
        if self._encoded is None:
            self._encoded = _encode(self._tensor_map, address, self._values)
        else:
            checked(cuda().cuTensorMapReplaceAddress(self._encoded, address))
        self.base = base
        return int(self._encoded.getPtr())


class _BoundLaunch:
    """One kernel, bound to one set of sizes. The driver copies the arguments as it launches."""

    def __init__(
        self,
        launch: Launch,
        function: Any,
        program: HostProgram,
        sizes: Mapping[str, int],
        early: bool,
    ) -> None:
        values, pointers = with_derived(launch, sizes), pointer_names(program)
        groups = evaluate(launch["groups"], values)
        if groups > _MAX_GROUPS:
            raise DeviceError(f"the kernel needs {groups} blocks, and CUDA allows {_MAX_GROUPS}")
        self._cells = cells = {
            name: _CELL_TYPES.get(type_name, ctypes.c_uint64)(values.get(name, 0))
            for name, type_name in launch["parameters"].items()
        }
        self._pointers = [(cells[n], at) for at, n in enumerate(pointers) if n in cells]
        self._scalars = [(cells[n], at) for at, n in enumerate(program["scalars"]) if n in cells]
        self._surfaces = [
            (_Surface(tensor_map, values), pointers.index(tensor_map["pointer"]), slot)
            for slot, tensor_map in enumerate(launch["tensor_maps"], len(cells))
        ]
        self._table = (ctypes.c_void_p * (len(cells) + len(self._surfaces)))(
            *map(ctypes.addressof, cells.values())
        )
        # A configuration that is kept costs less than the same numbers converted at each launch.
        self._config = config = cuda().CUlaunchConfig()
        config.gridDimX, config.blockDimX = groups, launch["threads"]
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes, self._stream = launch["staging_bytes"], 0
        if early:
            attribute, ids = cuda().CUlaunchAttribute(), cuda().CUlaunchAttributeID
            attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        self._launch = partial(
            cuda().cuLaunchKernelEx, config, function, ctypes.addressof(self._table), 0
        )

    def run(self, addresses: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        for cell, position in self._pointers:
            cell.value = addresses[position]
        for cell, position in self._scalars:
            cell.value = scalars[position]
        for surface, position, slot in self._surfaces:
            if addresses[position] != surface.base:
                self._table[slot] = surface.move_to(addresses[position])
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        status = self._launch()
        if status[0]:
            checked(status)


@contextlib.contextmanager
def current(device: Device) -> Iterator[None]:
    checked(cuda().cuCtxPushCurrent(device.context))
    try:
        yield
    finally:
        cuda().cuCtxPopCurrent()


class CudaExecutable(NativeExecutable):
    """The module is never unloaded: a captured graph may still launch its kernels.

    Kernels that wait for the stream's previous one themselves are launched `early`.
    """

    def __init__(
        self, program: HostProgram, cubin: bytes, device: Device, early: bool = False
    ) -> None:
        super().__init__()
        driver = cuda()
        self._program, self._device, self._early = program, device, early
        self._functions = []
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with current(device):
            module = checked(driver.cuModuleLoadData(cubin))
            for position, launch in enumerate(program["launches"]):
                name = entry_name(launch["name"], position).encode()
                function = checked(driver.cuModuleGetFunction(module, name))
                checked(driver.cuFuncSetAttribute(function, limit, launch["staging_bytes"]))
                self._functions.append(function)

    def bind(self, sizes: Sequence[int]) -> Bound:
        program, device = self._program, self._device
        given = named_sizes(program, sizes)
        pairs = zip(program["launches"], self._functions, strict=True)
        launches = [
            _BoundLaunch(launch, code, program, given, self._early).run for launch, code in pairs
        ]
        current_context, context = cuda().cuCtxGetCurrent, int(device.context)
        lock = threading.Lock()

        def run(addresses: Sequence[int], scalars: Sequence[float], stream: int) -> None:
            with lock:
                if int(current_context()[1]) == context:
                    for launch in launches:
                        launch(addresses, scalars, stream)
                else:
                    with current(device):
                        for launch in launches:
                            launch(addresses, scalars, stream)

        return run
