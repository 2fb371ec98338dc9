"""ATen's operators that store or add at indices: cache updates, and the gradients of lookups."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.graph.nodes import Node, Shape, computed, position, positions
from tilewright.graph.ops import maps, scatters, views
from tilewright.graph.ops.lookups import Lookup, advanced
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr
from tilewright.ir.types import BOOL, S64, Kind
from tilewright.problems.arithmetic.numbers import convert
from tilewright.torch.aten.pointwise import scalar, where
from tilewright.torch.aten.rules import Call, axis_of, rule
from tilewright.torch.aten.sizes import Unsupported
from tilewright.torch.aten.upsampling import as_repeats
from tilewright.torch.aten.views import checked

# A scatter goes through its indices one at a time. For more, PyTorch's sort or atomics are quicker.
_MOST_TURNS = 2**16


def _scattered(
    call: Call,
    x: Node,
    source: Node,
    indices: Sequence[Lookup],
    adds: bool,
    wraps: bool = False,
    checks: bool = True,
) -> Node:
    if adds and x.type.kind is not Kind.FLOAT and x.type is not computed(x.type):
        raise Unsupported("it sums in narrow integers")
    if adds and x.type is BOOL:
        raise Unsupported("it sums in bools")
    own = checked(call, x, indices, source.shape, wraps, checks)
    source = source if source.type is x.type else maps.cast(source, x.type)
    if adds:
        x, source = (maps.retyped(each, computed(x.type)) for each in (x, source))
        if scatters.has_few_rows(x, source, own) and isinstance(own[0], Node):
            return scatters.by_comparing(x, source, own[0], wraps)
        plain = [*map(as_repeats, own, x.shape)]
        turns = (n for n, at in zip(source.shape, plain, strict=False) if isinstance(at, Node))
        is_short = all(typical(n) <= _MOST_TURNS for n in turns)
        if is_short and scatters.is_separable(x, source, plain):
            return scatters.by_axes(x, source, plain, wraps)
    shared = [source.shape[axis] for axis in range(source.rank) if position(axis) in indices]
    if source.typical_elements > _MOST_TURNS * typical(arith.product(shared)):
        raise Unsupported("it has too many indices")
    return views.scatter(x, source, own, adds, wraps)


def _fitted(source: Node, shape: Shape) -> Node:
    """Broadcast, without any leading axes of one element that it has too many."""
    return views.broadcast(
        views.reshape(source, source.shape[max(0, source.rank - len(shape)) :]), shape
    )


def _index_put(
    checks: bool,
    call: Call,
    x: Node,
    indices: Sequence[Node | None],
    source: Node,
    accumulate: bool = False,
) -> Node:
    mask, *rest = indices
    if mask and mask.type is BOOL and not rest and source.elements == 1 and not accumulate:
        mask = views.reshape(mask, (*mask.shape, *[1] * (x.rank - mask.rank)))
        filler = maps.cast(views.reshape(source, ()), x.type)
        return where(call, mask, filler, x)
    shape, own = advanced(x, indices)
    return _scattered(call, x, _fitted(source, shape), own, accumulate, True, checks)


rule("index_put")(partial(_index_put, True))
rule("_unsafe_index_put")(partial(_index_put, False))


def _along_axis(
    adds: bool, call: Call, x: Node, dim: int, index: Node, source: Node, alpha: Any = 1
) -> Node:
    axis, indices = axis_of(x, dim), list[Lookup](positions(x.rank))
    if source.rank != x.rank:
        raise Unsupported("its source has other axes")
    if alpha != 1:
        source = maps.mapped(lambda v: v * scalar(alpha, x.type), source, type=source.type)
    indices[axis] = views.along(index, axis, x.rank)
    return _scattered(call, x, source, indices, adds)


rule("index_copy")(partial(_along_axis, False))
rule("index_add")(partial(_along_axis, True))


def _by_element(adds: bool, call: Call, x: Node, dim: int, index: Node, source: Any) -> Node:
    axis, indices = axis_of(x, dim), list[Lookup](positions(x.rank))
    if index.rank != x.rank:
        raise Unsupported("its index has other axes")
    if isinstance(source, Node):
        source = views.indexed(source, index.shape, positions(x.rank))
    else:
        term = scalar(source, x.type, True)
        source = maps.mapped(lambda: term, type=x.type, shape=index.shape)
    if index.shape == (*x.shape[:axis], 1, *x.shape[axis + 1 :]) and not adds:  # as in a one-hot

        def is_named(at: Expr) -> Expr:
            return values.equal(convert(at, S64), maps.number(position(axis), S64))

        call.outside.append(maps.is_outside(index, 0, x.shape[axis]))
        return where(call, maps.mapped(is_named, index, shape=x.shape), source, x)
    indices[axis] = index
    return _scattered(call, x, source, indices, adds)


rule("scatter.src,value")(partial(_by_element, False))
rule("scatter_add")(partial(_by_element, True))
