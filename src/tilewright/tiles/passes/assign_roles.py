"""Gives a kernel with asynchronous products its producers, and makes its groups persistent.

Producers run ahead of the consumers. So if a group stays for many tiles, the next one's operands
arrive while this one is stored.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir import values
from tilewright.plan.capabilities import Capabilities
from tilewright.tiles import ir
from tilewright.tiles.products import MatrixProduct


def matrix_products(program: ir.TileProgram) -> list[MatrixProduct]:
    products = (x.product for x in ir.find(program.body, ir.Multiply))
    return [product for product in products if isinstance(product, MatrixProduct)]


def assign_roles(program: ir.TileProgram, caps: Capabilities) -> ir.TileProgram:
    if not any(product.plan.instruction.asynchronous for product in matrix_products(program)):
        return replace(program, producers=None)
    resident = caps.rates.processors * program.resident_groups
    groups = values.minimum(program.tiles.counts.elements, resident - resident % program.period)
    producers = (program.producers or ir.Producers()) if caps.mbarriers else None
    tiles = program.tiles.zigzagged(groups) if program.is_uneven else program.tiles
    return replace(program, tiles=tiles, producers=producers, groups=groups)
