"""A tile program as text, for `explain --passes`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tilewright.ir.expr import TRUE, Expr
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest


def _name(operand: ir.Operand) -> str:
    return str(operand) if isinstance(operand, Expr) else operand.name


def _nest(nest: Nest) -> str:
    return f"{nest.counts}, tiles of {nest.extents}"


def _heading(x: ir.Statement) -> str:
    match x:
        case ir.Load():
            return f"{x.value} = load {_name(x.source)}"
        case ir.Start():
            return f"{x.value} = accumulator over {', '.join(x.dims)} from {x.term}"
        case ir.Reduce():
            whose = "each lane's " * isinstance(x, ir.ReduceInLanes)
            return f"{x.value} = {whose}{x.combine.value} over {', '.join(x.dims)} of {x.term}"
        case ir.SumOfShares():
            return f"{x.value} = sum over lanes of {x.term}"
        case ir.HasNan():
            return f"{x.value} = whether {x.term} has a NaN"
        case ir.Vote():
            return f"{x.value} = whether any {x.term}"
        case ir.Gathered():
            return f"{x.value} = {x.term} at {x.at}"
        case ir.Map():
            return f"{x.value} = {x.term}"
        case ir.Update():
            return f"{x.accumulator} := {x.term}"
        case ir.Carry():
            return f"every {x.period} steps, carry {x.pairs}"
        case ir.Stage():
            how = re.sub(r"\B([A-Z])", r" \1", type(x.method).__name__).lower()
            return f"{x.staged.name} = stage {_name(x.source)} {how}"
        case ir.Multiply():
            by = f" by {x.product}" * bool(x.product)
            return f"{_name(x.accumulator)} += {_name(x.a)} @ {_name(x.b)}{by}"
        case ir.Store():
            loads = "".join(f", where {_heading(load)}" for load in x.loads)
            kept = "".join(f", keeping {value} = {term}" for value, term in x.kept)
            return f"store {x.term} to {x.target.name}{loads}{kept}"
        case ir.Loop():
            blocks = (f", {s.accumulator} in blocks of {s.block_additions}" for s in x.long_sums)
            stages = f", {x.depth} stages" * bool(x.feeds)
            where = f", where {x.needed}" * (x.needed is not TRUE)
            return f"for {_nest(x.nest)}{stages}{''.join(blocks)}{where}:"
        case ir.Pieces():
            return f"for pieces of {x.piece}:"
        case ir.When():
            return f"if {x.condition}:"
    return "with a version that has no masks:"


def _lines(block: ir.Block, indent: str) -> Iterator[str]:
    for statement in block:
        spread = getattr(statement, "distribution", None)
        yield indent + _heading(statement) + f"  # {spread}" * bool(spread)
        if isinstance(statement, ir.Scope):
            yield from _lines((*getattr(statement, "feeds", ()), *statement.body), indent + "  ")


def format_program(program: ir.TileProgram) -> str:
    groups = f", by {program.groups} groups" * (program.groups is not None)
    loop = f"for each {program.owner.value}'s tile of {_nest(program.tiles)}{groups}:"
    lines = (f"{program.name}:", *_lines(program.resident, "  "), f"  {loop}")
    return "\n".join([*lines, *_lines(program.body, "    ")])
