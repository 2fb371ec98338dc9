"""The heights of tile that a grouped product could take. The rest is a `fused` program's search."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tilewright.errors import KernelError
from tilewright.ir.estimate import typical
from tilewright.ir.types import F64, S32
from tilewright.plan.multiply import usable_instructions
from tilewright.problems.factors import sum_type
from tilewright.problems.operations import Fused, Grouped
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.generic.fused.candidates import add_best, fused_candidates
from tilewright.schedules.generic.grouped.kernel import (
    NAME,
    Table,
    slot_count,
    table_program,
    tile_program,
)
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View

_HEIGHTS = {True: [1, 4, 6, 8], False: [16, 64, 128]}  # by whether lone threads multiply
_DOT_ROWS, _DOT_COLUMNS = 4, 6
_KEPT = 8


def _build(own: Assembly, listing: Fused, main: Candidate, assembly: Assembly) -> None:
    assembly.workspaces = list(own.workspaces)
    add_best(listing, assembly)
    main.build(assembly)


def grouped_candidates(assembly: Assembly, step: Grouped, to_beat: float) -> Iterator[Candidate]:
    rows, groups = typical(step.a.shape[0]), typical(step.b.shape[0])
    caps, heights = assembly.caps, _HEIGHTS[assembly.caps.stages_in_cache]
    usable = usable_instructions(caps, step.a.type, sum_type(step.a.type))
    # Measured: a warpgroup's multiply is the faster, even when most of its rows are empty.
    heights = [x for x in heights if not usable or x >= usable[0].m * usable[0].asynchronous]
    by_dots = caps.stages_in_cache and step.b.memory_order[-1] == 1
    for height in [min(_DOT_ROWS, -(-rows // groups))] if by_dots else heights:
        registers = caps.registers // (1 + (step.a.type is F64))
        dots = {"n": min(_DOT_COLUMNS, (registers - 1) // (height + 1)), "k": caps.lanes}
        own, layout = assembly.fork(), Layout.dense(S32, Tile(slot=slot_count(step, height)))
        table = Table(*(View.of(x, own.workspace(x, layout), layout) for x in Table._fields))
        listing = Fused(partial(table_program, step, table, height), {"slot": caps.lanes})
        # A group's last tile is half full, on average.
        used = max(min(rows, groups), rows / height + groups / 2 * (height > 1))
        share = min(1, used / typical(slot_count(step, height)))
        with suppress(KernelError):  # if no instruction divides such a tile
            main = Fused(
                partial(tile_program, step, table, height, by_dots),
                {"m": height} | (dots if by_dots else {}),
            )
            for x in fused_candidates(own, main)[:_KEPT]:
                build, label = partial(_build, own, listing, x), f"{NAME} {x.label}"
                yield replace(
                    x, label=label, kind=(NAME, *x.kind), clocks=x.clocks * share, build=build
                )
