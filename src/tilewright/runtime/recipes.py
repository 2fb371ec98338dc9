"""Recipes: hashable descriptions of calls, which are the keys of the caches.

Building a `Problem` takes time, so a call first makes only a recipe: the function that would build
it, and that function's arguments. Equal recipes compile to the same kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tilewright.ir.expr import Expr, Var
from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.requirements import Requirements
from tilewright.problems.operations import Problem
from tilewright.runtime.machines import Machine

if TYPE_CHECKING:
    from tilewright.schedules.assembly import Assembly, Candidate

Shortlist: TypeAlias = "Callable[[list[Candidate]], Sequence[Candidate]]"
FIRST, SECOND, RESULT = range(3)  # the arguments of a product's recipe


class Stretch(NamedTuple):
    """A size that may change from call to call, such as a batch or an image's width.

    It is that of the axes `inputs`, and the axes `outputs` follow it. Each is the number of one of
    the recipe's first three arguments, and a position. `callers_axis` is of the first input.

    The inputs' size is from `stride * outputs + offset` to `stride - 1` more. If `transposed`, the
    outputs' is exactly `stride * inputs + offset`.
    """

    number: int
    inputs: tuple[tuple[int, int], ...]
    outputs: tuple[tuple[int, int], ...]
    callers_axis: int | None = None
    stride: int = 1
    offset: int = 0
    transposed: bool = False
    is_spatial: bool = False

    def moves(self, argument: int) -> bool:
        return any(own == argument for own, _ in (*self.inputs, *self.outputs))


class Varying(NamedTuple):
    """A size that some `axes` share, each an array's name and a position, and that may change from
    call to call. A kernel for all its values is chosen for one of at least `least_example`."""

    name: str
    axes: tuple[tuple[str, int], ...]
    least_example: int = 1
    most: int | None = None  # beyond which another kind of kernel is better
    grows: bool = False  # it is expected to change at every call


@dataclass(frozen=True)
class Recipe:
    """A call's problem before it is built: `make(*arguments)`.

    With `stretches`, the arguments begin with two `Factor`s and a `Result`.
    """

    make: Callable[..., Problem]
    arguments: tuple[Any, ...]
    arrays: tuple[Var, ...]  # in the order in which a call gives their addresses
    scalars: tuple[Var, ...]
    constants: frozenset[Var]  # those of the arrays and scalars that never change
    stretches: tuple[Stretch, ...] = field(default=(), compare=False)
    sizes: tuple[Var, ...] = ()  # the symbols in the arguments
    facts: tuple[Expr, ...] = ()  # about those, which plans may rely on
    varying: tuple[Varying, ...] = field(default=(), compare=False)
    settled: frozenset[Var] | None = None  # as a kernel's

    @cached_property
    def problem(self) -> Problem:
        problem = self.make(*self.arguments)
        return replace(problem, arrays=self.arrays, scalars=self.scalars, sizes=self.sizes)

    def program(self, machine: Machine, shortlist: Shortlist = list) -> Program:
        """As the schedules write it, before any pass."""
        from tilewright.schedules.select import build_program

        constant_arrays, known = self.constants.intersection(self.arrays), Requirements(self.facts)
        capabilities = machine.target.capabilities
        sought = shortlist.labels if isinstance(shortlist, Preferring) else ()
        return build_program(self.problem, capabilities, constant_arrays, known, shortlist, sought)


@dataclass(frozen=True, kw_only=True)
class SteeredMachine(Machine):
    """A machine on which `planner` replaces the cost model and the passes, as in the fuzzer."""

    planner: Callable[[Recipe], Program]
    loosens: bool = False  # whether every size that can vary is a symbol from the first call on


def loosens_all(machine: Machine) -> bool:
    return isinstance(machine, SteeredMachine) and machine.loosens


class Preferring:
    """A shortlist with a label for each contraction. Where no candidate has it, the cost model
    chooses."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels, self._pending = tuple(labels), iter(labels)

    def __call__(self, candidates: list[Candidate]) -> list[Candidate]:
        label = next(self._pending, None)
        return [*(each for each in candidates if each.label == label), *candidates]


class Noting(Preferring):
    """Also notes each candidate that was `taken`, and the kernels that it `added`."""

    def __init__(self, labels: Sequence[str] = ()) -> None:
        super().__init__(labels)
        self.taken: list[Candidate] = []
        self.added: list[list[Kernel]] = []

    def __call__(self, candidates: list[Candidate]) -> list[Candidate]:
        return [replace(x, build=partial(self._build, x)) for x in super().__call__(candidates)]

    @property
    def taken_labels(self) -> tuple[str, ...]:
        return tuple(candidate.label for candidate in self.taken)

    def _build(self, candidate: Candidate, assembly: Assembly) -> None:
        before = len(assembly.kernels)
        candidate.build(assembly)
        self.taken.append(candidate)
        self.added.append(assembly.kernels[before:])
