"""The register tiles that the CPU contraction could take, and what each would cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tilewright.ir.estimate import typical
from tilewright.ir.types import Type
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan, usable_instructions
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import contiguous_run, distance, is_masked
from tilewright.schedules.assembly import Assembly, Candidate, Packing, kind_of
from tilewright.schedules.cost import traffic
from tilewright.schedules.cpu.tiled.kernel import Tiled, tile_program
from tilewright.schedules.rewrites import padded_taps
from tilewright.schedules.rewrites.matrices import Grouping, as_matrices, innermost, loop_counts
from tilewright.schedules.rewrites.packed_weights import PackedWeights, packed_weights
from tilewright.schedules.rewrites.partial_sums import split_counts
from tilewright.schedules.rewrites.repack import into_panels, repack_clocks, with_contiguous_axis
from tilewright.schedules.rewrites.split_k import split_k
from tilewright.tensor.algebra import divisors
from tilewright.tensor.tile import Tile

_MOST_ROWS = 8  # each needs an address register of its own
_MOST_UNROLLED = 4
# In a network, other layers have pushed the weights out of the cache since their last use.
_WORTH_FETCHING_BYTES = 2**17
_FEWEST_FETCHING_TILES = 2
_MOST_SCATTERED_TERMS = 2048
_FAR_RESULT_BYTES = 2**23


class TiledCosts(NamedTuple):
    """A step is one term of a register tile. A share is of the step's multiplies or loads."""

    slowdown: float
    fma_latency_clocks: float
    load_clocks: float
    branch_clocks: float  # for a row whose mask needs a branch
    converting_clocks: float  # for a row of another type
    unpacked_clocks: float  # for a vector that is read where it lies
    masked_clocks: float  # more, if that has a mask
    far_feed_slowdown: float  # for a panel that does not stay in the cache
    exposed_loads: float
    exposed_feed: float
    one_vector_share: float
    crowded_share: float
    strided_share: float
    unpacked_share: float
    run_clocks: float  # to start an inner sum
    run_row_clocks: float
    store_clocks: float  # for a vector
    scatter_clocks: float  # for each lane of one that is not contiguous
    narrowing_clocks: float
    tile_clocks: float
    copy_clocks_per_byte: float


@dataclass(frozen=True)
class _Form:
    """`packs` copies the vector operand into panels. `transposes` names the axis that a copy of the
    broadcast operand is to have contiguous. Either copy is the shared `weights`, if given."""

    grouping: Grouping
    packs: bool
    transposes: str | None = None
    weights: PackedWeights | None = None

    @property
    def reads_strips(self) -> bool:
        """Whether its vectors come from the shared weights."""
        return bool(self.weights) and not self.grouping.swapped

    @property
    def packing(self) -> Packing:
        copies_b = self.transposes if self.grouping.swapped else self.packs
        return Packing.SHARED if self.weights else Packing.OWN if copies_b else Packing.NONE


def _inner_sum(problem: Contraction, swapped: bool, packs: bool) -> Tile:
    """The longest end of the sum that both operands step through evenly, with no mask."""
    rows, columns = (problem.b, problem.a) if swapped else (problem.a, problem.b)
    run = contiguous_run(rows, problem.k)
    if packs and run and list(run)[-1] in innermost(problem.k):
        return run
    unmasked = [d for d in problem.k if not (is_masked(rows, d) or is_masked(columns, d))]
    return innermost(problem.k.only(unmasked) or problem.k)


def _forms(problem: Contraction, weights: PackedWeights | None) -> Iterator[_Form]:
    for swapped in (False, True):
        rows, columns = (problem.n, problem.m) if swapped else (problem.m, problem.n)
        broadcast, vector = (problem.b, problem.a) if swapped else (problem.a, problem.b)
        direct = contiguous_run(vector, columns, through_masks=True)
        options = [(direct, False)] if direct else []
        # Packing a view of overlapping windows would multiply its size.
        if typical(vector.sizes.elements) <= 2 * typical(vector.indexing.shape.elements):
            options.append((innermost(columns), True))
        for parts, packs in options:
            m, n = (parts, rows) if swapped else (rows, parts)
            form = _Form(Grouping(m, n, _inner_sum(problem, swapped, packs), swapped), packs)
            if packs and not swapped:
                form = replace(form, weights=weights)
            yield form
            inner = list(form.grouping.k)[-1]
            axis = broadcast.indexing.direct_axis(inner)
            if swapped and weights:
                yield replace(form, transposes=inner, weights=weights)
            elif axis and distance(broadcast, inner) > 1:
                yield replace(form, transposes=axis)


def _band(
    caps: Capabilities, rows: int | None, columns: int, row_bytes: float, panel_bytes: float
) -> int:
    """Rows few enough to stay in the cache, and a thread's share as square as can be. `rows` are
    None if their number varies."""
    rates = caps.rates
    wanted = rates.far_cache_bytes / 2 / row_bytes
    if columns * panel_bytes <= rates.far_cache_bytes / 2:
        wanted = min(wanted, 4)
    if rows is None:
        return max(1, round(wanted))
    share = max(1.0, rows * columns / rates.processors)
    wanted = min(wanted, (share * panel_bytes / row_bytes) ** 0.5)
    bands = max(1, round(rows / max(1.0, wanted)))
    return -(-rows // bands)


def _build(problem: Contraction, form: _Form, config: Tiled, assembly: Assembly) -> None:
    plan, grouping = config.plan, form.grouping
    type_, original = plan.instruction.a_type, problem.a if grouping.swapped else problem.b
    if form.weights:
        problem = form.weights.in_problem(assembly, problem, fills=True)
    broadcast, vector = (problem.b, problem.a) if grouping.swapped else (problem.a, problem.b)
    total = padded_taps.total_of(assembly, original, type_) if config.skips else None
    if form.transposes and not (form.weights and grouping.swapped):
        transposed = with_contiguous_axis(assembly, broadcast, form.transposes, type_)
        transposed.add_to(assembly)
        broadcast = transposed.view
    if form.packs and not form.reads_strips:
        (dim,) = grouping.m if grouping.swapped else grouping.n
        order = problem.k.without(grouping.k) | grouping.k
        vector = vector.compose(vector.sizes | (problem.m | problem.n).only([dim]))
        stored = _packed_type(problem, form, plan.instruction)
        packed = into_panels(assembly, vector, dim, plan.tile.extent("n"), order, stored)
        packed.add_to(assembly)
        vector = packed.view
    a, b = (vector, broadcast) if grouping.swapped else (broadcast, vector)
    with split_k(
        assembly, replace(problem, a=a, b=b), config.split(grouping.k.elements).count
    ) as part:
        matrices = as_matrices(part, grouping)
        assembly.add(tile_program(matrices, config, total), config.sweeps(matrices))


def _far_clocks(
    assembly: Assembly, problem: Contraction, form: _Form, met_bytes: tuple[float, float]
) -> float:
    """Of making the copies, and of fetching what a thread meets of each operand."""
    caps, clocks = assembly.caps, 0.0
    operands = (problem.b, problem.a) if form.grouping.swapped else (problem.a, problem.b)
    for view, is_copied, size_bytes in zip(
        operands, (form.transposes, form.packs), met_bytes, strict=True
    ):
        share_bytes = view.touched_bytes / caps.rates.processors
        size_bytes = min(size_bytes, 2 * view.touched_bytes)
        if is_copied and not assembly.is_constant(view):
            copying = share_bytes * caps.costs[TiledCosts].copy_clocks_per_byte
            clocks += traffic.launch_clocks(caps) + copying
            clocks += (share_bytes + size_bytes) / traffic.fresh_rate(caps)
        elif view is problem.b and size_bytes > traffic.USABLE * caps.rates.far_cache_bytes:
            clocks += size_bytes / traffic.far_rate(caps, view.touched_bytes)
        elif assembly.is_constant(view):
            clocks += traffic.COLD_SHARE * size_bytes / traffic.far_rate(caps, view.touched_bytes)
    return clocks


def _packed_type(problem: Contraction, form: _Form, fma: MultiplyInstruction) -> Type:
    """A panel that only one tile reads is worth more narrow than converted."""
    vector = problem.a if form.grouping.swapped else problem.b
    is_narrow = form.reads_strips or form.grouping.shape[0] <= _MOST_ROWS
    return vector.type if is_narrow else fma.a_type


def _candidates(
    assembly: Assembly, problem: Contraction, form: _Form, fma: MultiplyInstruction
) -> Iterator[Candidate]:
    caps, grouping = assembly.caps, form.grouping
    rates, costs, size = caps.rates, caps.costs[TiledCosts], fma.a_type.bytes
    broadcast, vector = (problem.b, problem.a) if grouping.swapped else (problem.a, problem.b)
    m, n, inner = grouping.shape
    products, outer = loop_counts(problem, grouping)
    length, last = inner * outer, list(grouping.k)[-1]
    unroll = max(d for d in divisors(inner) if d <= _MOST_UNROLLED)
    if not isinstance(grouping.k.elements, int):
        unroll = _MOST_UNROLLED if grouping.k == problem.k else 1
    has_tails = not isinstance((grouping.n if grouping.swapped else grouping.m).elements, int)
    vector_bytes = _packed_type(problem, form, fma).bytes if form.packs else vector.type.bytes
    # Rows of a panel that lie whole pages apart crowd each other out of the caches and the TLB.
    pitch_bytes = distance(vector, last) * vector.type.bytes
    crowds = not form.packs and (
        length * pitch_bytes > 2**23 or (length > 128 and pitch_bytes % 1024 == 0)
    )
    row_step = 1 if form.transposes else distance(broadcast, last)
    # So do a tile's terms, if each has a line of its own and they are many.
    terms = min(length, typical(broadcast.indexing.shape.elements) // max(1, row_step))
    crowds_rows = row_step * size >= caps.cache_line_bytes and terms > _MOST_SCATTERED_TERMS
    line_clocks = caps.cache_line_bytes / traffic.far_rate(caps, math.inf)
    # Beyond the zero page, a masked row needs a branch for every element.
    branches = broadcast.indexing.masks and (
        is_masked(broadcast, last) or row_step * inner * size > caps.zero_page_bytes
    )
    row_clocks = costs.load_clocks + costs.branch_clocks * bool(branches)
    row_clocks += costs.converting_clocks * (broadcast.type is not fma.a_type)
    in_place = costs.unpacked_clocks + costs.masked_clocks * bool(vector.indexing.masks)
    vector_clocks = costs.load_clocks if form.packs else in_place
    widens = form.packs and vector_bytes < size
    columns_of_c = list(grouping.m if grouping.swapped else grouping.n)[-1]
    scatters = distance(problem.c, columns_of_c) != 1
    store_clocks = costs.scatter_clocks * caps.lanes if scatters else costs.store_clocks
    store_clocks += costs.narrowing_clocks * (problem.c.type.bytes < size)
    registers = caps.registers * caps.register_bytes // (caps.lanes * size)
    unskipped = padded_taps.unskipped_share(broadcast, problem.m, problem.k.without(grouping.k))
    activations = traffic.activation_clocks(caps, problem)
    inner_batch = tuple(traffic.inner_batch(caps, problem, problem.b.touched_bytes))
    # Tiles cross a large result in a way that hardware does not foresee.
    is_far = sum(x.touched_bytes for x in (problem.c, *problem.operands)) >= _FAR_RESULT_BYTES
    for rows, vectors in itertools.product(range(1, _MOST_ROWS + 1), range(1, 9)):
        if (rows + 1) * vectors + 1 > registers or rows > m or (vectors - 1) * fma.n >= n:
            continue
        width = vectors * fma.n
        panel_bytes = length * width * vector_bytes
        feed = rates.cache_bytes_per_clock / (
            costs.far_feed_slowdown if crowds or panel_bytes > rates.far_cache_bytes * 0.7 else 1
        )
        work = max((rows + widens) * vectors * fma.clocks, costs.fma_latency_clocks)
        loads = rows * row_clocks + vectors * vector_clocks
        if form.reads_strips:  # the last tile's spare strips need masks
            loads += costs.branch_clocks * (-n % width // fma.n)
        feeding = width * vector_bytes / feed
        step = (
            max(work, loads, feeding) + costs.exposed_loads * loads + costs.exposed_feed * feeding
        )
        step += costs.one_vector_share * loads * (vectors == 1)
        step += crowds * costs.crowded_share * work + crowds_rows * line_clocks
        step += (
            (row_step > 1) * costs.strided_share + (not form.packs) * costs.unpacked_share
        ) * work
        counts = -(-m // rows), -(-n // width)
        filled = (m + rows / 6) / (counts[0] * rows) if has_tails else 1
        tiles = products * counts[0] * counts[1]
        row_bytes = rows * min(length * size, broadcast.touched_bytes / (products * m) * 2)
        kept = 1.0 if grouping.swapped else unskipped(rows)
        skips = kept < padded_taps.WORTH_SKIPPING
        band = _band(caps, None if has_tails else counts[0], counts[1], row_bytes, panel_bytes)
        plan = MultiplyPlan(fma, Tile(m=rows, n=width, k=unroll), Tile())
        fetches = form.packs and counts[1] > 1 and vector.touched_bytes > _WORTH_FETCHING_BYTES
        fetches &= has_tails or band >= _FEWEST_FETCHING_TILES
        for splits in split_counts(max(1, inner // unroll), length, tiles, rates.processors):
            each = (
                length / splits * step * (kept if skips else 1)
                + outer * (costs.run_clocks + costs.run_row_clocks * rows)
                + rows * vectors * store_clocks
                + costs.tile_clocks
            )
            own, met_rows = -(-tiles * splits // rates.processors), min(band, counts[0])
            panels = min(counts[1] * products, -(-own // met_rows))  # that a thread meets
            met = (max(met_rows, own / panels) * row_bytes / splits, panels * panel_bytes / splits)
            clocks = traffic.beside(caps, own * each * filled * costs.slowdown, activations)
            clocks += _far_clocks(assembly, problem, form, met)
            if splits > 1:
                clocks += traffic.adding_clocks(caps, splits * products * m * n * size)
            clocks += skips * repack_clocks(assembly, vector)
            features = kind_of(
                swapped=grouping.swapped,
                packed=form.packs,
                transposed=form.transposes,
                skipping=skips,
            )
            label = ", ".join(
                (f"{rows}x{width}, k{unroll}, band {band}, {splits} splits", *features)
            )
            kind = kind_of("tiled", *features, splits=splits > 1)
            # With one panel for each thread, the next is another thread's.
            has_next = has_tails or panels > 1
            strip = (fma.n if form.reads_strips else width) if fetches and has_next else 0
            config = Tiled(plan, band, splits, skips, inner_batch, strip, is_far and splits == 1)
            build = partial(_build, problem, form, config)
            yield Candidate(label, kind, clocks, build, packing=form.packing)


def candidates(assembly: Assembly, problem: Contraction, to_beat: float) -> Iterator[Candidate]:
    for fma in usable_instructions(assembly.caps, problem.product_type, problem.sum_type):
        weights = packed_weights(assembly, problem)
        for form in _forms(problem, weights if weights and weights.suits(fma) else None):
            yield from _candidates(assembly, problem, form, fma)
