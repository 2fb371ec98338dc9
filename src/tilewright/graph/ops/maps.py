"""Functions of each element, and conversions between types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.graph.nodes import Map, Node, Shape, Team, computed, operand, position
from tilewright.graph.ops import views
from tilewright.ir import arith, values
from tilewright.ir.expr import Const, Expr, Function, Index
from tilewright.ir.types import BOOL, F32, F64, INDEX, S64, Kind, Type
from tilewright.problems.arithmetic.numbers import convert


def common_shape(inputs: Sequence[Node]) -> Shape:
    rank = max((x.rank for x in inputs), default=0)
    columns = zip(*((1,) * (rank - x.rank) + x.shape for x in inputs), strict=True)
    return tuple(next((n for n in column if n != 1), 1) for column in columns)


def mapped(
    function: Callable[..., Expr],
    *inputs: Node,
    type: Type | None = None,
    shape: Sequence[Index] | None = None,
) -> Node:
    """The inputs broadcast, and reach `function` in their computed types.

    The result has the type of the function's value, unless `type` is one that is computed so.
    """
    sizes = common_shape(inputs) if shape is None else tuple(map(arith.plain, shape))
    term = function(*(operand(number, x.type) for number, x in enumerate(inputs)))
    type_ = type or term.type
    assert term.type is computed(type_), (term.type, type_)
    return Map(sizes, type_, tuple(views.broadcast(x, sizes) for x in inputs), term)


def together(*nodes: Node) -> list[Node]:
    """The same values, which one kernel stores. They are broadcast to one shape."""
    team, shape = Team(), common_shape(nodes)
    return [
        replace(mapped(lambda value: value, x, type=x.type, shape=shape), team=team) for x in nodes
    ]


def retyped(x: Node, type_: Type) -> Node:
    """A float in another float type, which rounds it only if it is stored."""
    if x.type is type_:
        return x
    return mapped(lambda value: convert(value, computed(type_)), x, type=type_)


def number(x: Index, type_: Type) -> Expr:
    """A size or a position, as an element."""
    index = arith.as_index(x)
    if isinstance(index, Const):
        return values.constant(int(index), type_)
    return values.cast(index, type_)


def filled(value: float, type_: Type, shape: Sequence[Index]) -> Node:
    return mapped(lambda: values.constant(value, computed(type_)), type=type_, shape=shape)


def counting(size: Index) -> Node:
    return mapped(lambda: number(position(0), S64), shape=(size,))


def floor(x: Expr) -> Expr:
    nearest = values.unary(Function.ROUND, x)
    return values.select(x < nearest, nearest - 1, nearest)


def truncated(x: Expr) -> Expr:
    return values.select(x < 0, -floor(-x), floor(x))


def wrapped(x: Expr, type_: Type) -> Expr:
    """An integer's low bits, as a value of a narrower type."""
    if type_.bits >= x.type.bits:
        return x
    low, high = type_.limits
    return ((x - low) & (high - low)) + low if low else x & high


def converted(x: Expr, type_: Type) -> Expr:
    """As C converts: floats round to nearest or towards a zero integer, and integers wrap."""
    wide = computed(type_)
    if type_ is BOOL:
        return x if x.type is BOOL else ~values.equal(x, 0)
    if type_.kind is Kind.FLOAT:
        x = convert(x, F64 if type_ is F64 else F32)
        return values.cast(values.cast(x, type_), wide)
    if x.type is BOOL:
        return convert(x, wide)
    if x.type.kind is Kind.FLOAT or x.type is INDEX:
        x = values.cast(truncated(x) if x.type.kind is Kind.FLOAT else x, S64)
    return convert(wrapped(x, type_), wide)


def as_stored(x: Expr, type_: Type) -> Expr:
    """What a computed value of this type would be, had it been stored."""
    return converted(x, type_) if type_.kind is Kind.FLOAT else x


def cast(x: Node, type_: Type) -> Node:
    """One that the model makes itself, and so rounds."""
    if x.type is type_:
        return x
    return mapped(lambda value: converted(as_stored(value, x.type), type_), x, type=type_)


def is_outside(index: Node, low: Index, end: Index) -> Node:
    def test(value: Expr) -> Expr:
        wide = convert(value, S64)
        return (wide < number(low, S64)) | (wide >= number(end, S64))

    return mapped(test, index)
