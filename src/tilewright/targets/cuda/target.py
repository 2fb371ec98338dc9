"""The CUDA target: a device's table, its source, and its executables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import DeviceError, TargetUnavailable
from tilewright.ir.kernel import Program
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.compiled import NativeTarget
from tilewright.targets.cuda.driver import (
    Compiled,
    Device,
    compile_source,
    compiler_version,
    open_device,
)
from tilewright.targets.cuda.launcher import CudaExecutable
from tilewright.targets.cuda.table import SM80, SM90
from tilewright.targets.host_program import HostProgram
from tilewright.targets.hosting import host_program_of

_HOPPER, _OLDEST = 90, 80


class CudaTarget(NativeTarget):
    """Without a device it can emit and compile, but not load. `table` replaces the usual one."""

    def __init__(
        self,
        name: str = "cuda",
        device: int | Device | None = None,
        table: Capabilities | None = None,
    ) -> None:
        self._device = open_device(device) if isinstance(device, int) else device
        named = _OLDEST if name == SM80.name else _HOPPER
        found = self._device.compute_capability if self._device else named
        # Hopper's own instructions exist on no other generation.
        if found < _OLDEST or (name == SM90.name and found != _HOPPER):
            raise TargetUnavailable(f"target {name} cannot run on this GPU, which is sm{found}")
        self._architecture = f"sm_{found}{'a' * (found == _HOPPER)}"
        self._table = table or (SM90 if found == named == _HOPPER else SM80)
        if self._device:
            rates = replace(self._table.rates, processors=self._device.processors)
            self._table = replace(self._table, rates=rates)

    @property
    def capabilities(self) -> Capabilities:
        return self._table

    @property
    def toolchain(self) -> str:
        return f"{self._architecture}, NVRTC {compiler_version()}"

    def source(self, program: Program) -> str:
        # Code from the disk cache needs no emitter.
        from tilewright.targets.cuda.emitter import emit_program

        return emit_program(program, self._table)

    def compile(self, program: Program) -> Compiled:
        return compile_source(self.source(program), self._architecture)

    def code_of(self, source: str) -> bytes:
        return compile_source(source, self._architecture).cubin

    def load_code(self, program: HostProgram, code: bytes) -> CudaExecutable:
        if self._device is None:
            raise DeviceError("a CUDA kernel needs arrays on a GPU to run")
        return CudaExecutable(program, code, self._device, self._table.overlaps_launches)

    def load(self, program: Program, extents: Sequence[tuple[int, int]] = ()) -> CudaExecutable:
        return self.load_code(host_program_of(program), self.compile(program).cubin)
