"""`Einsum`, as permutations, sums and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.graph.nodes import Node, position
from tilewright.graph.ops import reductions, views
from tilewright.ir import arith
from tilewright.onnx.operators.products import matmul
from tilewright.onnx.rules import Call, in_type, require, rule


def _labels(equation: str, inputs: Sequence[Node]) -> tuple[list[list[Any]], list[Any]]:
    """Of each input's axes and of the result's. Those of an ellipsis are negative numbers."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")

    def spelled(term: str, rank: int) -> list[Any]:
        head, ellipsis, tail = term.partition("...")
        require(not (head + tail) or (head + tail).isalpha(), "its equation is malformed")
        return [*head, *(range(len(head + tail) - rank, 0) if ellipsis else ()), *tail]

    own = [spelled(term, x.rank) for term, x in zip(given.split(","), inputs, strict=True)]
    require([*map(len, own)] == [x.rank for x in inputs], "its equation does not fit its inputs")
    every = [label for each in own for label in each]
    if not arrow:
        wanted = "..." + "".join(sorted(x for x in given if x.isalpha() and every.count(x) == 1))
    dots = len({label for label in every if isinstance(label, int)})
    result = spelled(wanted, dots + len(wanted.replace("...", "")))
    require(len({*result} & {*every}) == len(result), "its equation's result is malformed")
    return own, result


@rule("Einsum")
def _einsum(call: Call, *inputs: Node, equation: str) -> Node:
    """Each input in turn is multiplied into the first, as a stack of matrices."""
    terms, wanted = _labels(equation, inputs)
    seen = [
        pair
        for x, own in zip(inputs, terms, strict=True)
        for pair in zip(own, x.shape, strict=True)
    ]
    sizes = {x: call.joint_shape(*([n] for y, n in seen if y == x))[0] for x, _ in seen}

    def arranged(x: Node, own: list[Any], *groups: list[Any]) -> Node:
        """With an axis for each group of labels, and summed along the other labels."""
        kept = [label for group in groups for label in group]
        x = views.broadcast(call.stretching(x, whole := [sizes[y] for y in own]), whole)
        order = [*dict.fromkeys([*kept, *own])]
        if len(order) == len(own):
            x = views.permute(x, [*map(own.index, order)])
        else:  # a diagonal
            x = views.indexed(x, [sizes[y] for y in order], [position(order.index(y)) for y in own])
        x = in_type(reductions.reduce(x, range(len(kept), x.rank)), x.type) if order != kept else x
        return views.reshape(x, [arith.product(sizes[y] for y in group) for group in groups])

    result, own = inputs[0], terms[0]
    for number, (x, other) in enumerate(zip(inputs[1:], terms[1:], strict=True), 2):
        later = {*wanted, *(label for each in terms[number:] for label in each)}
        stack = [[y] for y in sizes if y in own and y in other and y in later]
        inner = [y for y in sizes if y in own and y in other and y not in later]
        rows = [y for y in sizes if y in own and y not in other and y in later]
        columns = [y for y in sizes if y in other and y not in own and y in later]
        left, right = (
            arranged(result, own, *stack, rows, inner),
            arranged(x, other, *stack, inner, columns),
        )
        own = [*(y for (y,) in stack), *rows, *columns]
        result = views.reshape(matmul(call, left, right), [sizes[y] for y in own])
    return arranged(result, own, *([label] for label in wanted))
