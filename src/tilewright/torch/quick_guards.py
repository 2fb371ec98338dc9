"""Skipping the guards on a model's own state while a snapshot shows that it has not changed.

Dynamo's guards are a tree, with a node for each attribute of each module. The kernels push it out
of the caches, so for a small network the walk takes a quarter of a call. We *settle* each subtree
whose outcome a snapshot decides, and give Dynamo a copy of the tree without them. Where there is no
snapshot, or something has changed, the whole tree runs as well.

Only the kinds of guard that are listed here are ever settled.
"""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Container, Iterator
from typing import Any

from torch import nn

from tilewright.torch.snapshots import Part, Snapshots
from tilewright.torch.support import PLAIN

_FEWEST_SETTLED = 32  # nodes
_CHECKS_FOR_A_SNAPSHOT = 16  # some models change at every call, and taking one is slow

LITERALS = (int, float, bool, str, type(None))
_IDENTITY = frozenset({"ID_MATCH", "NONE_MATCH", "NOT_NONE", "TRUE_MATCH", "FALSE_MATCH"})
_OF_MODULES = _IDENTITY | {"TYPE_MATCH"}
_OF_LITERALS = _OF_MODULES | {"EQUALS_MATCH", "LENGTH_CHECK"}
_OF_DICTIONARIES = _OF_MODULES | {"DICT_LENGTH", "DICT_CONTAINS", "LENGTH_CHECK"}
_APART = "NO_TENSOR_ALIASING"
_OF_TENSORS = _OF_MODULES | {"TENSOR_MATCH", _APART, "DIMENSION_DYNAMIC_MARKING_GUARD"}
_ITEM, _KEY = "DictGetItemGuardAccessor", "key"
_LAST_KEY = re.compile(r"\['([\w.-]+)'\]$|\.(\w+)$")
_LOCAL = re.compile(r"L\['(\w+)'\]")


def install(tree: Any) -> None:
    """On Dynamo's wrapper of a tree that is still being built."""

    def finalize() -> None:
        del tree.finalize
        tree.finalize()
        settling = _Settling(whole := tree.root)
        if len(settling.settled) >= _FEWEST_SETTLED:
            tree.root = whole.clone_manager(lambda x: x.get_source() not in settling.settled)
            tree.check_verbose = whole.check_verbose  # for the reason of a recompilation
            _Check(whole, settling).add_to(tree.root)

    tree.finalize = finalize


def _kinds(node: Any) -> set[str]:
    """Of its own guards. One on a mark for Dynamo cannot make a result wrong."""
    return {
        kind
        for guard in node.get_leaf_guards()
        if (kind := type(guard).__name__) != "NO_HASATTR"
        or "'_dynamo_" not in guard.verbose_code_parts()[0].partition("#")[0]
    }


def _children(node: Any) -> Iterator[tuple[str, Any]]:
    """Each with how it is reached. A dictionary whose order matters has guards on its keys."""
    if not hasattr(node, "get_key_value_managers"):
        ways = (type(x).__name__ for x in node.get_accessors())
        yield from zip(ways, node.get_child_managers(), strict=True)
        return
    for key, value in node.get_key_value_managers().values():
        if key:
            yield _KEY, key
        if value:
            yield _ITEM if key and "EQUALS_MATCH" in _kinds(key) else "", value


def _is_constant(node: Any) -> bool:
    """Whether its guards hold for as long as it is the same object."""
    type_, children = node.get_type_of_guarded_value(), [*_children(node)]
    if type_ is tuple:
        is_deep = node.is_guarded_value_immutable() and all(_is_constant(x) for _, x in children)
        return bool(is_deep) and _kinds(node) <= _OF_LITERALS
    return not children and _kinds(node) <= (_OF_LITERALS if type_ in LITERALS else _IDENTITY)


class _Settling:
    """Finds the `settled` nodes' sources, and the `parts` to watch of the locals `names`."""

    def __init__(self, root: Any) -> None:
        self.settled, self.parts = set[str](), list[Part]()
        roots = {
            found[1]: x
            for _, x in _children(root)
            if (found := _LOCAL.fullmatch(x.get_source()))
            and issubclass(x.get_type_of_guarded_value(), nn.Module)
        }
        self.names = [*roots]
        for number, node in enumerate(roots.values()):
            self._module(node, number)

    def _watched(self, owner: int, key: str | None, is_apart: bool = False) -> int:
        self.parts.append(Part(owner, key, is_apart))
        return len(self.names) + len(self.parts) - 1

    def _settle(self, node: Any, is_decided: bool) -> bool:
        if is_decided:
            self.settled.add(node.get_source())
        return is_decided

    def _module(self, node: Any, number: int) -> bool:
        """Like those below, it says whether the node and all under it are settled."""
        decided = [
            way == "GetGenericDictGuardAccessor"
            and x.get_type_of_guarded_value() is dict
            and self._settle(x, self._dictionary(x, self._watched(number, None)))
            for way, x in _children(node)
        ]
        return all(decided) and _kinds(node) <= _OF_MODULES

    def _dictionary(self, node: Any, number: int) -> bool:
        decided = [_kinds(node) <= _OF_DICTIONARIES]
        for way, x in _children(node):
            if way == _ITEM and (key := _LAST_KEY.search(x.get_source())):
                decided.append(self._settle(x, self._item(x, number, key[1] or key[2])))
            else:  # an OrderedDict's order changes without its version
                is_key = way == _KEY and node.get_type_of_guarded_value() is dict
                decided.append(is_key and _is_constant(x))
        return all(decided)

    def _item(self, node: Any, owner: int, key: str) -> bool:
        type_ = node.get_type_of_guarded_value()
        if issubclass(type_, nn.Module):
            return self._module(node, self._watched(owner, key))
        if type_ in (dict, OrderedDict):
            return self._dictionary(node, self._watched(owner, key))
        if type_ not in PLAIN:
            return _is_constant(node)
        types = (x.get_source().endswith(".dtype") and _is_constant(x) for _, x in _children(node))
        if is_decided := all(types) and _kinds(node) <= _OF_TENSORS:
            self._watched(owner, key, _APART in _kinds(node))
        return is_decided


class _Check:
    """Stands in for the settled guards. Dynamo holds the tree's lock while any of this runs."""

    def __init__(self, whole: Any, settling: _Settling) -> None:
        self._whole, self._names = whole, settling.names
        self._snapshots, self._checks_to_wait = Snapshots(settling.parts), 0
        self._skipped_tensors: Container[int] = ()

    def add_to(self, root: Any) -> None:
        root.add_lambda_guard(self._holds, ["the modules are as they were traced"], None)
        nodes = [root]
        for node in nodes:
            nodes += (x for _, x in _children(node))
            if _APART in _kinds(node):
                node.add_lambda_guard(self._is_apart, ["it is none of a module's tensors"], None)

    def _holds(self, frame_locals: dict[str, Any]) -> bool:
        roots = [frame_locals[name] for name in self._names]
        self._checks_to_wait -= 1
        if contents := self._snapshots.unchanged(roots):
            self._skipped_tensors = contents.apart_ids
            return True
        self._skipped_tensors = ()
        if not self._whole.check(frame_locals):
            return False
        if self._checks_to_wait < 0:
            self._checks_to_wait = _CHECKS_FOR_A_SNAPSHOT
            self._snapshots.take(roots, lambda: self._whole.check(frame_locals))
        return True

    def _is_apart(self, x: object) -> bool:
        """For a tensor that Dynamo would have compared with the skipped ones."""
        return id(x) not in self._skipped_tensors
