"""Takes a quicker exponential where it is rounded to 16 bits on its way into a multiply.

The square of a GPU's estimate of `2**(x * log2(e) / 2)` is three instructions where the library has
eight. It is within 6e-6 of `exp(x)` over all of float32's range, denormals included, and within a
few roundings near zero. Sums of the same exponential take it too, so that they match the product.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.ir import values
from tilewright.ir.expr import Binary, Cast, Expr, Function, Op, Select, Unary
from tilewright.ir.rewrite import substituter
from tilewright.ir.types import F32
from tilewright.plan.capabilities import Capabilities
from tilewright.tiles import ir


def _factors(term: Expr) -> list[Unary]:
    """The exponentials that the term is a multiple of, so that no cancellation follows them."""
    match term:
        case Unary(Function.EXP) if term.type is F32:
            return [term]
        case Binary(Op.MUL | Op.DIV, a, b) | Select(_, a, b):
            return _factors(a) + _factors(b)
    return []


def _estimate(x: Expr) -> Expr:
    root = values.unary(Function.EXP2, x * (0.5 / math.log(2)))
    return root * root


def estimate_exponentials(program: ir.TileProgram, caps: Capabilities) -> ir.TileProgram:
    operands = (term for x in ir.find(program.body, ir.Multiply) for term in x.terms)
    rounded = (x.operand for x in operands if isinstance(x, Cast) and x.type.bits <= 16)
    found: dict[Expr, Expr] = {x: _estimate(x.operand) for term in rounded for x in _factors(term)}
    if not found or Function.EXP2.value not in caps.functions:
        return program
    change = substituter(found)

    def estimated(x: ir.Statement) -> ir.Statement:
        if isinstance(x, ir.Reduce) and _factors(x.term):
            return replace(x, term=change(x.term))
        if isinstance(x, ir.Multiply):
            a, b = (change(each) if isinstance(each, Expr) else each for each in (x.a, x.b))
            return replace(x, a=a, b=b)
        return x

    return replace(program, body=ir.rewrite_each(program.body, estimated))
