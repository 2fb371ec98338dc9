"""Statements, kernels and programs as text for people."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from itertools import groupby

from tilewright.ir import expr as e
from tilewright.ir import stmt as s
from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.types import Space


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
