"""Constant weights in one layout for a CPU, whatever the rows and the register tile.

The columns are cut into *strips* of one vector, and a strip holds its whole sum in order. Weights
of 3 terms by 8 columns, for vectors of 4, lie as

    strip 0:  b[0, 0:4]  b[1, 0:4]  b[2, 0:4]
    strip 1:  b[0, 4:8]  b[1, 4:8]  b[2, 4:8]

A tile that is three vectors wide reads three strips side by side. For a dot product or a matrix
unit, each lane has a word of neighbouring terms. The elements keep their type.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.builder.block_multiply import packed_instruction, word_of
from tilewright.builder.block_staging import (
    LINE_BYTES,
    laid_at,
    stage_panel,
    strips_layout,
)
from tilewright.builder.kernel import Builder
from tilewright.ir import arith
from tilewright.ir.expr import Expr
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import significant
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.rewrites.matrices import innermost
from tilewright.tensor.flat import flattened
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles.nest import Nest, origin_of
from tilewright.tiles.place import Place
from tilewright.tiles.staging import Copying
from tilewright.tiles.writer import Writer


@dataclass(frozen=True)
class _AsStrip(Copying):
    layout: Layout
    pointer: Expr
    word: int

    def copy(self, k: Builder, source: View, place: Place) -> View:
        strip = laid_at("strip", place.bind(self.pointer), self.layout)
        stage_panel(k, source, place.origin, strip, self.word)
        return strip


@dataclass(frozen=True)
class PackedWeights:
    """`source` has its columns along `n`, and the innermost of its `terms` along `k`. `names` are
    the problem's own for those two.

    The strips suit the `instruction`, or if there is none, plain multiply-adds.
    """

    source: View
    terms: Tile
    names: tuple[str, str]
    lanes: int
    instruction: MultiplyInstruction | None

    @property
    def word(self) -> int:
        return word_of(self.instruction) if self.instruction else 1

    def suits(self, instruction: MultiplyInstruction) -> bool:
        return instruction is self.instruction or not (self.instruction or instruction.spelling)

    def _layout(self, columns: int) -> Layout:
        grain = self.instruction.k if self.instruction else 1
        terms = self.terms | {"k": arith.round_up(self.terms.extent("k"), grain)}
        return strips_layout(self.source.type, terms, columns, self.lanes, self.word)

    @property
    def _outer(self) -> Tile:
        return self.source.sizes.without([*self.terms, "n"])

    def _allocated(self, assembly: Assembly) -> View:
        layout = self._layout(self.source.sizes.extent("n"))
        for dim in reversed(list(self._outer)):
            pitch = layout.size_bytes(LINE_BYTES) // layout.type.bytes
            layout = layout.repeated(dim, self._outer.extent(dim), pitch)
        name = f"packed_{self.source.name}"
        pointer = assembly.workspace(name, layout)
        assembly.constants |= {pointer}
        return View.of(name, pointer, layout, self.source.sizes)

    def in_problem(self, assembly: Assembly, problem: Contraction, fills: bool) -> Contraction:
        """The problem over the packed copy. Unless it `fills` that, it is only to be estimated."""
        packed = self._allocated(assembly)
        if fills:
            t, tiles = Writer(), Nest.over(self._outer | packed.sizes.only("n"), Tile(n=self.lanes))
            start = packed.offset_bytes(Coord((dim, origin_of(dim)) for dim in self._outer))
            start += origin_of("n") // self.lanes * packed.offset_bytes(Coord(n=self.lanes))
            strip = _AsStrip(self._layout(self.lanes), packed.pointer + start, self.word)
            t.stage(flattened(self.source), strip)
            assembly.add(t.program("pack", tiles))
        own = packed.rename(dict(zip("nk", self.names, strict=True)))
        return replace(problem, b=own.compose(problem.b.sizes))


def packed_weights(assembly: Assembly, problem: Contraction) -> PackedWeights | None:
    """None if `b` changes, or if strips would be mostly padding."""
    caps, b, columns = assembly.caps, problem.b, significant(problem.n)
    is_fixed = assembly.is_constant(b) and isinstance(b.sizes.elements, int)
    if not is_fixed or len(columns) != 1 or int(columns.elements) < caps.lanes:
        return None
    (column,), (term,) = columns, innermost(problem.k)
    terms = significant(problem.k.without([term])) | {"k": problem.k[term]}
    instruction = packed_instruction(
        caps, problem.a.type, b.type, problem.sum_type, problem.largest_b
    )
    # A few channels are better padded together with their taps.
    if instruction and len(terms) > 1 and 2 * terms.extent("k") <= instruction.k:
        return None
    sizes = significant(b.sizes.only(problem.batch)) | {"n": columns.elements} | terms
    source = b.compose(sizes, **{column: index_of("n"), term: index_of("k")})
    return PackedWeights(source, terms, (column, term), caps.lanes, instruction)
