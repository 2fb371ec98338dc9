"""Reads requirements back from their printed form: `oc % 64 == 0; ic == 1 or g == 1`."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from functools import reduce

from tilewright.errors import KernelError
from tilewright.ir import values
from tilewright.ir.arith import as_index
from tilewright.ir.expr import Expr, Op, Var
from tilewright.ir.requirements import Requirements
from tilewright.ir.types import BOOL

_OPERATORS: dict[type[ast.AST], Op] = {
    ast.Add: Op.ADD,
    ast.Sub: Op.SUB,
    ast.Mult: Op.MUL,
    ast.Div: Op.DIV,
    ast.Mod: Op.MOD,
    ast.Lt: Op.LT,
    ast.LtE: Op.LE,
    ast.Gt: Op.LT,
    ast.GtE: Op.LE,
    ast.Eq: Op.EQ,
    ast.And: Op.AND,
    ast.Or: Op.OR,
}


def _convert(node: ast.expr, symbols: Mapping[str, Var]) -> Expr:
    match node:
        case ast.Constant(int() as value):
            return as_index(value)
        case ast.Name(name) if name in symbols:
            return symbols[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_convert(operand, symbols)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
            type(op) in _OPERATORS
        ):
            sides = (right, left) if isinstance(op, ast.Gt | ast.GtE) else (left, right)
            return values.binary(_OPERATORS[type(op)], *(_convert(x, symbols) for x in sides))
        case ast.BoolOp(connective, operands):
            parts = [_convert(operand, symbols) for operand in operands]
            return reduce(lambda a, b: values.binary(_OPERATORS[type(connective)], a, b), parts)
    raise KernelError(f"{ast.unparse(node)!r} is not a known size or a fact about sizes")


def parse_requirements(text: str, symbols: Mapping[str, Var]) -> Requirements:
    try:
        trees = [ast.parse(part.strip(), mode="eval") for part in text.split(";") if part.strip()]
    except SyntaxError as error:
        raise KernelError(f"cannot read the requirements {text!r}: {error.msg}") from None
    facts = [_convert(tree.body, symbols) for tree in trees]
    if any(fact.type is not BOOL for fact in facts):
        raise KernelError(f"the requirements {text!r} are not all true or false")
    return Requirements(facts)
