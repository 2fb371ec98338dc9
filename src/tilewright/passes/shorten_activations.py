"""Restates float32 sigmoids and GELUs in powers of 2, which are quick on most targets.

An exact `erf`, `tanh` or division can cost more than the products of a short sum. An activation
adds 1 to them, which loses the precision near zero that they spend that time on.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.ir.expr import Binary, Const, Expr, Function, Op, Unary
from tilewright.ir.kernel import Kernel
from tilewright.ir.rewrite import rewriter
from tilewright.ir.types import F32
from tilewright.ir.values import select, unary
from tilewright.ir.walk import map_all_expressions
from tilewright.passes.analysis import nodes_in
from tilewright.passes.elementary import polynomial
from tilewright.plan.capabilities import Capabilities

# log2(1 - erf(a)) / a, for 1 - erf(a) within 6e-8. It falls for ever, so it needs no clamp.
_ERFC = (
    *(-1.6279122, -0.91835654, -0.1488034, 0.029033478),
    *(-0.0017378378, -0.0008651425, 0.00024503088, -2.0418294e-05),
)


def _one_plus_erf(x: Expr) -> Expr:
    a = unary(Function.ABS, x)
    tail = unary(Function.EXP2, a * polynomial(a, _ERFC))
    return select(x < 0, tail, 2 - tail)


def _added_to_one(node: Expr) -> Expr | None:
    match node:
        case Binary(Op.ADD, Const(1), x) | Binary(Op.ADD, x, Const(1)) if x.type.scalar is F32:
            return x
    return None


def shorten_activations(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    def logistic(top: Expr | float, x: Expr, factor: float) -> Expr:
        """`top / (1 + exp(x * factor))`."""
        bottom = 1 + unary(Function.EXP2, x * (factor / math.log(2)))
        if Function.RECIPROCAL.value in capabilities.functions:
            return top * unary(Function.RECIPROCAL, bottom)
        return top / bottom

    def shortened(node: Expr) -> Expr:
        match _added_to_one(node):
            case Unary(Function.ERF, x):
                return _one_plus_erf(x)
            case Unary(Function.TANH, x):
                return logistic(2, x, -2)
        match node:  # the density in a GELU's slope
            case Unary(Function.EXP, Binary(Op.MUL, Binary(Op.MUL, x, y) as square, Const(-0.5))):
                if x is y and x.type.scalar is F32 and capabilities.stages_in_cache:
                    return unary(Function.EXP2, square * (-0.5 / math.log(2)))
        if isinstance(node, Binary) and node.op is Op.DIV:
            match _added_to_one(node.right):
                case Unary(Function.EXP, x):
                    return logistic(node.left, x, 1)
        return node

    has = capabilities.functions
    # Where a library has `exp` alone, that is quicker than our arithmetic for `exp2`.
    if (Function.EXP2.value in has or Function.EXP.value not in has) and any(
        isinstance(_added_to_one(node), Unary) for node in nodes_in(kernel.body)
    ):
        return replace(kernel, body=map_all_expressions(kernel.body, rewriter(shortened)))
    return kernel
