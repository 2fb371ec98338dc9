"""The plain schedule: each lane works out its own results, with no multiply instruction.

It takes any map, reduction or contraction. The result is cut into tiles of columns `n`, which are
contiguous, by rows `m`, which are all its other dimensions. A sum is a loop around the tile,
unless its terms are what is contiguous: then the lanes share each sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import UNBOUNDED, Expr, variable
from tilewright.ir.stmt import Action
from tilewright.ir.types import INDEX
from tilewright.plan.access import plan_access
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.request import Request
from tilewright.problems.operations import Contraction, Map, Reduction, unchanged
from tilewright.schedules.analysis.order import (
    contiguous_run,
    continues,
    distance,
    in_memory_order,
    is_masked,
    significant,
)
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.rewrites.matrices import fuse_groups, part_name, tile_origin
from tilewright.schedules.rewrites.partial_sums import LONGEST_SUM, with_partial_sums
from tilewright.tensor.flat import flattened
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine
from tilewright.tiles.nest import (
    SPLIT,
    Nest,
)
from tilewright.tiles.passes.coarsen import coarsened
from tilewright.tiles.products import Distribution
from tilewright.tiles.writer import Writer

NAME = "plain"
_SUBGROUPS = 4
_BUSY_SUBGROUPS = 16  # on each processor, to hide the latency of memory
_ROWS = 4  # independent results for each lane, to hide latency
_SHORT_RUN = 16
_TRANSPOSED_SIDE = 32
_BLOCK_SIDE = 64


@dataclass(frozen=True)
class _Tiling:
    """`groups` maps `m`, `n` and perhaps `k` to the dimensions fused as each."""

    groups: dict[str, Tile]
    tile: Tile

    @property
    def tiles(self) -> Nest:
        return Nest.over(Tile((dim, self.groups[dim].elements) for dim in "mn"), self.tile)

    @property
    def counts(self) -> Tile:
        return self.tiles.counts

    def fused(self, view: View) -> View:
        return fuse_groups(view, self.groups)


def _snug(size: int, most: int) -> int:
    """The largest power of two, up to `most`, that pads `size` by an eighth or less."""
    sides = [1 << bit for bit in range(most.bit_length())]
    return max(side for side in sides if arith.round_up(size, side) * 8 <= size * 9)


def _tiling(caps: Capabilities, sizes: Tile, output: View, sources: Sequence[View]) -> _Tiling:
    dims = list(in_memory_order(output, sizes))
    columns = (dims or list(sizes))[-1:]
    for outer in reversed(dims[:-1]):
        # On a GPU, a short run of the result matters more than the sources' even strides.
        short = not caps.stages_in_cache and typical(sizes.only(columns).elements) < _SHORT_RUN
        views = [output] if short else [output, *sources]
        if any(is_masked(v, d) for v in views for d in (outer, columns[0])):
            break
        if not continues(views, columns[0], outer, sizes):
            break
        columns.insert(0, outer)
    rows = sizes.without(columns)
    ordered = in_memory_order(sources[0], rows) if sources else significant(rows)
    groups = {"m": rows.without(ordered) | ordered, "n": sizes.only(columns)}
    width, height = (typical(groups[dim].elements) for dim in "nm")
    widest = max(view.type.bytes for view in (output, *sources))
    full = caps.lanes * max(1, caps.linear.slot_bytes // widest)
    # A block's lanes must all lie along one dimension, even if some then idle.
    n = caps.lanes if caps.linear.block_lane_masks else _snug(width, full)
    busy = caps.rates.processors * min(caps.subgroups, _BUSY_SUBGROUPS)
    elements = full * max(1, min(_ROWS, width * height // (full * busy)))
    m = _snug(height, max(1, elements // n))
    return _Tiling(groups, Tile(m=m, n=n * _snug(-(-width // n), max(1, elements // (m * n)))))


def _add(assembly: Assembly, t: Writer, tiles: Nest, layout: FragmentLayout | None = None) -> None:
    subgroups, home = min(assembly.caps.subgroups, _SUBGROUPS), layout and Distribution(layout)
    program = t.program(NAME, tiles, subgroups=subgroups, owner=ir.Owner.SUBGROUP, home=home)
    assembly.add(coarsened(program, assembly.caps))


def _natural_layout(assembly: Assembly, tiling: _Tiling, view: View) -> FragmentLayout:
    """The one in which the planner would read a tile of the view."""
    caps, tile = assembly.caps, tiling.tile
    if caps.linear.block_lane_masks:
        return FragmentLayout.of(("n", caps.lanes, LANE)).covering(tile)
    number = variable("number", low=0, high=arith.as_index(tiling.counts.elements).high - 1)
    at = tile_origin(tiling.counts.unravel(number), tile) | Coord({SPLIT: _any_split(view)})
    lane = variable("lane", INDEX.with_lanes(caps.lanes), 0, caps.lanes - 1)
    request = Request(Action.LOAD, tiling.fused(view).tile(tile, at), lane, known=assembly.known)
    return plan_access(request, caps).layout.covering(tile)


def _any_split(view: View) -> Expr:
    return variable(SPLIT, low=0, high=arith.as_index(view.sizes[SPLIT]).high - 1)


def _over_padding(step: Map) -> Map:
    """A blocked output's padding is written too, with zeros."""
    output, layout = step.output, step.output.indexing.layout
    padded = step.sizes | {dim: output.indexing.readable_size(dim) for dim in output.sizes}
    if padded == step.sizes:
        return step
    whole = View.of(output.name, output.pointer, layout)
    axes = {axis: x for axis, x in output.indexing.axes.items() if axis in whole.sizes}
    inputs = tuple(view.compose(padded.only(view.sizes)) for view in step.inputs)
    return Map(padded, inputs, whole.compose(padded, **axes), step.function)


def _add_transposing_map(assembly: Assembly, step: Map, across: Tile, along: Tile) -> None:
    """A lone subgroup transposes in its registers, a block to each group."""
    groups = {"m": across, "n": along}
    outer = step.sizes.without([*across, *along])
    block = Tile((d, min(_BLOCK_SIDE, arith.as_index(groups[d].elements).high)) for d in "mn")
    sizes = Tile((part_name(dim), size) for dim, size in outer.items())
    sizes |= {dim: groups[dim].elements for dim in "mn"}
    t = Writer()
    output, *inputs = (flattened(fuse_groups(view, groups)) for view in (step.output, *step.inputs))
    t.store(output, step.function(*map(t.load, inputs)), ir.AsCopy(block))
    _add(assembly, t, Nest.over(sizes, block))


def add_map(assembly: Assembly, original: Map) -> None:
    step, caps = _over_padding(original), assembly.caps
    tiling = _tiling(caps, step.sizes, step.output, step.inputs)
    across = contiguous_run(step.inputs[0], tiling.groups["m"]) if step.inputs else Tile()
    sides = (across.elements, tiling.groups["n"].elements)
    if caps.stages_in_cache and across and min(map(typical, sides)) >= caps.lanes:
        is_whole = all(dim in step.inputs[0].sizes for dim in tiling.groups["n"])
        is_plain = step is original or step.function is unchanged
        # What runs only once for a layer is not worth the longer compile.
        if is_whole and is_plain and not assembly.is_constant(step.inputs[0]):
            _add_transposing_map(assembly, step, across, tiling.groups["n"])
            return
    transposes = not caps.stages_in_cache and min(map(typical, sides)) >= _TRANSPOSED_SIDE // 2
    # An input that is only broadcast along the rows has nothing to transpose.
    transposes = transposes and any(dim in step.inputs[0].sizes for dim in tiling.groups["n"])
    if transposes:
        side = min(_TRANSPOSED_SIDE, caps.lanes)
        tiling = replace(tiling, tile=Tile(m=side, n=side))
    t = Writer()
    inputs = enumerate(map(tiling.fused, step.inputs))
    term = step.function(*(t.load(view, transposes=transposes and not i) for i, view in inputs))
    if step is not original and step.function is not unchanged:
        masks = tiling.fused(original.output.compose(step.sizes)).indexing.masks_over_dims
        term = values.select(values.all_of(mask.test for mask in masks), term, 0)
    t.store(tiling.fused(step.output), term)
    _add(assembly, t, tiling.tiles, _natural_layout(assembly, tiling, step.output))


def _accumulate(step: Contraction | Reduction) -> Callable[..., Expr]:
    def widened(x: Expr) -> Expr:
        return values.cast(x, step.sum_type)

    if isinstance(step, Contraction):
        return lambda total, a, b: values.fma(widened(a), widened(b), total)
    return lambda total, x: step.combine(total, widened(x))


def _sum_parts(step: Contraction | Reduction) -> tuple[Tile, View, list[View], Combine]:
    if isinstance(step, Contraction):
        return step.batch | step.m | step.n, step.c, [step.a, step.b], Combine.SUM
    fill = None if step.combine is Combine.SUM else step.combine.neutral(step.source.type)
    return step.sizes, step.output, [replace(step.source, fill=fill)], step.combine


def _with_shared_sums(caps: Capabilities, tiling: _Tiling, step: Reduction) -> _Tiling:
    """Where results are too few to keep a GPU busy, several lanes take each sum."""
    busy = caps.rates.processors * _BUSY_SUBGROUPS
    width, idle = tiling.tile.extent("n"), busy // typical(tiling.counts.elements)
    wanted = min(idle, typical(step.k.elements) // _ROWS, caps.lanes)
    if caps.stages_in_cache or wanted < 2:
        return tiling
    lanes = 1 << wanted.bit_length() - 1
    n = min(width, caps.lanes // lanes * _ROWS)
    if not tiling.groups["m"]:  # with no rows, the lanes that are left over go along the columns
        n = max(n, caps.lanes // lanes)
    tile = Tile(m=max(1, caps.lanes // lanes // n), n=n, k=lanes)
    return _Tiling({**tiling.groups, "k": step.k}, tile)


def sum_tiling(caps: Capabilities, step: Contraction | Reduction) -> _Tiling:
    sizes, output, sources, _ = _sum_parts(step)
    tiling = _tiling(caps, sizes, output, sources)
    terms = in_memory_order(sources[0], step.k)
    run = typical(contiguous_run(sources[0], step.k).elements)
    columns = list(significant(tiling.groups["n"]))[-1:]
    along_columns = any(distance(view, dim) == 1 for view in sources for dim in columns)
    if run < caps.lanes or (along_columns and typical(tiling.groups["n"].elements) >= caps.lanes):
        return _with_shared_sums(caps, tiling, step) if isinstance(step, Reduction) else tiling
    per_lane = max(1, caps.linear.slot_bytes // sources[0].type.bytes)
    width = caps.lanes * _snug(-(-run // caps.lanes), per_lane)
    groups = {"m": sizes, "n": Tile(), "k": step.k.without(terms) | terms}
    if caps.linear.block_lane_masks:  # a block cannot go on from one run to the next
        runs = (contiguous_run(view, step.k) for view in sources)
        long = (x for x in runs if typical(x.elements) >= caps.lanes)
        groups["k"] = min(long, key=lambda x: typical(x.elements))
    return _Tiling(groups, Tile(m=_snug(typical(sizes.elements), _ROWS), k=width))


def split_count(caps: Capabilities, tiling: _Tiling, length: int) -> int:
    """Enough subgroups to fill the device, each with a sum that is worth its start."""
    steps = -(-length // tiling.tile.extent("k"))
    wanted = (
        caps.rates.processors
        * min(caps.subgroups, _BUSY_SUBGROUPS)
        // typical(tiling.counts.elements)
    )
    count = max(1, min(wanted, steps // 64), -(-steps // LONGEST_SUM))
    return -(-steps // -(-steps // count))


def _shared_layout(lanes: int, tile: Tile) -> FragmentLayout:
    """Lanes go along the sum first."""
    layout = FragmentLayout()
    for dim in "knm":
        count = min(lanes, tile.extent(dim))
        layout = layout.repeated(dim, tile.extent(dim) // count).repeated(dim, count, LANE)
        lanes //= count
    return layout


def add_sum(assembly: Assembly, step: Contraction | Reduction) -> None:
    tiling = sum_tiling(assembly.caps, step)
    splits = split_count(assembly.caps, tiling, typical(step.k.elements))
    finish = None
    if splits > 1:
        tiling = replace(tiling, groups={"k": step.k, **tiling.groups})
        step, finish = with_partial_sums(assembly, step, splits)
    t, tile, (_, output, sources, combine) = Writer(), tiling.tile, _sum_parts(step)
    steps = Nest.over(Tile((part_name(dim), size) for dim, size in step.k.items()))
    if "k" in tiling.groups:
        inner = tiling.groups["k"]
        outer = Tile((part_name(dim), size) for dim, size in step.k.without(inner).items())
        steps = Nest.over(outer | {"k": inner.elements}, tile)
        steps = (steps.flattened("k") if outer and splits > 1 else steps).split("k", splits)
    block_terms = step.block_terms if combine is Combine.SUM else UNBOUNDED
    total = t.accumulator("mnk", combine.neutral(step.sum_type), block_terms)
    with t.loop(steps):
        t.update(total, _accumulate(step)(total, *(t.load(tiling.fused(x)) for x in sources)))
    if tile["k"] == 1:
        layout = _natural_layout(assembly, tiling, output)
    else:
        layout, total = _shared_layout(assembly.caps.lanes, tile), t.reduce(total, "k", combine)
    operands = (t.load(tiling.fused(view)) for view in step.operands)
    t.store(tiling.fused(output), step.epilogue(total, *operands))
    _add(assembly, t, Nest.over(Tile({SPLIT: splits})).around(tiling.tiles), layout)
    if finish:
        add_sum(assembly, finish)
