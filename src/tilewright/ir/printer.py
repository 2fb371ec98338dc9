"""IR as text for people. Facts printed here can be read back by `ir.parser`."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from enum import Enum
from itertools import groupby
from weakref import WeakKeyDictionary

from tilewright.ir import expr as e
from tilewright.ir import stmt as s
from tilewright.ir.expr import Expr, Op
from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.types import INDEX, Kind, Space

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

# An expression that shares its parts takes exponential room as text, until a pass names them.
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


def _format_slots(slots: tuple[e.Slot, ...]) -> str:
    runs = []
    for _, pairs in groupby(enumerate(slots), lambda p: (p[1].buffer, p[1].position - p[0])):
        run = [slot for _, slot in pairs]
        span = f"{run[0].buffer.name}[{run[0].position}:{run[-1].position + 1}]"
        runs.append(span if len(run) > 1 else str(run[0]))
    return " ".join(runs)


def _format_field(value: object) -> str:
    if isinstance(value, Enum):
        return str(value.value)
    if isinstance(value, s.Header2D):
        return value.address.buffer.name
    if isinstance(value, tuple):
        if value and all(isinstance(item, e.Slot) for item in value):
            return _format_slots(value)
        return f"({', '.join(map(str, value))})"
    return str(value)


def _lines(block: s.Block, indent: str) -> Iterator[str]:
    for stmt in block:
        match stmt:
            case s.Let(var, value):
                yield f"{indent}{var} = {value}"
            case s.Set(slot, value):
                yield f"{indent}{slot} <- {value}"
            case s.Alloc(buffer):
                where = "" if buffer.space is Space.REGISTER else f" in {buffer.space.value}"
                yield f"{indent}alloc {buffer.name}: {buffer.type}[{buffer.count}]{where}"
            case s.For(index, start, stop, step):
                by = "" if step == 1 else f" by {step}"
                yield f"{indent}for {index} in {start} .. {stop}{by}:"
            case s.While(condition) | s.If(condition):
                yield f"{indent}{type(stmt).__name__.lower()} {condition}:"
            case s.Role():
                yield f"{indent}producers:"
            case _:
                usual = (None, e.TRUE, ())
                fields = [(k, v) for k, v in vars(stmt).items() if not any(v is u for u in usual)]
                listed = ", ".join(f"{name}={_format_field(value)}" for name, value in fields)
                yield f"{indent}{type(stmt).__name__}({listed})"
        yield from _lines(getattr(stmt, "body", ()), indent + "  ")
        if isinstance(stmt, s.If) and stmt.otherwise:
            yield f"{indent}else:"
            yield from _lines(stmt.otherwise, indent + "  ")


def format_block(block: s.Block) -> str:
    return "\n".join(_lines(block, ""))


def format_kernel(kernel: Kernel) -> str:
    parameters = ", ".join(f"{p}: {p.type}" for p in kernel.parameters)
    shape = f"{kernel.groups} groups x {kernel.subgroups} subgroups x {kernel.lanes} lanes"
    maps = [f"  {tensor_map}" for tensor_map in kernel.tensor_maps]
    head = f"kernel {kernel.name}({parameters}) on {shape}:"
    return "\n".join([head, *maps, *_lines(kernel.body, "  ")])


def format_program(program: Program) -> str:
    lines = [f"require {fact}" for fact in program.requirements]
    lines += [f"workspace {w.pointer}: {w.size_bytes} bytes" for w in program.workspaces]
    return "\n".join(lines + [format_kernel(kernel) for kernel in program.kernels])
