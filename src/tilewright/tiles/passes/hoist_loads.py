"""Loads an epilogue's small operands, such as a bias, before the multiplies.

Consumers only wait while an asynchronous product runs, so the loads cost nothing there. After it,
each piece of the result would wait for its own, and in a small kernel those come from memory.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile

from tilewright.builder.output import is_large
from tilewright.builder.ring import most_sum_slots
from tilewright.plan.capabilities import Capabilities
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.products import MatrixProduct

_REGISTER_BYTES = 4
_SPARE_REGISTERS = 8  # an epilogue has so many for a piece's operands in any case


def _further_registers(loads: Iterable[ir.Statement], product: MatrixProduct) -> int:
    views = (x.source for x in loads if isinstance(x, ir.Load) and isinstance(x.source, View))
    layout = product.distribution.layout
    held = sum(-(-layout.projected(x.sizes).slots * x.type.bytes // _REGISTER_BYTES) for x in views)
    return max(0, held - _SPARE_REGISTERS)


def hoisted_registers(program: ir.TileProgram, product: MatrixProduct) -> int:
    """What each lane needs beside its accumulator, for the loads that the program starts with."""
    return _further_registers(takewhile(lambda x: isinstance(x, ir.Load), program.body), product)


def _room(program: ir.TileProgram, products: list[MatrixProduct], caps: Capabilities) -> int:
    roles = program.producers or ir.Producers()
    producers = roles.warpgroups * products[0].plan.instruction.subgroups
    most = most_sum_slots(caps, program.subgroups, producers, False, program.resident_groups)
    return 0 if roles.compute else most - sum(x.plan.sum_slots for x in products)


def hoist_loads(program: ir.TileProgram, caps: Capabilities) -> ir.TileProgram:
    """All of them or none, in a program that multiplies staged tiles and then stores."""
    multiplies, last = ir.find(program.body, ir.Multiply), program.body[-1:]
    products = [x.product for x in multiplies if isinstance(x.product, MatrixProduct)]
    stores = [x for x in program.body if isinstance(x, ir.Store)]
    if not (last and stores and products and isinstance(target := stores[0].target, View)):
        return program
    before, instruction = (
        program.body[: program.body.index(stores[0])],
        products[0].plan.instruction,
    )
    is_busy = any(x.terms for x in multiplies) or bool(ir.find(before, ir.Store))
    if is_busy or instruction.longest_sum or not instruction.asynchronous:
        return program
    small = [
        x
        for x in before
        if isinstance(x, ir.Load) and isinstance(view := x.source, View) and not x.transposes
        if not (is_large(view, target) or view.indexing.gathered_axes)
        if {*view.sizes} <= {*target.sizes} and any(ir.reads(y, x.value) for y in stores)
    ]
    if _further_registers(small, products[0]) > _room(program, products, caps):
        return program
    return replace(program, body=(*small, *(x for x in program.body if x not in small)))
