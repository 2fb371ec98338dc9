"""The OpenCL devices that can run Xe kernels. Only this module imports pyopencl.

An Intel GPU with matrix units runs them as they are. A CPU runtime runs the same source after
`stand_ins.h`, which checks results and says nothing of speed.
"""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from tilewright.errors import DeviceError
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.xe.emitter import GPU_OPTIONS, LANGUAGE_OPTIONS
from tilewright.targets.xe.table import BMG, DG2, PVC

STAND_INS = Path(__file__).with_name("stand_ins.h")
_HOW_TO_INSTALL = (
    "For an Intel Arc or Data Center GPU, install Intel's compute runtime (intel-opencl-icd). "
    "To emulate one on the CPU, install Intel's CPU runtime (intel-opencl-rt); "
    "or use target='xe-sim', which needs nothing."
)
_MATRIX_EXTENSION = "cl_intel_subgroup_matrix_multiply_accumulate"
_2D_EXTENSION = "cl_intel_subgroup_2d_block_io"
_POCL = "Portable Computing Language"
_UNITS_PER_CORE = {PVC.name: 8, BMG.name: 8, DG2.name: 16}


def opencl() -> Any:
    try:
        import pyopencl
    except ImportError:
        raise DeviceError(
            f"running on Xe needs pyopencl: pip install 'tilewright[xe]'. {_HOW_TO_INSTALL}"
        ) from None
    return pyopencl


def _has(device: Any, extension: str) -> bool:
    return extension in device.extensions.split()


def is_emulated(device: Any) -> bool:
    return bool(device.type & opencl().device_type.CPU)


def unfitness(device: Any) -> str | None:
    """Why the device cannot run Xe kernels, if it cannot."""
    if device.platform.name == _POCL:
        return "PoCL gives wrong results for some kernels with subgroups"
    needed = ["cl_intel_subgroups", "cl_intel_required_subgroup_size"]
    if not is_emulated(device):
        needed.append(_MATRIX_EXTENSION)
        if DG2.lanes not in getattr(device, "sub_group_sizes_intel", ()):
            needed.append(_2D_EXTENSION)
    return next((f"it lacks {name}" for name in needed if not _has(device, name)), None)


def table_for(device: Any) -> Capabilities:
    """A CPU runtime emulates the Data Center GPU."""
    has_float64 = _has(device, "cl_khr_fp64")
    if is_emulated(device):
        return replace(PVC, has_float64=has_float64)
    table = DG2 if not _has(device, _2D_EXTENSION) else PVC if "Max" in device.name else BMG
    cores = max(1, device.max_compute_units // _UNITS_PER_CORE[table.name])
    return replace(table, rates=replace(table.rates, processors=cores), has_float64=has_float64)


def all_devices() -> list[Any]:
    """GPUs first, and the largest of them first."""
    cl = opencl()
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # how the ICD loader says that no runtime is installed
        return []
    found = [device for platform in platforms for device in platform.get_devices()]
    return sorted(found, key=lambda device: (is_emulated(device), -device.max_compute_units))


def default_queue() -> Any:
    """On the best device found, for calls whose arrays are on the host."""
    return _default_context_and_queue()[1]


@cache
def _default_context_and_queue() -> tuple[Any, Any]:
    """On Intel's CPU runtime a queue does not keep its context alive."""
    devices, cl = all_devices(), opencl()
    for device in devices:
        if unfitness(device) is None:
            context = cl.Context([device])
            return context, cl.CommandQueue(context)
    reasons = "".join(f" {device.name} will not do: {unfitness(device)}." for device in devices)
    raise DeviceError(f"no OpenCL device can run Xe kernels.{reasons} {_HOW_TO_INSTALL}")


def build(source: str, queue: Any) -> Any:
    cl, options = opencl(), list(GPU_OPTIONS)
    if is_emulated(queue.device):
        source, options = STAND_INS.read_text(encoding="utf-8") + source, list(LANGUAGE_OPTIONS)
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return cl.Program(queue.context, source).build(options, [queue.device], False)
    except cl.Error as error:
        raise DeviceError(f"{queue.device.name} cannot build the kernel: {error}") from None


def label_of(device: Any) -> str:
    return str(device.name).strip() + (", emulating Xe" if is_emulated(device) else "")


def describe() -> list[tuple[str, str]]:
    try:
        devices = all_devices()
    except DeviceError:
        return [("xe device", "none: pip install 'tilewright[xe]' to look for one")]
    rows = []
    for device in devices:
        reason = unfitness(device)
        use = f"unusable: {reason}" if reason else table_for(device).name
        rows.append(("xe device", f"{label_of(device)}, driver {device.driver_version} ({use})"))
    return rows or [("xe device", "none: no OpenCL runtime is installed")]
