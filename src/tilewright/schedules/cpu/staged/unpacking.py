"""Many rows times narrow weights: each group unpacks its panels into its own cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tilewright.builder.access import load, store
from tilewright.builder.block_multiply import word_of
from tilewright.builder.block_staging import laid_at, panel_layout
from tilewright.builder.fragment import holding
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Op
from tilewright.ir.types import U16, U32
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.cpu.staged.direct import Direct
from tilewright.schedules.cpu.staged.form import Form
from tilewright.schedules.cpu.staged.kernel import Blocking
from tilewright.schedules.rewrites.narrow_weights import NarrowWeights
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles.place import Place


def _pair(first: Expr, second: Expr) -> Expr:
    """Two 16-bit floats in a word, as a dot product or a matrix unit reads them."""
    low, high = (values.cast(values.bitcast(x, U16), U32) for x in (first, second))
    return low | values.binary(Op.SHL, high, 16)


class Unpacking(Direct):
    """A block of the sum must start on a word of the `weights`."""

    def __init__(self, form: Form, blocking: Blocking, tile: Tile, weights: NarrowWeights) -> None:
        self._weights = weights
        super().__init__(form, blocking, tile, False, None)

    def _panel_layout(self) -> Layout:
        instruction = self.plan.instruction
        terms = Tile(k=arith.round_up(self.terms.extent("k"), self._weights.word_terms))
        return panel_layout(instruction.b_type, terms, self.width, word_of(instruction))

    def packed_panel(self, assembly: Assembly) -> None:
        return None

    def _unpacked(self, loaded: Callable[..., Expr], word: Expr, column: Expr) -> list[Expr]:
        """The rows of the panel that one word gives."""
        weights, instruction = self._weights, self.plan.instruction
        sizes = Tile(n=instruction.n)
        scale, zero_point = weights.parameters(loaded, sizes, word * weights.word_terms, column)
        codes = loaded(weights.word_view(sizes, word, column))
        rows = weights.differences(codes, weights.offsets(zero_point), converts_e4m3=False)
        rows = [values.cast(x if scale is None else x * scale, instruction.b_type) for x in rows]
        return rows if word_of(instruction) == 1 else [*map(_pair, rows[::2], rows[1::2])]

    def fill_panel(self, k: Builder, step: Place, panel: Expr) -> None:
        weights, at, lanes = self._weights, step.origin, k.caps.lanes
        vector, grain = FragmentLayout.of(("n", lanes, LANE)), self.plan.tile.extent("k")
        terms = arith.ceil_div(self.live(self.terms, at)["k"], grain) * grain
        counts = Tile(word=arith.ceil_div(terms, weights.word_terms), n=self.width // lanes)
        first = k.named("first", at["k"] // weights.word_terms)
        with nest(k, counts) as place:
            word = weights.last_word(first + place["word"])
            column = k.named("column", at["n"] // lanes + place["n"]) * lanes + index_of("n")
            rows = self._unpacked(partial(_loaded, k, vector), word, column)
            for number, row in enumerate(rows):
                start = (place["word"] * len(rows) + number) * self.width + place["n"] * lanes
                line = Layout.dense(row.type.scalar, vector.tile)
                target = laid_at("panel", panel + start * 4, line)
                store(k, target, holding(k, "unpacked", vector, {0: row}))
        k.barrier(1)


def _loaded(k: Builder, layout: FragmentLayout, view: View) -> Expr:
    return load(k, view, layout).slots[0]
