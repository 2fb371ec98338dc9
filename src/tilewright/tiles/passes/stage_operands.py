"""Has each operand of a matrix product fetched ahead, by the innermost loop that moves it.

    for keys:                          once, fetching q:
        scores += q @ k         ->         for keys, fetching k and v:
        result += p @ v                        ...

That goes for the views that an operand is computed from, too. Where a target has nothing to gain
from fetching ahead, the lowering reads them where they lie.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.expr import Expr
from tilewright.plan.capabilities import Capabilities
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.dimensions import Dimensions
from tilewright.tiles.nest import Nest
from tilewright.tiles.products import MatrixProduct
from tilewright.tiles.staging import AsItIs, AsOperand, Fetching


class _Staging:
    def __init__(self, program: ir.TileProgram, caps: Capabilities) -> None:
        self._prefetches = caps.prefetches
        self._dimensions, self._count = Dimensions(program), 0
        self._loads = {load.value: load for load in ir.find(program.body, ir.Load)}
        # By loop, or None for what moves only with the tile.
        self._feeds: dict[ir.Loop | None, list[ir.Stage]] = {}
        self._methods: dict[ir.Load, Fetching] = {
            x: AsItIs() for x in self._loads.values() if x.ahead and caps.async_copy_bytes
        }
        for x in ir.find(program.body, ir.Multiply):
            for side, operand in (("m", x.a), ("n", x.b)):
                if isinstance(x.product, MatrixProduct) and isinstance(operand, Expr):
                    self._note_sources(operand, x.product.roles[side], x.product.k)

    def _note_sources(self, term: Expr, rows: Tile, terms: Tile) -> None:
        for value in self._dimensions.values_in(term):
            load = self._loads.get(value)
            if load and not load.distributions and self._dimensions.of(value) >= {*rows, *terms}:
                self._methods[load] = AsItIs(frozenset(rows))

    def _fetched(
        self, x: ir.Statement, view: View, method: Fetching, loops: list[ir.Loop]
    ) -> ir.Source:
        moving = (loop for loop in reversed(loops) if loop.nest.extents.only(view.sizes))
        if (loop := next(moving, None)) is None and self._prefetches:
            return view
        feeds = self._feeds.setdefault(loop, [])
        if known := [feed for feed in feeds if feed.source is view and feed.method == method]:
            return known[0].staged
        self._count += 1
        staged = ir.Staged(f"{view.name}_tile{self._count}", tuple(view.sizes))
        feeds.append(ir.Stage(staged, view, method, line=x.line))
        return staged

    def _statement(self, x: ir.Statement, loops: list[ir.Loop]) -> ir.Statement:
        match x:
            case ir.Loop():
                body = tuple(self._statement(inner, [*loops, x]) for inner in x.body)
                return replace(x, body=body, feeds=(*x.feeds, *self._feeds.get(x, ())))
            case ir.Scope():
                return replace(x, body=tuple(self._statement(inner, loops) for inner in x.body))
            case ir.Load(source=View() as view) if x in self._methods:
                return replace(x, source=self._fetched(x, view, self._methods[x], loops))
            case ir.Multiply(product=MatrixProduct() as product):
                a, b = (
                    self._fetched(x, each, AsOperand(product, side), loops)
                    if isinstance(each, View)
                    else each
                    for side, each in (("m", x.a), ("n", x.b))
                )
                return replace(x, a=a, b=b)
        return x

    def body(self, block: ir.Block, depth: int) -> ir.Block:
        new = [self._statement(x, []) for x in block]
        if not (feeds := self._feeds.get(None)):
            return tuple(new)
        names = {feed.staged for feed in feeds}

        def uses(statement: ir.Statement) -> bool:
            fields = (field for x in ir.walk([statement]) for field in vars(x).values())
            return any(isinstance(field, ir.Staged) and field in names for field in fields)

        users = [position for position, x in enumerate(new) if uses(x)]
        first, end = users[0], users[-1] + 1
        once = ir.Loop(
            tuple(new[first:end]), Nest.over(Tile()), tuple(feeds), depth, line=feeds[0].line
        )
        return (*new[:first], once, *new[end:])


def stage_operands(program: ir.TileProgram, caps: Capabilities) -> ir.TileProgram:
    if not (caps.async_copy_bytes or caps.prefetches):
        return program
    return replace(program, body=_Staging(program, caps).body(program.body, program.tile_depth))
