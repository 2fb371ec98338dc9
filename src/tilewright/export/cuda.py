"""For CUDA: the kernels and their host launcher in one source file, and a header."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilewright.export.interface import Interface, c_term, derived_values, function, scope
from tilewright.targets.cuda.arguments import SWIZZLES
from tilewright.targets.cuda.driver import entry_name
from tilewright.targets.cuda.target import CudaTarget
from tilewright.targets.host_program import Launch, TensorMap, Term

_CELL_TYPES = {"f32": "float", "f64": "double"}
_FAILED = "return TILEWRIGHT_LAUNCH_FAILED;"
# Found through the runtime, so that a program need not link the driver's library.
_DRIVER_FUNCTION = """\
static void *driver_function(const char *name) {
  void *found = nullptr;
  cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault);
  return found;
}"""


def _array(type_: str, name: str, terms: Iterable[Term]) -> str:
    return f"const {type_} {name}[] = {{{', '.join(f'({type_}){c_term(x)}' for x in terms)}}};"


def _encode(name: str, surface: TensorMap) -> Iterator[str]:
    gather = surface["gather"]
    yield _array("cuuint64_t", "sizes", surface["sizes"])
    yield _array("cuuint64_t", "strides", surface["strides_bytes"] or [0])
    yield _array("cuuint32_t", "steps", surface["steps"])
    if gather is None:
        encoder, shape = "cuTensorMapEncodeTiled", "box"
        yield _array("cuuint32_t", "box", surface["box"])
    else:
        encoder = "cuTensorMapEncodeIm2col"
        shape = f"lower, upper, {surface['box'][0]}, {gather['rows']}"
        yield _array("int", "lower", gather["lower"])
        yield _array("int", "upper", gather["upper"])
    yield f'static const auto encode = (decltype(&{encoder}))driver_function("{encoder}");'
    type_ = f"CU_TENSOR_MAP_DATA_TYPE_{surface['data_type']}"
    yield f"if (!encode || encode(&{name}, {type_},"
    address = f"(char *){surface['pointer']} + {c_term(surface['offset_bytes'])}"
    yield f"    {len(surface['sizes'])}, {address}, sizes, strides, {shape}, steps,"
    swizzle = f"CU_TENSOR_MAP_SWIZZLE_{SWIZZLES[surface['swizzle_bytes']]}"
    yield f"    CU_TENSOR_MAP_INTERLEAVE_NONE, {swizzle}, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,"
    yield f"    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {_FAILED}"


def _launch(launch: Launch, position: int) -> Iterator[str]:
    yield from derived_values(launch)
    cells: list[str] = []
    # Little-endian, so a 32-bit parameter reads the start of a 64-bit cell.
    for name, type_name in launch["parameters"].items():
        type_ = _CELL_TYPES.get(type_name, "uint64_t")
        cells.append(f"cell{len(cells)}")
        yield f"{type_} {cells[-1]} = ({type_}){name};"
    for surface in launch["tensor_maps"]:
        cells.append(f"cell{len(cells)}")
        yield f"CUtensorMap {cells[-1]};"
        yield from scope(_encode(cells[-1], surface))
    shared = launch["staging_bytes"]
    yield f"void *cells[] = {{{', '.join(f'&{cell}' for cell in cells)}}};"
    yield f"const void *kernel = (const void *){entry_name(launch['name'], position)};"
    yield f"const int64_t blocks = {c_term(launch['groups'])};"
    yield f"if (blocks > INT32_MAX) {_FAILED}"
    limit = "cudaFuncAttributeMaxDynamicSharedMemorySize"
    yield f"if (cudaFuncSetAttribute(kernel, {limit}, {shared})) {_FAILED}"
    shape = f"dim3((unsigned)blocks), dim3({launch['threads']})"
    yield f"if (cudaLaunchKernel(kernel, {shape}, cells, {shared}, stream)) {_FAILED}"


def _shared_bytes(interface: Interface) -> int:
    return max((launch["staging_bytes"] for launch in interface.host["launches"]), default=0)


def _entry(interface: Interface, is_hopper: bool) -> Iterator[str]:
    yield from interface.checks()
    yield "int device, major, shared_bytes;"
    yield "if (cudaGetDevice(&device) ||"
    yield "    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) ||"
    yield "    cudaDeviceGetAttribute(&shared_bytes,"
    yield "        cudaDevAttrMaxSharedMemoryPerBlockOptin, device) ||"
    yield f"    major {'!= 9' if is_hopper else '< 8'} ||"
    yield f"    shared_bytes < {_shared_bytes(interface)}) return TILEWRIGHT_WRONG_MACHINE;"
    yield from interface.workspace_places("tilewright_aligned((uintptr_t)workspace)")
    for position, launch in enumerate(interface.host["launches"]):
        yield from scope(_launch(launch, position))
    yield "return TILEWRIGHT_OK;"


def files(interface: Interface, target: CudaTarget) -> dict[str, bytes]:
    # So that one program can link several exports.
    kernels = (replace(k, name=f"{interface.name}_{k.name}") for k in interface.program.kernels)
    interface = replace(interface, program=replace(interface.program, kernels=tuple(kernels)))
    is_hopper = target.capabilities.tma is not None
    architecture = "-gencode arch=compute_90a,code=sm_90a" if is_hopper else "-arch=sm_80"
    parameters = ", ".join([*interface.parameters(), "cudaStream_t stream"])
    signature = f"int {interface.name}({parameters})"
    header = interface.header(
        [
            f"For {target.capabilities.name}. Build with nvcc {architecture} --fmad=false -w.",
            f"A block needs {_shared_bytes(interface)} bytes of shared memory.",
        ],
        ["#include <cuda_runtime_api.h>"],
        [interface.workspace_function(), f"{signature};"],
    )
    # The header is repeated, so that the source needs no file beside it.
    parts = [header, "#include <cuda.h>", target.source(interface.program)]
    parts += [_DRIVER_FUNCTION] * any(
        launch["tensor_maps"] for launch in interface.host["launches"]
    )
    parts.append(function(f'extern "C" {signature}', _entry(interface, is_hopper)))
    return {".h": header.encode(), ".cu": "\n".join([*parts, ""]).encode()}
