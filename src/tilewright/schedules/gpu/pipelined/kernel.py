"""The GPU contraction: a group multiplies one tile at a time, fed by a pipeline.

Nothing here names an instruction. On Hopper the builder makes it TMA and `wgmma` with producer
warps; on sm80, `cp.async` and `mma.sync`; on Xe, prefetches, 2D loads and DPAS.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilewright.builder.kernel import Builder
from tilewright.builder.long_sums import multiplying_steps
from tilewright.builder.multiply import (
    multiply,
    multiplying_kernel,
    new_accumulator,
    operand_feed,
)
from tilewright.builder.pipeline import Feed, pipeline
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Index
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.multiply import MultiplyPlan
from tilewright.schedules.analysis.order import distance
from tilewright.schedules.assembly import Assembly, tensor_bytes
from tilewright.schedules.rewrites.matrices import SPLIT, Matrices, tile_origin
from tilewright.schedules.rewrites.skipping import Skip
from tilewright.schedules.storing import store_sums
from tilewright.tensor.algebra import divisors
from tilewright.tensor.tile import Coord, Tile

_WIDEST_BAND = 12
_PRODUCER_REGISTERS = 40
_REGISTERS_BESIDE_SUMS = 48


@dataclass(frozen=True)
class Pipelined:
    plan: MultiplyPlan
    depth: int
    output_buffers: int = 1
    splits: int = 1
    resident_groups: int = 1
    staged: bool = False  # even on a target that would prefetch
    producer_warpgroups: int = 1
    skip: tuple[str, Skip] | None = None  # with the dimension, m or n, that has the positions


def _tile_order(form: Matrices, tile: Tile, splits: int) -> tuple[Tile, str]:
    """Neighbouring groups take a band of the shorter side, and so share tiles in the cache."""
    counts = {dim: arith.ceil_div(form.sizes[dim], tile[dim]) for dim in "mn"}
    short, long = sorted("nm", key=lambda dim: typical(form.sizes[dim]))
    whole = counts[short]
    bands = [n for n in divisors(whole) if 3 < n <= _WIDEST_BAND] if isinstance(whole, int) else []
    band: Index = max(bands) if bands else whole
    # Products that interleave in the largest tensor, as groups and phases do, run side by side.
    largest = max((form.a, form.b, form.c), key=tensor_bytes)
    sweep = typical(largest.indexing.shape.elements) // _WIDEST_BAND
    inner = Tile((d, n) for d, n in form.batch.items() if distance(largest, d) * typical(n) < sweep)
    order = {SPLIT: splits, "band": whole // band, long: counts[long], **inner, short: band}
    return form.batch.without(inner) | order, short


def start_kernel(
    name: str, assembly: Assembly, config: Pipelined, tiles: Index, multiple: int = 1
) -> Builder:
    """With producers, groups stay for many tiles: the next one loads while this one is stored."""
    caps, plan = assembly.caps, config.plan
    seats = caps.rates.processors * config.resident_groups // multiple * multiple
    groups = values.minimum(tiles, seats) if plan.instruction.asynchronous else tiles
    name = f"{name}/{plan.instruction.family}"
    k = multiplying_kernel(name, caps, plan, groups, assembly.known, config.producer_warpgroups)
    k.resident_groups = config.resident_groups
    k.note(f"{tiles} tiles, {config.depth} stages, {config.splits} splits of the sum")
    return k


def register_budgets(
    caps: Capabilities, sum_slots: int, consumers: int, producers: int, producers_copy: bool
) -> tuple[int, int]:
    """For each lane of a producer and of a consumer. Producers that only issue boxes need very
    few."""
    even = min(caps.processor_registers // (consumers + producers), caps.registers) // 8 * 8
    needed = arith.round_up(sum_slots + _REGISTERS_BESIDE_SUMS, 8)
    if needed <= even or not caps.register_budgets:
        return even, even
    total = even * (consumers + producers)
    if producers_copy:
        return (total - needed * consumers) // producers // 8 * 8, needed
    most = min((total - _PRODUCER_REGISTERS * producers) // consumers, caps.registers)
    return _PRODUCER_REGISTERS, most // 8 * 8


def share_registers(k: Builder, plan: MultiplyPlan) -> None:
    """Producers hand registers to consumers that are short of them."""
    if k.roles is not None:
        copy = k.roles.active_producers > 1
        producer, consumer = register_budgets(
            k.caps, plan.sum_slots, k.consumers, k.producers, copy
        )
        if _PRODUCER_REGISTERS <= producer < consumer:
            k.roles = replace(k.roles, producer_registers=producer, consumer_registers=consumer)


@contextmanager
def each_tile(k: Builder, tiles: Index) -> Iterator[Expr]:
    if k.groups == tiles:
        yield k.group
        return
    with k.loop("tile", tiles, k.group, k.groups) as number:
        yield number


def add_kernel(assembly: Assembly, form: Matrices, config: Pipelined) -> None:
    plan, tile = config.plan, config.plan.tile
    order, banded = _tile_order(form, tile, config.splits)
    k = start_kernel("pipelined", assembly, config, order.elements)
    with each_tile(k, order.elements) as number:
        place = order.unravel(number)
        place += Coord({banded: place["band"] * order[banded]})
        origin = tile_origin(place, tile)
        steps, first = form.steps(tile.extent("k"), config.splits, place[SPLIT])
        first_taps = Coord()
        if config.skip:
            rows, skip = config.skip
            tap, first_tap, count = skip.needed(origin[rows], tile.extent(rows))
            steps, first_taps = steps | {tap: count}, Coord({tap: first_tap})

        def feeds(step: Coord) -> list[Feed]:
            at = origin | step | {"k": (first + step["k"]) * tile["k"]}
            # The bounds of a sum lose what its parts had in common.
            at |= {
                t: values.minimum(x + step[t], form.outer_k[t] - 1) for t, x in first_taps.items()
            }
            operands = ((form.a, "m"), (form.b, "n"))
            return [operand_feed(plan, view.tile(tile, at), dim) for view, dim in operands]

        sums = new_accumulator(k, plan)
        with (
            multiplying_steps(k, plan, sums, steps.elements, form.block_terms) as after_step,
            pipeline(k, steps, feeds, config.depth, config.staged) as (_, (a, b)),
        ):
            multiply(k, plan, sums, a, b)
            after_step()
        store_sums(k, form, plan, origin, sums, config.output_buffers)
    share_registers(k, plan)
    assembly.kernels.append(k.finish())
