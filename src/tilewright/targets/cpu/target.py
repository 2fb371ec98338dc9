"""The CPU as a `Target`: program to LLVM text, to an object file, to something to call."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Sequence

from tilewright.errors import ArgumentError
from tilewright.ir.kernel import Program
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.compiled import Bound, NativeExecutable, NativeTarget
from tilewright.targets.cpu import host, native
from tilewright.targets.cpu.arguments import ENTRY, pack_sizes
from tilewright.targets.cpu.isa import INSTRUCTION_SETS
from tilewright.targets.cpu.threads import get_num_threads, packed_team
from tilewright.targets.host_program import HostProgram, pointer_names
from tilewright.targets.hosting import host_program_of

NAMES = ("cpu", *INSTRUCTION_SETS)

_Launch = ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # releases the GIL


class CpuExecutable(NativeExecutable):
    def __init__(self, program: HostProgram, library: native.Library) -> None:
        super().__init__()
        self._program, self._library = program, library
        self._launch = _Launch(library.address(ENTRY))

    def bind(self, sizes: Sequence[int]) -> Bound:
        program = self._program
        pack = struct.Struct(f"{len(pointer_names(program))}Q{len(program['scalars'])}d").pack
        packed_sizes, groups = pack_sizes(program, sizes)
        staging_bytes = max((launch["staging_bytes"] for launch in program["launches"]), default=0)

        def run(addresses: Sequence[int], scalars: Sequence[float], stream: int) -> None:
            team = packed_team(groups, staging_bytes)
            self._launch(team + pack(*addresses, *scalars) + packed_sizes)

        return run


class CpuTarget(NativeTarget):
    """`cpu` is the best instruction set of this machine. Any other compiles, but may not load."""

    def __init__(self, name: str = "cpu") -> None:
        if name not in NAMES:
            raise ArgumentError(f"there is no CPU target {name!r}; there are {', '.join(NAMES)}")
        self.isa = host.best_instruction_set() if name == "cpu" else INSTRUCTION_SETS[name]

    @property
    def capabilities(self) -> Capabilities:
        return host.capabilities(self.isa.name, get_num_threads())

    @property
    def toolchain(self) -> str:
        import llvmlite

        return f"{self.isa.name} on {sys.platform}, llvmlite {llvmlite.__version__}"

    def source(self, program: Program) -> str:
        from tilewright.targets.cpu import emitter  # code from the disk cache needs none

        return emitter.emit(program, self.isa)

    def assembly(self, program: Program) -> str:
        return native.compile_assembly(self.source(program), self.isa)

    def compile(self, program: Program, triple: str | None = None) -> bytes:
        """An object file for this system, or for the one that LLVM's `triple` names."""
        return native.compile_object(self.source(program), self.isa, triple)

    def code_of(self, source: str) -> bytes:
        return native.compile_object(source, self.isa)

    def load_code(self, program: HostProgram, code: bytes) -> CpuExecutable:
        return CpuExecutable(program, native.Library(code, self.isa))

    def load_object(self, program: Program, object_code: bytes) -> CpuExecutable:
        """From what `compile` gave for this program, perhaps in another process."""
        return self.load_code(host_program_of(program), object_code)

    def load(self, program: Program, extents: Sequence[tuple[int, int]] = ()) -> CpuExecutable:
        native.require_runnable(self.isa)
        return self.load_object(program, self.compile(program))
