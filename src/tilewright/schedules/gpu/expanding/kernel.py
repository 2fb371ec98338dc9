"""A subgroup goes down four strips of the result, a row at a time.

It multiplies the hidden rows that the next output row needs. The instruction's columns are dealt so
that a lane gets a whole row of one strip, for a few channels. Every window is then in one lane's
registers, and what a hidden row adds to later output rows is carried there too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.builder.multiply import operand_layout
from tilewright.ir import arith, values
from tilewright.ir.expr import Cast, Expr, Index
from tilewright.ir.types import F32
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan
from tilewright.problems.access import GROUP
from tilewright.problems.operations import Chained
from tilewright.schedules.analysis.order import significant
from tilewright.schedules.analysis.windows import WindowAxis
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest, origin_of
from tilewright.tiles.passes.estimate_exponentials import quick_gelu
from tilewright.tiles.products import Distribution, MatrixProduct
from tilewright.tiles.writer import Writer

NAME = "expanding"
STRIPS, SUBGROUPS = 4, 4
_PAIR = 2  # of an instruction's columns that one lane has


@dataclass(frozen=True)
class Expanding:
    """A tile has one instruction's rows of channels, and each strip `height` by `width` outputs."""

    step: Chained
    windows: Mapping[str, WindowAxis]
    instruction: MultiplyInstruction
    height: int
    width: int
    resident_groups: int = 1

    @property
    def span(self) -> int:
        """The hidden columns that a strip reads."""
        across = self.windows["ow"]
        return (self.width - 1) * across.stride + across.highest - across.lowest + 1

    @property
    def carried(self) -> int:
        """The later output rows that a hidden row can reach."""
        return (self.step.second.k.extent("kh") - 1) // self.windows["oh"].stride

    @property
    def strips(self) -> Tile:
        m = self.step.second.m
        down, across = arith.ceil_div(m["oh"], self.height), arith.ceil_div(m["ow"], self.width)
        return Tile(mb=m["mb"], oh=down, ow=across)

    @cached_property
    def plan(self) -> MultiplyPlan:
        terms, k = self.step.first.k.extent("ic"), self.instruction.k
        columns = STRIPS * arith.round_up(self.span, _PAIR)
        # Whole pairs of steps let a lane load 16 bytes at a time.
        terms = k if terms <= k else arith.round_up(terms, 2 * k)
        tile = Tile(m=self.instruction.m, n=columns, k=terms)
        return MultiplyPlan(self.instruction, tile, Tile(m=1, n=1))


class _Writing:
    def __init__(self, caps: Capabilities, config: Expanding) -> None:
        self._t, self._config, plan = Writer(), config, config.plan
        self._first, self._second = config.step.first, config.step.second
        self._down, self._across = config.windows["oh"], config.windows["ow"]
        self._columns = Tile(strip=STRIPS, x=plan.tile["n"] // STRIPS)
        self._sizes = Tile(m=self._first.n["oc"], strip=config.strips.elements)
        self._run = caps.linear.slot_bytes // self._first.a.type.bytes
        layout, self._row = plan.accumulator.slots_first("m", self._run)
        layout, self._column = layout.slots_first("n", self._columns.extent("x"))
        self._product = replace(MatrixProduct.of(plan, n=self._columns), renumbered=layout)
        kept = self._product.distribution.layout.projected(self._sizes)
        self._outputs = Distribution(kept.repeated("ox", config.width))

    def _output_at(self, strip: Index, x: Index) -> Coord:
        """The first steps' rows lie above the strip."""
        config, at = self._config, self._config.strips.unravel(strip)
        row = at["oh"] * config.height + origin_of("step") - config.carried
        return at | {"oh": row, "ow": at["ow"] * config.width + x}

    def _hidden_at(self, strip: Index, tap: int, x: Index) -> Coord:
        at, down, across = self._output_at(strip, 0), self._down, self._across
        row = at["oh"] * down.stride + down.start + tap
        return at | {"oh": row, "ow": at["ow"] * across.stride + across.lowest + x}

    def _seen(self, view: View, at: Coord) -> View:
        """Over those of the tile's dimensions along which it varies."""
        own = (at | dict.fromkeys(("oc", GROUP), index_of("m"))).only(view.sizes)
        own = own.without(dim for dim in ("oc", GROUP) if view.sizes[dim] == 1)
        free = {leaf for x in own.values() for leaf in arith.as_index(x).free}
        sizes = self._columns | self._sizes | {"ox": self._config.width}
        return view.compose(sizes.only(dim for dim in sizes if index_of(dim) in free), **own)

    def _held(self, view: View, **taps: Index) -> Expr | None:
        """In registers for the whole tile, if it has only channels."""
        if significant(view.sizes.only(self._second.m)):
            return None
        value = self._t.load(self._seen(view, Coord(taps)))
        return self._t.map(values.cast(value, F32)) if taps else value

    def _operands(self, views: Sequence[View]) -> Callable[[Coord], list[Expr]]:
        held = [(view, self._held(view)) for view in views]
        return lambda at: [self._t.load(self._seen(x, at)) if y is None else y for x, y in held]

    def _operand(self, view: View, side: str, rows: Index, at: Coord) -> Expr:
        """Both take the sum's terms in an order in which a lane's are neighbours."""
        t, plan = self._t, self._config.plan
        own = view.compose(Tile({side: rows, "k": plan.tile["k"]}), ic=index_of("k"), **at)
        held = Distribution(operand_layout(plan, side), self._product)
        in_runs, term = held.layout.slots_first("k", self._run)
        return t.gathered(t.load(own, replace(held, layout=in_runs)), Coord(k=term), held)

    def _hidden_row(self, tap: int, matrix: Expr, operands: Callable[[Coord], list[Expr]]) -> Expr:
        """The one that this step's output row reads through a row of taps."""
        t, first, column = self._t, self._first, self._columns.unravel(self._column)
        at = self._hidden_at(origin_of("strip") + column["strip"], tap, column["x"])
        inputs = self._operand(first.a, "n", self._columns.elements, at)
        sums = t.accumulator(["m", *self._columns], first.sum_type)
        t.multiply(sums, matrix, inputs, self._product)
        at = self._hidden_at(index_of("strip"), tap, index_of("x"))
        term = quick_gelu(first.epilogue(sums, *operands(at)))
        term = term.operand if isinstance(term, Cast) and term.operand.type is F32 else term
        is_inside = values.all_of(arith.within(at[dim], first.m[dim]) for dim in ("oh", "ow"))
        return t.map(values.select(is_inside, values.cast(term, F32), 0))

    def program(self) -> ir.TileProgram:
        t, config, first, second = self._t, self._config, self._first, self._second
        channels = arith.round_up(self._sizes.extent("m"), config.instruction.m)
        matrix = self._operand(first.b, "m", channels, Coord(oc=self._row))
        before, after = self._operands(first.operands), self._operands(second.operands)
        taps, stride, across = second.k.only(["kh", "kw"]), self._down.stride, self._across
        weights = {(at["kh"], at["kw"]): self._held(second.b, **at) for at in taps.origins()}
        carried = [t.accumulator([*self._sizes, "ox"], F32) for _ in range(config.carried)]
        with t.loop(Nest.over(Tile(step=config.height + config.carried))):
            sums: list[Expr] = [*carried, values.constant(0, F32)]
            for tap in range(max(0, taps.extent("kh") - stride), taps.extent("kh")):
                hidden = self._hidden_row(tap, matrix, before)
                for column in range(taps.extent("kw")):
                    x = index_of("ox") * across.stride + column * across.steps.get("kw", 0)
                    seen = t.gathered(hidden, Coord(x=x), self._outputs)
                    for later in range(tap // stride + 1):
                        weight = weights[tap - later * stride, column]
                        assert weight is not None
                        sums[later] = t.map(values.fma(seen, weight, sums[later]))
            with t.when(origin_of("step") >= config.carried):
                at = self._output_at(index_of("strip"), index_of("ox"))
                t.store(self._seen(second.c, at), second.epilogue(sums[0], *after(at)))
            for accumulator, term in zip(carried, sums[1:], strict=True):
                t.update(accumulator, term)
        extents = config.plan.tile | self._columns | {"ox": config.width}
        tiles = Nest.over(self._sizes, extents).ordered(["m"])
        return t.program(
            NAME,
            replace(tiles, extents=extents),
            subgroups=SUBGROUPS,
            owner=ir.Owner.SUBGROUP,
            other_homes=(self._outputs,),
            resident_groups=config.resident_groups,
            notes=(f"strips of {config.height} by {config.width}",),
        )


def tile_program(caps: Capabilities, config: Expanding) -> ir.TileProgram:
    return _Writing(caps, config).program()
