"""Checking that a loop over tiles stores each element once. Its tiles and lanes run in any order.

Most views are settled by algebra: `64 * i + j` with `j < 64` determines both `i` and `j`, and
`i // 7` and `i % 7` together determine `i`. What is left is enumerated. Axes that go through a
loaded index are left to `index_checks`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.expr import FALSE, Binary, Const, Expr, Op, Product, Sum, Var, variable
from tilewright.ir.rewrite import loaded_indices, substitute
from tilewright.lang.gathers import split_gathered
from tilewright.lang.record import Window
from tilewright.tensor.tile import index_of

_MOST_POINTS = 2**24
_OPERATORS = {Op.DIV: np.floor_divide, Op.MOD: np.mod}


def _bounded(window: Window, tag: str = "") -> tuple[list[Expr], list[Var]]:
    """Its positions, over variables that know their ranges."""
    sizes = {part: int(n) for dimension in window.dimensions for part, n in dimension.parts.items()}
    counters = {part: variable(part + tag, low=0, high=n - 1) for part, n in sizes.items() if n > 1}
    bindings = {index_of(part): counters.get(part, 0) for part in sizes}
    return [substitute(x, bindings) for x in window.positions], list(counters.values())


def _determined_by(positions: Iterable[Expr]) -> set[Expr]:
    known = set(positions)

    def is_known(x: Expr) -> bool:
        return (
            x in known
            or isinstance(x, Const)
            or (bool(x.operands) and all(map(is_known, x.operands)))
        )

    while True:
        found: set[Expr] = set()
        for x in known:
            if isinstance(x, Sum):
                # The largest term is determined if the others together cannot make one step of it.
                terms = [(atom, abs(factor)) for atom, factor in x.terms if not is_known(atom)]
                if terms and terms[0][1] > sum(c * (a.high - a.low) for a, c in terms[1:]):
                    found.add(terms[0][0])
            elif isinstance(x, Binary) and x.op is Op.MOD:
                is_whole = x.left.high - x.left.low < x.right.low
                if is_whole or is_known(arith.divide(x.left, x.right)):
                    found.add(x.left)
        if found <= known:
            return known
        known |= found


def _values(x: Expr, grids: Mapping[Expr, Any]) -> Any:
    if not x.operands:
        return int(x) if isinstance(x, Const) else grids[x]
    operands = [_values(each, grids) for each in x.operands]
    if isinstance(x, Sum):
        return sum((c * each for (_, c), each in zip(x.terms, operands, strict=True)), x.constant)
    if isinstance(x, Product):
        return math.prod(operands)
    assert isinstance(x, Binary)
    return _OPERATORS[x.op](*operands)


def _enumerated(columns: Sequence[tuple[Expr, int]], window: Window) -> Any:
    """One number for each point at which every expression is from 0 up to its size."""
    counters = list({leaf for x, _ in columns for leaf in x.free if isinstance(leaf, Var)})
    shape = [counter.high + 1 for counter in counters]
    if math.prod(shape) > _MOST_POINTS:
        raise KernelError(
            f"{window} is too large and irregular to show that it is stored only once"
        )
    grids = dict(zip(counters, np.indices(shape, sparse=True), strict=True))
    places, inside = np.zeros(shape, np.int64), np.ones(shape, bool)
    for x, size in columns:
        position = _values(x, grids)  # type: ignore[arg-type]
        places, inside = places * size + position, inside & (position >= 0) & (position < size)
    return places[inside]


def check_stored_once(whole: Window) -> None:
    _, window = split_gathered(whole)
    positions, counters = _bounded(window)
    known = _determined_by(positions)
    if whole.sizes.elements == 0 or not (unknown := set(counters) - known):
        return
    axes = zip(positions, map(int, window.array.shape), strict=True)
    columns = [(x, size) for x, size in axes if not unknown.isdisjoint(x.free)]
    used = {leaf for x, _ in columns for leaf in x.free}
    columns += [(x, x.high + 1) for x in counters if x in known and x in used]
    if unknown - used or np.unique(places := _enumerated(columns, window)).size < places.size:
        raise KernelError(f"{whole} names an element more than once, so it would be stored twice")


def _never_equal(a: Expr, b: Expr) -> bool:
    steps = {abs(factor) for factor in arith.terms_of(a - b)[0].values()}
    return arith.equal(a, b) is FALSE or any(((a - b) % step).low > 0 for step in steps)


def check_apart(window: Window, earlier: Window) -> None:
    """Two different views of one array must be apart along some axis."""
    if window.positions == earlier.positions or 0 in (
        window.sizes.elements,
        earlier.sizes.elements,
    ):
        return
    axes = list(
        zip(_bounded(window)[0], _bounded(earlier, "_other")[0], window.array.shape, strict=True)
    )
    axes = [(a, b, size) for a, b, size in axes if not (loaded_indices(a) or loaded_indices(b))]
    if any(_never_equal(a, b) for a, b, _ in axes):
        return
    for a, b, size in axes:
        if not np.isin(*(_enumerated([(x, int(size))], window) for x in (a, b))).any():
            return
    raise KernelError(
        f"{window} and {earlier} could name the same element, and store it in either order"
    )
