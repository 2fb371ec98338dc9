"""The plain schedule: each lane works out its own results, with no multiply instruction.

It takes any map, reduction or contraction. The result is cut into tiles of columns `n`, which are
contiguous, by rows `m`, which are all its other dimensions. A sum is a loop around the tile,
unless its terms are what is contiguous: then the lanes share each sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilewright.builder.access import exchange, load, request, store
from tilewright.builder.block_copy import copy_block
from tilewright.builder.fragment import Fragment, filled, map_elements, reduce, tests
from tilewright.builder.kernel import Builder
from tilewright.builder.long_sums import summing_nest
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr
from tilewright.ir.stmt import Action
from tilewright.ir.types import Kind, Type
from tilewright.plan.access import plan_access
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.operations import Combine, Contraction, Map, Reduction, unchanged
from tilewright.schedules.analysis.order import (
    contiguous_run,
    continues,
    distance,
    in_memory_order,
    is_masked,
    significant,
)
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.rewrites.matrices import SPLIT, fuse_groups, part_name, tile_origin
from tilewright.schedules.rewrites.partial_sums import LONGEST_SUM, with_partial_sums
from tilewright.tensor.flat import block_of, flattened
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View

NAME = "plain"
_SUBGROUPS = 4
_BUSY_SUBGROUPS = 16  # on each processor, to hide the latency of memory
_ROWS = 4  # independent results for each lane, to hide latency
_SHORT_RUN = 16
_TRANSPOSED_SIDE = 32
_TURNED_SIDE = 64
_COMBINERS: dict[Combine, Callable[[Expr, Expr], Expr]] = {
    Combine.SUM: lambda a, b: a + b,
    Combine.MAX: values.maximum,
    Combine.MIN: values.minimum,
}


@dataclass(frozen=True)
class _Tiling:
    """`groups` maps `m`, `n` and perhaps `k` to the dimensions fused as each."""

    groups: dict[str, Tile]
    tile: Tile

    @property
    def counts(self) -> Tile:
        return Tile((d, arith.ceil_div(self.groups[d].elements, self.tile[d])) for d in "mn")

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


@contextmanager
def _each_tile(assembly: Assembly, counts: Tile, tile: Tile) -> Iterator[tuple[Builder, Coord]]:
    caps = assembly.caps
    consumers = min(caps.subgroups, _SUBGROUPS)
    k = Builder(
        NAME, caps, arith.ceil_div(counts.elements, consumers), consumers, known=assembly.known
    )
    number = k.group * consumers + k.consumer
    with k.guarded(number < counts.elements):
        yield k, tile_origin(counts.unravel(values.minimum(number, counts.elements - 1)), tile)
    assembly.kernels.append(k.finish())


def _natural_layout(k: Builder, view: View, tile: Tile) -> FragmentLayout:
    if k.caps.linear.block_lane_masks:
        return FragmentLayout.of(("n", k.caps.lanes, LANE)).covering(tile)
    return plan_access(request(k, Action.LOAD, view), k.caps).layout.covering(tile)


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


def _add_turning_map(assembly: Assembly, step: Map, across: Tile, along: Tile) -> None:
    """A lone subgroup transposes in its registers, a block to each group."""
    groups = {"m": across, "n": along}
    outer = step.sizes.without([*across, *along])
    block = Tile((d, min(_TURNED_SIDE, arith.as_index(groups[d].elements).high)) for d in "mn")
    counts = Tile((part_name(dim), size) for dim, size in outer.items())
    counts |= {dim: arith.ceil_div(groups[dim].elements, block[dim]) for dim in "mn"}
    with _each_tile(assembly, counts, block) as (k, at):
        source, output, *operands = (
            block_of(flattened(fuse_groups(view, groups)), block, at)
            for view in (step.inputs[0], step.output, *step.inputs[1:])
        )
        function = None if step.function is unchanged else step.function
        copy_block(k, source, output, function, operands)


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
            _add_turning_map(assembly, step, across, tiling.groups["n"])
            return
    transposes = not caps.stages_in_cache and min(map(typical, sides)) >= _TRANSPOSED_SIDE // 2
    # An input that is only broadcast along the rows has nothing to transpose.
    transposes = transposes and any(dim in step.inputs[0].sizes for dim in tiling.groups["n"])
    if transposes:
        side = min(_TRANSPOSED_SIDE, caps.lanes)
        tiling = replace(tiling, tile=Tile(m=side, n=side))
    with _each_tile(assembly, tiling.counts, tiling.tile) as (k, at):
        output, *inputs = (
            tiling.fused(v).tile(tiling.tile, at) for v in (step.output, *step.inputs)
        )
        layout = _natural_layout(k, output, tiling.tile)
        loaded = [exchange(k, load(k, inputs.pop(0)), layout)] if transposes else []
        loaded += [load(k, view, layout) for view in inputs]
        if loaded:
            result = map_elements(k, step.function, *loaded)
        else:
            result = filled(k, "value", layout, step.function())
        if step is not original and step.function is not unchanged:
            real = tiling.fused(original.output.compose(step.sizes)).tile(tiling.tile, at)
            inside = tests(k, real, layout)
            result = map_elements(k, lambda x, test: values.select(test, x, 0), result, inside)
        store(k, output, result)


def _identity(combine: Combine, type_: Type) -> Expr:
    low, high = (-math.inf, math.inf) if type_.kind is Kind.FLOAT else type_.limits
    return values.constant({Combine.SUM: 0, Combine.MAX: low, Combine.MIN: high}[combine], type_)


def _accumulate(step: Contraction | Reduction) -> Callable[..., Expr]:
    def widened(x: Expr) -> Expr:
        return values.cast(x, step.sum_type)

    if isinstance(step, Contraction):
        return lambda total, a, b: values.fma(widened(a), widened(b), total)
    return lambda total, x: _COMBINERS[step.combine](total, widened(x))


def _sum_parts(step: Contraction | Reduction) -> tuple[Tile, View, list[View], Combine]:
    if isinstance(step, Contraction):
        return step.batch | step.m | step.n, step.c, [step.a, step.b], Combine.SUM
    fill = None if step.combine is Combine.SUM else _identity(step.combine, step.source.type)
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


def _total(
    k: Builder, step: Contraction | Reduction, tiling: _Tiling, at: Coord, splits: int
) -> Fragment:
    _, output, sources, combine = _sum_parts(step)
    tile = tiling.tile
    if tile["k"] == 1:
        layout = _natural_layout(k, tiling.fused(output).tile(tile, at), tile)
    else:
        layout, left = FragmentLayout(), k.caps.lanes
        for dim in "knm":
            lanes = min(left, tile.extent(dim))
            layout = layout.repeated(dim, tile.extent(dim) // lanes).repeated(dim, lanes, LANE)
            left //= lanes
    total = filled(k, "total", layout, _identity(combine, step.sum_type))
    loops, first = step.k, arith.as_index(0)
    if "k" in tiling.groups:
        steps = arith.ceil_div(step.k.elements, tile["k"])
        first += at[SPLIT] * arith.ceil_div(steps, splits)
        loops = Tile(k=values.minimum(arith.ceil_div(steps, splits), steps - first))
    with summing_nest(k, total, loops, step.block_terms) as term:
        if "k" in tiling.groups:
            term = Coord(k=(term["k"] + first) * tile["k"])
        else:
            term = Coord((part_name(dim), x) for dim, x in term.items())
        loaded = [load(k, tiling.fused(view).tile(tile, at | term), layout) for view in sources]
        map_elements(k, _accumulate(step), total, *loaded, into=total)
    if tile["k"] == 1:
        return total
    return reduce(k, total, ["k"], _COMBINERS[combine])


def add_sum(assembly: Assembly, step: Contraction | Reduction) -> None:
    tiling = sum_tiling(assembly.caps, step)
    splits = split_count(assembly.caps, tiling, typical(step.k.elements))
    finish = None
    if splits > 1:
        tiling = replace(tiling, groups={"k": step.k, **tiling.groups})
        step, finish = with_partial_sums(assembly, step, splits)
    counts = (Tile({SPLIT: splits}) if finish else Tile()) | tiling.counts
    with _each_tile(assembly, counts, tiling.tile) as (k, at):
        total = _total(k, step, tiling, at, counts.extent(SPLIT))
        region = Region(tiling.tile.without("k"), at)
        operands = [load(k, tiling.fused(v).sub(region), total.layout) for v in step.operands]
        output = tiling.fused(_sum_parts(step)[1]).sub(region)
        store(k, output, map_elements(k, step.epilogue, total, *operands))
    if finish:
        add_sum(assembly, finish)
