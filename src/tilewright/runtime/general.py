"""One recipe for many shapes: a call's recipe, with symbols for the sizes that vary.

Strides follow from the sizes wherever the example is dense, so that the planner still sees which
axes are contiguous. `x` of shape (1, 8, 5) and strides (40, 5, 1), with its last axis varying, gets
the shape (1, 8, size2) and the strides (8*size2, size2, 1).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.ir import arith
from tilewright.ir.expr import MAX_SIZE, TRUE, Expr, Index, Var
from tilewright.ir.types import INDEX
from tilewright.problems.stored import Axis, Stored, distance
from tilewright.runtime.arrays import Shape
from tilewright.runtime.recipes import FIRST, RESULT, SECOND, Recipe, Stretch
from tilewright.targets.host_program import Term, evaluate
from tilewright.targets.hosting import term_of

# Bounds on the symbols keep indices in 32 bits. Each axis may outgrow the examples this much.
_LEAST_GROWTH, _MOST_GROWTH = 4, 64
# A schedule that was chosen for a small example would be slow on a far larger shape.
_MOST_VOLUME_GROWTH = 64
_PIECE_BYTES = 16  # a GPU's copies want rows that are multiples of this


class Shapes(NamedTuple):
    """What may differ between calls that share a kernel: the inputs' and the result's sizes."""

    sizes: tuple[Shape, ...]
    pitches: Shape  # the first input's strides where there are gaps between rows, and elsewhere 0

    @staticmethod
    def of(recipe: Recipe) -> Shapes:
        first, second, result, *_ = recipe.arguments
        tensors = first.values, second.values, result.output
        return Shapes(tuple(tuple(map(int, x.shape)) for x in tensors), _pitches(first.values))

    def volume(self, stretches: Sequence[Stretch]) -> int:
        """Of the largest array that these change."""
        return max(math.prod(self.sizes[argument]) for argument in _moved(stretches))

    def along(self, stretch: Stretch) -> tuple[int, int]:
        """The sizes of its inputs and its outputs."""
        size, outputs = (self.sizes[own][axis] for (own, axis), *_ in stretch[1:3])
        return size, outputs

    def named(self, stretches: Sequence[Stretch]) -> dict[str, int]:
        """The values of all the symbols that these axes could have."""
        values = {}
        for stretch in stretches:
            number, (size, outputs) = stretch.number, self.along(stretch)
            values[f"size{number}"], values[f"outputs{number}"] = size, outputs
            values[f"leftover{number}"] = size - stretch.stride * outputs - stretch.offset
            values[f"excess{number}"] = size - _least_input(stretch)
        return values


def _moved(stretches: Sequence[Stretch]) -> list[int]:
    return [x for x in (FIRST, SECOND, RESULT) if any(stretch.moves(x) for stretch in stretches)]


def _pitches(tensor: Stored) -> Shape:
    steps = [int(axis.blocks[0][1]) for axis in tensor.axes]
    pitches, span = [0] * tensor.rank, 1
    for axis in sorted(range(tensor.rank), key=steps.__getitem__):
        if steps[axis] > 0 and tensor.shape[axis] != 1:
            pitches[axis] = steps[axis] if steps[axis] > span > 1 else 0
            span = steps[axis] * int(tensor.shape[axis])
    return tuple(pitches)


def varying_pitches(seen: Sequence[Shapes]) -> set[int]:
    """The axes whose pitch has changed, as that of `x[:, 0]` does with the length of `x`'s rows."""
    by_axis = zip(*(shapes.pitches for shapes in seen), strict=True)
    return {axis for axis, pitches in enumerate(by_axis) if len(set(pitches) - {0}) > 1}


def _least_input(stretch: Stretch) -> int:
    """Of a transposed convolution that has an output in every phase."""
    return 1 - stretch.offset // stretch.stride


def map_tensors(recipe: Recipe, change: Callable[[Stored, int], Stored]) -> Recipe:
    """`change` is told which argument a tensor belongs to."""
    first, second, result, *options = recipe.arguments
    result = replace(
        result,
        output=change(result.output, RESULT),
        bias=result.bias and change(result.bias, RESULT),
        operands=tuple(change(operand, RESULT) for operand in result.operands),
    )
    first = first.mapped(lambda tensor: change(tensor, FIRST))
    second = second.mapped(lambda tensor: change(tensor, SECOND))
    return replace(recipe, arguments=(first, second, result, *options))


def tensors_of(recipe: Recipe) -> list[Stored]:
    """Those whose sizes can vary."""
    first, second, result, *_ = recipe.arguments
    by_argument = first.tensors, second.tensors, (result.output, *result.inputs)
    return [tensor for own in _moved(recipe.stretches) for tensor in by_argument[own]]


def without_axes(recipe: Recipe) -> Recipe:
    """What must be the same for all the calls that one kernel serves."""
    moved = _moved(recipe.stretches)

    def blank(tensor: Stored, argument: int) -> Stored:
        return replace(tensor, axes=(Axis(0, ()),) * tensor.rank) if argument in moved else tensor

    return map_tensors(recipe, blank)


class General:
    """A recipe over symbols, made like `example`, for the shapes `seen` and a range around them.

    If `assumes_alignment`, plans may rely on the alignment of rows where all those shapes have it.
    """

    def __init__(
        self,
        example: Recipe,
        varying: Collection[int],
        seen: Sequence[Shapes],
        assumes_alignment: bool,
    ) -> None:
        self._stretches = [stretch for stretch in example.stretches if stretch.number in varying]
        self._fixed = without_axes(example)
        largest = max(seen, key=lambda shapes: shapes.volume(self._stretches))
        volume = largest.volume(self._stretches)
        self._most_volume = volume * _MOST_VOLUME_GROWTH
        growth = (MAX_SIZE / volume) ** (1 / len(self._stretches))
        growth = min(max(growth, _LEAST_GROWTH), _MOST_GROWTH)
        values = [shapes.named(self._stretches) for shapes in seen]
        highs = {name: int(growth * max(each[name] for each in values)) for name in values[0]}
        symbols = _Symbols(example, largest.named(self._stretches), highs, varying_pitches(seen))
        for stretch in self._stretches:
            symbols.add(stretch)
        recipe = map_tensors(example, symbols.stretched)
        aligned = _alignments(recipe, symbols.made, values) if assumes_alignment else ()
        facts = [*symbols.facts, *aligned]
        self.recipe = replace(recipe, sizes=tuple(symbols.made), facts=tuple(dict.fromkeys(facts)))
        self._axes: list[tuple[Term, Term]] = [
            (_term(axis.size), _term(axis.blocks[0][1])) for axis in _axes_of(recipe)
        ]

    def sizes_for(self, call: Recipe) -> dict[str, int] | None:
        """The values of the symbols that make this recipe the call's, if there are any."""
        shapes = Shapes.of(call)
        if shapes.volume(self._stretches) > self._most_volume or without_axes(call) != self._fixed:
            return None
        given = [(int(axis.size), int(axis.blocks[0][1])) for axis in _axes_of(call)]
        pairs = list(zip(self._axes, given, strict=True))
        # The stride of an axis of size 1 is never used, so there the example's will do.
        values = {symbol.name: symbol.example or 0 for symbol in self.recipe.sizes}
        values |= {name: step for (_, name), (n, step) in pairs if isinstance(name, str) and n > 1}
        values |= shapes.named(self._stretches)
        in_range = all(
            symbol.low <= values[symbol.name] <= symbol.high
            and values[symbol.name] % symbol.multiple == 0
            for symbol in self.recipe.sizes
        )
        fits = in_range and all(
            evaluate(size, values) == n and (n == 1 or evaluate(stride, values) == step)
            for (size, stride), (n, step) in pairs
        )
        return values if fits else None


class _Symbols:
    def __init__(
        self,
        call: Recipe,
        examples: Mapping[str, int],
        highs: Mapping[str, int],
        pitched: Collection[int],
    ) -> None:
        self._pitched = pitched
        self._shapes, self._examples, self._highs = Shapes.of(call), examples, highs
        self._sizes: dict[tuple[int, int], Index] = {}  # by argument and axis
        self.made: list[Var] = []
        self.facts: list[Expr] = []

    def _symbol(self, name: str, low: int, high: int, example: int, multiple: int = 1) -> Var:
        self.made.append(Var(name, INDEX, (low, high, multiple), min(max(example, low), high)))
        return self.made[-1]

    def _size(self, name: str, low: int = 1) -> Var:
        high = min(max(self._highs[name], _LEAST_GROWTH), MAX_SIZE)
        return self._symbol(name, low, high, self._examples[name])

    def add(self, stretch: Stretch) -> None:
        """Sums with negative terms have loose bounds once multiplied, so they are avoided."""
        axis, inputs, outputs, _, stride, offset, transposed, _ = stretch
        source: Index
        result: Index
        if transposed or (stride, offset) == (1, 0):
            if offset >= 0:
                source = self._size(f"size{axis}")
            else:
                source = self._size(f"excess{axis}", low=0) + _least_input(stretch)
            result = stride * source + offset
        elif offset >= 0:
            result = self._size(f"outputs{axis}")
            name = f"leftover{axis}"
            leftover = self._symbol(name, 0, stride - 1, self._examples[name]) if stride > 1 else 0
            source = stride * result + offset + leftover
        else:
            source, result = self._size(f"size{axis}"), self._size(f"outputs{axis}")
            self.facts.append(arith.within(source - stride * result - offset, stride))
        self._sizes |= dict.fromkeys(inputs, source) | dict.fromkeys(outputs, result)

    def stretched(self, tensor: Stored, argument: int) -> Stored:
        full = self._shapes.sizes[argument]
        missing = len(full) - tensor.rank  # a tensor that broadcasts may lack leading axes
        sizes = list(tensor.shape)
        for (own, axis), size in self._sizes.items():
            has_it = own == argument and axis >= missing
            if has_it and (sizes[axis - missing] != 1 or tensor.shape == full):
                sizes[axis - missing] = size
        if tuple(sizes) == tensor.shape:
            return tensor
        pitched = self._pitched if tensor.shape == full and argument == FIRST else ()
        strides = self._strides(tensor, sizes, pitched)
        return Stored.strided(tensor.name, tensor.pointer, tensor.type, sizes, strides)

    def _strides(
        self, tensor: Stored, sizes: Sequence[Index], pitched: Collection[int]
    ) -> list[Index]:
        steps = [int(axis.blocks[0][1]) for axis in tensor.axes]
        strides: list[Index] = list(steps)
        span: Index = 1
        example_span, is_sum = 1, False
        for axis in sorted(range(tensor.rank), key=lambda axis: (steps[axis], -axis)):
            step = steps[axis]
            if step <= 0:
                continue
            if step == example_span and not is_sum:
                strides[axis] = span
            elif not isinstance(span, int) or axis in pitched:
                piece = _PIECE_BYTES // tensor.type.bytes
                multiple = piece if step % piece == 0 else 1
                if step == example_span and not isinstance(span, int):
                    # One symbol is cheaper than a product of sums.
                    multiple, high = span.multiple, span.high
                else:
                    high = max(step, distance(span)) * _LEAST_GROWTH
                name = f"{tensor.name}_stride{axis}"
                strides[axis] = self._symbol(name, multiple, high, step, multiple)
            span = arith.plain(strides[axis] * sizes[axis])
            example_span = step * int(tensor.shape[axis])
            is_sum = len(arith.as_index(sizes[axis]).free) > 1
        return strides


def _alignments(
    recipe: Recipe, symbols: Sequence[Var], seen: Sequence[Mapping[str, int]]
) -> Iterator[Expr]:
    examples = {symbol.name: symbol.example or 0 for symbol in symbols}
    for tensor in tensors_of(recipe):
        for axis in tensor.axes:
            stride = arith.as_index(axis.blocks[0][1])
            fact = arith.equal(stride * tensor.type.bytes % _PIECE_BYTES, 0)
            if fact is not TRUE and all(evaluate(term_of(fact), examples | {**x}) for x in seen):
                yield fact


def _axes_of(recipe: Recipe) -> list[Axis]:
    return [axis for tensor in tensors_of(recipe) for axis in tensor.axes]


def _term(index: Index) -> Term:
    return term_of(arith.as_index(index))
