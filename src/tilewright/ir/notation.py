"""An expression as text, which is its `repr`. `parser` reads conditions on indices back."""

from __future__ import annotations

import hashlib
from weakref import WeakKeyDictionary

from tilewright.ir import expr as e
from tilewright.ir.expr import Expr, Op
from tilewright.ir.types import INDEX, Kind

_ADDITIVE, _MULTIPLICATIVE, _ATOMIC = 6, 7, 9
_PRECEDENCE = {
    Op.OR: 1,
    Op.AND: 2,
    **dict.fromkeys((Op.LT, Op.LE, Op.EQ, Op.NE), 3),
    Op.XOR: 4,
    **dict.fromkeys((Op.SHL, Op.SHR), 5),
    **dict.fromkeys((Op.ADD, Op.SUB), _ADDITIVE),
    **dict.fromkeys((Op.MUL, Op.DIV, Op.MOD), _MULTIPLICATIVE),
}

# An expression that shares its parts takes exponential space as text, until a pass names them.
_LONGEST_TEXT = 5000
_ABRIDGED: WeakKeyDictionary[Expr, tuple[str, int]] = WeakKeyDictionary()


def _call(name: object, node: Expr) -> tuple[str, int]:
    return f"{name}({', '.join(map(format_expr, node.operands))})", _ATOMIC


def _format_sum(node: e.Sum) -> tuple[str, int]:
    text = ""
    for atom, factor in node.terms:
        bare = isinstance(atom, e.Product) or factor == 1
        term = format_expr(atom, _MULTIPLICATIVE if bare else _ATOMIC)
        text += (" - " if factor < 0 else " + ") + (f"{abs(factor)}*" * (abs(factor) != 1)) + term
    if node.constant:
        text += f" {'-' if node.constant < 0 else '+'} {abs(node.constant)}"
    return text[3:] if text[1] == "+" else "-" + text[3:], _ADDITIVE


def _format(node: Expr) -> tuple[str, int]:
    match node:
        case e.Const(value, type_):
            plain = type_ is INDEX or type_.kind is Kind.BOOL
            return (str(value) if plain else f"{type_}({value})"), _ATOMIC
        case e.Var(name):
            return name, _ATOMIC
        case e.Slot(buffer, position):
            return buffer.name + (f"[{position}]" if buffer.count > 1 else ""), _ATOMIC
        case e.Address(buffer):
            return f"&{buffer.name}", _ATOMIC
        case e.Zeros(size_bytes):
            return f"zeros({size_bytes})", _ATOMIC
        case e.Sum():
            return _format_sum(node)
        case e.Product(factors):
            return "*".join(format_expr(f, _ATOMIC) for f in factors), _MULTIPLICATIVE
        case e.Advance(pointer, offset):
            return f"{format_expr(pointer)} + {format_expr(offset, _ADDITIVE)}", _ADDITIVE
        case e.LoadedIndex(pointer, offset, element):
            return f"{element}[{format_expr(pointer)} + {format_expr(offset, _ADDITIVE)}]", _ATOMIC
        case e.Binary(Op.WITHIN, left, right):
            return f"0 <= {format_expr(left, 4)} < {format_expr(right, 4)}", 3
        case e.Binary(op, left, right) if op in _PRECEDENCE:
            level = _PRECEDENCE[op]
            logical = node.type.kind is Kind.BOOL and op in (Op.AND, Op.OR)
            sign = op.name.lower() if logical else op.value
            return f"{format_expr(left, level)} {sign} {format_expr(right, level + 1)}", level
        case e.Binary(op):
            return _call(op.value, node)
        case e.Unary(function):
            return _call(function.value, node)
        case e.Cast(_, target):
            return _call(target, node)
        case e.Bitcast(_, target):
            return _call(f"as_{target}", node)
    return _call(type(node).__name__.lower(), node)


def format_expr(node: Expr, at_least: int = 0) -> str:
    text, level = _ABRIDGED.get(node) or _format(node)
    if len(text) > _LONGEST_TEXT:
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        text, level = _ABRIDGED[node] = f"<long expression {digest}>", _ATOMIC
    return text if level >= at_least else f"({text})"
