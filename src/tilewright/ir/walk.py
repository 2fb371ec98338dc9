"""Traversal of statements, derived from their fields."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from tilewright.ir.expr import Expr
from tilewright.ir.stmt import Block, Descriptor, Header2D, Stmt

_BLOCK_FIELDS = ("body", "otherwise")
_SKIPPED_FIELDS = frozenset({*_BLOCK_FIELDS, "var", "index"})  # the last two are definitions
_COMPOUND = (tuple, Descriptor, Header2D)
S = TypeVar("S", bound=Stmt)


def blocks_of(stmt: Stmt) -> list[Block]:
    fields = vars(stmt)
    return [fields[name] for name in _BLOCK_FIELDS if name in fields] if "body" in fields else []


def map_blocks(stmt: S, change: Callable[[Block], Block]) -> S:
    fields = vars(stmt)
    if "body" not in fields:
        return stmt
    return replace(stmt, **{name: change(fields[name]) for name in _BLOCK_FIELDS if name in fields})


def statements_of(block: Block) -> list[Stmt]:
    """Every statement, each before those inside it."""
    found = []
    for stmt in block:
        found.append(stmt)
        for inner in blocks_of(stmt):
            found += statements_of(inner)
    return found


def transform(block: Block, rule: Callable[[Stmt], Iterable[Stmt]]) -> Block:
    """Replaces each statement by what `rule` returns for it, inner statements first."""
    inside = partial(transform, rule=rule)
    return tuple([new for stmt in block for new in rule(map_blocks(stmt, inside))])


def expressions_of(stmt: Stmt) -> list[Expr]:
    """The expressions that the statement itself mentions, the slots that it writes included."""
    found: list[Expr] = []
    for name, value in vars(stmt).items():
        if name in _SKIPPED_FIELDS:
            continue
        if isinstance(value, Expr):
            found.append(value)
        elif isinstance(value, _COMPOUND):
            items = value if isinstance(value, tuple) else vars(value).values()
            found += [item for item in items if isinstance(item, Expr)]
    return found


def _map_field(value: Any, change: Callable[[Expr], Expr]) -> Any:
    if isinstance(value, Expr):
        return change(value)
    if not isinstance(value, _COMPOUND):
        return value
    if isinstance(value, tuple):
        return tuple([_map_field(item, change) for item in value])
    return replace(value, **{k: _map_field(v, change) for k, v in vars(value).items()})


def map_expressions(stmt: S, change: Callable[[Expr], Expr]) -> S:
    """The statement with `change` applied to each of its `expressions_of`."""
    old = vars(stmt)
    new = {k: v if k in _SKIPPED_FIELDS else _map_field(v, change) for k, v in old.items()}
    return stmt if new == old else type(stmt)(**new)


def map_all_expressions(block: Block, change: Callable[[Expr], Expr]) -> Block:
    return transform(block, lambda stmt: (map_expressions(stmt, change),))
