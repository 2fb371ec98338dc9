"""Typical values of symbolic sizes, and costs of terms. They affect speed, and never a result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from types import MappingProxyType

from tilewright.ir.expr import Binary, Expr, Index, Op, Unary, Var, variable
from tilewright.ir.rewrite import loaded_indices, nodes_of, substituter
from tilewright.ir.types import BOOL, Type

_TYPICAL_SIZE = 256
_SUPPOSED: ContextVar[Mapping[Var, int]] = ContextVar("supposed", default=MappingProxyType({}))


@contextmanager
def supposing(examples: Mapping[Var, int]) -> Iterator[None]:
    """Within this, these values stand in for the symbols' own examples."""
    token = _SUPPOSED.set({**_SUPPOSED.get(), **examples})
    try:
        yield
    finally:
        _SUPPOSED.reset(token)


def typical(size: Index) -> int:
    """What a size is taken to be, where it is known only at launch. A loaded index counts as 0."""
    if isinstance(size, int):
        return size
    symbols = (v for v in size.free if isinstance(v, Var) and v.type.is_integer)
    supposed = _SUPPOSED.get()
    examples = ((v, _TYPICAL_SIZE if v.example is None else v.example) for v in symbols)
    return _value(size, tuple((v, supposed.get(v, example)) for v, example in examples))


@lru_cache(maxsize=4096)
def _value(size: Expr, examples: tuple[tuple[Var, int], ...]) -> int:
    given: dict[Expr, Index] = dict(examples)
    return int(substituter(given | dict.fromkeys(loaded_indices(size), 0))(size))


@lru_cache(maxsize=1024)
def instructions(term: Expr, slow: float = 1) -> float:
    """Its operations, among which a function or a division counts as so many."""

    def cost(x: Expr) -> float:
        is_slow = isinstance(x, Unary) or (isinstance(x, Binary) and x.op in (Op.DIV, Op.POW))
        return slow if is_slow and x.type is not BOOL else bool(x.operands)

    return sum(map(cost, nodes_of([term])))


def instructions_in(function: Callable[..., Expr], types: Iterable[Type], slow: float = 1) -> float:
    """Those of a function of elements of these types."""
    return instructions(function(*(variable(f"input{n}", x) for n, x in enumerate(types))), slow)
