"""A compiled program, as the runtime holds it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

from tilewright.ir.kernel import Program
from tilewright.runtime.tables import COUNTS
from tilewright.targets.compiled import Bound, NativeExecutable, NativeTarget
from tilewright.targets.host_program import HostProgram, evaluate
from tilewright.targets.hosting import host_program_of

if TYPE_CHECKING:
    from tilewright.targets.base import Executable, Target

Extents: TypeAlias = Mapping[str, tuple[int, int]]  # the bytes around each pointer's address


class Stage(ABC):
    """A compiled program that can be bound to sizes and then launched.

    Preparations with the same `digest` do the same thing.
    """

    def __init__(self, host: HostProgram, digest: str) -> None:
        self.host, self.digest = host, digest

    def bind(self, sizes: Mapping[str, int], extents: Extents) -> Bound:
        """The caller holds the build lock."""
        if not self.host["launches"]:
            return lambda addresses, scalars, stream: None
        return self._bind(sizes, extents)

    @abstractmethod
    def _bind(self, sizes: Mapping[str, int], extents: Extents) -> Bound: ...


class NativeStage(Stage):
    """Machine code, which is loaded when it is first needed."""

    def __init__(self, host: HostProgram, digest: str, code: bytes, target: NativeTarget) -> None:
        super().__init__(host, digest)
        self.code, self._target = code, target

    @cached_property
    def executable(self) -> NativeExecutable:
        return self._target.load_code(self.host, self.code)

    def _bind(self, sizes: Mapping[str, int], extents: Extents) -> Bound:
        return self.executable.bind([sizes[name] for name in self.host["sizes"]])


class ProgramStage(Stage):
    """IR, for a target that loads it anew for arrays of other extents."""

    def __init__(self, program: Program, digest: str, target: Target) -> None:
        super().__init__(host_program_of(program), digest)
        self.program, self._target = program, target
        self._loaded: tuple[list[tuple[int, int]], Executable] | None = None

    def _bind(self, sizes: Mapping[str, int], extents: Extents) -> Bound:
        ranges = [extents[name] for name in self.host["arrays"]]
        ranges += [(0, evaluate(space["size_bytes"], sizes)) for space in self.host["workspaces"]]
        if self._loaded is None or self._loaded[0] != ranges:
            executable = self._target.load(self.program, ranges)
            COUNTS.compiled += len(self.program.kernels) * (self._loaded is None)
            self._loaded = ranges, executable
        executable, values = self._loaded[1], [sizes[name] for name in self.host["sizes"]]
        return lambda addresses, scalars, stream: executable(addresses, values, scalars, stream)


@dataclass(frozen=True)
class Build:
    """All that was compiled for a recipe: the `main` program, and preparations that run once.

    A preparation has one kernel, which packs constants such as weights. The preparations'
    workspaces, in order, are the last arrays of `main`.
    """

    preparations: tuple[Stage, ...]
    main: Stage

    @staticmethod
    def of(stages: Sequence[Stage]) -> Build:
        return Build(tuple(stages[:-1]), stages[-1])

    def extents(self, of_arrays: Extents) -> Extents:
        """Those of the arrays, and of the workspaces that the preparations fill."""
        filled = (space for stage in self.preparations for space in stage.host["workspaces"])
        return {**of_arrays, **{s["name"]: (0, evaluate(s["size_bytes"], {})) for s in filled}}
