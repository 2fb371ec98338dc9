"""The CPU as a `Target`: program to LLVM text, to an object file, to something to call."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import lru_cache

from tilewright.errors import ArgumentError
from tilewright.ir.kernel import Program
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.cpu import emitter, host, native
from tilewright.targets.cpu.arguments import Arguments
from tilewright.targets.cpu.isa import INSTRUCTION_SETS
from tilewright.targets.cpu.threads import get_num_threads, packed_team

NAMES = ("cpu", *INSTRUCTION_SETS)

_REMEMBERED_SIZES = 64
_Launch = ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # releases the GIL


class CpuExecutable:
    def __init__(self, program: Program, library: native.Library) -> None:
        arguments = Arguments(program)
        self._library = library
        self._launch = _Launch(library.address(emitter.ENTRY))
        self._pack = arguments.addresses_and_scalars.pack
        self._pack_sizes = lru_cache(_REMEMBERED_SIZES)(arguments.pack_sizes)
        self._staging_bytes = max((k.staging_bytes for k in program.kernels), default=0)

    def __call__(
        self,
        addresses: Sequence[int],
        sizes: Sequence[int] = (),
        scalars: Sequence[float] = (),
        stream: int = 0,
    ) -> None:
        packed_sizes, groups = self._pack_sizes(tuple(sizes))
        team = packed_team(groups, self._staging_bytes)
        self._launch(team + self._pack(*addresses, *scalars) + packed_sizes)


class CpuTarget:
    """`cpu` is the best instruction set of this machine. Any other compiles, but may not load."""

    def __init__(self, name: str = "cpu") -> None:
        if name not in NAMES:
            raise ArgumentError(f"there is no CPU target {name!r}; there are {', '.join(NAMES)}")
        self.isa = host.best_instruction_set() if name == "cpu" else INSTRUCTION_SETS[name]

    @property
    def capabilities(self) -> Capabilities:
        return host.capabilities(self.isa.name, get_num_threads())

    def source(self, program: Program) -> str:
        return emitter.emit(program, self.isa)

    def assembly(self, program: Program) -> str:
        return native.compile_assembly(self.source(program), self.isa)

    def compile(self, program: Program, triple: str | None = None) -> bytes:
        """An object file for this system, or for the one that LLVM's `triple` names."""
        return native.compile_object(self.source(program), self.isa, triple)

    def load_object(self, program: Program, object_code: bytes) -> CpuExecutable:
        """From what `compile` gave for this program, perhaps in another process."""
        return CpuExecutable(program, native.Library(object_code, self.isa))

    def load(self, program: Program, extents: Sequence[tuple[int, int]] = ()) -> CpuExecutable:
        native.require_runnable(self.isa)
        return self.load_object(program, self.compile(program))
