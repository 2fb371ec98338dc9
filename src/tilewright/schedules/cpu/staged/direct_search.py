"""The tiles and blocks that a direct staged kernel could take."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilewright.schedules.cpu.staged.config import Offer
from tilewright.schedules.cpu.staged.cost import Costs, Extents, Work, pieces, volume
from tilewright.schedules.cpu.staged.direct import shared_windows, staged_pitch
from tilewright.schedules.cpu.staged.product import longest_step
from tilewright.schedules.cpu.staged.scratch import spans
from tilewright.schedules.rewrites import padded_taps
from tilewright.tensor.algebra import divisors

_REGISTER_TILES = 3
_MOST_ROWS = 1024
_MOST_UNROLLED_PRODUCTS = 48
_LONG_SUM = 1024


def _unroll(costs: Costs, count: int) -> int:
    instruction, size = costs.instruction, costs.form.problem.k["k"]
    if instruction.m > 1 or not isinstance(size, int):
        return instruction.k
    steps = -(-size // instruction.k)
    most = 3 if steps == 3 else min(4, max(1, _MOST_UNROLLED_PRODUCTS // count))
    return instruction.k * max(n for n in divisors(steps) if n <= most)


def _tiles(costs: Costs) -> list[tuple[Extents, int, int]]:
    """The few tiles that waste least, each with its rows and vectors in instructions."""
    unit, outer, terms = costs.instruction.m, list(costs.m)[-2:-1], volume(costs.k)
    found = []
    for most, vectors in costs.register_tiles():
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


def _kept_share(costs: Costs, tile: Extents) -> float:
    """Of the taps. It is 1 unless skipping those that see only padding is worth its tests."""
    problem = costs.form.problem
    if not tile or problem.a.fill is not None:
        return 1
    kept = padded_taps.unskipped_share(problem.a, problem.m, problem.k.without(["k"]))(tile["m"])
    is_free = costs.is_constant or problem.sum_type.is_integer
    return kept if kept < padded_taps.WORTH_SKIPPING ** (1 if is_free else 2) else 1


def _work(costs: Costs, tile: Extents, shape: tuple[int, int], block: Extents, kept: float) -> Work:
    """`shape` has the register tile's rows and vectors, in instructions."""
    instruction, (rows, vectors) = costs.instruction, shape
    height, width = rows * instruction.m, vectors * instruction.n
    results, terms = ({dim: block[dim] for dim in dims} for dims in (costs.m, costs.k))
    windows = shared_windows(costs.form, instruction, block)
    staged, steps, tiles = spans(block, windows), pieces(costs.k, terms), pieces(results, tile)
    if not tile:
        lines = results[list(results)[-2]]
        length = (lines - 1) * staged_pitch(windows, block) + block["m"]
        tiles = tiles // lines // block["m"] * -(-length // height)
    panel_bytes = volume(terms) * width * instruction.b_type.bytes
    rows_bytes = volume(staged) * instruction.a_type.bytes
    sums_bytes = tiles * height * width * instruction.sum_type.bytes
    return Work(
        steps * costs.staging_clocks(staged, "k" if instruction.k > 1 else "", windows),
        steps * tiles * kept * costs.tile_clocks(rows, vectors, volume(terms), terms["k"]),
        volume(results) * width * costs.write_clocks(results, width)
        + costs.overflow_clocks(sums_bytes),
        steps * volume(terms) * width * costs.fill_clocks(width),
        steps * panel_bytes,
        rows_bytes,
        sums_bytes,
        steps,
        panel_bytes,
    )


def offers(costs: Costs) -> Iterator[Offer]:
    instruction, cores = costs.instruction, costs.caps.rates.processors
    may_split = isinstance(costs.form.problem.k.elements, int)
    most_terms = longest_step(instruction, costs.form.problem.block_terms)
    for tile, rows, vectors in _tiles(costs):
        height, width = rows * instruction.m, vectors * instruction.n
        unroll = _unroll(costs, rows * vectors)
        term_blocks = [terms for terms in costs.term_blocks(unroll) if volume(terms) <= most_terms]
        kept = _kept_share(costs, tile)
        for results in costs.row_blocks(tile, _MOST_ROWS):
            if not tile and 1 in list(results.values())[-2:]:
                continue
            # After the longest blocks that fit come enough of them to share a long sum out.
            idle = cores // (costs.batch * pieces(costs.m, results))
            wanted = [1, idle] if idle > 1 and volume(costs.k) >= _LONG_SUM else [1]
            for terms in term_blocks:
                panel_bytes = volume(terms) * width * instruction.b_type.bytes
                if panel_bytes > costs.budget_bytes or pieces(costs.k, terms) < wanted[0]:
                    continue
                work = _work(costs, tile, (rows, vectors), terms | results, kept)
                if work.rows_bytes + panel_bytes <= 0.6 * costs.budget_bytes:
                    sharing = min(costs.sharings(work, results, width, may_split))
                    shape = height, width, unroll, tile
                    yield Offer(sharing, instruction, *shape, results | terms, skips=kept < 1)
                    if not (wanted := [steps for steps in wanted if steps > work.steps]):
                        break
