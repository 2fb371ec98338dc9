"""Attention, and finding it where a model has written two matmuls and a softmax."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from tilewright.graph.indices import Dims, divisions
from tilewright.graph.nodes import (
    BACKWARD_INPUTS,
    Attention,
    AttentionGradient,
    Map,
    Matmul,
    Node,
    Part,
    Shape,
    Softmax,
    View,
    computed,
    operand,
)
from tilewright.graph.ops import reductions, views
from tilewright.graph.ops.bands import band_in
from tilewright.graph.ops.maps import mapped
from tilewright.ir import values
from tilewright.ir.expr import Binary, Cast, Const, Expr, Op, Select
from tilewright.ir.rewrite import rewriter, substitute
from tilewright.ir.types import Kind
from tilewright.problems.scores import MAX_HEAD_SIZE, Band

_MOST_STEPS = 8  # between the first matmul and the softmax


def _sharing(x: Node) -> int:
    """How many heads in a row show the same one."""
    dims = Dims()
    axes = [*map(dims.new, x.shape)]
    head, indices = axes[-3], dims.source_of(x, axes)[1]
    for found in divisions(indices):
        if found.left is head and found.op is Op.DIV and isinstance(found.right, Const):
            without = rewriter(lambda node, old=found: old.right if node is old else node)  # type: ignore[misc]
            if x.shape[-3] % found.right == 0 and all(head not in without(i).free for i in indices):
                return int(found.right)
    is_unused = not any(head in index.free for index in indices)
    return int(x.shape[-3]) if is_unused else 1


def _compact(x: Node) -> Node:
    """With one element along each axis in which it only repeats."""
    dims = Dims()
    axes = [*map(dims.new, x.shape)]
    used = dims.used_by(dims.source_of(x, axes)[1])
    for axis in (axis for axis, dim in enumerate(axes) if dim not in used):
        x = views.narrow(x, axis, 0, 1)
    return x


def _with_band(
    q: Node, k: Node, others: Mapping[str, Node], options: dict[str, Any]
) -> tuple[dict[str, Node], dict[str, Any]]:
    """The masks and the options, with any band that was among the masks."""
    masks = {name: _compact(x) for name, x in others.items()}
    seen = masks.get("seen") if options["band"] == Band() else None
    if not (seen and (found := band_in(seen, q.shape[-2], k.shape[-2]))):
        return masks, options
    band, rest = found
    del masks["seen"]
    if rest:
        masks["seen"] = reduce(partial(mapped, operator.and_), map(_compact, rest))
    return masks, options | {"band": band}


def attend(
    q: Node,
    k: Node,
    v: Node,
    others: Mapping[str, Node],
    **options: Any,
) -> Attention:
    """It takes what an `Attention` has. Key heads that were repeated are read once."""
    if (sharing := math.gcd(_sharing(k), _sharing(v))) > 1:
        k, v = (views.narrow(x, x.rank - 3, 0, x.shape[-3] // sharing, sharing) for x in (k, v))
    others, options = _with_band(q, k, others, options)
    shape, inputs = (*q.shape[:-1], v.shape[-1]), (q, k, v, *others.values())
    return Attention(shape, v.type, inputs, others=(*others,), **options)


def log_sums(node: Attention) -> Node:
    return Part(node.shape[:-1], computed(node.type), (node,), 1)


def gradients(
    q: Node, k: Node, v: Node, others: Mapping[str, Node], given: Sequence[Node], **options: Any
) -> list[Node]:
    """Those of q, k and v. `given` are the result's gradient, the result and its `log_sums`."""
    others, options = _with_band(q, k, others, options)
    inputs, names = (q, k, v, *others.values(), *given), (*others, *BACKWARD_INPUTS)
    of_q = AttentionGradient(q.shape, q.type, inputs, others=names, **options)
    return [of_q, Part(k.shape, k.type, (of_q,), 1), Part(v.shape, v.type, (of_q,), 2)]


def weights_of(scores: Node, hides_rows: bool) -> Node:
    """A softmax along the last axis, which `recognised` will know."""
    end = reductions.softmax(scores, scores.rank - 1, hides_rows)
    assert isinstance(end, Map)
    return Softmax(end.shape, end.type, end.inputs, end.term, scores, hides_rows)


def _constant(x: Node) -> Expr | None:
    while isinstance(x, View) and x.is_plain:
        x = x.inputs[0]
    term = _bare(x) if isinstance(x, Map) and len(x.inputs) < 2 else None
    return term if isinstance(term, Const) else None


def _bare(x: Map) -> Expr:
    """Its term with its constant inputs put in, and without roundings."""

    def unrounded(node: Expr) -> Expr:
        inner = node.operand if isinstance(node, Cast) else node
        inner = inner.operand if isinstance(inner, Cast) else inner
        return inner if inner.type is node.type and node.type.kind is Kind.FLOAT else node

    found = {operand(n, each.type): _constant(each) for n, each in enumerate(x.inputs)}
    constants = {leaf: value for leaf, value in found.items() if value is not None}
    return rewriter(unrounded)(substitute(x.term, constants))


def _behind(x: Node) -> Node:
    """What reshapes that keep the matrices whole, and conversions, were made of."""
    while True:
        source = x.inputs[0] if x.inputs else x
        if (isinstance(x, View) and x.shape[-2:] == source.shape[-2:] and x.is_reshape) or (
            type(x) is Map and x.inputs and _bare(x) is operand(0, source.type)
        ):
            x = source
        else:
            return x


def _factor(term: Expr, value: Expr) -> float | None:
    match term:
        case Binary(Op.MUL, x, Const(number)) | Binary(Op.MUL, Const(number), x) if x is value:
            return number
        case Binary(Op.DIV, x, Const(number)) if x is value and number:
            return 1 / number
    return None


def _unscaled(x: Node) -> tuple[Node, float]:
    """Without a constant factor, which is returned too."""
    if isinstance(x, View) and x.is_plain:
        source, factor = _unscaled(x.inputs[0])
        return (x if factor == 1 else replace(x, inputs=(source,))), factor
    if type(x) is Map and x.inputs and x.inputs[0].type is x.type:
        found = _factor(_bare(x), operand(0, x.type))
        if found and 0 < found < math.inf:
            return x.inputs[0], found
    return x, 1


@dataclass(frozen=True)
class _Scores:
    """`scale * product + sum(biases)`, but `fill` where it is not `kept`."""

    product: Matmul
    frame: Shape  # the one with the most axes that it has been seen in
    scale: float = 1
    biases: tuple[Node, ...] = ()
    kept: Node | None = None
    fill: float = 0
    later_biases: tuple[Node, ...] = ()  # which are added to the fill too

    def after(self, x: Map, value: Expr) -> _Scores | None:
        """With a map of its `value`."""
        term, own = _bare(x), replace(self, frame=max(self.frame, x.shape, key=len))
        inputs = {operand(number, each.type): each for number, each in enumerate(x.inputs)}
        if factor := _factor(term, value):
            is_plain = not (self.biases or self.kept) and math.isfinite(factor)
            return replace(own, scale=self.scale * factor) if is_plain else None
        match term:
            case Binary(Op.ADD, a, b) if (
                value in (a, b)
                and (other := b if a is value else a) in inputs
                and other is not value
            ):
                if self.kept:
                    return replace(own, later_biases=(*self.later_biases, inputs[other]))  # type: ignore[index]
                return replace(own, biases=(*self.biases, inputs[other]))  # type: ignore[index]
            case Select(test, a, Const(fill)) if a is value and test in inputs and not self.kept:
                return replace(own, kept=inputs[test], fill=fill)  # type: ignore[index]
            case Select(test, Const(fill), b) if b is value and test in inputs and not self.kept:
                hidden = inputs[test]  # type: ignore[index]
                kept = mapped(lambda each: ~each, _compact(hidden))
                return replace(own, kept=views.broadcast(kept, hidden.shape), fill=fill)
        return None

    def masks(self, frame: Shape) -> dict[str, Node]:
        def small(x: Node) -> Node:
            return _compact(views.reshape(x, frame))

        def total(terms: list[Node]) -> Node:
            return reduce(lambda a, b: mapped(lambda x, y: x + y, a, b), terms)

        terms, masks = [*map(small, self.biases)], {}
        if self.kept and self.fill == -math.inf:
            masks["seen"] = small(self.kept)
        elif self.kept:
            masks["kept"] = kept = small(self.kept)
            zero = values.constant(0, operand(0, self.product.type).type)
            before = total(terms) if terms else mapped(lambda: zero, shape=())
            terms = [mapped(lambda test, x: values.select(test, x, self.fill), kept, before)]
        terms += map(small, self.later_biases)
        return masks | ({"bias": total(terms)} if terms else {})


def _scores(x: Node, steps: int = _MOST_STEPS) -> _Scores | None:
    source = _behind(x)
    if isinstance(source, Matmul):
        return _Scores(source, max(source.shape, x.shape, key=len))
    if type(source) is not Map or not steps or source.reads_positions:
        return None
    for number, each in enumerate(source.inputs):
        found = _scores(each, steps - 1) if each.type.kind is Kind.FLOAT else None
        if found and (grown := found.after(source, operand(number, each.type))):
            return grown
    return None


def recognised(product: Matmul) -> Node | None:
    """The product as attention, if its first input is a softmax of another product."""
    weights, v = _behind(product.inputs[0]), product.inputs[1]
    if not isinstance(weights, Softmax) or not (scores := _scores(weights.scores)):
        return None
    (q, of_q), (k, of_k) = map(_unscaled, scores.product.inputs)
    widths = q.shape[-1], v.shape[-1]
    if q.type is not v.type or not all(isinstance(n, int) and n <= MAX_HEAD_SIZE for n in widths):
        return None
    frame = max(scores.frame, weights.shape, key=len)
    if len(frame) < 3 or not isinstance(frame[-3], int):
        frame = (*frame[:-2], 1, *frame[-2:])
    k = views.permute(k, [*range(k.rank - 2), -1, -2])
    q, k, v = (views.reshape(x, (*frame[:-2], *x.shape[-2:])) for x in (q, k, v))
    result = attend(
        q,
        k,
        v,
        scores.masks(frame),
        reduced_precision=product.reduced_precision,
        band=Band(),
        scale=scores.scale * of_q * of_k,
        hides_rows=weights.hides_rows,
    )
    return views.reshape(result, product.shape)
