"""Takes quicker exponentials where they are rounded to 16 bits, for a GPU that estimates them.

On the way into a multiply, the square of a GPU's estimate of `2**(x * log2(e) / 2)` is three
instructions where the library has eight. It is within 6e-6 of `exp(x)` over all of float32's range,
denormals included, and within a few roundings near zero. Sums of the same exponential take it too,
so that they match the product.

A GELU that is rounded is `max(x, 0) - |x| * P(a normal variable > |x|)`, whose last factor is a
power of 2. That halves its instructions, and is within 1.5e-6, or 1.3e-5 of itself. Its derivative
takes the same factor.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.ir import values
from tilewright.ir.expr import Binary, Cast, Expr, Function, Op, Select, Unary
from tilewright.ir.gelu import DENSITY_AT_ZERO, gelu, gelu_slope
from tilewright.ir.rewrite import nodes_of, substituter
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


def _tail(a: Expr) -> Expr:
    return values.unary(Function.EXP2, polynomial(a, (-1, *_TAIL)))


def quick_gelu(term: Expr) -> Expr:
    """A term that is rounded to 16 bits, with estimates for its GELUs and their derivatives."""
    found: dict[Expr, Expr] = {}
    for node in nodes_of([term]):
        if isinstance(node, Unary) and node.function is Function.ERF and node.type is F32:
            for x in (x for x in node.operand.operands if x.type is F32):
                a = values.unary(Function.ABS, values.minimum(x, _NO_TAIL))
                found[gelu(x)] = values.fma(-a, _tail(a), values.maximum(x, 0))
                power = values.fma(a * (-0.5 / math.log(2)), a, math.log2(DENSITY_AT_ZERO))
                below = values.fma(-a, values.unary(Function.EXP2, power), _tail(a))
                found[gelu_slope(x)] = values.select(x < 0, below, 1 - below)
    return substituter(found)(term) if found else term


def _with_quick_gelu(x: ir.Statement) -> ir.Statement:
    if isinstance(x, ir.Store) and isinstance(x.target, View) and x.target.type in (BF16, F16):
        kept = tuple((value, quick_gelu(term)) for value, term in x.kept)
        return replace(x, term=quick_gelu(x.term), kept=kept)
    return x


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
