"""The launches of convolutions, matmuls and attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from tilewright.graph.indices import order_following
from tilewright.graph.nodes import (
    BACKWARD_INPUTS,
    Attention,
    AttentionGradient,
    Convolution,
    GroupedMatmul,
    Matmul,
    NarrowMatmul,
    Node,
    Part,
    Product,
    View,
    computed,
    operand,
    positions,
)
from tilewright.graph.partition.chains import Chain
from tilewright.graph.partition.launches import Arrays, Launch, Placement, strides_in
from tilewright.graph.partition.prologues import computed_factor
from tilewright.graph.partition.terms import Point, Store, Walk, to_store
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Index, variable
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import F32, F64, S8, U8
from tilewright.problems.attention import attention, attention_backward
from tilewright.problems.factors import Factor
from tilewright.problems.grouped import grouped_matmul
from tilewright.problems.matmul import matmul
from tilewright.problems.operations import Problem
from tilewright.problems.result import Result, epilogue_input
from tilewright.problems.score_function import FIRST_OPERAND, ScoreFunction, Trace
from tilewright.problems.scores import Dropout, Scores
from tilewright.problems.stored import Stored

_MOST_OPERANDS = 8
_FEWEST_LAST_CHANNELS = 5
_ZERO_UNLESS_KEPT = Trace(
    (("input", 0), ("input", FIRST_OPERAND), ("lookup", 1), ("integer", 0), ("where", 2, 0, 3)), 4
)


class Places(Store, Protocol):
    def home(self, node: Node, order: Sequence[int]) -> Placement: ...
    def strided(self, node: Node, order: Sequence[int]) -> Placement: ...
    def parts_of(self, node: Node) -> dict[int, Node]: ...


def liked_order(product: Node, rank: int) -> list[int]:
    return [0, *range(2, rank), 1] if isinstance(product, Convolution) else [*range(rank)]


def _is_transpose(x: Node) -> bool:
    """Whether it is a view that swaps its input's last two axes."""
    return isinstance(x, View) and x.rank > 1 and x.indices[-2:] == positions(x.rank)[:-3:-1]


def _has_few_channels(product: Product) -> bool:
    """Whether it is a convolution of no more channels than an image has colours."""
    shape = product.inputs[0].shape
    return isinstance(product, Convolution) and typical(shape[1]) < _FEWEST_LAST_CHANNELS


def product_launch(
    places: Places, chain: Chain, is_gpu: bool
) -> tuple[Launch, dict[Node, Placement]]:
    """With the longest part of the chain whose tensors all have strides in the product's axes.

    Also returns where it stores which nodes.
    """
    product = chain.product
    assert isinstance(product, Product)
    orders = [liked_order(product, x.rank) for x in product.inputs]
    if isinstance(product, NarrowMatmul):  # so that packing copies whole words
        orders[1].reverse()
    if isinstance(product, Matmul) and _is_transpose(product.inputs[0]) and not is_gpu:
        orders[0][-2:] = orders[0][:-3:-1]  # a gradient lies as its other readers want it
    if _has_few_channels(product) and not is_gpu:
        orders[0].sort()  # last, they would leave most lanes idle in the kernel that stores them
    if isinstance(product, Attention):
        return _attention(places, product, [*map(places.strided, product.inputs, orders)])
    own, factors = Arrays(), list[Factor | Stored]()
    if is_gpu and (a := computed_factor(places, product, own)):
        b = product.inputs[1]
        factors += a, Factor(own.tensor("b", b.type, b.shape, places.strided(b, orders[1])))
    else:
        factors += _factors(product, [*map(places.strided, product.inputs, orders)], own)
    for last in reversed(chain.ends):
        arrays = Arrays([*own.given])
        if found := _epilogue(places, chain, last, arrays):
            break
    assert found
    result, home = found
    make: Callable[..., Problem] = grouped_matmul if isinstance(product, GroupedMatmul) else matmul
    options: tuple[object, ...] = (product.reduced_precision,)
    if isinstance(product, Convolution):
        make, options = product.problem, (product.geometry, *options)
    members = list(chain.members)
    nodes = tuple(members[: members.index(last) + 1])
    arguments = (*factors, result, *options)
    return Launch(make, arguments, (*arrays.given,), (home.buffer,), nodes), {last: home}


def _factors(
    product: Product, inputs: Sequence[Placement], arrays: Arrays
) -> Sequence[Factor | Stored]:
    def tensors(*names: str) -> list[Stored]:
        named = zip(names, product.inputs, inputs, strict=True)
        return [arrays.tensor(name, x.type, x.shape, at) for name, x, at in named]

    if isinstance(product, GroupedMatmul):
        return tensors("a", "b", "ends")
    further = product.parameters if isinstance(product, NarrowMatmul) else ()
    names = "xw" if isinstance(product, Convolution) else "ab"
    zeros = (f"{names[n]}_zero_point" for n in product.zero_points)
    a, b, *parameters = tensors(*names, *further, *zeros)
    if not isinstance(product, NarrowMatmul):
        own = dict(zip(product.zero_points, parameters, strict=True))
        right = Factor(b, zero_point=own.get(1), largest_value=product.largest_weight)
        return [Factor(a, zero_point=own.get(0)), right]
    scale, zero_point = map(
        dict(zip(further, parameters, strict=True)).get, ("scale", "zero_point")
    )
    is_whole = not zero_point or zero_point.type.is_integer
    coding = product.group_size, product.nibble, -2 if product.nibble else None
    return [Factor(a), Factor(b.resized(0, a.shape[1]), scale, zero_point, is_whole, *coding)]


def _epilogue(
    places: Places, chain: Chain, last: Node, arrays: Arrays
) -> tuple[Result, Placement] | None:
    product, dims, indices = chain.product, chain.dims, chain.members[last]
    axes = chain.members[product]
    is_requantised = last.type in (S8, U8, F32) and product.inputs[0].type in (S8, U8)
    is_alike = last.type.kind is product.type.kind or is_requantised
    if not is_alike or (last.type.bits == 64) != (product.type is F64):
        return None

    def in_axes(at: Placement, offset: Expr) -> Placement | None:
        linear = dims.strides_of(dims.tightened(offset), axes)
        return Placement(at.buffer, tuple(linear[0]), linear[1]) if linear else None

    walk = Walk(places, last, dims, product)
    point = Point(indices, tuple(dims))
    term = walk.term(last, point) if last is product else walk.computed(last, point)
    operands, renamed = [], {operand(0, product.type): epilogue_input(0, computed(product.type))}
    for number, (load, value) in enumerate(walk.loads.items()):
        at = in_axes(Placement(load.buffer, ()), load.offset)
        if at is None or number == _MOST_OPERANDS:
            return None
        shape: list[Index] = [
            n if s != 0 else 1 for n, s in zip(product.shape, at.strides, strict=True)
        ]
        operands.append(arrays.tensor(f"operands_{number}", load.type, tuple(shape), at))
        renamed[value] = epilogue_input(number + 1, load.type)
    liked = strides_in(liked_order(product, product.rank), product.shape)
    steps = {dim: typical(step) for dim, step in zip(axes, liked, strict=True) if dim != 0}
    home = places.home(last, order_following(indices, steps))  # type: ignore[arg-type]
    if (at := in_axes(home, home.offset(indices))) is None:
        return None
    pairs = zip(product.shape, at.strides, liked, strict=True)
    at = Placement(
        at.buffer, tuple(usual if n == 1 else step for n, step, usual in pairs), at.start
    )
    output = arrays.tensor("out", last.type, product.shape, at)
    finished = None if last is product else substitute(to_store(term, last.type), renamed)
    narrow = product.type if product.type.bits < last.type.bits else None
    return Result(output, operands=tuple(operands), term=finished, narrow=narrow), home


def _attention(
    places: Places, node: Attention, inputs: Sequence[Placement]
) -> tuple[Launch, dict[Node, Placement]]:
    arrays, named = Arrays(), zip(("q", "k", "v", *node.others), node.inputs, inputs, strict=True)
    given = {name: arrays.tensor(name, x.type, x.shape, at) for name, x, at in named}
    homes: dict[Node, Placement] = {}

    def stored(x: Node) -> Stored:
        order = [*range(x.rank)]
        if x.rank == node.rank:  # heads inside the rows, as a projection reads them
            order[-3:-1] = order[-2], order[-3]
        homes[x] = places.home(x, order)
        return arrays.tensor(f"out{len(homes)}", x.type, x.shape, homes[x])

    scale, rate = (variable(name, computed(node.type)) for name in ("scale", "rate"))
    kept, seed, parts = given.get("kept"), given.get("seed"), places.parts_of(node)
    scores = Scores(
        given["q"],
        given["k"],
        None if node.scale is None else scale,
        node.scale is None or node.scale > 0,
        node.band,
        bias=given.get("bias"),
        seen=given.get("seen"),
        function=ScoreFunction(_ZERO_UNLESS_KEPT, (kept,), (), frozenset([0])) if kept else None,
        dropout=Dropout(rate, seed) if seed else None,
        hides_rows=node.hides_rows,
    )
    scalars = [] if node.scale is None else [(scale, node.scale)]
    scalars += [(rate, node.dropout)] * bool(seed)
    make: Callable[..., Problem] = attention
    if isinstance(node, AttentionGradient):
        further = (
            parts.get(n) or Part(node.inputs[n].shape, node.type, (node,), n) for n in (1, 2)
        )
        earlier = tuple(given[name] for name in BACKWARD_INPUTS)
        make, rest = attention_backward, [earlier, tuple(map(stored, (node, *further))), ()]
    else:
        rest = [Result(stored(node)), stored(parts[1]) if parts else None]  # type: ignore[list-item]
    arguments = scores, given["v"], *rest, node.reduced_precision
    written = tuple(x.buffer for x in homes.values())
    return Launch(make, arguments, (*arrays.given,), written, (node,), (*scalars,)), homes
