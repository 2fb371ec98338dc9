"""The CPU as a `Target`: program to LLVM text, to an object file, to something to call."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from tilewright.errors import ArgumentError
from tilewright.ir.kernel import Program
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.compiled import Code, NativeExecutable, NativeTarget, Runner, Signature, Use
from tilewright.targets.cpu import host, launcher, native
from tilewright.targets.cpu.isa import INSTRUCTION_SETS
from tilewright.targets.cpu.threads import get_num_threads
from tilewright.targets.host_program import HostProgram
from tilewright.targets.hosting import host_program_of
from tilewright.targets.routines import Assembler

NAMES = ("cpu", *INSTRUCTION_SETS)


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

    def load_code(self, program: HostProgram, code: bytes) -> NativeExecutable:
        library = native.Library(code, self.isa)
        names = [launcher.entry_name(x["name"], n) for n, x in enumerate(program["launches"])]
        return NativeExecutable(Code(program, [*map(library.address, names)], library), self)

    def link(self, uses: Sequence[Use], signature: Signature) -> Runner:
        return launcher.link(uses, signature)

    def assemble(self, uses: Sequence[Use], signature: Signature) -> Assembler:
        return launcher.assemble(uses, signature)[0]

    def load_object(self, program: Program, object_code: bytes) -> NativeExecutable:
        """From what `compile` gave for this program, perhaps in another process."""
        return self.load_code(host_program_of(program), object_code)

    def load(self, program: Program, extents: Sequence[tuple[int, int]] = ()) -> NativeExecutable:
        native.require_runnable(self.isa)
        return self.load_object(program, self.compile(program))
