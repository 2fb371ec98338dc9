"""The staged schedule's offers: direct and Winograd, with their tiles and blocks."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from tilewright.ir.estimate import typical
from tilewright.ir.types import F32, Type
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan, usable_instructions
from tilewright.problems.operations import Contraction
from tilewright.schedules import lanewise
from tilewright.schedules.assembly import Assembly, Choice
from tilewright.schedules.split import with_partial_sums
from tilewright.schedules.staged.costs import (
    Costs,
    Extents,
    Sharing,
    Work,
    pieces,
    volume,
)
from tilewright.schedules.staged.direct import Direct, shared_windows, staged_pitch
from tilewright.schedules.staged.form import Arrangement, Form, Window, arrangement, form_of
from tilewright.schedules.staged.kernel import Blocking, add_kernels
from tilewright.schedules.staged.scratch import spans
from tilewright.schedules.staged.winograd import Winograd, with_short_windows
from tilewright.tensor.algebra import divisors
from tilewright.tensor.tile import Tile

_OFFERS = 6  # of each form
_REGISTER_TILES = 3
_MOST_ROWS = 1024
_MOST_TILES = 64
_MOST_UNROLLED_PRODUCTS = 48
_FEWEST_CHANNELS = 8  # below these, the transforms cost more than they save


@dataclass(frozen=True)
class _Offer:
    """`windows` are those that Winograd takes. `tile` is the method's."""

    sharing: Sharing
    instruction: MultiplyInstruction
    rows: int
    width: int
    unroll: int
    tile: Extents
    block: Extents
    windows: Sequence[Window] = ()

    @property
    def clocks(self) -> float:
        return self.sharing.clocks

    def label(self, swapped: bool) -> str:
        sharing = self.sharing
        kind = "winograd" if self.windows else f"staged/{self.instruction.family}"
        tile = Tile(self.tile) if self.tile else "lines"
        label = f"{kind} {self.rows}x{self.width} {tile}, blocks {Tile(self.block)}"
        label += f", {sharing.panels} panels, {sharing.splits} splits"
        return (
            label
            + ", swapped" * swapped
            + ", packed" * sharing.packs
            + ", prefetched" * sharing.fetches
        )


def _build(problem: Contraction, arranged: Arrangement, offer: _Offer, assembly: Assembly) -> None:
    sharing, finish = offer.sharing, None
    if sharing.splits > 1:
        problem, finish = with_partial_sums(assembly, problem, sharing.splits)
    plan = MultiplyPlan(
        offer.instruction, Tile(m=offer.rows, n=offer.width, k=offer.unroll), Tile()
    )
    blocking, form = Blocking(plan, Tile(offer.block), *sharing[1:]), form_of(problem, arranged)
    if offer.windows:
        method = Winograd(with_short_windows(form, offer.windows), blocking, Tile(offer.tile))
        add_kernels(assembly, method)
    else:
        add_kernels(assembly, Direct(form, blocking, Tile(offer.tile)))
    if finish:
        lanewise.add_sum(assembly, finish)


def _register_tiles(costs: Costs) -> Iterator[tuple[int, int]]:
    """The most rows for each count of vectors, both in instructions."""
    caps, instruction = costs.caps, costs.instruction
    registers = caps.registers * 4 // instruction.sum_type.bytes - bool(instruction.spelling)
    for vectors in range(1, min(6, -(-costs.n["n"] // instruction.n)) + 1):
        if instruction.m > 1:  # eight tiles hold the sums and both operands
            rows = 2 * (vectors <= 2)
        else:
            rows = min(registers // 2, (registers - 1) // vectors - 1)
        if rows:
            yield rows, vectors


def _unroll(costs: Costs, count: int) -> int:
    instruction, size = costs.instruction, costs.form.problem.k["k"]
    if instruction.m > 1 or not isinstance(size, int):
        return instruction.k
    steps = -(-size // instruction.k)
    most = 3 if steps == 3 else min(4, max(1, _MOST_UNROLLED_PRODUCTS // count))
    return instruction.k * max(n for n in divisors(steps) if n <= most)


def _direct_tiles(costs: Costs) -> list[tuple[Extents, int, int]]:
    """The few tiles that waste least, each with its rows and vectors in instructions."""
    unit, outer, terms = costs.instruction.m, list(costs.m)[-2:-1], volume(costs.k)
    found = []
    for most, vectors in _register_tiles(costs):
        shapes = [{"m": rows * unit} for rows in range(1, most + 1)]
        for dim, lines in itertools.product(outer, range(2, most + 1)):
            shapes += [{dim: lines, "m": rows * unit} for rows in range(1, most // lines + 1)]

        def clocks(tile: Extents, vectors: int = vectors) -> float:
            each = costs.tile_clocks(volume(tile) // unit, vectors, terms, costs.k["k"])
            each += 2 * volume(tile) // unit
            return each * pieces(costs.m | costs.n, tile | {"n": vectors * costs.instruction.n})

        best = min(shapes, key=clocks)
        found.append((clocks(best), best, volume(best) // unit, vectors))
    found.sort(key=lambda entry: entry[0])
    tiles = [entry[1:] for entry in found[:_REGISTER_TILES] if entry[0] < 1.5 * found[0][0]]
    if unit > 1 and outer and all(w.row_step == 1 for w in costs.form.windows):
        tiles.append(({}, 2, tiles[0][2]))
    return tiles


def _direct_offers(costs: Costs) -> Iterator[_Offer]:
    instruction, form = costs.instruction, costs.form
    a_size, b_size, cores = (
        instruction.a_type.bytes,
        instruction.b_type.bytes,
        costs.caps.rates.processors,
    )
    for tile, rows, vectors in _direct_tiles(costs):
        width, height = vectors * instruction.n, rows * instruction.m
        unroll, fill = _unroll(costs, rows * vectors), costs.fill_clocks(width)
        term_blocks = costs.term_blocks(unroll)
        for block in costs.row_blocks(tile, _MOST_ROWS):
            if not tile and block[list(block)[-2]] == 1:
                continue
            idle = cores // (costs.batch * pieces(costs.m, block))
            tried = 0
            for terms in term_blocks:
                windows = shared_windows(form, instruction, block | terms)
                staged = spans(terms | block, windows)
                rows_bytes, panel_bytes = volume(staged) * a_size, volume(terms) * width * b_size
                steps = pieces(costs.k, terms)
                if rows_bytes + panel_bytes > 0.6 * costs.budget_bytes or (tried and steps < idle):
                    continue
                tiles = pieces(block, tile)
                if not tile:
                    pitch = staged_pitch(windows, block | terms)
                    lines = block[list(block)[-2]]
                    tiles = (
                        tiles
                        // lines
                        // block["m"]
                        * -(-((lines - 1) * pitch + block["m"]) // height)
                    )
                along = "k" if instruction.k > 1 else ""
                work = Work(
                    steps * costs.staging_clocks(staged, along, windows),
                    steps * tiles * costs.tile_clocks(rows, vectors, volume(terms), terms["k"]),
                    volume(block) * width * costs.write_clocks(block, width),
                    steps * volume(terms) * width * fill,
                    steps * panel_bytes,
                    rows_bytes,
                    tiles * height * width * instruction.sum_type.bytes,
                    steps,
                    panel_bytes,
                )
                sharing = min(costs.sharings(work, block, width, splits=_is_fixed(form)))
                yield _Offer(sharing, instruction, height, width, unroll, tile, block | terms)
                # A sum with few results is also tried in enough blocks to share it out.
                if tried or idle <= steps or volume(costs.k) < 1024:
                    break
                tried += 1


def _is_fixed(form: Form) -> bool:
    return isinstance(form.problem.k.elements, int)


def _transform_clocks(before: Sequence[int], after: Sequence[int]) -> float:
    """For one vector of each of a tile's points."""
    clocks, sizes = 10.0, list(before)
    for axis, count in enumerate(after):
        clocks += math.prod(sizes) / sizes[axis] * (0.9 * (sizes[axis] + count))
        sizes[axis] = count
    return clocks


def _winograd_offers(costs: Costs, taken: Sequence[Window]) -> Iterator[_Offer]:
    instruction, windows, lanes = costs.instruction, costs.form.windows, costs.caps.lanes
    taps = [costs.k[w.term] for w in windows]
    longest = [(6,)] if len(windows) == 1 and taps == [3] else []
    term_blocks = costs.term_blocks(lanes, whole=[w.term for w in windows])

    def points_for(outputs: Sequence[int]) -> list[int]:
        return [n + r - 1 for n, r in zip(outputs, taps, strict=True)]

    def products(outputs: Sequence[int]) -> int:
        tile = {w.row: n for w, n in zip(windows, outputs, strict=True)}
        return math.prod(points_for(outputs)) * pieces(costs.m, tile)

    # Small tiles have fewer points, and so smaller panels.
    fewest = min([*itertools.product((2, 3, 4), repeat=len(windows)), *longest], key=products)
    register_tiles = list(_register_tiles(costs))
    for outputs in {fewest, tuple(min(n, 2) for n in fewest)}:
        tile, points = (
            {w.row: n for w, n in zip(windows, outputs, strict=True)},
            points_for(outputs),
        )
        count = math.prod(points)
        inward, outward = _transform_clocks(points, points), _transform_clocks(points, outputs)
        filtering = _transform_clocks(taps, points) / lanes

        def cheapest(tiles: int, most: int, vectors: int) -> tuple[float, int, int]:
            rows = -(-tiles // -(-tiles // most))
            each = costs.tile_clocks(rows, vectors, 128, 128) * -(-tiles // rows)
            return each * pieces(costs.n, {"n": vectors * lanes}), rows, vectors

        shapes: dict[int, list[tuple[float, int, int]]] = {}
        for block in costs.row_blocks(tile, _MOST_TILES * volume(tile)):
            tiles = pieces(block, tile)
            if tiles not in shapes:
                ranked = sorted(cheapest(tiles, *shape) for shape in register_tiles)
                narrower = [shape for shape in ranked if shape[2] < ranked[0][2]]
                shapes[tiles] = ranked[:1] + narrower[:2]
            for _, rows, vectors in shapes[tiles]:
                width, padded = vectors * lanes, -(-tiles // rows) * rows
                sums_bytes = count * padded * width * F32.bytes
                for terms in term_blocks:
                    channels, staged = (
                        volume(terms) // math.prod(taps),
                        spans(terms | block, windows),
                    )
                    rows_bytes = (count * padded * channels + volume(staged)) * F32.bytes
                    if rows_bytes + sums_bytes <= 0.75 * costs.budget_bytes:
                        break
                else:
                    continue
                steps, panel = pieces(costs.k, terms), channels * width
                points_bytes = count * tiles * F32.bytes / costs.caps.rates.cache_bytes_per_clock
                each = (
                    costs.tile_clocks(rows, vectors, channels, terms["k"])
                    + (steps > 1) * rows * vectors
                )
                staging = costs.staging_clocks(staged, "k", windows)
                work = Work(
                    steps * (staging + channels * (tiles * inward / lanes + points_bytes)),
                    steps * count * padded // rows * each,
                    width * (volume(block) * costs.write_clocks(block, width) + points_bytes)
                    + tiles * vectors * outward,
                    steps
                    * panel
                    * (math.prod(taps) * costs.fill_clocks(width) + filtering + count / 8),
                    steps * count * panel * F32.bytes,
                    rows_bytes,
                    sums_bytes,
                    steps,
                    panel * F32.bytes,
                )
                sharing = min(costs.sharings(work, block, width, splits=False))
                unroll = 4 if rows * vectors <= 12 else 2
                yield _Offer(sharing, instruction, rows, width, unroll, tile, block | terms, taken)


def _takes(instruction_type: Type, stored: Type) -> bool:
    if not (instruction_type.is_integer and stored.is_integer):
        return instruction_type is stored
    (low, high), (least, most) = stored.limits, instruction_type.limits
    return least <= low and high <= most


def _packed_instruction(
    caps: Capabilities, a: Type, b: Type, total: Type
) -> MultiplyInstruction | None:
    fitting = (
        i
        for i in caps.packed_multiplies
        if i.sum_type is total and _takes(i.a_type, a) and _takes(i.b_type, b)
    )
    return max(fitting, key=lambda i: i.m * i.k / i.clocks, default=None)


def _best(
    problem: Contraction, arranged: Arrangement, offers: Iterator[_Offer]
) -> Iterator[Choice]:
    kinds: dict[tuple[int, ...], list[_Offer]] = {}
    for offer in offers:
        kinds.setdefault((offer.width, *offer.tile.values()), []).append(offer)
    clocks = attrgetter("clocks")
    leading = (offer for kind in kinds.values() for offer in heapq.nsmallest(2, kind, key=clocks))
    for offer in heapq.nsmallest(_OFFERS, leading, key=clocks):
        build = partial(_build, problem, arranged, offer)
        yield Choice(offer.label(arranged.swapped), offer.clocks, build)


def choices(assembly: Assembly, problem: Contraction, to_beat: float) -> Iterator[Choice]:
    caps, lanes = assembly.caps, assembly.caps.lanes
    (fma,) = usable_instructions(caps, problem.product_type, problem.sum_type)
    rows, columns, terms = (typical(d.elements) for d in (problem.m, problem.n, problem.k))
    products = typical(problem.batch.elements) * rows * columns * terms
    least = products * fma.clocks / lanes / caps.rates.processors
    for swapped in (False, True):
        a, b = (problem.b, problem.a) if swapped else (problem.a, problem.b)
        if min(rows, columns) == 1 and (rows if swapped else columns) == 1:
            continue
        if swapped and assembly.is_constant(a) and columns >= lanes and a.type.bits < 32:
            continue
        packed = _packed_instruction(caps, a.type, b.type, problem.sum_type)
        for instruction in filter(None, (packed, fma if 1.1 * least < to_beat else None)):
            arranged = arrangement(problem, swapped, not assembly.is_constant(b), instruction.k)
            costs = Costs(assembly, form_of(problem, arranged), instruction)
            for choice in _best(problem, arranged, _direct_offers(costs)):
                to_beat = min(to_beat, choice.clocks)
                yield choice
    if problem.sum_type is F32 and columns >= _FEWEST_CHANNELS and least < 4 * to_beat:
        yield from _winograd_choices(assembly, problem, fma)


def _winograd_choices(
    assembly: Assembly, problem: Contraction, fma: MultiplyInstruction
) -> Iterator[Choice]:
    if not isinstance(problem.k.elements, int):
        return
    arranged = arrangement(problem, False, not assembly.is_constant(problem.b), 2)
    form = form_of(problem, arranged)
    m, k = form.problem.m, form.problem.k
    # In a weight gradient, the terms are positions and the rows are taps.
    windows = [
        w
        for w in sorted(form.windows, key=lambda w: list(m).index(w.row))
        if w.row_step == 1 and w.term != "k" and 1 < k.extent(w.term) < 2 * typical(m[w.row])
    ][-2:]
    if windows and k.extent("k") >= _FEWEST_CHANNELS:
        costs = Costs(assembly, with_short_windows(form, windows), fma)
        yield from _best(problem, arranged, _winograd_offers(costs, windows))
