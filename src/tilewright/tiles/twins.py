"""A second result that lies as the first does, and is a function of each element of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.ir import values
from tilewright.ir.expr import Expr, Var, variable
from tilewright.ir.rewrite import substitute, without_round_trips
from tilewright.ir.types import Type
from tilewright.tensor.view import View
from tilewright.tiles import ir


def stored_value(type_: Type) -> Var:
    return variable("stored", type_)


@dataclass(frozen=True)
class Twin:
    """Whatever is stored through `first`, `term` of that `stored_value` goes through `pointer`."""

    first: Var
    pointer: Var
    term: Expr


def add_twin(program: ir.TileProgram, twin: Twin) -> ir.TileProgram:
    """The second store has loads of its own, so that each can still be read piece by piece."""
    loads = {x.value: x for x in ir.find(program.body, ir.Load)}

    def twice(block: ir.Block) -> Iterator[ir.Statement]:
        for x in block:
            yield x
            if not (isinstance(x, ir.Store) and isinstance(target := x.target, View)):
                continue
            if twin.first not in target.pointer.free:
                continue
            own = [each for each in loads.values() if ir.reads(x, each.value) and each in block]
            new = {each.value: variable(f"{each.value.name}_0", each.value.type) for each in own}
            yield from (replace(each, value=new[each.value]) for each in own)
            first = values.cast(substitute(x.term, new), target.type)
            pointer = substitute(target.pointer, {twin.first: twin.pointer})
            term = without_round_trips(substitute(twin.term, {stored_value(target.type): first}))
            yield replace(x, target=replace(target, name="twin", pointer=pointer), term=term)

    return replace(program, body=ir.rewrite(program.body, twice))
