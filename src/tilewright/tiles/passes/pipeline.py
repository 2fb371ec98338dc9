"""From a tile program as it is written to one that says how everything is done."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.plan.capabilities import Capabilities
from tilewright.tiles.ir import TileProgram
from tilewright.tiles.passes.assign_roles import assign_roles
from tilewright.tiles.passes.block_long_sums import block_long_sums
from tilewright.tiles.passes.distribute import distribute
from tilewright.tiles.passes.estimate_exponentials import estimate_exponentials
from tilewright.tiles.passes.fuse_loads import fuse_loads
from tilewright.tiles.passes.hoist_loads import hoist_loads
from tilewright.tiles.passes.inline_loops import inline_loops
from tilewright.tiles.passes.redo_nans import redo_nans
from tilewright.tiles.passes.stage_operands import stage_operands


def run_passes(program: TileProgram, caps: Capabilities) -> dict[str, TileProgram]:
    """The program as it was written and after each pass, by the pass's name."""
    stages = {"tiles": program}

    def run(step: Callable[..., TileProgram], *arguments: Capabilities) -> None:
        stages[step.__name__] = step([*stages.values()][-1], *arguments)

    # First, since it decides which loop fetches an operand.
    run(inline_loops)
    run(stage_operands, caps)
    run(estimate_exponentials, caps)
    # Before the redo, whose term-by-term sum is short.
    run(block_long_sums)
    run(redo_nans)
    # Before the others are fused into their stores.
    run(hoist_loads, caps)
    run(fuse_loads)
    # After every pass that adds values.
    run(distribute, caps)
    run(assign_roles, caps)
    return stages
