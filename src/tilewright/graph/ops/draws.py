"""Random numbers, as a map of a seed and of each element's position."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.graph.nodes import Node, Shape, position
from tilewright.graph.ops import maps, views
from tilewright.ir import arith
from tilewright.ir.expr import Expr
from tilewright.problems.arithmetic import draws


def drawn(function: Callable[[Expr], Expr], shape: Shape, seeds: Node, number: int) -> Node:
    """A function of each element's own integer below `2**draws.BITS`.

    The seed is row `number` of `seeds`, which has two int32 in each.
    """
    *sizes, _ = shape or (1,)
    row = sum(position(axis) * arith.product(sizes[axis + 1 :]) for axis in range(len(sizes)))
    column = position(len(sizes)) if shape else arith.as_index(0)

    def term(*seed: Expr) -> Expr:
        return function(draws.draw(column, draws.row_keys(arith.as_index(row), *seed)))

    words = (views.indexed(seeds, (), [number, word]) for word in (0, 1))
    return maps.mapped(term, *words, shape=shape)
