"""Branching on whether every lane's number is finite."""

from __future__ import annotations

import math

from tilewright.builder.access import store
from tilewright.builder.fragment import Fragment, reduce
from tilewright.builder.kernel import Builder
from tilewright.ir import values
from tilewright.ir.expr import ZERO, Buffer, Expr, Function
from tilewright.ir.stmt import Action, Alloc, Send
from tilewright.ir.types import Type
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View


def holds_finite(k: Builder, pointer: Expr, type_: Type) -> Expr:
    """A uniform test of the one number there."""
    number = Buffer(k.unique("number"), type_, 1)
    k.emit(Alloc(number))
    k.emit(Send(Action.LOAD, False, type_, 1, pointer, ZERO, number.slots))
    return values.unary(Function.ABS, number.slots[0]) < math.inf


def is_finite(k: Builder, numbers: Fragment) -> Expr:
    """It goes by their sum, so numbers that are nearly too large fail too."""
    size = numbers.type.bytes
    total = View.of("total", k.staging("total", size, size), Layout.dense(numbers.type, Tile()))
    store(k, total, reduce(k, numbers, numbers.layout.tile, lambda x, y: x + y))
    k.barrier(1)
    return holds_finite(k, total.pointer, numbers.type)
