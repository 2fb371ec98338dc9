"""One set of attributes for two modules of the same class.

A handle and its model must differ somewhere, or a call could not tell them apart, and the class is
the same. So each has a `__dict__`. Parameters, buffers, children and hooks lie in containers that
both hold. What is left, the root module's plain attributes and its class, is kept equal here.
"""

from __future__ import annotations

import inspect
import sys
import threading
import weakref
from collections import UserDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch._C._dynamo.guards import dict_version

# Each of the two has its own.
_UNSHARED = frozenset(("forward", "_compiled_call_impl"))
_ABSENT = object()
_LOCK = threading.RLock()


class SharedAttributes(dict[str, Any]):
    """A handle's `__dict__`. `methods` are entries of its own, unless the model has their names.

    `nn.Module` reads `__dict__` in Python before it sets an attribute and after it misses one, and
    both reads are used here. So an assignment to the handle reaches the model at once. The model's
    own show at the next merge, but `training` is left out, so it is always missed and read live.
    """

    def __init__(self, handle: nn.Module, model: nn.Module, methods: Mapping[str, Any]) -> None:
        super().__init__(methods)
        self._handle, self._model, self._methods = weakref.ref(handle), model, methods
        self._class = type(model)
        self._ours: dict[str, Any] = dict(methods)  # both dictionaries, as they were last merged
        self._theirs: dict[str, Any] = {}
        self._versions: tuple[int, ...] = ()
        self.merge()

    def merge(self) -> None:
        """Gives each of the two what has been assigned to or deleted from the other."""
        handle, theirs = self._handle(), vars(self._model)
        versions = dict_version(self), dict_version(theirs)
        if handle is None or (type(handle) is type(self._model) and versions == self._versions):
            return
        with _LOCK:
            self._class = type(self._model if type(self._model) is not self._class else handle)
            for each in (handle, self._model):
                object.__setattr__(each, "__class__", self._class)
            # Each assignment to the handle merges first, so the model's changes are the later.
            later = set(_changed(theirs.copy(), self._theirs))
            for name in set(_changed(self.copy(), self._ours)) - later - _UNSHARED:
                value = super().get(name, _ABSENT)
                if value is _ABSENT or value is self._methods.get(name, _ABSENT):
                    theirs.pop(name, None)
                else:
                    theirs[name] = value
                later.add(name)
            self._theirs = theirs.copy()
            for name in later - _UNSHARED:
                value = self._theirs.get(name, self._methods.get(name, _ABSENT))
                if value is _ABSENT or name == "training":
                    self.pop(name, None)
                else:
                    self[name] = value
            # If this merge has changed either, the next one finds nothing to do and notes that.
            self._ours, self._versions = self.copy(), versions

    def get(self, name: str, default: Any = None, /) -> Any:
        caller = sys._getframe(1)
        if caller.f_code is nn.Module.__setattr__.__code__:
            self.merge()
            if name == "_buffers":  # the last place where it looks
                self._assign(caller.f_locals["name"], caller.f_locals["value"])
        return super().get(name, default)

    def _assign(self, name: str, value: Any) -> None:
        """Makes a plain assignment a moment early, so that the model has it at once."""
        is_buffer = isinstance(value, nn.Buffer) or name in super().get("_buffers", ())
        is_property = inspect.isdatadescriptor(inspect.getattr_static(self._class, name, None))
        if not (is_buffer or is_property or name == "__class__"):
            self[name] = value
            self.merge()

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        # The last place where `nn.Module.__getattr__` looks.
        return _ChildrenOrAttributes(value, vars(self._model)) if name == "_modules" else value


class _ChildrenOrAttributes(UserDict[str, Any]):
    def __init__(self, children: dict[str, Any], attributes: dict[str, Any]) -> None:
        self.data, self._attributes = children, attributes

    def __contains__(self, name: object) -> bool:
        return name in self.data or name in self._attributes

    def __missing__(self, name: str) -> Any:
        return self._attributes[name]


def _changed(now: dict[str, Any], then: dict[str, Any]) -> Iterator[str]:
    return (name for name in now | then if now.get(name, _ABSENT) is not then.get(name, _ABSENT))
