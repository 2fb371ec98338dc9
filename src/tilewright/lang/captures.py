"""A quick test that nothing which a function reads from outside its arguments has changed.

Running the function again always tells, but takes a hundred times longer than a launch. So the
globals and closure cells that its code names are followed, through attributes, small containers and
the functions that it can call, down to values that cannot change. The test compares identities.
Whatever cannot be followed to its end fails the test, which costs time but never a wrong result.
"""

from __future__ import annotations

import builtins
import dis
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import lru_cache, partial
from types import CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

from tilewright.lang.indices import Index
from tilewright.lang.views import Array, View

_IMMUTABLE = frozenset(
    {NoneType, EllipsisType, bool, int, float, complex, str, bytes, range, Index, Array, View}
)
_CONTAINERS = frozenset({tuple, frozenset, list, set, dict})
_MOST_ITEMS = 64
# Their functions and classes read nothing but their arguments.
_PURE_MODULES = ("math", "_operator", "itertools", "tilewright.api.functions")
_PURE = (
    *(
        abs,
        all,
        any,
        bool,
        dict,
        divmod,
        enumerate,
        filter,
        float,
        int,
        isinstance,
        iter,
        len,
        list,
    ),
    *(map, max, min, next, pow, print, range, repr, reversed, round, set, sorted, str, sum, tuple),
    *(callable, zip, partial, functools.reduce, np.prod),
)
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_READS_OF_NAMES = ("LOAD_GLOBAL", "LOAD_DEREF")
_HARMLESS = (*_ATTRIBUTES, "LOAD_CLOSURE", "MAKE_CELL")


class _Unfollowable(Exception):
    pass


def watch(values: Iterable[object]) -> Callable[[], bool]:
    """A test that passes only while these values and functions mean what they do now."""
    watcher = _Watcher()
    try:
        for value in values:
            watcher.follow(value)
    except Exception:  # a user's property may raise anything
        return bool
    guards = watcher.guards

    def is_unchanged() -> bool:
        for getter, expected in guards:  # noqa: SIM110, as this is on every call's path
            if getter() is not expected:
                return False
        return True

    return is_unchanged


@lru_cache(maxsize=1024)
def _outside_reads(code: CodeType) -> frozenset[tuple[bool, str, tuple[str, ...]]]:
    """Each as whether it is of a cell, the variable's name, and the attributes then taken of it."""

    def reads(inner: CodeType) -> Iterator[tuple[bool, str, tuple[str, ...]]]:
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for position, step in enumerate(steps):
            is_cell = step.opcode in dis.hasfree and step.argval in code.co_freevars
            if step.opname in _HARMLESS or not (is_cell or step.opcode in dis.hasname):
                continue
            if step.opname not in _READS_OF_NAMES:  # an import, or a write to the outside
                raise _Unfollowable
            later = (x.argval if x.opname in _ATTRIBUTES else None for x in steps[position + 1 :])
            yield is_cell, step.argval, tuple(iter(later.__next__, None))
        for constant in inner.co_consts:
            if isinstance(constant, CodeType):
                yield from reads(constant)

    return frozenset(reads(code))


def _is_pure(value: object) -> bool:
    if type(value) in _IMMUTABLE or isinstance(value, np.number | np.bool_ | np.dtype | np.ufunc):
        return True
    if isinstance(value, type) and issubclass(value, np.generic | BaseException):
        return True
    # A wrapper takes the `__module__` of what it wraps, but keeps its own globals.
    module = (
        value.__globals__.get("__name__")
        if isinstance(value, FunctionType)
        else getattr(value, "__module__", "")
    )
    is_ours = str(module).startswith("tilewright.lang.") and isinstance(value, FunctionType | type)
    return (
        is_ours or (callable(value) and module in _PURE_MODULES) or any(value is x for x in _PURE)
    )


def _is_plain_record(value: object) -> bool:
    """Whether it is a named tuple or an enum's member, and has no method of a user's."""
    if not (
        isinstance(value, Enum) or (isinstance(value, tuple) and not hasattr(value, "__dict__"))
    ):
        return False
    classes = [c for c in type(value).__mro__ if c.__module__ not in ("builtins", "enum", "typing")]
    members = (x for c in classes for name, x in vars(c).items() if not name.startswith("_"))
    return all(isinstance(x, Enum) or type(x).__name__ == "_tuplegetter" for x in members)


def _items(container: Any) -> list[object]:
    return [*container, *container.values()] if type(container) is dict else [*container]


def _still_holds(container: Any, items: list[object]) -> bool:
    now = _items(container)
    return len(now) == len(items) and all(map(operator.is_, now, items))


class _Watcher:
    """Each of `guards` is a function, and the object that it must go on giving."""

    def __init__(self) -> None:
        self.guards: list[tuple[Callable[[], object], object]] = []
        self._followed: dict[int, object] = {}
        self._guarded: dict[tuple[int, str], object] = {}

    def _guard(self, owner: object, name: str, getter: Callable[[], object]) -> Any:
        if (key := (id(owner), name)) not in self._guarded:
            self._guarded[key] = getter()
            self.guards.append((getter, self._guarded[key]))
        return self._guarded[key]

    def _attribute(self, owner: object, name: str) -> Any:
        if isinstance(owner, ModuleType) and owner.__name__ in ("tilewright", "tilewright.lang"):
            return getattr(owner, name)
        return self._guard(owner, f".{name}", partial(getattr, owner, name))

    def follow(self, value: Any) -> None:
        if id(value) in self._followed or _is_pure(value):
            return
        self._followed[id(value)] = value
        inside: Iterable[object]
        if isinstance(value, FunctionType):
            inside = self._read_by(value)
        elif type(value) is partial:
            inside = (value.func, value.args, value.keywords)
        elif type(value) in _CONTAINERS and len(value) <= _MOST_ITEMS:
            inside = _items(value)
            if type(value) not in (tuple, frozenset):
                self._guard(value, "", partial(_still_holds, value, inside))
        elif _is_plain_record(value):
            inside = (value.value,) if isinstance(value, Enum) else value
        else:
            raise _Unfollowable
        for each in inside:
            self.follow(each)

    def _read_by(self, function: FunctionType) -> Iterator[object]:
        code = self._attribute(function, "__code__")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            if getattr(function, name):
                yield self._attribute(function, name)
        for is_cell, name, attributes in _outside_reads(code):
            if is_cell:
                value = self._attribute(cells[name], "cell_contents")
            else:
                space = function.__globals__
                value = self._guard(space, name, partial(space.get, name))
                value = value if name in space else getattr(builtins, name)
            for attribute in attributes:
                if type(value) in _CONTAINERS or _is_pure(value):
                    break
                value = self._attribute(value, attribute)
            yield value
