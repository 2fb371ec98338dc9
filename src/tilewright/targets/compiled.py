"""What the runtime needs of a target whose compiled code can be kept as bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias

from tilewright.ir.kernel import Program
from tilewright.targets.host_program import HostProgram

if TYPE_CHECKING:
    from tilewright.plan.capabilities import Capabilities

# A program with its sizes settled. It takes the addresses, the scalars and the stream.
Bound: TypeAlias = Callable[[Sequence[int], Sequence[float], int], None]

_REMEMBERED_SIZES = 16


class NativeExecutable(ABC):
    """An `Executable` that can do all the work that depends on the sizes ahead of a call."""

    def __init__(self) -> None:
        self._bind_once = lru_cache(_REMEMBERED_SIZES)(self.bind)

    @abstractmethod
    def bind(self, sizes: Sequence[int]) -> Bound:
        """The result keeps the code alive, and is safe from several threads at once."""

    def __call__(
        self,
        addresses: Sequence[int],
        sizes: Sequence[int] = (),
        scalars: Sequence[float] = (),
        stream: int = 0,
    ) -> None:
        self._bind_once(tuple(sizes))(addresses, scalars, stream)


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
