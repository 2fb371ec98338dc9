"""Takes quicker exponentials where they are rounded to 16 bits, for a GPU that estimates them.

On the way into a multiply, the square of a GPU's estimate of `2**(x * log2(e) / 2)` is three
instructions where the library has eight. It is within 6e-6 of `exp(x)` over all of float32's range,
denormals included, and within a few roundings near zero. Sums of the same exponential take it too,
so that they match the product.

A GELU that is stored is `max(x, 0) - |x| * P(a normal variable > |x|)`, whose last factor is a
power of 2. That halves its instructions, and is within 1.5e-6, or 1.3e-5 of itself.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.ir import values
from tilewright.ir.expr import Binary, Cast, Expr, Function, Op, Select, Unary
from tilewright.ir.rewrite import substituter
from tilewright.ir.types import BF16, F16, F32
from tilewright.passes.elementary import polynomial
from tilewright.plan.capabilities import Capabilities
from tilewright.tensor.view import View
from tilewright.tiles import ir

# (1 + log2(P(x > a))) / a, as a polynomial in a that falls for ever.
_TAIL = (-1.150883, -0.4600327, -0.05164262, 0.006974567, -0.0004546524)
_NO_TAIL = 16.0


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


def _with_quick_gelu(store: ir.Statement) -> ir.Statement:
    if not (
        isinstance(store, ir.Store)
        and isinstance(store.target, View)
        and store.target.type in (BF16, F16)
    ):
        return store
    match store.term.operand if isinstance(store.term, Cast) else store.term:
        case Binary(Op.MUL, half) as term if term.type is F32:
            for x in (x for x in half.operands if x.type is F32):
                if term is 0.5 * x * (1 + values.unary(Function.ERF, x * math.sqrt(0.5))):
                    a = values.unary(Function.ABS, values.minimum(x, _NO_TAIL))
                    tail = values.unary(Function.EXP2, polynomial(a, (-1, *_TAIL)))
                    return replace(store, term=values.fma(-a, tail, values.maximum(x, 0)))
    return store


def estimate_exponentials(program: ir.TileProgram, caps: Capabilities) -> ir.TileProgram:
    if Function.EXP2.value not in caps.functions:
        return program
    program = replace(program, body=ir.rewrite_each(program.body, _with_quick_gelu))
    operands = (term for x in ir.find(program.body, ir.Multiply) for term in x.terms)
    rounded = (x.operand for x in operands if isinstance(x, Cast) and x.type.bits <= 16)
    found: dict[Expr, Expr] = {x: _estimate(x.operand) for term in rounded for x in _factors(term)}
    if not found:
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
