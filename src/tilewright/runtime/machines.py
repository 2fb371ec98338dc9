"""From a target's name and the arrays' device to a target. Nothing is imported until it is used."""

from __future__ import annotations

import platform
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.runtime.arrays import HOST, Device
from tilewright.targets.compiled import NativeTarget

if TYPE_CHECKING:
    from tilewright.targets.base import Target

TARGET_NAMES = (
    *("cpu", "cpu-avx2", "cpu-avx512", "cpu-amx", "cpu-neon", "cpu-neon-dot"),
    *("cuda", "cuda-sm80", "cuda-sm86", "cuda-sm89", "cuda-sm90", "cuda-sm100", "cuda-sm120"),
    *("interpreter", "xe-sim", "xe", "xe-pvc", "xe-bmg", "xe-dg2"),
)
_PACKAGES = ("tilewright", "numpy", "ml_dtypes", "llvmlite", "torch")


class Untuned(str):
    """A target's name, for calls that are to ignore the tuning file."""


@dataclass(frozen=True)
class Machine:
    """A target, with what the runtime needs to cache and tune its kernels.

    A `Target` object that the user passes may be anything, so it is never `native`, and nothing of
    it is stored.
    """

    target: Target
    key: Hashable  # equal for machines that compile a problem to the same executable
    native: NativeTarget | None = None  # the target again, if its code can be stored and tuned
    follows_tuning: bool = False

    @property
    def kind(self) -> str:
        """Machines of one kind share their tuning."""
        table = self.target.capabilities
        return f"{table.tuned_as or table.name} x {table.rates.processors}"

    @property
    def useful_alignment_bytes(self) -> int:
        """The most that any of the target's memory instructions asks of an address."""
        table = self.target.capabilities
        linear = table.linear
        return max(
            linear.slot_bytes,
            linear.block_load_alignment,
            linear.block_store_alignment,
            table.block_2d.base_alignment if table.block_2d else 0,
            table.tma.alignment if table.tma else 0,
            *table.async_copy_bytes,
        )


def check_target(target: object) -> None:
    if isinstance(target, str):
        if target not in TARGET_NAMES:
            raise ArgumentError(f"target {target!r} is not one of {', '.join(TARGET_NAMES)}")
    elif not isinstance(target, Machine | None) and not hasattr(target, "capabilities"):
        raise ArgumentTypeError(f"target must be a name such as 'cpu', not {target!r}")


def is_xe(name: str) -> bool:
    """Whether the target runs through OpenCL, which takes host arrays as well as its own."""
    return name.startswith("xe") and name != "xe-sim"


def machine_for(
    target: str | Target | Machine | None, device: Device | None, to_run: bool
) -> Machine:
    """`device` is where the arrays are. Unless `to_run`, the target need not be that device's."""
    check_target(target)
    if isinstance(target, Machine):
        return target
    if target is not None and not isinstance(target, str):
        return Machine(target, id(target))
    if isinstance(target, Untuned):
        return replace(machine_for(str(target), device, to_run), follows_tuning=False)
    place = device or HOST
    name = target or place.kind
    if place.kind == "xe" and is_xe(name):
        return _named(name, place.number)
    needed = "cuda" if name.startswith("cuda") else "cpu"
    if to_run and needed != place.kind:
        raise ArgumentError(f"target {name!r} needs {needed} arrays, but these are on {place}")
    if needed == "cuda":
        return _named(name, place.number if place.kind == "cuda" else None)
    if name.startswith("cpu"):
        from tilewright.targets.cpu.threads import get_num_threads

        return _named(name, threads=get_num_threads())
    return _named(name)


@cache
def _named(name: str, gpu: int | None = None, threads: int = 0) -> Machine:
    target = _target(name, gpu)
    native = target if isinstance(target, NativeTarget) else None
    return Machine(target, (name, gpu, threads), native, follows_tuning=native is not None)


def _target(name: str, gpu: int | None) -> Target:
    if name.startswith("cpu"):
        from tilewright.targets.cpu.target import CpuTarget

        return CpuTarget(name)
    if name.startswith("cuda"):
        from tilewright.targets.cuda.target import CudaTarget

        return CudaTarget(name, gpu)
    if is_xe(name):
        from tilewright.targets.xe.target import XeTarget

        if gpu is None:
            return XeTarget(name)
        from tilewright.runtime.frameworks.pyopencl import queue_numbered

        return XeTarget(name, queue_numbered(gpu))
    from tilewright.targets.cuda.table import SM90
    from tilewright.targets.interpreter.target import InterpreterTarget
    from tilewright.targets.xe.table import PVC

    return InterpreterTarget(SM90 if name == "interpreter" else PVC)


def describe() -> list[tuple[str, str]]:
    """The devices and versions found, as labelled rows."""
    from tilewright.targets.cpu.host import processor_name
    from tilewright.targets.cpu.threads import get_num_threads
    from tilewright.targets.cuda import driver
    from tilewright.targets.xe import devices

    return [
        *((package, _version_of(package)) for package in _PACKAGES),
        ("python", platform.python_version()),
        ("processor", processor_name()),
        ("cpu target", machine_for("cpu", HOST, to_run=False).target.capabilities.name),
        ("cpu threads", str(get_num_threads())),
        *driver.describe(),
        *devices.describe(),
    ]


def _version_of(package: str) -> str:
    import importlib.metadata  # slow to import

    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
