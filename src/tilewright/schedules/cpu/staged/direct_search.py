"""The tiles and blocks that a direct staged kernel could take."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilewright.builder.block_multiply import longest_step
from tilewright.builder.block_staging import spans
from tilewright.schedules.cpu.staged.config import Config, block_text, tile_text
from tilewright.schedules.cpu.staged.cost import Extents, Model, Work, pieces, volume
from tilewright.schedules.cpu.staged.direct import shared_windows, staged_pitch
from tilewright.schedules.rewrites import padded_taps
from tilewright.tensor.algebra import divisors

_REGISTER_TILES = 3
_MOST_ROWS = 1024
_MOST_UNROLLED_PRODUCTS = 48
_LONG_SUM = 1024


def _unroll(model: Model, count: int) -> int:
    instruction, size = model.instruction, model.form.problem.k["k"]
    if instruction.m > 1:
        return instruction.k
    if not isinstance(size, int):  # past its end, a window would multiply real elements by zeros
        slides = any(window.term == "k" for window in model.form.windows)
        return instruction.k * (1 if slides else 2)
    steps = -(-size // instruction.k)
    most = 3 if steps == 3 else min(4, max(1, _MOST_UNROLLED_PRODUCTS // count))
    return instruction.k * max(n for n in divisors(steps) if n <= most)


def _tiles(model: Model) -> list[tuple[Extents, int, int]]:
    """The few tiles that waste least, each with its rows and vectors in instructions."""
    unit, outer, terms = model.instruction.m, list(model.m)[-2:-1], volume(model.k)
    found, sought = [], []
    has_lines = unit > 1 and bool(outer) and all(w.row_step == 1 for w in model.form.windows)
    for most, vectors in model.register_tiles():
        shapes = [{"m": rows * unit} for rows in range(1, most + 1)]
        for dim, lines in itertools.product(outer, range(2, most + 1)):
            shapes += [{dim: lines, "m": rows * unit} for rows in range(1, most // lines + 1)]

        def clocks(tile: Extents, vectors: int = vectors) -> float:
            each = model.tile_clocks(volume(tile) // unit, vectors, terms, model.k["k"])
            each += model.costs.row_clocks * volume(tile) // unit
            return each * pieces(model.m | model.n, tile | {"n": vectors * model.instruction.n})

        best = min(shapes, key=clocks)
        found.append((clocks(best), best, volume(best) // unit, vectors))
        options = [(tile, volume(tile) // unit) for tile in shapes] + [({}, 2)] * has_lines
        sought += [
            (tile, rows, vectors)
            for tile, rows in options
            if model.seeks(tile_text, rows * unit, vectors * model.instruction.n, tile)
        ]
    found.sort(key=lambda entry: entry[0])
    tiles = [entry[1:] for entry in found[:_REGISTER_TILES] if entry[0] < 1.5 * found[0][0]]
    if has_lines:
        tiles.append(({}, 2, tiles[0][2]))
    return tiles + [tile for tile in sought if tile not in tiles]


def _kept_share(model: Model, tile: Extents) -> float:
    """Of the taps. It is 1 unless skipping those that see only padding is worth its tests."""
    problem = model.form.problem
    if not tile or problem.a.fill is not None:
        return 1
    kept = padded_taps.unskipped_share(problem.a, problem.m, problem.k.without(["k"]))(tile["m"])
    is_free = model.is_constant or problem.sum_type.is_integer
    return kept if kept < padded_taps.WORTH_SKIPPING ** (1 if is_free else 2) else 1


def _work(model: Model, tile: Extents, shape: tuple[int, int], block: Extents, kept: float) -> Work:
    """`shape` has the register tile's rows and vectors, in instructions."""
    instruction, (rows, vectors) = model.instruction, shape
    height, width = rows * instruction.m, vectors * instruction.n
    results, terms = ({dim: block[dim] for dim in dims} for dims in (model.m, model.k))
    windows = shared_windows(model.form, instruction, block)
    staged, steps, tiles = spans(block, windows), pieces(model.k, terms), pieces(results, tile)
    if not tile:
        lines = results[list(results)[-2]]
        length = (lines - 1) * staged_pitch(windows, block) + block["m"]
        tiles = tiles // lines // block["m"] * -(-length // height)
    each = model.tile_clocks(rows, vectors, volume(terms), terms["k"])
    each *= 1 if tile else model.costs.lines_slowdown
    stored = model.form.problem.b.type if model.is_packed else instruction.b_type
    panel_bytes = volume(terms) * width * stored.bytes
    rows_bytes = volume(staged) * instruction.a_type.bytes
    sums_bytes = tiles * height * width * instruction.sum_type.bytes
    return Work(
        steps * model.staging_clocks(staged, "k" if instruction.k > 1 else "", windows),
        steps * (tiles * kept * each + volume(terms) * width * model.widening_clocks()),
        volume(results) * width * model.write_clocks(results, width)
        + model.overflow_clocks(sums_bytes),
        steps * volume(terms) * width * model.fill_clocks(width),
        steps * panel_bytes,
        rows_bytes,
        sums_bytes,
        steps,
        panel_bytes,
    )


def direct_configs(model: Model) -> Iterator[Config]:
    instruction, cores = model.instruction, model.caps.rates.processors
    most_terms = longest_step(instruction, model.form.problem.block_terms)
    for tile, rows, vectors in _tiles(model):
        height, width = rows * instruction.m, vectors * instruction.n
        unroll = _unroll(model, rows * vectors)
        term_blocks = [terms for terms in model.term_blocks(unroll) if volume(terms) <= most_terms]
        kept = _kept_share(model, tile)
        for results in model.row_blocks(tile, _MOST_ROWS):
            if not tile and 1 in list(results.values())[-2:]:
                continue
            # After the longest blocks that fit come enough of them to share a long sum out.
            idle = cores // (model.batch * pieces(model.m, results))
            wanted = [1, idle] if idle > 1 and volume(model.k) >= _LONG_SUM else [1]
            for terms in term_blocks:
                panel_bytes = volume(terms) * width * instruction.b_type.bytes
                if panel_bytes > model.budget_bytes or pieces(model.k, terms) < wanted[0]:
                    continue
                work = _work(model, tile, (rows, vectors), terms | results, kept)
                if work.rows_bytes + panel_bytes <= 0.6 * model.budget_bytes:
                    shape, block = (height, width, unroll, tile), results | terms
                    is_sought = model.seeks(block_text, block)
                    for sharing in model.sharings(work, results, width, 1, is_sought):
                        yield Config(sharing, instruction, *shape, block, skips=kept < 1)
                    if not (wanted := [steps for steps in wanted if steps > work.steps]):
                        break
