"""The CUDA driver and NVRTC, through cuda-bindings, with their failures as `DeviceError`."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilewright.errors import DeviceError, TargetUnavailable


@cache
def _binding(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise TargetUnavailable(
            "NVIDIA GPUs need the extra: pip install 'tilewright[cuda]'"
        ) from None


def checked(result: tuple[Any, ...]) -> Any:
    """The last value that a call returned, if its status is success."""
    if result[0]:
        raise DeviceError(f"CUDA failed with {result[0].name}")
    return result[-1]


@cache
def cuda() -> Any:
    """The initialised driver."""
    driver = _binding("driver")
    try:
        checked(driver.cuInit(0))
    except (RuntimeError, OSError) as error:
        raise TargetUnavailable(f"no usable NVIDIA driver: {str(error).splitlines()[0]}") from None
    return driver


@dataclass(frozen=True)
class Device:
    name: str
    compute_capability: int
    processors: int
    context: Any


@cache
def open_device(ordinal: int) -> Device:
    """With the primary context, which the array libraries use too."""
    driver = cuda()
    handle = checked(driver.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute(code, handle)))

    return Device(
        checked(driver.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(),
        attribute("COMPUTE_CAPABILITY_MAJOR") * 10 + attribute("COMPUTE_CAPABILITY_MINOR"),
        attribute("MULTIPROCESSOR_COUNT"),
        checked(driver.cuDevicePrimaryCtxRetain(handle)),
    )


@cache
def _nvrtc() -> Any:
    nvrtc = _binding("nvrtc")
    try:
        nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):
        raise TargetUnavailable("NVRTC was not found: pip install 'tilewright[cuda]'") from None
    return nvrtc


def compiler_version() -> str:
    return ".".join(map(str, _nvrtc().nvrtcVersion()[1:]))


def entry_name(kernel_name: str, position: int) -> str:
    """What a program's kernel is called in its module."""
    return f"{kernel_name}_{position}"


@dataclass(frozen=True)
class Compiled:
    """`log` is ptxas's report of registers and spills."""

    cubin: bytes
    log: str
    ptx: str


def compile_source(source: str, architecture: str) -> Compiled:
    """Needs no GPU."""
    nvrtc = _nvrtc()
    # The IR says where to fuse. NVRTC's own cache would return an empty log.
    options = [f"-arch={architecture}", "--fmad=false", "--ptxas-options=-v", "-w"]
    options += ["--no-cache"] * (nvrtc.nvrtcVersion()[1:] >= (12, 9))
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"tilewright.cu", 0, [], []))
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])[0]
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise DeviceError(f"NVRTC could not compile a kernel for {architecture}:\n{report}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        ptx = bytearray(checked(nvrtc.nvrtcGetPTXSize(program)))
        checked(nvrtc.nvrtcGetPTX(program, ptx))
        return Compiled(bytes(cubin), report, ptx.rstrip(b"\0").decode())
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def describe() -> list[tuple[str, str]]:
    """What was found, or why not."""
    rows = []
    try:
        rows.append(("NVRTC", compiler_version()))
        for ordinal in range(checked(cuda().cuDeviceGetCount())):
            device = open_device(ordinal)
            found = f"{device.name}, sm{device.compute_capability}, {device.processors} SMs"
            rows.append((f"cuda:{ordinal}", found))
    except DeviceError as error:
        rows.append(("cuda", str(error)))
    return rows
