"""From a problem to executables, once for each problem and machine.

Where some arrays are constant, a kernel that only rewrites them into a workspace is split off as
a preparation. Its owner runs that once and passes the result to the rest as one more array.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from tilewright.ir.expr import Var
from tilewright.ir.kernel import Program, Workspace
from tilewright.ir.printer import format_program
from tilewright.problems.operations import Problem
from tilewright.problems.steps import views_of
from tilewright.runtime.machines import Machine
from tilewright.runtime.tables import COUNTS, remember

if TYPE_CHECKING:
    from tilewright.targets.base import Executable

MAX_BUILDS = 1024


@dataclass(frozen=True)
class Recipe:
    """A problem that has not been made yet. Unlike a problem, it compares by value."""

    make: Callable[..., Problem]
    arguments: tuple[Hashable, ...]
    arrays: tuple[Var, ...]  # in the order in which a call gives their addresses
    scalars: tuple[Var, ...]
    constants: frozenset[Var]  # those of the arrays and scalars that never change

    @cached_property
    def problem(self) -> Problem:
        return replace(self.make(*self.arguments), arrays=self.arrays, scalars=self.scalars)

    def program(self, machine: Machine) -> Program:
        """As the schedules write it, before any pass."""
        from tilewright.schedules.select import build_program

        constant_arrays = self.constants.intersection(self.arrays)
        return build_program(self.problem, machine.target.capabilities, constant_arrays)


@dataclass(frozen=True)
class Stage:
    """A lowered program, compiled when it is first needed."""

    program: Program
    machine: Machine
    extents: Mapping[Var, tuple[int, int]]

    @cached_property
    def executable(self) -> Executable:
        program = self.program
        pointers = (*program.arrays, *(workspace.pointer for workspace in program.workspaces))
        executable = self.machine.target.load(program, [self.extents[p] for p in pointers])
        COUNTS.compiled += len(program.kernels)
        return executable

    @cached_property
    def text(self) -> str:
        return format_program(self.program)


@dataclass(frozen=True)
class Build:
    """Each preparation has one kernel. Its workspaces, in order, end the arrays of `main`."""

    preparations: tuple[Stage, ...]
    main: Stage


_BUILDS: dict[Hashable, Build] = {}


def build(recipe: Recipe, machine: Machine, extents: Mapping[Var, tuple[int, int]]) -> Build:
    """The caller holds the build lock. `extents` are the bytes around each array's address."""
    key = (recipe, machine.key)
    if key in _BUILDS:
        COUNTS.hits += 1
        return _BUILDS[key]
    from tilewright.passes.pipeline import lower_program

    program = lower_program(recipe.program(machine), machine.target.capabilities)
    extents = {**extents, **{w.pointer: (0, int(w.size_bytes)) for w in program.workspaces}}
    *preparations, main = (
        Stage(part, machine, extents) for part in split_preparations(program, recipe)
    )
    return remember(_BUILDS, key, Build(tuple(preparations), main), MAX_BUILDS)


def split_preparations(program: Program, recipe: Recipe) -> list[Program]:
    """The programs that need to run only once, and last the one that runs on every call."""
    fixed = set(recipe.constants)
    writers = Counter(views_of(step)[-1].pointer for step in recipe.problem.steps)
    untouched = {w.pointer: w for w in program.workspaces if writers[w.pointer] <= 1}
    preparations: list[Program] = []
    kept: list[Workspace] = []
    remaining = []
    for kernel in program.kernels:
        written = tuple(untouched.pop(p) for p in kernel.pointers if p in untouched)
        read = tuple(p for p in kernel.pointers if all(p is not w.pointer for w in written))
        scalars = tuple(p for p in kernel.parameters if p in program.scalars)
        # One that reads nothing is clearing a workspace which a later kernel will change.
        if written and read and fixed.issuperset((*read, *scalars)):
            preparations.append(Program(read, (kernel,), (), scalars, written))
            fixed.update(workspace.pointer for workspace in written)
            kept += written
        else:
            remaining.append(kernel)
    main = replace(
        program,
        arrays=(*program.arrays, *(workspace.pointer for workspace in kept)),
        kernels=tuple(remaining),
        workspaces=tuple(workspace for workspace in program.workspaces if workspace not in kept),
    )
    return [*preparations, main]
