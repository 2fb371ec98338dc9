"""A matrix of 4-bit or 8-bit codes in 32-bit *words*, each with 8 or 4 terms of one column.

For a CPU, a word's terms are neighbours, the first in the lowest bits. The columns are cut into
*strips* of 16, and a strip holds its whole sum in order:

    strip 0:  word 0 of columns 0 to 15,  word 1 of columns 0 to 15, ...

A code becomes a float with no conversion. Under the exponent of 2^23, the bits 0 to 3 count in
ones, as the bits 4 to 7 do under that of 2^19. So one mask gives `2^23 + code`, and one exact
subtraction takes off both that power and the zero point.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import values
from tilewright.ir.expr import Expr, Index, Op, Var
from tilewright.ir.types import E4M3, F32, S4, S8, S32, U4, U8, U32, Type
from tilewright.problems.access import Access, whole_view
from tilewright.problems.arithmetic.numbers import convert
from tilewright.problems.dequantising import prologue
from tilewright.problems.factors import (
    CODES_LAYOUT,
    GROUPS_LAYOUT,
    STRIP,
    Factor,
    Parameter,
)
from tilewright.problems.operations import Contraction, Map
from tilewright.problems.stored import Stored
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.generic.plain import kernel as plain
from tilewright.tensor.flat import addressed
from tilewright.tensor.layout import Layout
from tilewright.tensor.tags import layout_from_tag
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View

_LONGEST_STEP = 128
_EXPONENT_BITS, _MANTISSA_LENGTH, _EXPONENT_BIAS = 0x7F800000, 23, 127


def _lies_as(tensor: Stored, tag: str) -> bool:
    layout = layout_from_tag(tag, tensor.type, Tile(zip("ab", tensor.shape, strict=True)))
    return tensor == Stored.laid_out(tensor.name, tensor.pointer, layout, tensor.shape)


def is_grouped(parameter: Parameter) -> bool:
    return isinstance(parameter, Stored) and all(axis.varies for axis in parameter.axes)


def _converted_terms(word: Expr, type_: Type) -> list[Expr]:
    parts = (values.binary(Op.SHR, word, shift) & 0xFF for shift in range(0, 32, 8))
    return [convert(values.bitcast(values.cast(x, U8), type_), F32) for x in parts]


def _e4m3_terms(word: Expr) -> list[Expr]:
    """With no subnormal float32 on the way. A NaN among the four makes the first one NaN, which
    does the same to their sum."""
    terms = []
    for shift in (24, 16, 8, 0):
        top = values.bitcast(values.binary(Op.SHL, word, shift) if shift else word, S32)
        fields = values.bitcast(values.binary(Op.SHR, top, 4), U32) & 0x87F00000
        normal = fields + (_EXPONENT_BIAS - 7 << _MANTISSA_LENGTH)
        # A subnormal code lacks the leading one. For any other code this has the greater magnitude.
        rest = values.bitcast(normal, F32) - values.bitcast(normal & 0xBC000000, F32)
        terms.append(values.minimum(normal, values.bitcast(rest + rest, U32)))
    nans = ((word & 0x7F7F7F7F) + 0x01010101) & 0x80808080
    terms[0] = values.select(values.equal(nans, 0), terms[0], 0xFFFFFFFF)
    return [values.bitcast(x, F32) for x in terms]


@dataclass(frozen=True)
class NarrowWeights:
    """`factor` is the matrix `(K, N)`. Once it is `packed`, `words` points to its strips."""

    factor: Factor
    words: Var | None = None

    @staticmethod
    def of(problem: Contraction) -> NarrowWeights | None:
        """None unless all the terms of a word share their scale and their zero point."""
        if problem.narrow is None:
            return None
        weights = NarrowWeights(problem.narrow)
        return weights if weights.step % weights.word_terms == 0 else None

    @property
    def bits(self) -> int:
        return 4 if self.factor.nibble else 8

    @property
    def word_terms(self) -> int:
        return 32 // self.bits

    @property
    def word_count(self) -> int:
        return -(-int(self.factor.values.shape[0]) // self.word_terms)

    @property
    def columns(self) -> int:
        return int(self.factor.values.shape[1])

    @property
    def size_bytes(self) -> int:
        return 4 * self.word_count * self.columns

    @property
    def has_groups(self) -> bool:
        return any(x.axes[0].varies for x in self.factor.tensors[1:])

    @property
    def step(self) -> int:
        """So many terms in a row lie in one group, from any multiple of this on."""
        if not self.has_groups:
            return _LONGEST_STEP
        size = self.factor.group_size
        return size if size <= _LONGEST_STEP else math.gcd(size, _LONGEST_STEP)

    @property
    def _bytes(self) -> Stored | None:
        """The codes, if each of their bytes is one of a word's."""
        factor = self.factor
        if factor.packed_axis == -2:
            return replace(factor.values.resized(0, factor.values.shape[0] // 2), type=U8)
        return None if factor.nibble else replace(factor.values, type=U8)

    @property
    def is_packed(self) -> bool:
        return bool(self._bytes and _lies_as(self._bytes, CODES_LAYOUT))

    def joining(self, words: View, first: Expr, stride: int) -> Map:
        """What fills words over `n` and other dimensions, with the terms from `first` on."""
        factor = self.factor
        raw = Factor(replace(factor.values, type=U8), nibble=factor.nibble and U4)
        access = Access("b", ("k", "n"), Tile(zip("kn", factor.values.shape, strict=True)))
        code = prologue(replace(raw, packed_axis=factor.packed_axis), S32, access)
        assert code
        each = len(code.inputs)

        def joined(*loaded: Expr) -> Expr:
            word: Expr = values.constant(0, S32)
            for n in range(self.word_terms):
                part = code.function(*loaded[n * each : n * each + each])
                word |= values.binary(Op.SHL, part, self.bits * n)
            return values.bitcast(word, U32)

        terms = (first + n * stride for n in range(self.word_terms))
        inputs = tuple(x.compose(words.sizes, k=term) for term in terms for x in code.inputs)
        return Map(words.sizes, inputs, words, joined)

    def _copy_of_words(self, target: View) -> Map:
        given, sizes = self._bytes, target.sizes
        if given and not given.is_blocked:
            (length, step), (_, pitch) = (axis.blocks[0] for axis in given.axes)
            if step == 1 and length % 4 == pitch % 4 == 0:
                layout = Layout.strided(U32, sizes, {"word": 1, "n": pitch // 4})
                return Map(sizes, (View.of("b", given.pointer, layout, sizes),), target)
        return self.joining(target, index_of("word") * self.word_terms, 1)

    def packed(self, assembly: Assembly) -> NarrowWeights:
        """Adds the kernels that copy whatever does not yet lie in strips."""

        def target(name: str, layout: Layout, sizes: Tile) -> View:
            return View.of(name, assembly.workspace(f"packed_{name}", layout), layout, sizes)

        def in_strips(x: Parameter) -> Parameter:
            if not (isinstance(x, Stored) and is_grouped(x)) or _lies_as(x, GROUPS_LAYOUT):
                return x
            sizes = Tile(zip("ab", x.shape, strict=True))
            layout = layout_from_tag(GROUPS_LAYOUT, x.type, sizes)
            copy = target(x.name, layout, sizes)
            plain.add_map(assembly, Map(sizes, (whole_view(x, "a", "b"),), copy))
            assert isinstance(copy.pointer, Var)
            return Stored.laid_out(x.name, copy.pointer, layout, x.shape)

        factor, words = self.factor, self.factor.values.pointer
        if not self.is_packed:
            sizes = Tile(word=self.word_count, n=self.columns)
            copy = target("b", layout_from_tag(GROUPS_LAYOUT, U32, sizes), sizes)
            plain.add_map(assembly, self._copy_of_words(copy))
            assert isinstance(copy.pointer, Var)
            words = copy.pointer
        scale, zero_point = in_strips(factor.scale), in_strips(factor.zero_point)
        return NarrowWeights(replace(factor, scale=scale, zero_point=zero_point), words)

    def _strip_offset(self, row: Expr, rows: int, column: Expr) -> Expr:
        """Past the last strip, it repeats that one."""
        strip = values.minimum(column // STRIP, (self.columns - 1) // STRIP)
        return (strip * rows + row) * STRIP + column % STRIP

    def word_view(self, sizes: Tile, word: Expr, column: Expr) -> View:
        """Over any dimensions, in which the word's number and the column are given."""
        assert self.words is not None
        offset = self._strip_offset(word, self.word_count, column)
        return addressed("b", self.words, U32, offset, (), sizes)

    def parameters(
        self, load: Callable[[View], Expr], sizes: Tile, term: Expr, column: Expr
    ) -> tuple[Expr | None, Expr | None]:
        """The scale and the zero point of a term, in float32."""

        def value(x: Parameter) -> Expr | None:
            if not isinstance(x, Stored):
                return None if x is None else convert(x, F32)
            group = term // self.factor.group_size * x.axes[0].varies
            if is_grouped(x) and self.words is not None:
                offset = self._strip_offset(group, int(x.shape[0]), column)
                return convert(load(addressed(x.name, x.pointer, x.type, offset, (), sizes)), F32)
            view = whole_view(x, "group", "column")
            at = {"group": group, "column": column * x.axes[1].varies}
            used = sizes.only(d for d in sizes if any(index_of(d) in y.free for y in at.values()))
            return convert(load(view.compose(used, **at)), F32)

        return value(self.factor.scale), value(self.factor.zero_point)

    @property
    def _is_signed(self) -> bool:
        return (self.factor.nibble or self.factor.values.type) in (S4, S8)

    @property
    def _joins_zero_point(self) -> bool:
        """Whether its sum with a power of 2 is exact."""
        x = self.factor.zero_point
        is_small = not isinstance(x, Stored) or x.type.bits <= 16
        return self.factor.is_integral and is_small

    def offsets(self, zero_point: Expr | None) -> list[Expr]:
        """What `differences` subtracts. It is the same for all the words of a group."""
        rest = [] if zero_point is None or self._joins_zero_point else [zero_point]
        if not self.factor.values.type.is_integer:
            return rest
        bias = self._is_signed * 2 ** (self.bits - 1)
        powers = (2 ** (_MANTISSA_LENGTH - shift) + bias for shift in range(0, 16, self.bits))
        sums: list[Expr] = [values.constant(power, F32) for power in powers]
        return sums + rest if zero_point is None or rest else [x + zero_point for x in sums]

    def differences(
        self, word: Expr, offsets: Sequence[Expr], converts_e4m3: bool = True
    ) -> list[Expr]:
        """`code - zero_point` in float32, for each of a word's terms.

        A target `converts_e4m3` if it has an instruction for that.
        """
        type_, bits, found = self.factor.values.type, self.bits, list[Expr]()
        if not type_.is_integer:
            is_by_bits = type_ is E4M3 and not converts_e4m3
            found = _e4m3_terms(word) if is_by_bits else _converted_terms(word, type_)
            return [x - offsets[0] for x in found] if offsets else found
        if self._is_signed:  # with its sign bit flipped, a code counts up from the least
            word ^= 0xFFFFFFFF // (2**bits - 1) << bits - 1
        for half in (word, values.binary(Op.SHR, word, 16)):
            for shift, offset in zip(range(0, 16, bits), offsets, strict=False):
                exponent = _EXPONENT_BIAS + _MANTISSA_LENGTH - shift << _MANTISSA_LENGTH
                kept = (half | _EXPONENT_BITS) & (exponent | 2**bits - 1 << shift)
                found.append(values.bitcast(kept, F32) - offset)
        return [x - offsets[-1] for x in found] if len(offsets) > 16 // bits else found

    def last_word(self, word: Index) -> Expr:
        return values.minimum(word, self.word_count - 1)
