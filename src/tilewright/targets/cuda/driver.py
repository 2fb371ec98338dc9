"""The CUDA driver and NVRTC, through cuda-bindings, with their failures as `DeviceError`."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilewright.errors import DeviceError, TargetUnavailable

_OLDEST_DRIVER = 12_000
_OLDEST_DRIVER_FOR_13 = 12_080  # cuda-bindings 13 calls forms of functions that are this recent
_OLDEST_NVRTC = (12, 4)
_FOR_CUDA_12 = (
    "pip uninstall nvidia-cuda-nvrtc, and pip install 'cuda-bindings<13' 'cuda-toolkit[nvrtc]<13'"
)
_WHOSE_NVRTC = (
    "Upgrade PyTorch if it is in use, since it loads its own; "
    "otherwise pip install --upgrade 'cuda-toolkit[nvrtc]'"
)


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


def _release(number: int) -> str:
    """12040 is 12.4."""
    return f"{number // 1000}.{number % 1000 // 10}"


@cache
def cuda() -> Any:
    """The initialised driver."""
    driver = _binding("driver")
    try:
        checked(driver.cuInit(0))
        found = checked(driver.cuDriverGetVersion())
    except (RuntimeError, OSError) as error:
        raise TargetUnavailable(f"no usable NVIDIA driver: {str(error).splitlines()[0]}") from None
    if found < _OLDEST_DRIVER:
        raise TargetUnavailable(
            f"the NVIDIA driver is too old: it supports CUDA {_release(found)}, "
            f"and tilewright needs {_release(_OLDEST_DRIVER)}"
        )
    if found < _OLDEST_DRIVER_FOR_13 and driver.CUDA_VERSION >= 13_000:
        raise TargetUnavailable(
            f"the NVIDIA driver, which supports CUDA {_release(found)}, is too old for "
            f"cuda-bindings {_release(driver.CUDA_VERSION)}: update it, or {_FOR_CUDA_12}"
        )
    return driver


def check_status(status: int) -> None:
    if status:
        checked((cuda().CUresult(status),))


@cache
def entry_point(name: str, version: int = _OLDEST_DRIVER) -> int:
    """The address of a function, in the form that it had in that version, for native code."""
    status, address, _ = cuda().cuGetProcAddress(name.encode(), version, 0)
    if status or not address:
        raise DeviceError(f"the NVIDIA driver has no {name}")
    return int(address)


def call(name: str, *arguments: int, version: int = _OLDEST_DRIVER) -> None:
    """For a function that takes structures which native code has laid out."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * len(arguments))
    check_status(prototype(entry_point(name, version))(*arguments))


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """In any other mode, allocating or freeing would invalidate a capture that is under way."""
    driver = cuda()
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    usual = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(usual)


@dataclass(frozen=True)
class Device:
    """A GPU, as the driver describes it."""

    name: str
    compute_capability: int
    processors: int
    block_shared_bytes: int  # the most shared memory that one block can ask for
    processor_shared_bytes: int
    processor_registers: int  # of 32 bits
    processor_threads: int
    l2_bytes: int
    clock_ghz: float
    memory_bytes_per_second: float
    driver_version: int  # the newest CUDA that it supports: 12040 is 12.4
    context: Any


@cache
def open_device(ordinal: int) -> Device:
    """With the primary context, which the array libraries use too."""
    driver = cuda()
    handle = checked(driver.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute(code, handle)))

    transfers_per_second = 2e3 * attribute("MEMORY_CLOCK_RATE")  # in kHz, at double data rate
    return Device(
        checked(driver.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(),
        attribute("COMPUTE_CAPABILITY_MAJOR") * 10 + attribute("COMPUTE_CAPABILITY_MINOR"),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        attribute("L2_CACHE_SIZE"),
        attribute("CLOCK_RATE") / 1e6,
        transfers_per_second * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8,
        checked(driver.cuDriverGetVersion()),
        checked(driver.cuDevicePrimaryCtxRetain(handle)),
    )


@contextlib.contextmanager
def current(device: Device) -> Iterator[None]:
    checked(cuda().cuCtxPushCurrent(device.context))
    try:
        yield
    finally:
        cuda().cuCtxPopCurrent()


@cache
def _nvrtc() -> Any:
    """cuda-bindings finds it with cuda-pathfinder, which prefers one that PyTorch has loaded."""
    nvrtc = _binding("nvrtc")
    try:
        version = nvrtc.nvrtcVersion()[1:]
    except (RuntimeError, OSError):
        raise TargetUnavailable("NVRTC was not found: pip install 'tilewright[cuda]'") from None
    if version < _OLDEST_NVRTC:
        raise TargetUnavailable(
            f"NVRTC {version[0]}.{version[1]} is too old: tilewright needs "
            f"{_OLDEST_NVRTC[0]}.{_OLDEST_NVRTC[1]} or later. {_WHOSE_NVRTC}"
        )
    return nvrtc


def compiler_version() -> str:
    return ".".join(map(str, _nvrtc().nvrtcVersion()[1:]))


def require_compiler_for(device: Device) -> None:
    """Raises unless NVRTC knows the GPU, and the driver can load what it makes."""
    nvrtc = _nvrtc()
    if nvrtc.nvrtcVersion()[1] > device.driver_version // 1000:
        raise TargetUnavailable(
            f"the NVIDIA driver, which supports CUDA {_release(device.driver_version)}, is too old "
            f"for NVRTC {compiler_version()}: update it, or {_FOR_CUDA_12}"
        )
    if device.compute_capability not in checked(nvrtc.nvrtcGetSupportedArchs()):
        raise TargetUnavailable(
            f"NVRTC {compiler_version()} does not know the {device.name}, which is "
            f"sm{device.compute_capability}: it needs a later one. {_WHOSE_NVRTC}"
        )


def entry_name(kernel_name: str, position: int) -> str:
    """What a program's kernel is called in its module."""
    return f"{kernel_name}_{position}"


@dataclass(frozen=True)
class Compiled:
    """NVRTC's output. `log` is ptxas's report of registers and spills."""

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


def wait_for_default_stream(ordinal: int) -> None:
    with current(open_device(ordinal)):
        checked(cuda().cuStreamSynchronize(0))


def describe() -> list[tuple[str, str]]:
    """What was found, or why not."""
    rows = []
    try:
        rows.append(("NVRTC", compiler_version()))
        for ordinal in range(checked(cuda().cuDeviceGetCount())):
            device = open_device(ordinal)
            found = (
                f"{device.name}, sm{device.compute_capability}, {device.processors} SMs, "
                f"{device.block_shared_bytes // 1024} KiB of shared memory, "
                f"driver for CUDA {_release(device.driver_version)}"
            )
            rows.append((f"cuda:{ordinal}", found))
            require_compiler_for(device)
    except DeviceError as error:
        rows.append(("cuda", str(error)))
    return rows
