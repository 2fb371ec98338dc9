"""What the forward and backward programs share: blocks, strips, and the scores of one strip.

A group takes a *block* of queries, and passes over the keys in blocks. For each of those it takes
the queries in *strips* as wide as a register tile. Queries lie along the lanes, so a row's softmax
needs no shuffle, and a key is an element that all lanes share.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

from tilewright.builder.block_copy import step_along
from tilewright.builder.block_multiply import Summing, word_of
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import TRUE, Expr, Index, Op, Var
from tilewright.ir.types import BF16, F32, S32, U16, U32, Type
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.cpu.attention.blocks import (
    AsWords,
    Coming,
    Matrix,
    RegisterTiles,
    Span,
    scratch,
    stage,
)
from tilewright.schedules.cpu.attention.scoring import BlockScoring, steps
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest, origin_of, step_of
from tilewright.tiles.products import Distribution

_FIRST, _END, _WIDTH = "first_key", "end_key", "strip_width"
STRIP = "strip"  # the dimension that numbers them


@dataclass(frozen=True)
class Strips:
    """A register tile has `height` rows, and `width` lanes in all. Blocks have so many `queries`
    and `keys`, and other arithmetic takes `piece` vectors at a time."""

    instruction: MultiplyInstruction
    height: int
    width: int
    piece: int
    queries: int
    keys: int
    splits: int = 1

    def __str__(self) -> str:
        tile = f"{self.instruction.family} {self.height}x{self.width}"
        blocks = f"blocks of {self.queries} queries and {self.keys} keys"
        return f"strips/{tile}, {blocks}, {self.splits} splits"


def rounded(x: Expr) -> Expr:
    """As bfloat16, in two instructions. Ties go away from zero."""
    bits = values.binary(Op.SHR, values.bitcast(x, U32) + 2**15, 16)
    return values.bitcast(values.cast(bits, U16), BF16)


class StripScoring(BlockScoring):
    """Its pieces have one vector of queries, and a few keys."""

    def __init__(self, views: ScoreViews, config: Strips, reduced_precision: bool) -> None:
        self.config, instruction = config, config.instruction
        self.lanes, self.type, self.word = instruction.n, instruction.a_type, word_of(instruction)
        block, piece = Tile(i=config.queries, j=config.keys), Tile(i=self.lanes, j=config.piece)
        super().__init__(views, block, piece, config.splits, reduced_precision)
        self.columns = arith.round_up(config.queries, config.width)
        self.key_span = Span("j", origin_of(_END), origin_of(_FIRST))
        self.query_span = Span("i", origin_of(_WIDTH))
        self._staged: dict[str, Callable[[], Var]] = {}

    def finish(self, name: str, tiles: Nest) -> ir.TileProgram:
        pieces = Tile(dict.fromkeys("jde", self.config.piece))
        home = Distribution(FragmentLayout.of(("i", self.lanes, LANE)).covering(pieces))
        return self.t.program(name, tiles, home=home, notes=(self.config,))

    @contextmanager
    def strips(self, skipping: bool = True) -> Iterator[None]:
        """Sets the spans. Unless it is `skipping`, a strip that sees no key still takes one."""
        config, t = self.config, self.t
        keys, is_seen = self.seen_keys(config.width, config.height)
        spans = {_FIRST: keys.start, _END: keys.end, _WIDTH: self.live("i", config.width)}
        with (
            t.loop(self.within("i", self.live("i", config.queries), config.width)),
            t.when(is_seen if skipping else TRUE),
            t.loop(steps(Tile(), Tile()).placing(**spans, **{STRIP: step_of("i")})),
        ):
            yield

    def vectors(self, in_strip: bool = True) -> AbstractContextManager[None]:
        """Of queries, in the current strip or else in the whole block."""
        end = self.query_span.end if in_strip else self.live("i", self.config.queries)
        return self.t.loop(self.within("i", end, self.lanes))

    def pieces(self, span: Span) -> AbstractContextManager[None]:
        return self.t.loop(self.within(span.dim, span.end, self.config.piece, span.start))

    def padded(self, size: Index) -> int:
        """A head's size, with room for whole tiles of any product."""
        config = self.config
        return arith.round_up(int(size), max(config.height, config.piece, config.instruction.k))

    def of_queries(self, name: str, **outer: int) -> ir.Staged:
        """Room for sums, with a column for each query of the block."""
        return scratch(self.t, name, Matrix(self.views.real, Tile(outer) | {"i": self.columns}))

    def of_strip(self, name: str, type_: Type, word: int = 1, **outer: int) -> ir.Staged:
        """Room with a column for each query of the strip, and by default a row for each key."""
        sizes = Tile(outer or {"j": self.config.keys}) | {"i": self.config.width}
        return scratch(self.t, name, Matrix(type_, sizes, word))

    def stage_columns(self, view: View, dim: str) -> ir.Staged:
        """Of the block's queries, as the right side of a product over `dim`."""
        terms = arith.round_up(int(view.sizes[dim]), self.config.instruction.k)
        matrix = Matrix(self.type, Tile({dim: terms, "i": self.columns}), self.word)
        return stage(self.t, view, matrix, self.word_along(dim), i=self.config.queries)

    def word_along(self, dim: str) -> Tile:
        return Tile({dim: self.word} if self.word > 1 else {})

    def stage_keys(self, view: View, dim: str, summed: str) -> ir.Staged:
        """Of the block's keys, as the left side of a product over `dim` or over the keys."""
        sizes = Tile({"j": self.config.keys, dim: self.padded(view.sizes[dim])})
        if summed == dim:
            return stage(self.t, view, Matrix(self.type, sizes), Tile())
        matrix = Matrix(self.type, sizes, self.word)
        if self.config.instruction.m > 1:  # a matrix unit reads whole rows of terms
            matrix = Matrix(self.type, sizes.only([dim, "j"]))
        return stage(self.t, view, matrix, self.word_along("j"))

    def product(self, rows: Span, terms: Span, *coming: Coming) -> RegisterTiles:
        """With a column for each query of the strip."""
        config, queries = self.config, self._sizes["i"]
        tile = Tile(m=config.height, n=config.width, k=config.instruction.k)
        tail = self.lanes if config.width > self.lanes else 0
        if isinstance(queries, int):
            tail = arith.round_up(queries, self.lanes) % config.width
        plan = MultiplyPlan(config.instruction, tile, Tile())
        return RegisterTiles(
            plan, tail, rows, self.query_span, terms, Summing(self.block_terms), coming
        )

    def multiply_keys(
        self, keys: ir.Staged, columns: ir.Staged, terms: Span, *coming: Coming
    ) -> ir.Staged:
        """The strip's products of each key with each query."""
        self._products_over[terms.dim] = sums = self.of_strip("products", self.views.real)
        self.t.multiply(sums, keys, columns, self.product(self.key_span, terms, *coming))
        return sums

    def stage_masks(self) -> list[View]:
        """Transposes the strip's part of those that change with both queries and keys."""
        scores, staged = self.views.scores, []
        for tensor, type_ in ((scores.bias, self.views.real), (scores.seen, S32)):
            view = tensor and self.views.of_scores(tensor)
            if view and "j" in view.sizes and typical(step_along(view, "i")) not in (0, 1):
                self._staged[view.name] = self._stage_mask(view, type_)
                staged.append(view)
        return staged

    def _stage_mask(self, view: View, type_: Type) -> Callable[[], Var]:
        """Gives what loads a piece. Pairs of bfloat16 stay together, which halves the shuffles."""
        t, sizes = self.t, Tile(j=self.config.keys, i=self.config.width)
        if view.type is not BF16 or type_ is not F32 or self.views.keys % 2 != 0:
            return partial(t.load_staged, stage(t, view, Matrix(type_, sizes), Tile()), type_)
        words = t.stage(
            stage(t, view, Matrix(BF16, sizes, 2), Tile(j=2)), AsWords(Matrix(BF16, sizes, 2))
        )

        def load() -> Var:
            word, is_low = t.load_staged(words, U32), index_of("j") % 2 < 1
            bits = values.select(is_low, values.binary(Op.SHL, word, 16), word & 0xFFFF0000)
            return t.map(values.bitcast(bits, F32))

        return load

    def load(self, view: View, along: str) -> Var:
        return self._staged[view.name]() if view.name in self._staged else self.t.load(view)

    def store_operand(self, target: ir.Staged, term: Expr, word: int) -> None:
        method = ir.InWords(Tile(j=word)) if word > 1 else None
        self.t.store(target, rounded(term) if self.type is BF16 else term, method)

    def clear_last_terms(self, target: ir.Staged) -> None:
        """An instruction may take more keys than the pieces have covered."""
        terms, piece, end = self.config.instruction.k, self.config.piece, self.key_span.end
        if terms > piece:
            start, end = (arith.ceil_div(end, n) * n for n in (piece, terms))
            with self.pieces(Span("j", end, start)):
                self.t.store(target, values.constant(0, self.type), ir.InWords(Tile(j=self.word)))
