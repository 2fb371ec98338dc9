"""Plans a group's tile of a matrix product: which instruction, and each warpgroup's part."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.expr import Expr
from tilewright.ir.types import Type
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.request import Refused
from tilewright.tensor.fragment import FragmentLayout
from tilewright.tensor.grid import Grid, exact_split
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Region, Tile


@dataclass(frozen=True)
class MultiplyPlan:
    """A tile of a product, cut among warpgroups that each repeat one instruction.

    `tile` has `m`, `n` and the `k` of one step; `warpgroups` cuts it along `m` and `n`.
    """

    instruction: MultiplyInstruction
    tile: Tile
    warpgroups: Tile

    @cached_property
    def warpgroup_tile(self) -> Tile:
        return Tile((dim, self.tile[dim] // self.warpgroups[dim]) for dim in "mn")

    @cached_property
    def accumulator(self) -> FragmentLayout:
        return self.instruction.accumulator.covering(self.warpgroup_tile)

    @property
    def sum_slots(self) -> int:
        """With those of one more instruction, if its narrow accumulator is added up elsewhere."""
        return self.accumulator.slots + self.instruction.accumulator.slots * bool(
            self.instruction.longest_sum
        )

    @property
    def subgroups(self) -> int:
        return int(self.warpgroups.elements) * self.instruction.subgroups

    @property
    def rounds_in_staging(self) -> bool:
        """Whether operands must be staged as TF32, because no lane loads them from there."""
        return self.instruction.reduced_precision and self.instruction.asynchronous

    def warpgroup_region(self, warpgroup: Expr) -> Region:
        whole = Layout.dense(self.instruction.sum_type, self.tile.only("mn"))
        split = exact_split(
            whole, Grid.of([int(self.warpgroups.elements)], [warpgroup]), self.warpgroup_tile
        )
        assert split is not None
        return split.region

    def __str__(self) -> str:
        return f"multiply {self.tile}: {self.instruction.name} by warpgroups {self.warpgroups}"


def usable_instructions(
    caps: Capabilities, product_type: Type, sum_type: Type, reduced_precision: bool = False
) -> list[MultiplyInstruction]:
    """Those that take this type, and the plain multiply-add to which any type can be widened."""
    return [
        instruction
        for instruction in caps.multiplies
        if instruction.sum_type is sum_type
        and instruction.a_type in (product_type, sum_type)
        and instruction.b_type is instruction.a_type
        and (not instruction.reduced_precision or (reduced_precision and product_type is sum_type))
    ]


def plan_multiply(
    instructions: list[MultiplyInstruction], tile: Tile, warpgroups: Tile | None = None
) -> MultiplyPlan:
    """By the fastest instruction that divides each warpgroup's part. An asynchronous one comes
    first,
    because it also spares the loading of its operands."""
    warpgroups = warpgroups or Tile()
    fitting = [
        i
        for i in instructions
        if all(
            tile.extent(d) % (warpgroups.extent(d) * n) == 0
            for d, n in zip("mnk", (i.m, i.n, i.k), strict=True)
        )
    ]
    if not fitting:
        raise Refused(
            "multiply", f"an instruction that divides {tile} among warpgroups {warpgroups}"
        )
    best = max(fitting, key=lambda i: (i.asynchronous, i.m * i.n * i.k / i.clocks, i.n))
    return MultiplyPlan(best, tile, warpgroups)
