"""What a frozen graph computes from its weights once, and again when PyTorch sees them change."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from tilewright.build_lock import BUILD_LOCK
from tilewright.runtime.arrays import HOST
from tilewright.runtime.folding import Constant
from tilewright.runtime.graphs import keep_for_graph
from tilewright.runtime.launching import Place
from tilewright.runtime.pages import trim_heap
from tilewright.runtime.plans import Plan
from tilewright.torch import releasing
from tilewright.torch.tripwires import Tripwires

# An object that the constants of the current call should not outlive.
OWNER: ContextVar[object] = ContextVar("owner", default=None)

_version = operator.attrgetter("_version")
_HELD: weakref.WeakSet[Constants] = weakref.WeakSet()
_TOKENS, _WRAPPER_VERSIONS = WeakIdKeyDictionary(), WeakIdKeyDictionary()


class Constants:
    """`drop` is called when the owner goes, or the memory of one of the weights."""

    def __init__(self, made: list[Constant], weights: Sequence[Tensor], drop: Any) -> None:
        self.made, self.addresses = made, [constant.address for constant in made]
        self.weight_ids, self._wires = frozenset(map(id, weights)), Tripwires()
        self._are_wired = all(map(self._wires.add_contents, weights))
        self.versions = _versions(weights)
        self._sources = [*map(Tensor.data_ptr, weights)]
        self.given: list[int] = []  # the addresses of all the inputs, when they were made
        lifetimes = [OWNER.get(), *(weight.untyped_storage() for weight in weights)]
        self._references = [weakref.ref(each, drop) for each in lifetimes if each is not None]
        _HELD.add(self)
        _follow_fused_optimisers()

    def follow_from(self, weights: Sequence[Tensor]) -> bool:
        """For tensors with the same ids as before."""
        if self.versions and self._are_wired and self._wires.are_intact():
            return True
        is_same = self.versions == _versions(weights)
        return is_same and self._sources == [*map(Tensor.data_ptr, weights)]


class Folded:
    """A plan's constants for each set of weights, which are its inputs at the `frozen` places."""

    def __init__(self, frozen: Sequence[int], place: Place) -> None:
        self._positions, self._place, self._is_on_gpu = frozen, place, place.device != HOST
        self._stream, self._held = place.stream, dict[Hashable, Constants]()
        self._pick: Callable[[Sequence[Any]], tuple[Any, ...]] = (
            operator.itemgetter(*frozen) if frozen[1:] else lambda x: tuple(x[n] for n in frozen)
        )

    def _key(self, weights: Sequence[Tensor]) -> Hashable:
        return (id(OWNER.get()), *map(id, weights)) if weights else ()

    def find(self, inputs: Sequence[Tensor]) -> Constants | None:
        """Those that were made for these weights, if none has changed since."""
        held = self._held.get(key := self._key(weights := self._pick(inputs)))
        if not (held and held.follow_from(weights)):
            held = None
            _drop(self._held, key)
        elif self._is_on_gpu:
            keep_for_graph(self._stream(), held.made)
        return held

    def make(self, plan: Plan, inputs: list[Tensor], addresses: list[int]) -> Constants:
        weights, framework, device = self._pick(inputs), self._place.framework, self._place.device
        # What is launched during a capture has not run, and is good only for that graph.
        is_kept = all(map(_can_watch, weights)) and not framework.is_capturing(device)
        with BUILD_LOCK:
            for n in self._positions if is_kept and self._is_on_gpu else ():
                releasing.move(inputs[n], plan.reads(n))
                addresses[n] = inputs[n].data_ptr()
            keys = [
                _contents(x) if is_kept and n in self._positions else None
                for n, x in enumerate(inputs)
            ]
            made = plan.constants(addresses, keys if is_kept else None)
            if is_kept and made:
                framework.settle(device)  # the next call may be on another stream
                trim_heap()
        key = self._key(weights)
        held = Constants(made, weights if is_kept else [], partial(_drop, self._held, key))
        held.given = [*addresses]
        if is_kept:
            self._held[key] = held
        return held


def following_wrappers(run: Callable[..., Any], positions: Sequence[int]) -> Callable[..., Any]:
    """A graph reads the tensors inside a subclass, but a write counts only in the outer version."""

    def followed(*inputs: Any) -> Any:
        for outer in (inputs[position] for position in positions):
            if _WRAPPER_VERSIONS.get(outer) != (version := _versions([outer])) or not version:
                inner = [getattr(outer, name) for name in outer.__tensor_flatten__()[0]]
                torch.autograd.graph.increment_version([x for x in inner if isinstance(x, Tensor)])
                _WRAPPER_VERSIONS[outer] = version
        return run(*inputs)

    return followed


def _contents(weight: Tensor) -> Hashable:
    """It differs from every other weight's, and after each change that PyTorch can see."""
    tokens = (_TOKENS.setdefault(each, object()) for each in (weight, weight.untyped_storage()))
    return *tokens, weight._version, weight.data_ptr()


def _drop(held: dict[Hashable, Constants], key: Hashable, *dead: object) -> None:
    if held.pop(key, None) is not None:
        trim_heap()


def _can_watch(weight: Tensor) -> bool:
    """Whether writes to it show in its version.

    An inference tensor has none, and part of a flat buffer is written through the whole.
    """
    return not weight.is_inference() and weight.untyped_storage().nbytes() <= weight.nbytes


def _versions(weights: Sequence[Tensor]) -> list[int] | None:
    try:
        return [*map(_version, weights)]
    except RuntimeError:  # an inference tensor has taken a weight's place
        return None


@cache
def _follow_fused_optimisers() -> None:
    """They write to parameters without counting a version."""

    @torch.compiler.disable
    def after_step(optimiser: Any, args: Any, kwargs: Any) -> None:
        weights = [x for group in optimiser.param_groups for x in group["params"]]
        for held in [x for x in _HELD if not x.weight_ids.isdisjoint(map(id, weights))]:
            held.versions = []
            for weight in weights:
                _TOKENS.pop(weight, None)

    register_optimizer_step_post_hook(after_step)
