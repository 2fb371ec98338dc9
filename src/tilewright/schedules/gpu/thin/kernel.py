"""The thin contraction, for inputs of very few channels: the whole sum is one short row of taps.

A group stages the raw rows that a box of positions reads, with zeros for the padding. Each subgroup
keeps the weights of a few columns in registers, and gathers its windows from the staged rows with
no mask. Rows and columns are dealt so that a lane ends up with neighbours, which it stores at once.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.builder.lane_multiply import window_of
from tilewright.builder.multiply import operand_layout
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr
from tilewright.ir.rewrite import substitute
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import Feed, StagedTile
from tilewright.plan.multiply import MultiplyPlan
from tilewright.problems.operations import Contraction
from tilewright.schedules.rewrites.matrices import Grouping, as_matrices
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import SWIZZLE_PIECE_BYTES, View
from tilewright.tiles import ir
from tilewright.tiles.nest import (
    Nest,
    origin_of,
    tile_counts,
)
from tilewright.tiles.place import Place
from tilewright.tiles.products import Distribution, MatrixProduct
from tilewright.tiles.staging import Fetching
from tilewright.tiles.writer import Writer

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


def _rows(tile: View, lanes: int) -> tuple[Feed, Expr]:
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
    sizes = Tile({_ELEMENT: arith.round_up(total, unit * lanes)})
    axes = box.origin + lengths.unravel(index_of(_ELEMENT)) + Coord({inner: -lead})
    view = box.with_axes(sizes, axes).where("box", index_of(_ELEMENT), total)
    place = Layout.dense(type_, lengths).offset(Coord(window.axes).only(lengths)) + lead
    return Feed(view, StagedTile(Layout.dense(type_, sizes), sizes, 0)), arith.as_index(place)


@dataclass(frozen=True)
class _AsRawRows(Fetching):
    """Stages the rows that a `box` of positions reads, by so many `lanes`. They are then seen as a
    matrix whose row `m` is the box's position `row`."""

    box: Tile
    terms: Tile
    row: Expr
    lanes: int

    def _rows(self, source: View, place: Place) -> tuple[Feed, Expr]:
        return _rows(source.tile(self.box, place.origin.without("mnk")), self.lanes)

    def feed(self, source: View, place: Place) -> Feed:
        return self._rows(source, place)[0]

    def read(self, copy: View, source: View, place: Place) -> View:
        moved = {index_of(dim): x for dim, x in self.box.unravel(self.row).items()}
        element = substitute(self._rows(source, place)[1], moved)
        sizes = Tile(m=self.box.elements) | self.terms
        return copy.compose(sizes, **{_ELEMENT: element}).fuse("k", self.terms)


def tile_program(caps: Capabilities, problem: Contraction, config: Thin) -> ir.TileProgram:
    t, plan, box, tile = Writer(), config.plan, config.box, config.plan.tile
    form = as_matrices(problem, Grouping(Tile(), problem.n, problem.k))
    # A group keeps its weights, so it takes every so-many-th box, always with the same columns.
    boxes = Nest.over(problem.m, box).flattened("box")
    across, count = problem.batch | form.sizes.only("n"), boxes.counts["box"]
    resident = caps.rates.processors * config.resident_groups
    stride = values.minimum(count, max(1, resident // int(tile_counts(across, tile).elements)))
    tiles = Nest.over(Tile(first_box=stride) | across, tile)
    tiles = replace(tiles, extents=tiles.extents | tile.only("k"))
    first = origin_of("first_box")
    boxes = boxes.within(
        "box", first, values.maximum(arith.ceil_div(count - first, stride), 1), stride
    )

    # With more neighbours than one store takes, each store would fill only half of its sectors.
    most = caps.linear.slot_bytes // problem.c.type.bytes
    layout, row = plan.accumulator.slots_first("m", most)
    layout, column = layout.slots_first("n", most)
    product = replace(MatrixProduct.of(plan), renumbered=layout)
    b = form.b.compose(form.b.sizes | {"n": tiles.counts["n"] * tile["n"]}, n=column)
    held = Distribution(operand_layout(plan, "n"), product)
    weights = t.load(b, held)
    if b.type is not plan.instruction.b_type:
        weights = t.map(values.cast(weights, plan.instruction.b_type), held)

    rows = Tile(m=box.elements)
    corner = Coord((dim, origin_of(dim)) for dim in problem.m)
    form = form.with_positions(rows, corner + box.unravel(index_of("m")))
    with t.loop(boxes, DEPTH, must_stage=True):
        a = t.stage(problem.a, _AsRawRows(box, problem.k, row, plan.subgroups * caps.lanes), "mk")
        with t.loop(Nest.over(rows, tile)):
            sums = t.accumulator("mn", plan.instruction.sum_type)
            t.multiply(sums, a, weights, product, form.true_terms)
            form.store(t, sums, ir.InPieces(1, _SHORTEST_DIRECT_STORE_BYTES))
    return t.program(
        f"{NAME}/{plan.instruction.family}",
        tiles,
        subgroups=plan.subgroups,
        resident_groups=config.resident_groups,
        notes=(f"a box of {box}, weights in registers",),
    )
