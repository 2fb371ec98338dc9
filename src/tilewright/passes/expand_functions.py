"""Replaces the float32 functions that a target lacks by the arithmetic of `elementary`."""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.expr import Binary, Expr, Function, Op, Unary
from tilewright.ir.kernel import Kernel
from tilewright.ir.rewrite import rewriter
from tilewright.ir.types import F32
from tilewright.ir.walk import map_all_expressions
from tilewright.passes import elementary
from tilewright.passes.analysis import nodes_in
from tilewright.plan.capabilities import Capabilities

_EXPANSIONS = {
    Function.EXP: elementary.exp,
    Function.EXP2: elementary.exp2,
    Function.LOG: elementary.log,
    Function.SIN: elementary.sin,
    Function.TANH: elementary.tanh,
    Function.ERF: elementary.erf,
    Function.TF32: elementary.tf32,
}


def expand_functions(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    missing = {function for function in _EXPANSIONS if function.value not in capabilities.functions}

    def is_missing(node: Expr) -> bool:
        if node.type.scalar is not F32:
            return False
        if isinstance(node, Binary):  # a library that has `exp` has `pow`
            return node.op is Op.POW and Function.EXP in missing
        return isinstance(node, Unary) and node.function in missing

    def expand(node: Expr) -> Expr:
        if not is_missing(node):
            return node
        if isinstance(node, Unary):
            return _EXPANSIONS[node.function](node.operand)
        return elementary.power(*node.operands)

    if not missing or not any(map(is_missing, nodes_in(kernel.body))):
        return kernel
    return replace(kernel, body=map_all_expressions(kernel.body, rewriter(expand)))
