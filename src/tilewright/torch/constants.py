"""What a frozen graph computes from its weights once, and again when PyTorch sees them change."""

from __future__ import annotations

import ctypes
import operator
import platform
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from tilewright.build_lock import BUILD_LOCK
from tilewright.runtime.arrays import HOST
from tilewright.runtime.graphs import keep_for_graph
from tilewright.runtime.launching import Place
from tilewright.runtime.plans import Plan
from tilewright.torch.graphs import launches, layouts, nodes

Boxed: TypeAlias = Callable[[list[Any]], Sequence[Any]]  # it empties the list

# An object that the constants of the current call should not outlive.
OWNER: ContextVar[object] = ContextVar("owner", default=None)

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_version = operator.attrgetter("_version")
_HELD: weakref.WeakSet[_Constants] = weakref.WeakSet()
# A model's graphs, one for each kind of input, share the constants that are equal.
_SHARED: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
_TOKENS = WeakIdKeyDictionary()


class _Constants:
    """`drop` is called when the owner goes, or the memory of one of the weights."""

    addresses: list[int]

    def __init__(self, tensors: list[Any], weights: list[Tensor], drop: Any) -> None:
        self.tensors, self.weight_ids = tensors, frozenset(map(id, weights))
        self.stamp = _stamp(weights)
        lifetimes = [OWNER.get(), *(weight.untyped_storage() for weight in weights)]
        self._references = [weakref.ref(each, drop) for each in lifetimes if each is not None]
        _HELD.add(self)
        _follow_fused_optimisers()


class Folded:
    """A plan's constants for each set of weights, which are its inputs at the `frozen`
    positions."""

    def __init__(self, frozen: Sequence[int], place: Place) -> None:
        self._positions, self._place, self._is_on_gpu = frozen, place, place.device != HOST
        self._stream = place.stream
        self._held: dict[Hashable, _Constants] = {}

    def __call__(self, plan: Plan, inputs: list[Tensor], addresses: list[int]) -> _Constants:
        weights = [inputs[position] for position in self._positions]
        key = (id(OWNER.get()), *map(id, weights)) if weights else ()
        held = self._held.get(key)
        if held is None or held.stamp != _stamp(weights):
            held = None
            _drop(self._held, key)
            return self._made(plan, inputs, addresses, key)
        if self._is_on_gpu:
            keep_for_graph(self._stream(), held.tensors)
        return held

    def _made(
        self, plan: Plan, inputs: list[Tensor], addresses: list[int], key: Hashable
    ) -> _Constants:
        weights = [inputs[position] for position in self._positions]
        framework, device = self._place.framework, self._place.device
        # What is launched during a capture has not run, and is good only for that graph.
        is_kept = all(map(_can_watch, weights)) and not framework.is_capturing(device)
        with BUILD_LOCK:
            keys = (
                [_contents(x) if n in self._positions else None for n, x in enumerate(inputs)]
                if is_kept
                else None
            )
            made = plan.constants(addresses, keys)
            if is_kept and made:
                framework.settle(device)  # the next call may be on another stream
        held = _Constants(made, weights if is_kept else [], partial(_drop, self._held, key))
        held.addresses = [constant.address for constant in made]
        if is_kept:
            self._held[key] = held
        return held


def _contents(weight: Tensor) -> Hashable:
    """It differs from every other weight's, and after each change that PyTorch can see."""
    tokens = (_TOKENS.setdefault(each, object()) for each in (weight, weight.untyped_storage()))
    return *tokens, weight._version, weight.data_ptr()


class Frozen:
    """A graph whose last inputs are constants, as a function of its other inputs.

    `preparation` computes the constants from those. Models of one class share a graph, so there is
    a set of constants for each set of weights.
    """

    def __init__(self, run: Boxed, preparation: GraphModule, frozen: Sequence[int]) -> None:
        self._run, self._preparation = run, preparation
        inputs = preparation.graph.find_nodes(op="placeholder")
        self._positions = [position for position in frozen if inputs[position].users]
        outputs = preparation.graph.output_node().args[0]
        self._strides = [tuple(map(int, nodes.value(x).clone().stride())) for x in outputs]
        self._held: dict[Hashable, _Constants] = {}

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        weights = [arguments[position] for position in self._positions]
        key = id(OWNER.get()), *map(id, weights)
        held, first = self._held.get(key), weights[0]
        if held is not None and held.stamp == _stamp(weights):
            tensors = held.tensors
            if first.is_cuda:
                keep_for_graph(torch._C._cuda_getCurrentRawStream(first.device.index), tensors)
        else:
            held = None
            _drop(self._held, key)
            tensors = self._prepared(arguments, weights, key)
        arguments += tensors
        return self._run(arguments)

    def _prepared(self, arguments: list[Any], weights: list[Tensor], key: Hashable) -> list[Tensor]:
        with torch.no_grad(), _disable_current_modes():
            tensors = list(map(layouts.restrided, self._preparation(*arguments), self._strides))
            # What is launched during a capture has not run, and is good only for that graph.
            is_capturing = weights[0].is_cuda and torch.cuda.is_current_stream_capturing()
            if is_capturing or not all(map(_can_watch, weights)):
                return tensors
            tensors = list(map(_packable, tensors, self._sources(weights)))
            if weights[0].is_cuda:  # the next call may be on another stream
                torch.cuda.current_stream(weights[0].device).synchronize()
        self._held[key] = _Constants(tensors, weights, partial(_drop, self._held, key))
        return tensors

    def _sources(self, weights: list[Tensor]) -> list[int]:
        """For each constant, the address of one weight that it comes from."""
        graph = self._preparation.graph
        inputs = graph.find_nodes(op="placeholder")
        found = {inputs[p]: x.data_ptr() for p, x in zip(self._positions, weights, strict=True)}
        for node in graph.nodes:
            if node.all_input_nodes:
                found[node] = found[node.all_input_nodes[0]]
        return [found[node] for node in graph.output_node().args[0]]


def _drop(held: dict[Hashable, _Constants], key: Hashable, *dead: object) -> None:
    if held.pop(key, None) is not None and _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)  # it would keep the holes that large tensors leave


def _can_watch(weight: Tensor) -> bool:
    """Whether writes to it show in its version.

    An inference tensor has none, and part of a flat buffer is written through the whole.
    """
    return not weight.is_inference() and weight.untyped_storage().nbytes() <= weight.nbytes


def _stamp(weights: list[Tensor]) -> list[int] | None:
    try:
        return [*map(_version, weights), *map(Tensor.data_ptr, weights)]
    except RuntimeError:  # an inference tensor has taken a weight's place
        return None


def _packable(value: Tensor, source: int) -> Tensor:
    """A copy that never changes, or an equal one that another graph has made."""
    key = source, value.shape, value.stride(), value.dtype, value.device
    constant = _SHARED.get(key)
    if constant is None or not constant.equal(value):
        constant = _SHARED[key] = value.clone()
        launches.allow_packing(constant)
    return constant


@cache
def _follow_fused_optimisers() -> None:
    """They write to parameters without counting a version."""

    @torch.compiler.disable
    def after_step(optimiser: Any, args: Any, kwargs: Any) -> None:
        weights = [x for group in optimiser.param_groups for x in group["params"]]
        for held in [x for x in _HELD if not x.weight_ids.isdisjoint(map(id, weights))]:
            held.stamp = []
            for weight in weights:
                _TOKENS.pop(weight, None)

    register_optimizer_step_post_hook(after_step)
