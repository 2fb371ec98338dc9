"""Rounding floats to 16 bits two at a time, with the clamps before that.

One instruction rounds a pair, and can apply a ReLU. Another clamps a rounded pair, which gives the
same bits since rounding keeps the order of numbers. A lone float takes as long as a pair, and then
has to be packed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

from tilewright.ir import stmt as s
from tilewright.ir import values
from tilewright.ir.expr import Binary, Cast, Const, Expr, Op
from tilewright.ir.types import BF16, F16, F32
from tilewright.targets.cuda.scalars import CudaExpressions


class _Clamp(NamedTuple):
    op: Op
    limit: float


_RELU = _Clamp(Op.MAX, 0)


def _narrows(stmt: s.Stmt) -> TypeGuard[s.Set]:
    match stmt:
        case s.Set(_, Cast(x, target)):
            return target in (F16, BF16) and x.type.scalar is F32
    return False


def are_a_pair(first: s.Stmt, second: s.Stmt) -> bool:
    """Whether they round two floats to one type, and can do so at once."""
    if not (_narrows(first) and _narrows(second)):
        return False
    is_alike = first.value.type.scalar is second.value.type.scalar
    return is_alike and first.slot.buffer not in second.value.free


def with_pairs_together(block: s.Block) -> Iterator[s.Stmt]:
    """What is named for the second of a pair goes ahead of the first."""
    held: s.Set | None = None
    for stmt in block:
        if held and isinstance(stmt, s.Let) and held.slot.buffer not in stmt.value.free:
            yield stmt
            continue
        is_second = held and are_a_pair(held, stmt)
        yield from filter(None, [held])
        held = stmt if _narrows(stmt) and not is_second else None
        if not held:
            yield stmt
    yield from filter(None, [held])


def _last_clamp(x: Expr) -> tuple[_Clamp | None, Expr]:
    match x:
        case Binary(Op.MIN | Op.MAX as op, inner, Const(limit)) if limit == limit:
            return _Clamp(op, limit), inner
        case Binary(Op.MIN | Op.MAX as op, Const(limit), inner) if limit == limit:
            return _Clamp(op, limit), inner
    return None, x


def narrowed_pair(printer: CudaExpressions, first: s.Set, second: s.Set) -> str:
    """The word that has both, of two that `are_a_pair`."""
    low, high, type_ = first.value.operands[0], second.value.operands[0], first.value.type.scalar
    clamps: list[_Clamp] = []  # outermost first
    while (x := _last_clamp(low))[0] and (y := _last_clamp(high))[0] == x[0]:
        clamps, low, high = [*clamps, x[0]], x[1], y[1]
    name = f"to_{type_}x2"
    if clamps[-1:] == [_RELU]:
        name, clamps = f"relu_{name}", clamps[:-1]
    word = f"{name}({printer.text(low)}, {printer.text(high)})"
    for op, limit in reversed(clamps):
        text = printer.text(values.constant(limit, F32))
        word = f"{op.value}_{type_}x2({word}, to_{type_}x2({text}, {text}))"
    return word
