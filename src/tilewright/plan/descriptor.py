"""Descriptors: how an asynchronous multiply finds its operand in staging memory.

The unit reads groups of 8 swizzled rows at one pitch. Any view whose addresses fit that form
will do, a shifted window of a larger tile included. That is measured, and not promised: an H100
takes the swizzle from the bits of the final address, so a start within the pattern needs no offset.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index, variable
from tilewright.ir.stmt import Descriptor
from tilewright.ir.types import INDEX
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.plan.copy import SWIZZLE_ROWS
from tilewright.plan.request import Refused
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View

_UNIT_BYTES = 16
_FIELD = 2**14
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class DescriptorPlan:
    view: View
    leading: int
    high: int
    transposed: bool

    def at(self, coord: Coord) -> Descriptor:
        view = self.view
        address = values.cast(view.pointer, INDEX) + view.offset(coord) * view.type.bytes
        low = address // _UNIT_BYTES + (self.leading << 16)
        return Descriptor(low, self.high, self.transposed)


def plan_descriptor(view: View, dim: str, instruction: MultiplyInstruction) -> DescriptorPlan:
    """For each of the instruction's tiles of `view`, whose dimensions are `dim` and `k`."""
    size, row_bytes = view.type.bytes, view.swizzle_bytes
    if row_bytes not in _SWIZZLE_CODES:
        raise Refused("descriptor", "swizzled rows of 32, 64 or 128 bytes")
    tile = Tile({dim: instruction.accumulator.tile[dim], "k": instruction.k})
    start = view.any_point(tile)

    def distance(along: str, steps: Index) -> Expr:
        return (view.offset(start + Coord({along: steps})) - view.offset(start)) * size

    def pitch(along: str, group: int, step_bytes: int) -> int:
        """Between groups, where the elements of one are `step_bytes` apart."""
        groups = -(-tile.extent(along) // group)
        outer = variable("group", low=0, high=groups - 1) if groups > 1 else 0
        inner = variable("member", low=0, high=min(group, tile.extent(along)) - 1)
        between = distance(along, group) if groups > 1 else arith.as_index(0)
        even = distance(along, outer * group + inner) is between * outer + inner * step_bytes
        if not even or between.free or not 0 <= between.low < _FIELD * _UNIT_BYTES:
            raise Refused("descriptor", f"{along} in evenly spaced groups of {group}")
        return between.low // _UNIT_BYTES

    transposed = distance("k", 1) != size
    if transposed and not instruction.transposes:
        raise Refused("descriptor", "k to be contiguous")
    if transposed:
        leading, stride = pitch(dim, row_bytes // size, size), pitch("k", SWIZZLE_ROWS, row_bytes)
    else:
        leading, stride = pitch("k", instruction.k, size), pitch(dim, SWIZZLE_ROWS, row_bytes)
    return DescriptorPlan(view, leading, _SWIZZLE_CODES[row_bytes] << 30 | stride, transposed)
