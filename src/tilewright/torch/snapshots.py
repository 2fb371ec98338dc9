"""A quick test that nothing has changed in some modules.

A module's state lies in dictionaries, and Python gives a dictionary a new version at each change.
If no version has changed, each key still has the same object. What can then still differ is a
module's class, and a tensor's type, sizes and strides. `tripwires` watch all of that.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version

from tilewright.torch.tripwires import Tripwires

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
    """It holds no root and no tensor, so those are freed as soon as they would have been.

    Dictionaries and modules that take no tripwire are held, and compared from Python.
    """

    def __init__(self, roots: Sequence[nn.Module], parts: Sequence[Part]) -> None:
        self._wires, self.apart_ids, self.is_complete = Tripwires(), set[int](), True
        self._modules, self._dictionaries = list[nn.Module](), list[dict[str, Any]]()
        self._state = _state_of(roots)
        found: list[Any] = [*roots]
        for owner, key, is_apart in parts:  # each comes after its owner, as tripwires need
            found.append(part := vars(found[owner]) if key is None else found[owner][key])
            if isinstance(part, Tensor):
                self.is_complete &= self._wires.add_metadata(part)
                self.apart_ids.update([id(part)] * is_apart)
            elif isinstance(part, nn.Module) and not self._wires.add_module(part):
                self._modules.append(part)
                self._state += _state_of([part])
            elif isinstance(part, dict) and key and not self._wires.add_dictionary(part):
                self._dictionaries.append(part)
        self._versions = [*map(dict_version, self._dictionaries)]

    def are_those_of(self, roots: Sequence[nn.Module]) -> bool:
        return (
            _state_of([*roots, *self._modules]) == self._state
            and [*map(dict_version, self._dictionaries)] == self._versions
            and self._wires.are_intact()
        )


def _state_of(modules: Sequence[nn.Module]) -> list[tuple[type, int]]:
    return [*zip(map(type, modules), map(dict_version, map(vars, modules)), strict=True)]


class Snapshots:
    """The state of the same `parts` of each set of roots, as it was when it last passed a test."""

    def __init__(self, parts: Sequence[Part]) -> None:
        Tripwires()  # the first takes the build lock, which a guard must not wait for
        self._parts = parts
        self._taken: dict[tuple[int, ...], tuple[_Contents, list[Any]]] = {}
        _ALL.add(self)

    def take(self, roots: Sequence[nn.Module], passes: Callable[[], bool]) -> None:
        """The test comes second, so that it would see what another thread changed meanwhile."""
        key, taken = tuple(map(id, roots)), self._taken
        contents = _Contents(roots, self._parts)
        if contents.is_complete and passes():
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
