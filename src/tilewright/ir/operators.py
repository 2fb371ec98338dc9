"""Python's operators on expressions: `4*i + j < n` is shorthand for calls of `values.binary`.

The nodes in `expr` are plain data, and `arith` and `values` build them without any operator. This
module lies above all three, and gives `Expr` its operators when the package is imported.
"""

from __future__ import annotations

from collections.abc import Callable

from tilewright.ir.arith import divide, remainder
from tilewright.ir.expr import Expr, Function, Op
from tilewright.ir.notation import format_expr
from tilewright.ir.values import binary, unary

_OPERATORS: dict[str, Callable[..., object]] = {
    "__add__": lambda x, y: binary(Op.ADD, x, y),
    "__radd__": lambda y, x: binary(Op.ADD, x, y),
    "__sub__": lambda x, y: binary(Op.SUB, x, y),
    "__rsub__": lambda y, x: binary(Op.SUB, x, y),
    "__mul__": lambda x, y: binary(Op.MUL, x, y),
    "__rmul__": lambda y, x: binary(Op.MUL, x, y),
    "__truediv__": lambda x, y: binary(Op.DIV, x, y),
    "__rtruediv__": lambda y, x: binary(Op.DIV, x, y),
    "__floordiv__": divide,
    "__rfloordiv__": lambda y, x: divide(x, y),
    "__mod__": remainder,
    "__rmod__": lambda y, x: remainder(x, y),
    "__and__": lambda x, y: binary(Op.AND, x, y),
    "__or__": lambda x, y: binary(Op.OR, x, y),
    "__xor__": lambda x, y: binary(Op.XOR, x, y),
    "__lt__": lambda x, y: binary(Op.LT, x, y),
    "__le__": lambda x, y: binary(Op.LE, x, y),
    "__gt__": lambda x, y: binary(Op.LT, y, x),
    "__ge__": lambda x, y: binary(Op.LE, y, x),
    "__neg__": lambda x: unary(Function.NEG, x),
    "__invert__": lambda x: unary(Function.NOT, x),
    "__repr__": format_expr,
}


def define_operators() -> None:
    for name, method in _OPERATORS.items():
        setattr(Expr, name, method)
