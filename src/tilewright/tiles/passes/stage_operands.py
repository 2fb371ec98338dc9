"""Has each operand of a matrix product fetched ahead, by the innermost loop that moves it.

    for keys:                          once, fetching q:
        scores += q @ k         ->         for keys, fetching k and v:
        result += p @ v                        ...

That goes for the views that an operand is computed from, too. Where a target has nothing to gain
from fetching ahead, the lowering reads them where they lie.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr
from tilewright.plan.capabilities import Capabilities
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.dimensions import Dimensions
from tilewright.tiles.nest import Nest, step_of
from tilewright.tiles.products import MatrixProduct
from tilewright.tiles.staging import AsItIs, AsOperand, Fetching, Renamed, is_same_tile, whole_row

_FEWEST_USES = 4
_MOST_IDLE = 0.05  # of the groups


def resident_period(view: View, tiles: Nest, caps: Capabilities, resident_groups: int = 1) -> int:
    """After how many tiles the view's comes round again, if that is so soon that a persistent group
    could keep it; and else 0. A bias that a batch shares is such a view."""
    counts = list(itertools.dropwhile(lambda x: x[0] not in view.sizes, tiles.counts.items()))
    period, groups = Tile(counts).elements, caps.rates.processors * resident_groups
    is_plain = all(x is step_of(dim) for dim, x in tiles.positions.items())
    if not (is_plain and isinstance(period, int) and view.indexing.masks_only_axes):
        return 0
    is_reused = typical(tiles.counts.elements) >= _FEWEST_USES * max(period, caps.rates.processors)
    return period if is_reused and groups % period <= groups * _MOST_IDLE else 0


def can_be_held(view: View, loops: Sequence[ir.Loop], extents: Tile) -> bool:
    """Whether only the innermost of several loops moves the view, and in whole steps. Then all of
    it could be staged once, as the queries of a wide head are for all their keys."""
    if len(loops) < 2 or any(x.nest.sizes.only(view.sizes) for x in loops[:-1]):
        return False
    own = loops[-1].nest.sizes.only(view.sizes)
    return bool(own) and all(isinstance(n, int) and n % extents[d] == 0 for d, n in own.items())


class _Staging:
    def __init__(self, program: ir.TileProgram, caps: Capabilities) -> None:
        self._prefetches, self._caps, self._tiles = caps.prefetches, caps, program.tiles
        products = (x.product for x in ir.find(program.body, ir.Multiply))
        self._has_producers = any(
            isinstance(x, MatrixProduct) and x.plan.instruction.asynchronous for x in products
        )
        self.resident: list[ir.Stage] = []
        self._resident_groups = program.resident_groups
        self.period, self._holds = program.period, program.holds_operands
        self._is_chain = not caps.prefetches and len(ir.find(program.body, ir.Multiply)) > 1
        self._aliases: list[ir.Stage] = []  # for the multiply in hand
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
        if self._holds and can_be_held(view, loops, self._dimensions.extents):
            loop = None
        feeds = self._feeds.setdefault(loop, [])
        if loop is None and self._is_chain and self._has_producers:
            period = resident_period(view, self._tiles, self._caps, self._resident_groups)
            if period and max(period, self.period) % min(period, self.period) == 0:
                feeds, self.period = self.resident, max(period, self.period)
        if known := [feed for feed in feeds if feed.source is view and feed.method == method]:
            return known[0].staged
        self._count += 1
        staged = ir.Staged(f"{view.name}_tile{self._count}", tuple(view.sizes))
        for feed in feeds if isinstance(method, AsOperand) and method.whole_rows else ():
            assert isinstance(feed.source, View)
            names = is_same_tile(view, feed.source, self._dimensions.extents)
            if names is not None and isinstance(feed.method, AsOperand):
                self._aliases.append(ir.Stage(staged, feed.staged, Renamed(names), line=x.line))
                return staged
        feeds.append(ir.Stage(staged, view, method, line=x.line))
        return staged

    def _as_operand(self, view: View, product: MatrixProduct, side: str) -> AsOperand:
        row = whole_row(view, self._dimensions.extents) if self._is_chain else None
        is_shared = row in product.roles["k"] or product.plan.warpgroups[side] == 1
        return AsOperand(product, side, row in (*product.roles[side], *product.k) and is_shared)

    def _block(self, block: ir.Block, loops: list[ir.Loop]) -> ir.Block:
        new: list[ir.Statement] = []
        for x in block:
            changed = self._statement(x, loops)
            new += *self._aliases, changed
            self._aliases.clear()
        return tuple(new)

    def _statement(self, x: ir.Statement, loops: list[ir.Loop]) -> ir.Statement:
        match x:
            case ir.Loop():
                body = self._block(x.body, [*loops, x])
                return replace(x, body=body, feeds=(*x.feeds, *self._feeds.get(x, ())))
            case ir.Scope():
                return replace(x, body=self._block(x.body, loops))
            case ir.Load(source=View() as view) if x in self._methods:
                return replace(x, source=self._fetched(x, view, self._methods[x], loops))
            case ir.Multiply(product=MatrixProduct() as product):
                a, b = (
                    self._fetched(x, each, self._as_operand(each, product, side), loops)
                    if isinstance(each, View)
                    else each
                    for side, each in (("m", x.a), ("n", x.b))
                )
                return replace(x, a=a, b=b)
        return x

    def body(self, block: ir.Block, depth: int) -> ir.Block:
        new = self._block(block, [])
        if not (feeds := self._feeds.get(None)):
            return tuple(new)
        names = {feed.staged for feed in feeds}
        names |= {
            x.staged
            for x in ir.find(new, ir.Stage)
            if isinstance(x.source, ir.Staged) and x.source in names
        }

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
    staging = _Staging(program, caps)
    body, resident = (
        staging.body(program.body, program.tile_depth),
        (*program.resident, *staging.resident),
    )
    return replace(program, body=body, resident=resident, period=staging.period)
