"""A kernel's dimensions, and the algebra that keeps its addresses linear in them."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence

from tilewright.graph.nodes import Node, View, position
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Binary, Const, Expr, Index, Op, Var, variable
from tilewright.ir.rewrite import nodes_of, rewriter, split_linear, substitute, substituter


class Dims(dict[Var, Index]):
    """The size of each of a kernel's loop variables."""

    def __init__(self) -> None:
        super().__init__()
        self._made = 0

    def new(self, size: Index) -> Expr:
        """A dimension of one element is just 0."""
        if size == 1:
            return arith.as_index(0)
        self._made += 1
        dim = variable(f"dim{self._made}", low=0, high=arith.as_index(size).high - 1)
        self[dim] = size
        return dim

    def used_by(self, indices: Iterable[Expr]) -> tuple[Var, ...]:
        free = {leaf for index in indices for leaf in index.free}
        return tuple(dim for dim in self if dim in free)

    def elements(self, dims: Iterable[Var]) -> Index:
        return arith.product(self[dim] for dim in dims)

    def tightened(self, index: Expr) -> Expr:
        """Without divisions that sizes which vary make needless, as in `t // T` for `t < T`."""

        def rule(node: Expr) -> Expr:
            if not _is_division(node) or isinstance(node.operands[1], Const):
                return node
            x, divisor = node.operands
            if x.low < 0 or any(map(_is_division, nodes_of([x]))):
                return node
            last = substitute(x, {dim: self[dim] - 1 for dim in self.used_by([x])})
            if not all(weight > 0 for weight in arith.terms_of(x)[0].values()):
                return node
            if (divisor - last).low < 1:
                return node
            return x if isinstance(node, Binary) and node.op is Op.MOD else arith.as_index(0)

        is_fixed = all(isinstance(size, int) for size in self.values())
        return index if is_fixed else rewriter(rule)(index)

    def source_of(
        self, node: Node, indices: Sequence[Expr], stops: Container[Node] = ()
    ) -> tuple[Node, tuple[Expr, ...]]:
        """The node that plain views show, and its indices."""
        while isinstance(node, View) and node.is_plain and node not in stops:
            change = substituter({position(axis): x for axis, x in enumerate(indices)})
            indices = [recombined(self.tightened(change(x))) for x in node.indices]
            node = node.inputs[0]
        return node, tuple(indices)

    def shown_at(self, view: View, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        """Where a view that has an inverse shows this element of its input."""
        change = substituter({position(axis): x for axis, x in enumerate(indices)})
        return tuple(recombined(self.tightened(change(x))) for x in view.inverse or ())

    def strides_of(self, offset: Expr, dims: Sequence[Expr]) -> tuple[list[Index], Index] | None:
        """A stride for each of the dimensions and the offset's rest, if it is linear in them."""
        strides: list[Index] = []
        for dim in dims:
            linear = split_linear(offset, dim) if dim != 0 else (0, offset)
            if linear is None or self.used_by([step := arith.as_index(linear[0])]) or step.low < 0:
                return None
            strides.append(linear[0])
            offset = linear[1]
        return None if self.used_by([offset]) else (strides, arith.plain(offset))

    def first_steps(self, offset: Expr) -> dict[Var, int]:
        """How far an offset typically moves for each dimension's first step."""
        used = self.used_by([offset])
        origin = dict.fromkeys(used, 0)
        start = typical(substitute(offset, origin))
        return {dim: abs(typical(substitute(offset, origin | {dim: 1})) - start) for dim in used}


def _is_division(node: Expr) -> bool:
    return isinstance(node, Binary) and node.op in (Op.DIV, Op.MOD)


def divisions(roots: Iterable[Expr]) -> list[Binary]:
    return [x for x in nodes_of(roots) if isinstance(x, Binary) and _is_division(x)]


def recombined(offset: Expr) -> Expr:
    """With `x // n * n + x % n` made `x` again."""
    found = divisions([offset])
    for node in reversed(found):
        if node.op is Op.MOD:
            whole = node.left - node.left // node.right * node.right
            changed = rewriter(lambda x, old=node, new=whole: new if x is old else x)(offset)  # type: ignore[misc]
            if len(divisions([changed])) < len(found):
                return recombined(changed)
    return offset


def pitch(index: Expr, steps: Mapping[Var, int]) -> float:
    """How far an address that has these `steps` must move before the index changes."""
    if isinstance(index, Var):
        return steps.get(index) or math.inf
    if isinstance(index, Binary) and index.op is Op.DIV:
        return pitch(index.left, steps) * typical(index.right)
    return min((pitch(x, steps) for x in index.operands), default=math.inf)


def order_following(indices: Sequence[Expr], steps: Mapping[Var, int]) -> list[int]:
    """The axes from outermost to innermost, for a tensor that is to move as that address does."""
    return sorted(range(len(indices)), key=lambda axis: -pitch(indices[axis], steps))
