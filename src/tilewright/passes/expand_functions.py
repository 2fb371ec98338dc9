"""Replaces the float32 functions that a target lacks by the arithmetic of `elementary`."""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.expr import Expr, Function, Unary
from tilewright.ir.kernel import Kernel
from tilewright.ir.rewrite import rewriter
from tilewright.ir.types import F32
from tilewright.ir.walk import map_all_expressions
from tilewright.passes import elementary
from tilewright.passes.analysis import nodes_in
from tilewright.plan.capabilities import Capabilities

_EXPANSIONS = {
    Function.EXP: elementary.exp,
    Function.LOG: elementary.log,
    Function.SIN: elementary.sin,
    Function.TANH: elementary.tanh,
    Function.ERF: elementary.erf,
    Function.TF32: elementary.tf32,
}


def expand_functions(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    missing = {function for function in _EXPANSIONS if function.value not in capabilities.functions}

    def is_missing(node: Expr) -> bool:
        return isinstance(node, Unary) and node.function in missing and node.type.scalar is F32

    def expand(node: Expr) -> Expr:
        if isinstance(node, Unary) and is_missing(node):
            return _EXPANSIONS[node.function](node.operand)
        return node

    if not missing or not any(map(is_missing, nodes_in(kernel.body))):
        return kernel
    return replace(kernel, body=map_all_expressions(kernel.body, rewriter(expand)))
