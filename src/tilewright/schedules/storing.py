"""The end of a GPU group's tile: its sums are checked, finished and stored, piece by piece."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tilewright.builder.access import load
from tilewright.builder.feed import Feed
from tilewright.builder.fragment import Fragment, map_elements, pieces, tests
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.builder.output import OutputStaging, choose_piece, store_in_pieces
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Function, Op
from tilewright.plan.copy import contiguous_dim, stage_tile
from tilewright.plan.multiply import MultiplyPlan
from tilewright.problems.operations import Terms
from tilewright.schedules.assembly import tensor_bytes
from tilewright.schedules.rewrites.matrices import Matrices
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View

_PARTIAL_TOTALS = 4  # independent chains of additions


def is_large(operand: View, result: View) -> bool:
    return tensor_bytes(operand) * 8 > tensor_bytes(result)


def redo_spoilt(k: Builder, terms: Terms, start: Coord, sums: Fragment, piece: Tile) -> None:
    """A subgroup that holds a NaN takes its sums again, term by term: a zero may have made it."""
    slots: list[Expr] = [sums.slots[slot] for slot in sums.layout.slot_coords]
    totals = [k.mutable("total", slot) for slot in slots[:_PARTIAL_TOTALS]]
    for number, slot in enumerate([*slots[len(totals) :], *totals[1:]], len(totals)):
        total = totals[number % len(totals) * (number < len(slots))]
        k.assign(total, total + slot)

    def add_term(total: Expr, a: Expr, b: Expr, exists: Expr) -> Expr:
        more = values.fma(values.cast(a, sums.type), values.cast(b, sums.type), total)
        return values.select(exists, more, total)

    spoilt = values.unary(Function.ANY, values.binary(Op.NE, totals[0], totals[0]))
    with k.when(spoilt), k.unnoted():
        for region in pieces(sums.layout.tile, piece):
            part = sums.part(region)
            map_elements(k, lambda _: values.constant(0, sums.type), part, into=part)
            with nest(k, terms.k) as term:
                where = Region(region.tile, (start + region.origin) | term)
                a, b = terms.a.sub(where), terms.b.sub(where)
                factors = (load(k, view, part.layout) for view in (a, b))
                exists = tests(k, b, part.layout.projected(b.sizes))
                map_elements(k, add_term, part, *factors, exists, into=part)


class _Operands:
    """The epilogue's large operands follow the multiply's through its ring, if that can take them.

    The producers run ahead, so these are there before the last multiply ends. `starts` has the
    origin
    of each warpgroup's sums, and a step of the ring holds some pieces for all the warpgroups.
    """

    def __init__(
        self, k: Builder, form: Matrices, starts: Sequence[Coord], regions: list[Region]
    ) -> None:
        self._k, self._form, self._starts, self._regions = k, form, starts, regions
        self._large = [
            number
            for number, view in enumerate(form.operands)
            if is_large(view, form.c) and all(dim in view.sizes for dim in regions[0].tile)
        ]
        self._staged: list[View] = []
        self._per_step = 0
        for count in range(1, len(regions) + 1) if k.rings and self._large else ():
            if not k.rings[-1].can_also_take(self._feeds(regions[:count])):
                break
            self._per_step = count

    def _feeds(self, regions: Sequence[Region]) -> list[Feed]:
        feeds = []
        for region in regions:
            for view in (self._form.operands[number] for number in self._large):
                for start in self._starts:
                    tile = view.sub(Region(region.tile, start + region.origin))
                    row_dim = contiguous_dim(tile) or next(iter(region.tile))
                    staged = stage_tile(tile.extents, tile.type, row_dim)
                    feeds.append(Feed(tile, staged, frozenset(tile.sizes)))
        return feeds

    def with_staged(
        self, region: Region, warpgroup: Expr, finish: Callable[[dict[int, View]], Fragment]
    ) -> Fragment:
        """To be called for each region in turn."""
        if not self._per_step:
            return finish({})
        ring, number, warpgroups = self._k.rings[-1], self._regions.index(region), len(self._starts)
        if number % self._per_step == 0:
            self._staged = ring.take(self._feeds(self._regions[number : number + self._per_step]))
        own = {}
        for operand in self._large:
            views, self._staged = self._staged[:warpgroups], self._staged[warpgroups:]
            first, second = (values.cast(v.pointer, warpgroup.type) for v in (views * 2)[:2])
            own[operand] = replace(
                views[0], pointer=views[0].pointer + warpgroup * (second - first)
            )
        result = finish(own)
        if not self._staged:
            ring.advance()
        return result


def _as_box(tile: Tile, rows: str, whole: Tile) -> Tile:
    box, left = whole, tile.extent(rows)
    for dim in reversed(list(box)):
        box |= {dim: min(box.extent(dim), left)}
        left //= box.extent(dim)
    return tile.without([rows]) | box


def store_sums(
    k: Builder,
    form: Matrices,
    plan: MultiplyPlan,
    origin: Coord,
    sums: Fragment,
    buffers: int,
    boxed: tuple[str, Tile] | None = None,
) -> None:
    """`boxed` names a dimension of the sums, and the box of the result that it counts through."""
    piece, warpgroup = (
        choose_piece(sums.layout, form.c.type),
        k.consumer // plan.instruction.subgroups,
    )
    whole = plan.tile.only("mn")
    if boxed:
        piece, own, whole = (_as_box(tile, *boxed) for tile in (piece, plan.warpgroup_tile, whole))
        sums = Fragment(sums.layout.unfused(boxed[0], own.only(boxed[1])), sums.slots)
    form = form.within(Region(whole, origin))

    def start_of(number: Expr) -> Coord:
        at = plan.warpgroup_region(number).origin
        return at.without([boxed[0]]) + boxed[1].unravel(at[boxed[0]]) if boxed else at

    start, tile = start_of(warpgroup), sums.layout.tile
    if form.true_terms and not sums.type.is_integer:
        redo_spoilt(k, form.true_terms, start, sums, piece)
    starts = [start_of(arith.as_index(number)) for number in range(int(plan.warpgroups.elements))]
    operands = _Operands(k, form, starts, pieces(tile, piece))

    def produce(region: Region) -> Fragment:
        where = Region(region.tile, start + region.origin)
        finish = partial(form.finished, k, where, sums.part(region), ())
        return operands.with_staged(region, warpgroup, finish)

    result = form.c.sub(Region(tile, start))
    store_in_pieces(k, result, sums.layout, produce, OutputStaging(piece, buffers))
