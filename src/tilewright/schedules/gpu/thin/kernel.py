"""The thin contraction, for inputs of very few channels: the whole sum is one short row of taps.

A group stages the raw rows that a box of positions reads, with zeros for the padding. Each subgroup
keeps the weights of a few columns in registers, and gathers its windows from the staged rows with
no mask. Rows and columns are dealt so that a lane ends up with neighbours, which it stores at once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright.builder.access import load, request, store
from tilewright.builder.fragment import Fragment, convert
from tilewright.builder.kernel import Builder
from tilewright.builder.multiply import multiply, new_accumulator, operand_layout, warpgroup_region
from tilewright.builder.output import OutputStaging, store_in_pieces
from tilewright.builder.pipeline import Feed, pipeline
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index
from tilewright.ir.rewrite import substitute
from tilewright.ir.stmt import Action
from tilewright.plan.access import plan_access
from tilewright.plan.copy import StagedTile
from tilewright.plan.multiply import MultiplyPlan
from tilewright.problems.operations import Contraction
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.gpu.halo.kernel import window_of
from tilewright.schedules.rewrites.matrices import Grouping, Matrices, as_matrices, tile_origin
from tilewright.schedules.storing import redo_spoilt
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Region, Tile, index_of
from tilewright.tensor.view import SWIZZLE_PIECE_BYTES, View

NAME = "thin"
DEPTH = 3
_SHORTEST_DIRECT_STORE_BYTES = 8
_ELEMENT = "element"


@dataclass(frozen=True)
class Thin:
    """The plan's k is the whole sum, and its m goes evenly into the `box` of positions."""

    plan: MultiplyPlan
    box: Tile
    resident_groups: int


def _rows(k: Builder, tile: View) -> tuple[Feed, Expr]:
    """The tile's bounding box as one stretch of whole pieces, and where an element lies in that."""
    window, type_ = window_of(tile), tile.type
    box, unit = window.box, SWIZZLE_PIECE_BYTES // type_.bytes
    # An axis of size 1 has no place in memory, but the box may still reach into its padding.
    order = [block.dim for block in box.indexing.layout.normalised().blocks]
    order += box.extents.without(order)
    inner = order[0]
    lead = arith.terms_of(box.origin[inner])[1] % unit
    lengths = box.extents.only(order[::-1])
    lengths |= {inner: arith.round_up(lengths.extent(inner) + lead, unit)}
    total = int(lengths.elements)
    sizes = Tile({_ELEMENT: arith.round_up(total, unit * k.consumers * k.caps.lanes)})
    axes = box.origin + lengths.unravel(index_of(_ELEMENT)) + Coord({inner: -lead})
    view = box.with_axes(sizes, axes).where("box", index_of(_ELEMENT), total)
    place = Layout.dense(type_, lengths).offset(Coord(window.axes).only(lengths)) + lead
    return Feed(view, StagedTile(Layout.dense(type_, sizes), sizes, 0)), arith.as_index(place)


def _dealer(position: Expr, dim: str, count: int) -> Callable[[Index], Expr]:
    """Renumbers each `count` along `dim` as `position` does the first."""
    return lambda x: x // count * count + substitute(position, {index_of(dim): x % count})


def _store(k: Builder, form: Matrices, region: Region, sums: Fragment) -> None:
    if form.true_terms and not sums.type.is_integer:
        redo_spoilt(k, form.true_terms, region.origin, sums, region.tile)

    def produce(piece: Region) -> Fragment:
        return form.finished(k, Region(piece.tile, region.origin + piece.origin), sums.part(piece))

    result = form.c.sub(region)
    direct = plan_access(request(k, Action.STORE, result, sums.layout), k.caps)
    if direct.lane_bytes >= _SHORTEST_DIRECT_STORE_BYTES:
        store(k, result, form.finished(k, region, sums))
    else:
        whole = OutputStaging(region.tile, 1)
        store_in_pieces(k, result, sums.layout, produce, whole)


def add_kernel(assembly: Assembly, problem: Contraction, config: Thin) -> None:
    caps, plan, box, tile = assembly.caps, config.plan, config.box, config.plan.tile
    form = as_matrices(problem, Grouping(Tile(), problem.n, problem.k))
    across = problem.batch | {"n": arith.ceil_div(form.sizes["n"], tile["n"])}
    boxes = Tile((dim, arith.ceil_div(size, box[dim])) for dim, size in problem.m.items())
    # A group keeps its weights, so it must meet the same columns in every box.
    columns = int(across.elements)
    step = values.minimum(
        boxes.elements, max(1, caps.rates.processors * config.resident_groups // columns)
    )
    name = f"{NAME}/{plan.instruction.family}"
    k = Builder(name, caps, step * columns, plan.subgroups, known=assembly.known)
    k.resident_groups = config.resident_groups
    k.note(plan, f"a box of {box}, weights in registers")
    own, first = tile_origin(across.unravel(k.group % columns), tile), k.group // columns
    warpgroup, rows = warpgroup_region(k, plan), Tile(m=box.elements)

    # With more neighbours than one store takes, each store would fill only half of its sectors.
    most = caps.linear.slot_bytes // problem.c.type.bytes
    layout, row = plan.sums.slots_first("m", most)
    layout, column = layout.slots_first("n", most)
    dealt_row = _dealer(row, "m", warpgroup.tile.extent("m"))(index_of("m"))
    dealt_column = _dealer(column, "n", warpgroup.tile.extent("n"))(index_of("n"))
    padded = form.b.sizes | {"n": across["n"] * tile["n"]}
    b = form.b.compose(padded, n=dealt_column).tile(
        warpgroup.tile | tile.only("k"), own + warpgroup.origin
    )
    weights = convert(k, load(k, b, operand_layout(plan, "n")), plan.instruction.b_type)

    def origin_of(at: Coord) -> Coord:
        number = values.minimum(first + at["box"] * step, boxes.elements - 1)
        return own | tile_origin(boxes.unravel(number), box)

    def rows_at(at: Coord) -> tuple[Feed, Expr]:
        return _rows(k, problem.a.tile(box, origin_of(at)))

    count = Tile(box=values.maximum(arith.ceil_div(boxes.elements - first, step), 1))
    with pipeline(k, count, lambda at: [rows_at(at)[0]], DEPTH, staged=True) as (at, (staged,)):
        moved = {index_of(dim): x for dim, x in box.unravel(dealt_row).items()}
        place = substitute(rows_at(at)[1], moved)
        a = staged.compose(rows | problem.k, **{_ELEMENT: place}).fuse("k", problem.k)
        positions = origin_of(at).only(problem.m) + box.unravel(index_of("m"))
        boxed = form.with_positions(rows, positions)
        with k.loop("rows", rows["m"], step=tile["m"]) as start:
            sums = new_accumulator(k, plan)
            multiply(k, plan, sums, a.tile(tile, Coord(m=start)), weights)
            region = Region(warpgroup.tile, own + warpgroup.origin + Coord(m=start))
            _store(k, boxed, region, replace(sums, layout=layout))
    assembly.kernels.append(k.finish())
