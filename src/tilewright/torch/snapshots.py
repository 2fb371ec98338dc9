"""A quick test that nothing has changed in some modules.

A module's state lies in dictionaries, and Python gives a dictionary a new version at each change.
If no version has changed, each key still has the same object. What can then still differ is a
module's class, and a tensor's type, sizes and strides.
"""

from __future__ import annotations

import gc
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards, dict_version

_OLDEST_GENERATION = 2


class Part(NamedTuple):
    """The item of a dictionary that has this `key`, or with none, a module's `__dict__`.

    `owner` counts among the roots, and then on among the parts before this one. A tensor that
    `is_apart` must not be an argument too.
    """

    owner: int
    key: str | None
    is_apart: bool


class _Contents:
    """It holds no root and no tensor, so those are freed as soon as they would have been."""

    def __init__(self, roots: Sequence[nn.Module], parts: Sequence[Part]) -> None:
        found: list[Any] = [*roots]
        tensors: dict[int, tuple[Any, Any]] = {}
        self._filled, self._empty = list[dict[str, Any]](), list[dict[str, Any]]()
        for owner, key, _ in parts:
            found.append(part := vars(found[owner]) if key is None else found[owner][key])
            if isinstance(part, Tensor):
                tensors[id(part)] = found[owner], key
            elif isinstance(part, dict) and key is not None:
                (self._filled if part else self._empty).append(part)
        del found[: len(roots)]
        self.apart_ids = {id(x) for x, part in zip(found, parts, strict=True) if part.is_apart}
        self._modules = [x for x in found if isinstance(x, nn.Module)]
        self._owners, self._keys = ([x[side] for x in tensors.values()] for side in (0, 1))
        self._metadata = TensorGuards(
            *self._tensors(), dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        self._state = self._state_of(roots)

    def _tensors(self) -> list[Tensor]:
        return [*map(operator.getitem, self._owners, self._keys)]

    def _state_of(self, roots: Sequence[nn.Module]) -> list[Any]:
        modules = [*roots, *self._modules]
        dictionaries = [*map(vars, modules), *self._filled]
        return [*map(type, modules), *map(dict_version, dictionaries)]

    def are_those_of(self, roots: Sequence[nn.Module]) -> bool:
        is_same = self._state_of(roots) == self._state and not any(self._empty)
        return is_same and self._metadata.check(*self._tensors())


class Snapshots:
    """The state of the same `parts` of each set of roots, as it was when it last passed a test."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._taken: dict[tuple[int, ...], tuple[_Contents, list[Any]]] = {}
        _ALL.add(self)

    def take(self, roots: Sequence[nn.Module], passes: Callable[[], bool]) -> None:
        """The test comes second, so that it would see what another thread changed meanwhile."""
        key, taken = tuple(map(id, roots)), self._taken
        contents = _Contents(roots, self._parts)
        if passes():
            taken[key] = contents, [weakref.ref(x, lambda _: taken.pop(key, None)) for x in roots]

    def unchanged(self, roots: Sequence[Any]) -> _Contents | None:
        if entry := self._taken.get(key := tuple(map(id, roots))):
            if entry[0].are_those_of(roots):
                return entry[0]
            self._taken.pop(key, None)
        return None

    def clear(self) -> None:
        self._taken.clear()


_ALL: weakref.WeakSet[Snapshots] = weakref.WeakSet()


def _before_collecting(phase: str, facts: dict[str, int]) -> None:
    """A snapshot would keep alive a submodule that has been removed, or a root in a cycle."""
    if phase == "start" and facts["generation"] == _OLDEST_GENERATION:
        for each in [*_ALL]:
            each.clear()


gc.callbacks.append(_before_collecting)
