"""From a tile program to a kernel: its groups, their roles, and the loop over tiles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tilewright.builder.kernel import Builder
from tilewright.builder.ring import most_sum_slots, resident, share_registers
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index
from tilewright.ir.kernel import Kernel
from tilewright.ir.requirements import Requirements
from tilewright.plan.capabilities import Capabilities
from tilewright.tiles import ir
from tilewright.tiles.lines import blaming
from tilewright.tiles.lowering.statements import Lowering, buffer_name, feeds_of
from tilewright.tiles.nest import BACKWARDS, LANE_NUMBER, TILE_NUMBER, share_of
from tilewright.tiles.passes.assign_roles import matrix_products
from tilewright.tiles.passes.hoist_loads import hoisted_registers
from tilewright.tiles.passes.pipeline import run_passes
from tilewright.tiles.place import Place
from tilewright.tiles.printer import format_program
from tilewright.tiles.products import MatrixProduct

_FEW_LOADS = 3


def _builder(program: ir.TileProgram, caps: Capabilities, known: Requirements | None) -> Builder:
    products, groups = matrix_products(program), program.groups
    if groups is None:
        owners = {
            ir.Owner.SUBGROUP: program.subgroups,
            ir.Owner.LANE: program.subgroups * caps.lanes,
        }
        groups = arith.ceil_div(program.tiles.counts.elements, owners.get(program.owner, 1))
    roles = program.producers
    producers = roles.warpgroups * products[0].plan.instruction.subgroups if roles else 0
    k = Builder(program.name, caps, groups, program.subgroups, producers, known)
    k.resident_groups = program.resident_groups
    if roles:
        k.tma_producers, k.copies_in_flight = roles.for_tma, roles.copies_in_flight
        k.loads_by_tma = roles.use_tma
    k.note(*(product.plan for product in products), *program.notes)
    return k


def _in_turn(k: Builder, program: ir.TileProgram, number: Expr, count: Index) -> Expr:
    """What is taken at this turn of so many."""
    if not program.is_reversible:
        return number
    turned = values.select(BACKWARDS > 0, count - 1 - number, number)
    return k.let("turn", values.minimum(values.maximum(turned, 0), count - 1))


@contextmanager
def _each_tile(k: Builder, program: ir.TileProgram) -> Iterator[tuple[Expr, Expr]]:
    """The tile's number, and that number within the tiles' range."""
    owner, count = program.owner, program.tiles.counts.elements
    if owner is ir.Owner.GROUP and k.groups != count:
        with k.loop("tile", count, k.group, k.groups) as turn:
            number = _in_turn(k, program, turn, count)
            yield number, number
        return
    group = _in_turn(k, program, k.group, k.groups)
    if owner is ir.Owner.GROUP:
        yield group, group
    elif owner is ir.Owner.SUBGROUP:
        number = group * k.consumers + k.consumer
        with k.guarded(number < count):
            yield number, values.minimum(number, count - 1)
    else:  # lanes past the end repeat the last tile's work
        number = (group * k.consumers + k.consumer) * k.caps.lanes + k.lane
        yield number, values.minimum(number, count - 1)


def _accumulator_slots(k: Builder, program: ir.TileProgram) -> int:
    """For each lane. Several products, or many operands, get all that the producers can spare."""
    multiplies = ir.find(program.body, ir.Multiply)
    own = {x.accumulator: x.product for x in multiplies}.values()
    products = [product for product in own if isinstance(product, MatrixProduct)]
    loads = max((len(x.loads) + len(x.kept) for x in ir.find(program.body, ir.Store)), default=0)
    if len(products) == 1 and loads <= _FEW_LOADS:
        return products[0].plan.sum_slots + hoisted_registers(program, products[0])
    copy = k.roles is not None and k.roles.active_producers > 1
    return most_sum_slots(k.caps, k.consumers, k.producers, copy, k.resident_groups)


def _with_shares(k: Builder, program: ir.TileProgram, place: Place) -> Place:
    """Warpgroups keep to their own rows of the tile, if every product has those, and to their own
    columns of a lone product."""
    products = matrix_products(program)
    for dim in place.extents if products else ():
        first = products[0].distribution
        if all([*x.m] == [dim] for x in products) or (dim in products[0].n and not products[1:]):
            start = place.origin[dim] + first.start(k.consumer)[dim]
            shares = zip(share_of(dim), (start, first.layout.tile[dim]), strict=True)
            place = place.binding(dict(shares))
    return place


def _lower(program: ir.TileProgram, caps: Capabilities, known: Requirements | None) -> Kernel:
    k, tiles = _builder(program, caps, known), program.tiles
    lowering, counts = Lowering(k), tiles.counts
    buffers = {
        pointer: k.staging(buffer_name(pointer), size_bytes, pointer.multiple)
        for pointer, size_bytes in program.buffers.items()
    }
    outside = Place(bindings={LANE_NUMBER: k.lane, **buffers})
    if program.resident:
        own = _in_turn(k, program, k.group % program.period, program.period)
        first = outside.enter(k, tiles, counts.unravel(own))[0]
        lowering.fetched(program.resident, resident(k, feeds_of(program.resident, first)), first)
    with _each_tile(k, program) as (number, within):
        place, guard = outside.binding({TILE_NUMBER: number}).enter(
            k, tiles, counts.unravel(within)
        )
        place = _with_shares(k, program, place)
        if program.resident:
            lowering.moved_to(program.resident, place)
        with k.guarded(guard):
            lowering.block(program.body, place)
    if k.roles:
        share_registers(k, _accumulator_slots(k, program))
    return k.finish()


def lower_tiles(
    program: ir.TileProgram, caps: Capabilities, known: Requirements | None = None
) -> Kernel:
    """`known` are facts about the sizes that are symbols."""
    with blaming(program.line):
        stages = run_passes(program, caps)
        kernel = _lower([*stages.values()][-1], caps, known)
    listings = tuple((name, partial(format_program, each)) for name, each in stages.items())
    return replace(kernel, listings=listings)
