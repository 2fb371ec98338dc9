"""The CUDA target: a device's table, its source, and its executables."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from tilewright.errors import DeviceError, TargetUnavailable
from tilewright.ir.kernel import Program
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.compiled import NativeExecutable, NativeTarget, Runner, Signature, Use
from tilewright.targets.cuda import launcher
from tilewright.targets.cuda.driver import (
    Compiled,
    Device,
    compile_source,
    compiler_version,
    open_device,
    require_compiler_for,
)
from tilewright.targets.cuda.measuring import Gpu
from tilewright.targets.cuda.table import SM90, TABLES, for_geforce
from tilewright.targets.host_program import HostProgram
from tilewright.targets.hosting import host_program_of
from tilewright.targets.routines import Assembler

_HOPPER, _OLDEST = 90, 80
_TIMED_LAUNCHES = 16  # in a row, since two events alone are microseconds apart


def _fitted(table: Capabilities, device: Device, is_portable: bool) -> Capabilities:
    """The table with a GPU's own limits. A portable one asks for no more than it did."""
    if device.compute_capability == _HOPPER:  # whose rates were measured, for sm80's code too
        multiplies = tuple(SM90.instructions.get(i.name, i) for i in table.multiplies)
        table = replace(table, multiplies=multiplies, rates=SM90.rates)
    if "GeForce" in device.name:
        table = for_geforce(table)
    rates = replace(table.rates, processors=device.processors, far_cache_bytes=device.l2_bytes)
    if device.compute_capability != _HOPPER:
        clock_ghz = device.clock_ghz or rates.clock_ghz
        bytes_per_clock = device.memory_bytes_per_second / (clock_ghz * 1e9)
        rates = replace(
            rates,
            clock_ghz=clock_ghz,
            memory_bytes_per_clock=bytes_per_clock or rates.memory_bytes_per_clock,
            # The cost models take seven eighths of the first level to be shared memory.
            near_cache_bytes=device.processor_shared_bytes * 8 // 7,
        )
    shared_bytes = device.block_shared_bytes
    return replace(
        table,
        staging_bytes=min(shared_bytes, table.staging_bytes) if is_portable else shared_bytes,
        processor_registers=device.processor_registers // table.lanes,
        processor_subgroups=device.processor_threads // table.lanes,
        rates=rates,
    )


class CudaTarget(NativeTarget):
    """Without a device it can emit and compile, but not load. `table` replaces the usual one.

    `cuda` takes all that the device has. The code of `cuda-sm80` fits every GPU from sm80 on, and
    so with the other names but `cuda-sm90`.
    """

    def __init__(
        self,
        name: str = "cuda",
        device: int | Device | None = None,
        table: Capabilities | None = None,
    ) -> None:
        self._device = gpu = open_device(device) if isinstance(device, int) else device
        named = next((n for n, x in TABLES.items() if x.name == name), None)
        found = gpu.compute_capability if gpu else named or _HOPPER
        if gpu and found < _OLDEST:
            raise TargetUnavailable(
                f"the {gpu.name} is sm{found}, and tilewright needs sm{_OLDEST} (Ampere) or later"
            )
        # Hopper's own instructions exist on no other generation.
        if named and (found < named or named == _HOPPER != found):
            raise TargetUnavailable(f"target {name} cannot run on this GPU, which is sm{found}")
        self._architecture = f"sm_{found}{'a' * (found == _HOPPER)}"
        self.generation = named or max(n for n in TABLES if n <= found)
        self._table = table or TABLES[self.generation]
        if gpu:
            self._table = _fitted(self._table, gpu, is_portable=name != "cuda")
        if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":  # as NVIDIA's libraries read it
            exact = tuple(i for i in self._table.multiplies if not i.reduced_precision)
            self._table = replace(self._table, multiplies=exact)

    @property
    def capabilities(self) -> Capabilities:
        return self._table

    @cached_property
    def toolchain(self) -> str:
        if self._device:
            require_compiler_for(self._device)
        return f"{self._architecture}, NVRTC {compiler_version()}"

    def source(self, program: Program) -> str:
        # Code from the disk cache needs no emitter.
        from tilewright.targets.cuda.emitter import emit_program

        return emit_program(program, self._table)

    def compile(self, program: Program) -> Compiled:
        return compile_source(self.source(program), self._architecture)

    def code_of(self, source: str) -> bytes:
        return compile_source(source, self._architecture).cubin

    @property
    def _gpu(self) -> Device:
        if self._device is None:
            raise DeviceError("a CUDA kernel needs arrays on a GPU to run")
        return self._device

    def load_code(self, program: HostProgram, code: bytes) -> NativeExecutable:
        return NativeExecutable(launcher.load(program, code, self._gpu), self)

    def link(self, uses: Sequence[Use], signature: Signature) -> Runner:
        return launcher.Launcher(uses, signature, self._gpu, self._table.overlaps_launches).run

    def assemble(self, uses: Sequence[Use], signature: Signature) -> Assembler:
        return launcher.assemble(uses, signature, self._gpu, self._table.overlaps_launches)[0]

    def seconds(self, launch: Callable[[int], None]) -> float:
        def repeat(stream: int) -> None:
            for _ in range(_TIMED_LAUNCHES):
                launch(stream)

        return Gpu(self._gpu).seconds(repeat) / _TIMED_LAUNCHES

    def load(self, program: Program, extents: Sequence[tuple[int, int]] = ()) -> NativeExecutable:
        return self.load_code(host_program_of(program), self.compile(program).cubin)
