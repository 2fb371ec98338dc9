"""ONNX Runtime's attention operators, and its rotary positions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from tilewright.errors import ArgumentError
from tilewright.graph.nodes import Node, position, positions
from tilewright.graph.ops import attention, lookups, maps, views
from tilewright.ir import values
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import F32, S64
from tilewright.onnx.operators import contractions, products
from tilewright.onnx.operators.elementwise import add
from tilewright.onnx.operators.lookups import gather
from tilewright.onnx.operators.views import concatenate, split
from tilewright.onnx.rules import Call, floats, in_type, is_empty, require, rule
from tilewright.problems.scores import MAX_HEAD_SIZE, Band

_FILTER = -10000.0  # what a mask adds to the scores that it hides, unless the node says otherwise


def _heads(call: Call, x: Node, count: int) -> Node:
    """From `(batch, length, heads * size)` to `(batch, heads, length, size)`."""
    batch, length, width = (x := call.fixed(floats(x), [2])).shape
    require(count > 0 and width % count == 0, f"{count} heads do not divide a width of {width}")
    return views.permute(views.reshape(x, (batch, length, count, width // count)), (0, 2, 1, 3))


def _merged(x: Node) -> Node:
    batch, count, length, size = x.shape
    return views.reshape(views.permute(x, (0, 2, 1, 3)), (batch, length, count * size))


def _attended(
    call: Call, inputs: Sequence[Node], others: dict[str, Node], band: Band, scale: float
) -> Node:
    """Its inputs have an axis of heads, and its result has none. A scale of 0 is the usual one."""
    q, k, v = (call.fixed(x, [1, 3]) for x in contractions.factors(call, *inputs))
    k = call.fitted(k, (q.shape[0], *k.shape[1:3], q.shape[3]))
    v = call.fitted(v, (*k.shape[:3], v.shape[3]))
    require(q.shape[1] % k.shape[1] == 0, "its key heads do not divide its query heads")
    require(max(int(q.shape[3]), int(v.shape[3])) <= MAX_HEAD_SIZE, "its heads are too wide")
    frame = (*q.shape[:3], k.shape[2])
    masks = {name: views.broadcast(call.stretching(x, frame), frame) for name, x in others.items()}
    options = {"band": band, "scale": scale or None, "reduced_precision": False}
    return _merged(attention.attend(q, k, v, masks, **options))


def _padding(call: Call, mask: Node, batch: Index, keys: Index, fill: float) -> Node:
    """What a mask adds to the scores. It has each sequence's length, or a flag for each key."""
    if mask.rank == 1:
        ends = views.reshape(maps.cast(call.fitted(mask, [batch]), S64), (batch, 1, 1, 1))
        key = maps.number(position(3), S64)
        seen = maps.mapped(lambda end: key < end, ends, shape=(batch, 1, 1, keys))
    else:
        require(mask.rank <= 3, "its mask has too many axes")
        shape = (mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:])
        seen = maps.mapped(lambda flag: flag > 0, views.reshape(mask, shape))
    return maps.mapped(lambda test: values.select(test, 0.0, fill), seen)


def _masked(
    call: Call, inputs: Sequence[Node], mask: Node | None, bias: Node | None, **options: Any
) -> Node:
    q, k, _ = inputs
    fill = options.get("mask_filter_value", _FILTER)
    terms = [_padding(call, mask, q.shape[0], k.shape[2], fill)] if mask else []
    terms += [in_type(floats(bias), F32)] if bias else []
    others = {"bias": reduce(lambda a, b: add(call, a, b), terms)} if terms else {}
    band = Band(None, 0, True) if options.get("unidirectional") else Band()
    return _attended(call, inputs, others, band, options.get("scale", 0))


@rule("com.microsoft.Attention", only={"do_rotary": (0,), "past_present_share_buffer": (0,)})
def _attention(
    call: Call,
    x: Node,
    weights: Node,
    shift: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    bias: Node | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _FILTER,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Any = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
) -> tuple[Node, Node | None]:
    whole = products.matmul(call, x, weights)
    whole = add(call, whole, shift) if shift else whole
    parts = split(call, whole, 2, qkv_hidden_sizes or [whole.shape[2] // 3] * 3)
    q, k, v = (_heads(call, part, num_heads) for part in parts)
    if past:
        past = call.fitted(past, (2, *past.shape[1:]))
        k, v = (
            concatenate(call, views.select(past, 0, n), y, axis=2) for n, y in enumerate((k, v))
        )
    options = {"scale": scale, "unidirectional": unidirectional}
    result = _masked(call, (q, k, v), mask, bias, mask_filter_value=mask_filter_value, **options)
    if not any(call.outputs[1:]):
        return result, None
    return result, concatenate(call, *(views.reshape(y, (1, *y.shape)) for y in (k, v)), axis=0)


@rule("com.microsoft.MultiHeadAttention")
def _multi_head_attention(
    call: Call,
    query: Node,
    key: Node | None = None,
    value: Node | None = None,
    shift: Node | None = None,
    mask: Node | None = None,
    bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _FILTER,
    scale: float = 0,
    unidirectional: int = 0,
) -> tuple[Node, Node, Node]:
    if not (key and value):
        raise ArgumentError("packed queries, keys and values are not supported")
    given = [query, key, value]
    if shift:  # keys and values that have their heads already have had theirs too
        shifts = split(call, shift, 0, [query.shape[2]] * 2 + [shift.shape[0] - 2 * query.shape[2]])
        given = [
            add(call, x, by) if x.rank == 3 else x for x, by in zip(given, shifts, strict=True)
        ]
    q, k, v = (x if x.rank == 4 else _heads(call, x, num_heads) for x in given)
    if past_key and past_value:
        k, v = concatenate(call, past_key, k, axis=2), concatenate(call, past_value, v, axis=2)
    options = {"scale": scale, "unidirectional": unidirectional}
    return (
        _masked(call, (q, k, v), mask, bias, mask_filter_value=mask_filter_value, **options),
        k,
        v,
    )


def _rotated(call: Call, x: Node, places: Node, cos: Node, sin: Node, is_interleaved: int) -> Node:
    """`x` has heads, `places` is `(batch, length)`, and the tables have a row for each place."""
    half, size, at = call.sizes.pinned(cos.shape[1]), call.sizes.pinned(x.shape[3]), position(3)
    require(0 < 2 * half <= size, "its tables are wider than a head")
    side, angle = (at % 2, at // 2) if is_interleaved else (at // half, at % half)
    own = views.narrow(x, 3, 0, 2 * half)
    partner = at + (1 - 2 * side) * (1 if is_interleaved else half)
    places = views.broadcast(call.stretching(places, both := (x.shape[0], x.shape[2])), both)
    rows = (gather(call, call.fitted(table, cos.shape), places) for table in (cos, sin))
    factors = (views.indexed(row, own.shape, [position(0), position(2), angle]) for row in rows)

    def term(value: Expr, other: Expr, c: Expr, s: Expr) -> Expr:
        return value * c + values.select(side < 1, -other, other) * s

    others = views.indexed(own, own.shape, [*positions(3), partner])
    turned = maps.mapped(term, own, others, *factors, type=x.type)
    return concatenate(call, turned, views.narrow(x, 3, 2 * half, size - 2 * half), axis=3)


def _counted_from(starts: Node, length: Index) -> Node:
    """For each sequence, the places of so many tokens."""
    column = views.reshape(starts, (starts.elements, 1))
    return maps.mapped(operator.add, column, maps.counting(length))


@rule("com.microsoft.RotaryEmbedding", only={"is_packed_batching": (0,), "scale": (1,)})
def _rotary(
    call: Call,
    x: Node,
    places: Node,
    cos: Node,
    sin: Node,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Node:
    count = num_heads or call.sizes.pinned(x.shape[-1]) // (2 * call.sizes.pinned(cos.shape[1]))
    own = x if x.rank == 4 else _heads(call, x, count)
    if places.rank < 2:
        places = _counted_from(maps.cast(places, S64), own.shape[2])
    turned = _rotated(call, own, places, cos, sin, interleaved)
    return turned if x.rank == 4 else _merged(turned)


def _cache(call: Call, past: Node | None, new: Node, starts: Node, length: Index) -> Node:
    """Each sequence's past up to its start, then the new rows, and then zeros."""
    shape = (*new.shape[:2], length, new.shape[3])
    back = maps.mapped(operator.sub, maps.counting(length), views.reshape(starts, (shape[0], 1)))
    rows = views.reshape(back, (shape[0], 1, length, 1))
    moved = views.gather(new, shape, lookups.spread([*positions(2), rows, position(3)], shape))
    old = maps.filled(0, new.type, shape)
    if past and not is_empty(past):
        past = call.fitted(past, (*shape[:2], past.shape[2], shape[3]))
        old = views.padded(past, shape, positions(4))

    def term(row: Expr, before: Expr, value: Expr) -> Expr:
        is_new = row < maps.number(new.shape[2], S64)
        return values.select(row < 0, before, values.select(is_new, value, 0))

    return maps.mapped(term, rows, old, moved, type=new.type)


@rule(
    "com.microsoft.GroupQueryAttention",
    sizes="total",
    only={"softcap": (0,), "smooth_softmax": (0, -1), "qk_output": (0,)},
)
def _group_query_attention(
    call: Call,
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    lasts: Node,
    total: Any,
    cos: Node | None = None,
    sin: Node | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
) -> tuple[Node, Node, Node]:
    """`lasts` has the place of each sequence's last key."""
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key and value:
        q, k, v = (_heads(call, x, n) for x, n in zip((query, key, value), counts, strict=True))
    else:
        q, k, v = split(call, _heads(call, query, sum(counts)), 1, counts)
    (batch, _, count, _), keys = q.shape, call.sizes.extent(total[0])
    k, v = (call.fitted(x, (batch, kv_num_heads, count, x.shape[3])) for x in (k, v))
    lasts = maps.cast(call.fitted(views.reshape(lasts, [lasts.elements]), [batch]), S64)
    length = past_key.shape[2] if past_key and call.sizes.holds(past_key.shape[2] > keys) else keys
    starts = maps.filled(0, S64, [batch])
    if not call.sizes.are_equal(count, keys):  # the first prompt is padded at its end
        call.faults.append(maps.is_outside(lasts, count - 1, length))
        starts = maps.mapped(lambda last: last + 1 - maps.number(count, S64), lasts)
    places = _counted_from(starts, count)
    if do_rotary and cos and sin:
        q, k = (_rotated(call, x, places, cos, sin, rotary_interleaved) for x in (q, k))
    k, v = _cache(call, past_key, k, starts, length), _cache(call, past_value, v, starts, length)

    def is_seen(own: Expr, other: Expr) -> Expr:
        is_near = [own - other < local_window_size] if local_window_size > 0 else []
        return values.all_of([other <= own, *is_near])

    seen = maps.mapped(is_seen, views.reshape(places, (batch, 1, count, 1)), maps.counting(length))
    return _attended(call, (q, k, v), {"seen": seen}, Band(), scale), k, v
