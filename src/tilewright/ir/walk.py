"""Traversal of statements, derived from their fields."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from tilewright.ir.expr import Expr
from tilewright.ir.stmt import Block, Descriptor, Header2D, Stmt

_BLOCK_FIELDS = ("body", "otherwise")
_DEFINING_FIELDS = ("var", "index")
S = TypeVar("S", bound=Stmt)


def blocks_of(stmt: Stmt) -> list[Block]:
    return [getattr(stmt, name) for name in _BLOCK_FIELDS if hasattr(stmt, name)]


def map_blocks(stmt: S, change: Callable[[Block], Block]) -> S:
    changed = {name: change(getattr(stmt, name)) for name in _BLOCK_FIELDS if hasattr(stmt, name)}
    return replace(stmt, **changed) if changed else stmt


def statements_of(block: Block) -> Iterator[Stmt]:
    """Every statement, each before those inside it."""
    for stmt in block:
        yield stmt
        for inner in blocks_of(stmt):
            yield from statements_of(inner)


def transform(block: Block, rule: Callable[[Stmt], Iterable[Stmt]]) -> Block:
    """Replaces each statement by what `rule` returns for it, inner statements first."""
    return tuple(
        new for stmt in block for new in rule(map_blocks(stmt, lambda b: transform(b, rule)))
    )


def _own_fields(stmt: Stmt) -> Iterator[tuple[str, Any]]:
    skipped = _BLOCK_FIELDS + _DEFINING_FIELDS
    return ((name, value) for name, value in vars(stmt).items() if name not in skipped)


def _expressions_in(value: object) -> Iterator[Expr]:
    if isinstance(value, Expr):
        yield value
    elif isinstance(value, tuple):
        yield from (item for item in value if isinstance(item, Expr))
    elif isinstance(value, Descriptor | Header2D):
        yield from _expressions_in(tuple(vars(value).values()))


def expressions_of(stmt: Stmt) -> list[Expr]:
    """The expressions that the statement itself mentions, the slots that it writes included."""
    return [expr for _, value in _own_fields(stmt) for expr in _expressions_in(value)]


def _map_field(value: Any, change: Callable[[Expr], Expr]) -> Any:
    if isinstance(value, Expr):
        return change(value)
    if isinstance(value, tuple):
        return tuple(_map_field(item, change) for item in value)
    if isinstance(value, Descriptor | Header2D):
        return replace(value, **{k: _map_field(v, change) for k, v in vars(value).items()})
    return value


def map_expressions(stmt: S, change: Callable[[Expr], Expr]) -> S:
    """The statement with `change` applied to each of its `expressions_of`."""
    return replace(stmt, **{name: _map_field(value, change) for name, value in _own_fields(stmt)})


def map_all_expressions(block: Block, change: Callable[[Expr], Expr]) -> Block:
    return transform(block, lambda stmt: (map_expressions(stmt, change),))
