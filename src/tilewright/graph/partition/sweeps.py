"""From a walk's terms to the `Rows` of one kernel, over as few dimensions as will do."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tilewright.graph.indices import divisions, recombined
from tilewright.graph.partition.terms import Load, Sum, Walk
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import TRUE, Expr, Index, LoadedIndex, Var
from tilewright.ir.rewrite import rewriter, split_linear, substituter, without_round_trips
from tilewright.problems.operations import Problem
from tilewright.problems.rows import Bundle, Elements, Rows, Sweep
from tilewright.tensor.loaded import clamped
from tilewright.tensor.tile import index_of

_SHORTEST_RUN = 8  # a dimension that lanes lie along is not cut into shorter ones


def rows(step: Rows | Bundle) -> Problem:
    return Problem((step,), ())


class Sweeps:
    """`stores` are places, as loads name them, and their terms. The first is the kernel's own.

    If it `is_ordered`, the store is made for every turn of the dimensions that are not outer.
    """

    def __init__(
        self, walk: Walk, stores: Sequence[tuple[Load, Expr]], is_ordered: bool = False
    ) -> None:
        self._walk, self._dims, self._stores = walk, walk.dims, list(stores)
        self._sums = dict(walk.sums)
        read = {leaf for term in self._terms for leaf in term.free}
        self._loads = {value: load for load, value in walk.loads.items() if value in read}
        self._outer = list(self._dims if walk.outer is None else walk.outer)
        self._loops = [self._inner(self._dims.used_by([x.offset])) for x, _ in self._stores]
        self._is_ordered = is_ordered
        if is_ordered:
            self._loops = [self._inner([*self._dims])]

    @property
    def _terms(self) -> list[Expr]:
        return [*(term for _, term in self._stores), *(x.term for x in self._sums.values())]

    @property
    def _places(self) -> list[Load]:
        return [*(place for place, _ in self._stores), *self._loads.values()]

    def _inner(self, dims: Sequence[Var]) -> tuple[Var, ...]:
        return tuple(dim for dim in dims if dim not in self._outer)

    def _replace(self, old: dict[Var, Index], successors: dict[Var, tuple[Var, ...]]) -> None:
        """Substitutes for some dimensions, whose `successors` take their places in the loops."""
        substituted = substituter(old)

        def change(x: Expr) -> Expr:
            return self._dims.tightened(substituted(x))

        def placed(x: Load) -> Load:
            bounds = ((change(value), bound) for value, bound in x.bounds)
            needed = tuple(each for each in bounds if arith.within(*each) is not TRUE)
            return x._replace(offset=recombined(change(x.offset)), bounds=needed)

        def followed(dims: Sequence[Var]) -> tuple[Var, ...]:
            return tuple(new for dim in dims for new in successors.get(dim, (dim,)))

        self._loads = {value: placed(x) for value, x in self._loads.items()}
        self._stores = [(placed(x), change(term)) for x, term in self._stores]
        self._sums = {
            value: Sum(followed(x.dims), change(x.term), x.combine)
            for value, x in self._sums.items()
        }
        self._outer, self._loops = list(followed(self._outer)), [*map(followed, self._loops)]
        for dim in successors:
            del self._dims[dim]

    def _steps(self) -> dict[Var, int]:
        """Those of the largest tensors, the kernel's own result first."""

        def size(place: Load) -> int:
            return typical(self._dims.elements(self._dims.used_by([place.offset])))

        steps: dict[Var, int] = {}
        for place in sorted(self._places, key=lambda place: -size(place)):
            steps = self._dims.first_steps(place.offset) | steps
        return steps

    def _split_one(self) -> bool:
        """Makes `d // n` and `d % n` dimensions of their own."""
        for x in divisions(place.offset for place in self._places):
            dim, part = x.left, arith.plain(x.right)
            if not isinstance(dim, Var) or dim not in self._dims or self._dims.used_by([x.right]):
                continue
            is_short = typical(part) < _SHORTEST_RUN and self._steps().get(dim) == 1
            if self._dims[dim] % part == 0 and not is_short:
                outer = self._dims.new(arith.plain(self._dims[dim] // part))
                inner = self._dims.new(part)
                self._replace(
                    {dim: outer * part + inner}, {dim: self._dims.used_by([outer, inner])}
                )
                return True
        return False

    def _continues(self, outer: Var, inner: Var) -> bool:
        loops = [self._outer, *self._loops, *(x.dims for x in self._sums.values())]
        others = [*self._terms, *(value for x in self._places for value, _ in x.bounds)]
        if any((outer in dims) != (inner in dims) for dims in loops):
            return False
        if {outer, inner} & {*self._dims.used_by(others)}:
            return False
        for place in self._places:
            far, near = (split_linear(place.offset, dim) for dim in (outer, inner))
            if not (far and near and far[0] == arith.plain(near[0] * self._dims[inner])):
                return False
        return True

    def _ordered(self) -> list[Var]:
        steps = self._steps()
        return sorted(self._dims, key=lambda dim: -(steps.get(dim) or float("inf")))

    def _merge_one(self) -> bool:
        for outer, inner in itertools.combinations(self._ordered(), 2):
            if self._continues(outer, inner):
                (both,) = self._dims.used_by([self._dims.new(self._dims.elements((outer, inner)))])
                self._replace({outer: 0, inner: both}, {outer: (), inner: (both,)})
                return True
        return False

    def _levels(self) -> Iterator[tuple[int, tuple[Var, ...], Var | int]]:
        """Each sum and store, with how many sweeps must come before its own, and its loops."""
        levels: dict[object, int] = {}
        for value, x in self._sums.items():
            levels[value] = max((levels.get(leaf, -1) for leaf in x.term.free), default=-1) + 1
            yield levels[value], x.dims, value
        for number, (_, term) in enumerate(self._stores):
            level = max((levels.get(leaf, -1) for leaf in term.free), default=-1) + 1
            yield level, self._loops[number], number

    def _confined(self, x: Expr) -> Expr:
        """An index is loaded with no mask, even where a tile overhangs its dimensions."""
        if not isinstance(x, LoadedIndex):
            return x
        buffer = next(each.buffer for each in self._walk.arrays.given if each.pointer is x.pointer)
        offset = clamped(x.offset_bytes, 0, buffer.size_bytes - x.element.bytes)
        return values.loaded_index(x.pointer, offset, x.element)

    def rows(self) -> Rows:
        while self._split_one():
            pass
        while self._merge_one():
            pass
        names = {dim: f"d{number}" for number, dim in enumerate(self._ordered())}
        renamed = substituter({dim: index_of(name) for dim, name in names.items()})
        confined = rewriter(self._confined)

        def named(x: Expr) -> Expr:
            return confined(renamed(x))

        def elements(x: Load) -> Elements:
            bounds = tuple((named(value), bound) for value, bound in x.bounds)
            return Elements(self._walk.pointer(x.buffer), x.type, named(x.offset), bounds)

        loads = tuple((value, elements(x)) for value, x in self._loads.items())
        grouped = defaultdict[tuple[int, tuple[str, ...]], list[Var | int]](list)
        for level, dims, item in self._levels():
            grouped[level, tuple(name for dim, name in names.items() if dim in dims)].append(item)
        sweeps = []
        for (_, loops), items in sorted(grouped.items(), key=lambda pair: pair[0]):
            sums = ((x, self._sums[x]) for x in items if isinstance(x, Var))
            stores = (self._stores[x] for x in items if isinstance(x, int))
            sweeps.append(
                Sweep(
                    loops,
                    tuple((x, without_round_trips(named(s.term)), s.combine) for x, s in sums),
                    tuple((elements(place), named(term)) for place, term in stores),
                )
            )
        sizes = tuple((name, self._dims[dim]) for dim, name in names.items())
        return Rows(sizes, loads, tuple(sweeps), self._is_ordered)
