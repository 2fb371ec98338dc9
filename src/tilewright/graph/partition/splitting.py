"""A small matmul with a long sum leaves its parts for the norm after it to add up.

A GPU would split that sum among its processors anyway, and then need a kernel to finish it.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import reduce

from tilewright.graph.nodes import Map, Matmul, Node, Reduce, View, operand
from tilewright.graph.ops import maps, views
from tilewright.graph.remaking import remade
from tilewright.ir.types import BF16, F16, F32

_PARTS, _FEWEST_TERMS, _STEP = 4, 2048, 64
_MOST_RESULTS, _MOST_COLUMNS = 2**18, 2048  # a norm holds no longer a row in registers


class _Parts(Map):
    """They are stored unrounded."""

    only_widens = False


def _normalised(order: Sequence[Node]) -> set[Node]:
    """The nodes that reach a sum along their last axis through maps and reshapes alone."""
    found = set[Node]()
    for node in reversed(order):
        if isinstance(node, Reduce) and len(node.reduced) == 1:
            found.add(node.inputs[0])
        elif node in found and (
            isinstance(node, Map) or (isinstance(node, View) and node.is_reshape)
        ):
            found.update(x for x in node.inputs if x.shape[-1:] == node.shape[-1:])
    return found


def _in_parts(node: Matmul, a: Node, b: Node) -> Node | None:
    (rows, terms), columns = a.shape, b.shape[1]
    if not (isinstance(rows, int) and isinstance(terms, int) and isinstance(columns, int)):
        return None
    is_small = rows * columns <= _MOST_RESULTS and columns <= _MOST_COLUMNS
    if not is_small or terms < _FEWEST_TERMS or terms % (_PARTS * _STEP):
        return None
    left = views.permute(views.reshape(a, (rows, _PARTS, terms // _PARTS)), [1, 0, 2])
    right = views.reshape(b, (_PARTS, terms // _PARTS, columns))
    product = replace(node, shape=(_PARTS, rows, columns), inputs=(left, right))
    parts = _Parts(product.shape, F32, (product,), operand(0, node.type))
    each = (views.select(parts, 0, number) for number in range(_PARTS))
    return maps.mapped(lambda *x: reduce(operator.add, x), *each, type=node.type)


def with_split_sums(
    order: Sequence[Node], roots: Sequence[Node], given: Container[Node], constants: Container[Node]
) -> list[tuple[Node, Node]]:
    normalised = _normalised(order)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not (isinstance(node, Matmul) and node in normalised and node.rank == 2):
            return None
        return _in_parts(node, *inputs) if inputs[0].type in (BF16, F16) else None

    return remade(order, given, constants, rule)
