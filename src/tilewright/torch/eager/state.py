"""A tree of modules: its tensors, copies of its structure, and noticing when it changes."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from tilewright.torch.eager.purity import HOOKS


def duplicate(
    module: nn.Module, is_opaque: Callable[[nn.Module], bool], made: dict[int, nn.Module]
) -> nn.Module:
    """New modules of the same classes, which share everything but their children.

    `copy.copy` will not do, as a parametrised module refuses it.
    """
    if is_opaque(module):
        return module
    if id(module) not in made:
        made[id(module)] = twin = object.__new__(type(module))
        children = module._modules.copy()
        for name, child in children.items():
            children[name] = None if child is None else duplicate(child, is_opaque, made)
        vars(twin).update(vars(module), _modules=children)
        vars(twin).pop("_compiled_call_impl", None)
    return made[id(module)]


def slots(module: nn.Module) -> list[tuple[str, dict[str, Any], str]]:
    """Where each tensor is kept: its module's path, the dictionary, and the key."""
    return [
        (path, holder, key)
        for path, each in module.named_modules()
        for holder in (each._parameters, each._buffers, vars(each))
        for key, held in holder.items()
        if isinstance(held, Tensor)
    ]


def are_same(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


class Watch:
    """Notices changes to the modules' attributes, classes, children and hooks, but not weights."""

    def __init__(self, root: nn.Module) -> None:
        self._live = [vars(module) for module in root.modules()]
        self._then = [
            {
                key: copy.copy(held) if _is_compared(key, held) else held
                for key, held in attributes.items()
            }
            for attributes in self._live
        ]
        self._holders = [each[key] for each in self._live for key in ("_parameters", "_buffers")]
        self._absent = [(h, key) for h in self._holders for key in h if h[key] is None]
        self._sizes = list(map(len, self._holders))
        bases = {base for module in root.modules() for base in type(module).__mro__}
        self._classes = [vars(base) for base in bases.difference(nn.Module.__mro__)]
        self._classes_then = list(map(dict, self._classes))

    @property
    def is_unchanged(self) -> bool:
        try:
            return (
                self._live == self._then
                and self._classes == self._classes_then
                and list(map(len, self._holders)) == self._sizes
                and all(holder[key] is None for holder, key in self._absent)
            )
        except (KeyError, RuntimeError, ValueError):  # a new array has no one truth value
            return False


def _is_compared(key: str, held: object) -> bool:
    return key in ("_modules", *HOOKS) or isinstance(held, list)
