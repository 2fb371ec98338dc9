"""What the runtime needs of a target whose compiled code can be kept as bytes."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tilewright.ir.kernel import Program
from tilewright.targets.host_program import HostProgram, Term, pointer_names
from tilewright.targets.routines import Assembler, Resolved

if TYPE_CHECKING:
    from tilewright.plan.capabilities import Capabilities

# A host program. It takes the sizes, the addresses, the scalars and the stream. It keeps its code
# alive, and is safe from several threads at once.
Runner: TypeAlias = Callable[[Sequence[int], Sequence[int], Sequence[float], int], None]
# The same with its sizes settled.
Bound: TypeAlias = Callable[[Sequence[int], Sequence[float], int], None]


class Code(NamedTuple):
    """A program's kernels, loaded into this process or onto its device."""

    host: HostProgram
    functions: Sequence[Resolved]  # an address, a handle or a symbol for each launch
    owner: object = None  # with which they are unloaded


class Use(NamedTuple):
    """One run of some code within a host program, in terms of that program's arguments."""

    code: Code
    sizes: Mapping[str, Term]
    addresses: Sequence[tuple[int, Term]]  # for each pointer, a base's position and an offset
    scalars: Sequence[int]  # positions
    is_beside: bool = False  # it may run at the same time as the use before, and those beside that
    weights: tuple[int, int] | None = None  # which of `addresses` it reads whole, and the bytes


class Signature(NamedTuple):
    """What a call of a host program gives."""

    size_names: Sequence[str]
    scalars: int
    bases: int


class NativeExecutable:
    """An `Executable`, which is the host program that uses its code once."""

    def __init__(self, code: Code, target: NativeTarget) -> None:
        self.code, self._target = code, target

    @cached_property
    def _run(self) -> Runner:
        host = self.code.host
        signature = Signature(host["sizes"], len(host["scalars"]), len(pointer_names(host)))
        sizes = {name: name for name in host["sizes"]}
        addresses = [(base, 0) for base in range(signature.bases)]
        use = Use(self.code, sizes, addresses, range(signature.scalars))
        return self._target.link([use], signature)

    def bind(self, sizes: Sequence[int]) -> Bound:
        return partial(self._run, sizes)

    def __call__(
        self,
        addresses: Sequence[int],
        sizes: Sequence[int] = (),
        scalars: Sequence[float] = (),
        stream: int = 0,
    ) -> None:
        self._run(sizes, addresses, scalars, stream)


class NativeTarget(ABC):
    """`Target.load` in separate steps, of which the last needs no IR."""

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @property
    @abstractmethod
    def toolchain(self) -> str:
        """All that decides the code of a source text: the instruction set and the compiler."""

    @abstractmethod
    def source(self, program: Program) -> str: ...

    @abstractmethod
    def code_of(self, source: str) -> bytes:
        """Safe from several threads at once, and holds the GIL only briefly."""

    @abstractmethod
    def load_code(self, program: HostProgram, code: bytes) -> NativeExecutable: ...

    @abstractmethod
    def link(self, uses: Sequence[Use], signature: Signature) -> Runner:
        """One native call that runs them all, in order."""

    @abstractmethod
    def assemble(self, uses: Sequence[Use], signature: Signature) -> Assembler:
        """The same work as actions, for a caller that runs the routine from native code."""

    def seconds(self, launch: Callable[[int], None]) -> float:
        """The time of the work that `launch` puts on a stream, for a profile."""
        return wall_seconds(launch)


def wall_seconds(launch: Callable[[int], None]) -> float:
    start = time.perf_counter()
    launch(0)
    return time.perf_counter() - start
