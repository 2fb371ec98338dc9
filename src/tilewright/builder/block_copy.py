"""One subgroup's copy between two flat views of a block, as loops over whole vectors.

Where the two are contiguous along different dimensions, squares are transposed in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from tilewright.builder.access import Loading, load, request, store_planned
from tilewright.builder.fragment import Fragment, convert, map_elements, reorder
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.builder.transpose import transposed
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Index, Op, Slot
from tilewright.ir.stmt import Action
from tilewright.ir.types import U16, U32, Space, Type
from tilewright.plan.access import plan_access
from tilewright.plan.request import AccessPlan, Refused
from tilewright.plan.rows import plan_rows
from tilewright.tensor.flat import flattened, moved, row_bounds, without_masks
from tilewright.tensor.fragment import LANE, SLOT, FragmentLayout
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View

WORD = "word"  # a dimension of narrow elements that one lane moves together
_ALONG, _ACROSS = "along", "across"
_MOST_UNROLLED = 4


def step_along(view: View, dim: str) -> Index:
    return view.indexing.stride_of(dim) if dim in view.sizes else 0


def _nearest_first(view: View, extents: Tile) -> list[str]:
    return sorted(extents, key=lambda dim: abs(typical(step_along(view, dim))) or float("inf"))


def _run(lead: View, views: Sequence[View], extents: Tile, lanes: int) -> Tile:
    """The lead's nearest dimension, and those that continue it while that fills vectors better."""
    masked = {v for view in views for mask in view.indexing.masks for v in mask.value.free}
    run = Tile()
    for dim in _nearest_first(lead, extents):
        if run:
            inner, length = next(iter(run)), int(run.elements)
            divides = not masked.isdisjoint(map(index_of, (dim, *run)))  # in every lane's test
            if length % lanes == 0 or (divides and length >= lanes):
                break
            if any(
                step_along(v, dim) != arith.plain(step_along(v, inner) * run[inner]) for v in views
            ):
                break
        run = extents.only([dim]) | run
    return run


def _is_short(view: View, run: Tile, lanes: int) -> bool:
    """Whether a vector holds two or more of the run's elements."""
    return step_along(view, list(run)[-1]) in range(1, lanes // 2 + 1)


def _plan(k: Builder, action: Action, view: View, layout: FragmentLayout, word: Tile) -> AccessPlan:
    asked = request(k, action, view, layout)
    if word:
        with suppress(Refused):
            return plan_rows(asked, word)
    return plan_access(asked, k.caps)


def _word_along(k: Builder, source: View, target: View) -> Tile:
    """Narrow elements that are only being moved go several to a lane."""
    count, length = 4 // source.type.bytes, target.sizes.extent(_ALONG)
    if source.type is not target.type or count < 2 or length % count or length < 2 * k.caps.lanes:
        return Tile()
    word, tile = Tile({_ALONG: count}), Tile({_ALONG: count * k.caps.lanes})
    layout = FragmentLayout.of((_ALONG, count, SLOT), (_ALONG, k.caps.lanes, LANE))
    try:
        for view in (source, target):
            anywhere = Coord(dict.fromkeys(view.sizes, 0)) | view.any_point(word)
            plan_rows(request(k, Action.LOAD, view.tile(tile, anywhere), layout), word)
    except Refused:
        return Tile()
    return word


def _layout(lanes: int, dim: str, word: Tile, tile: Tile) -> FragmentLayout:
    inside = [(name, word.extent(name), SLOT) for name in word]
    return FragmentLayout.of(*inside, (dim, lanes, LANE)).covering(tile)


def _turned(k: Builder, source: Fragment, layout: FragmentLayout, word: Tile) -> Fragment:
    slots: dict[int, Slot] = {}
    rows = [[source.at(x | {_ALONG: i}) for x in word.origins()] for i in range(k.caps.lanes)]
    if word.elements == 2 and source.type.bits == 16:  # one square of whole words will do
        turned = [_halves(k, x, source.type) for x in transposed(k, [*map(_joined, rows)])]
    else:
        turned = [*zip(*(transposed(k, part) for part in zip(*rows, strict=True)), strict=True)]
    for i, parts in enumerate(turned):
        for part, vector in zip(word.origins(), parts, strict=True):
            slots[layout.slot_at[part | {_ACROSS: i}]] = vector
    return Fragment(layout, slots)


def _joined(halves: Sequence[Expr]) -> Expr:
    low, high = (values.cast(values.bitcast(x, U16), U32) for x in halves)
    return low | values.binary(Op.SHL, high, 16)


def _halves(k: Builder, word: Expr, type_: Type) -> Sequence[Slot]:
    halves = k.registers("halves", type_, 2).slots
    for slot, bits in zip(halves, (word & 0xFFFF, values.binary(Op.SHR, word, 16)), strict=True):
        k.assign(slot, values.bitcast(values.cast(bits, U16), type_))
    return halves


def _fused(view: View, runs: dict[str, Tile], dims: Collection[str]) -> View:
    """A source that lacks some of `dims` is the same all along them."""
    for name, run in runs.items():
        if name in dims and not any(dim in view.sizes for dim in run):
            view = view.compose(view.sizes | run)
        view = view.fuse(name, run)
    return flattened(view)


def _forwards(*views: View) -> tuple[View, ...]:
    """With what runs backwards through the source, as flipped taps do, turned round."""
    source, target, *_ = views
    flips = {
        dim: size - 1 - index_of(dim)
        for dim, size in target.sizes.items()
        if typical(step_along(source, dim)) < 0 and step_along(target, dim) != 1 and dim != WORD
    }
    return tuple(moved(view, view.sizes, flips) for view in views) if flips else views


def copy_block(
    k: Builder,
    source: View,
    target: View,
    function: Callable[..., Expr] | None = None,
    operands: Sequence[View] = (),
    needed: Tile | None = None,
) -> None:
    """`target = function(source, *operands)`, over the target's constant sizes. Where only so much
    of a dimension is `needed`, the rest may be left out."""
    lanes, views = k.caps.lanes, _forwards(source, target, *operands)
    needed = needed if needed and views[0] is source else Tile()
    source, target, *others = views
    word = target.sizes.only([WORD])
    extents = Tile((d, n) for d, n in target.sizes.without(word).items() if n != 1)
    along = _run(target, views, extents, lanes) or Tile(only=1)
    across = _run(source, views, extents.without(along), lanes)
    # A few channels fill no vector, but the positions that they belong to lie close together.
    is_thin = bool(across) and 2 * int(along.elements) < min(lanes, int(across.elements))
    if (
        is_thin
        and not word
        and _is_short(target, across, lanes)
        and _is_short(source, across, lanes)
    ):
        along, across = across, Tile()
    runs, inner = {_ALONG: along}, list(along)[-1]
    if across and abs(typical(step_along(source, inner))) > lanes // 2:
        is_dense = step_along(source, list(across)[-1]) in (1, word.elements)
        is_dense |= not word and _is_short(source, across, lanes)
        if is_dense and 2 * min(int(across.elements), int(along.elements)) >= lanes:
            runs[_ACROSS] = across
    source, target = (_fused(view, runs, runs) for view in (source, target))
    # A loop that stops at the target's edge spares each vector a test.
    edges = row_bounds(target, target.sizes.without([*runs, WORD]))
    source, target, *operands = (
        without_masks(view, edges.values())
        for view in (source, target, *(_fused(view, runs, ()) for view in others))
    )

    if not (word or function or _ACROSS in runs):
        word = _word_along(k, source, target)
    width, length = lanes * word.extent(_ALONG), int(along.elements)
    vectors = -(-length // width)
    rows = [] if _ACROSS in runs else [*extents.without(along)]
    # These stay in registers, as a bias does. LLVM cannot know that no store reaches them.
    steady = [x for x in operands if rows and not x.sizes.only(rows)]
    if _ACROSS in runs or (function and not (steady and vectors <= _MOST_UNROLLED)):
        vectors = 1  # these have code enough
    elif vectors > _MOST_UNROLLED:
        vectors = min((4, 3, 2, 1), key=lambda n: arith.round_up(vectors, n) * (1 + 0.5 / n))
    tile = Tile({_ACROSS: lanes}).only(runs) | {_ALONG: vectors * width} | word.without(runs)
    sizes = target.sizes.without([WORD])
    far = target if source.space is Space.STAGING else source
    order = reversed(_nearest_first(far, sizes))
    ends = sizes | needed.only(sizes)
    ends |= {dim: x.bound - (x.value - index_of(dim)) for dim, x in edges.items()}
    for name, run in runs.items():
        if (outer := next(iter(run))) in needed:
            ends |= {name: needed[outer] * run.without([outer]).elements}
    ends = Tile((dim, values.minimum(end, sizes[dim])) for dim, end in ends.items())
    counts = Tile((dim, arith.ceil_div(ends[dim], tile[dim])) for dim in order)
    inside = counts.only(dim for dim in counts if steady and dim in rows)
    layout = _layout(lanes, _ALONG, word, tile)
    read = _layout(lanes, _ACROSS, word, tile) if _ACROSS in runs else layout
    with nest(k, counts.without(inside)) as place:
        at = Coord((dim, place[dim] * tile[dim]) for dim in sizes)
        # The last tile overlaps the one before it, unless an operand may be the target itself.
        for dim in () if operands else runs:
            at |= {dim: values.minimum(at[dim], max(0, sizes.extent(dim) - tile.extent(dim)))}
        held = {x: load(k, x.tile(tile, at), layout) for x in steady}
        with nest(k, inside) as row:
            at |= row
            fragment = Loading(k, _plan(k, Action.LOAD, source.tile(tile, at), read, word)).whole()
            if _ACROSS in runs:
                fragment = _turned(k, fragment, layout, word)
            if function:
                loaded = (held.get(x) or load(k, x.tile(tile, at), layout) for x in operands)
                fragment = map_elements(k, function, fragment, *loaded)
            plan = _plan(k, Action.STORE, target.tile(tile, at), layout, word)
            store_planned(k, plan, reorder(k, convert(k, fragment, target.type), plan.layout))


def in_words(view: View, dim: str, count: int) -> View:
    """With `dim` counting words of so many elements, and `WORD` the elements of one."""
    sizes = view.sizes | {dim: view.sizes[dim] // count, WORD: count}
    whole = replace(view, extents=view.sizes)
    return whole.compose(sizes, **{dim: index_of(dim) * count + index_of(WORD)})
