"""The machine that this process runs on. What its system does not tell takes a typical value."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

from tilewright.errors import DeviceError
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.cpu.isa import ARM, INSTRUCTION_SETS, X86, InstructionSet

PROCESSORS = Path("/sys/devices/system/cpu")
_MEMORY_BYTES_PER_CLOCK_PER_CORE = 4.0
_CORES_THAT_SATURATE_MEMORY = 12


def read_setting(path: Path) -> str:
    """The text of a file in /proc or /sys, or nothing if this system lacks it."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _cpuinfo(field: str) -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            name, _, value = line.partition(":")
            if name.strip() == field:
                return value.strip()
    return ""


def _sysctl(name: str) -> bytes:
    """A fact about a Mac; empty elsewhere."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = platform.system() != "Darwin" or ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else value.raw[: size.value]


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": X86, "arm64": ARM}.get(machine, machine)


@cache
def features() -> frozenset[str]:
    """Those that both the processor and the operating system support, by LLVM's names."""
    from llvmlite import binding  # slow to import, and GPU users never need it

    try:
        found = {name for name, on in binding.get_host_cpu_features().items() if on}
    except RuntimeError:
        found = set()
    if any(_sysctl("hw.optional.arm.FEAT_DotProd")):  # LLVM does not ask a Mac
        found.add("dotprod")
    if "amx-tile" in found and not _may_use_tiles():
        found.remove("amx-tile")
    return frozenset(found)


def _may_use_tiles() -> bool:
    """Linux kills a process that uses AMX without asking. The answer holds for all its threads."""
    if sys.platform != "linux":
        return sys.platform == "win32"
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def why_cannot_run(isa: InstructionSet) -> str:
    """Empty if this machine can run the instruction set."""
    if isa.architecture != architecture():
        return f"it needs an {isa.architecture} processor, and this one is {architecture()}"
    missing = sorted((isa.required | isa.extensions) - features())
    return f"this processor lacks {', '.join(missing)}" if missing else ""


def best_instruction_set() -> InstructionSet:
    for isa in INSTRUCTION_SETS.values():
        if not why_cannot_run(isa):
            return isa
    raise DeviceError(f"the CPU target needs {X86} or {ARM}, but this is {architecture()}")


@cache
def processor_name() -> str:
    brand = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    return _cpuinfo("model name") or brand or platform.processor() or architecture()


@cache
def cache_bytes(level: int) -> int | None:
    """The size of the first core's data cache of level 1 or 2."""
    for folder in sorted(PROCESSORS.glob("cpu0/cache/index*")):
        size = read_setting(folder / "size").removesuffix("K")
        holds_data = read_setting(folder / "type") != "Instruction"
        if holds_data and size.isdigit() and read_setting(folder / "level") == str(level):
            return int(size) * 1024
    size_bytes = _sysctl("hw.l1dcachesize" if level == 1 else "hw.l2cachesize")
    return int.from_bytes(size_bytes, sys.byteorder) or None


@cache
def _clock_ghz() -> float | None:
    """The top speed if it is known: the present one would change plans from run to run."""
    kilohertz = read_setting(PROCESSORS / "cpu0/cpufreq/cpuinfo_max_freq")
    return int(kilohertz) / 1e6 if kilohertz.isdigit() else None


@lru_cache(maxsize=32)
def capabilities(name: str, threads: int) -> Capabilities:
    """The table of that name, with this machine's rates."""
    table = INSTRUCTION_SETS[name].table
    typical = table.rates
    streaming_cores = min(threads, _CORES_THAT_SATURATE_MEMORY)
    rates = replace(
        typical,
        processors=threads,
        clock_ghz=_clock_ghz() or typical.clock_ghz,
        memory_bytes_per_clock=_MEMORY_BYTES_PER_CLOCK_PER_CORE * streaming_cores,
        near_cache_bytes=cache_bytes(1) or typical.near_cache_bytes,
        far_cache_bytes=cache_bytes(2) or typical.far_cache_bytes,
    )
    return replace(table, rates=rates)
