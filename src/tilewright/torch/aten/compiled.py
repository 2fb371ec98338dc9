"""An ATen graph as a function that runs it in our kernels, for whatever sizes it is given."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import KernelError
from tilewright.runtime.collecting import collector_paused
from tilewright.runtime.frameworks.torch import TORCH
from tilewright.runtime.graph_runners import ALIGNMENT_BYTES, compile_runners
from tilewright.runtime.launching import Place
from tilewright.runtime.tables import remember
from tilewright.torch import kernels, reporting, support, traced
from tilewright.torch.aten import entries
from tilewright.torch.aten.importing import Imported
from tilewright.torch.aten.running import IS_UNGUARDED, OUT_OF_RANGE, BadIndex, Runner, State
from tilewright.torch.aten.segments import Cutting
from tilewright.torch.aten.sizes import Sizes
from tilewright.torch.aten.watching import SEEN, GraphCall

_LOG = logging.getLogger("tilewright")
_REMEMBERED_SIZES = 1024
_NO_DEVICE = torch.device("meta", 1)  # no tensor is on it, so nothing is taken

Getter = Callable[[Sequence[Any]], int]


def _symbols_of(inputs: Sequence[fx.Node]) -> dict[sympy.Symbol, tuple[Getter, int]]:
    """How to read each from a call's arguments, and its value in the traced call."""
    found: dict[sympy.Symbol, tuple[Getter, int]] = {}

    def note(size: Any, getter: Getter) -> None:
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
            found.setdefault(size.node.expr, (getter, kernels.hint(size)))

    for position, node in enumerate(inputs):
        note(traced.value(node), operator.itemgetter(position))
    for position, node in enumerate(inputs):
        if isinstance(x := traced.value(node), Tensor) and x.layout is torch.strided:
            for axis in () if x.is_nested else range(x.ndim):
                note(x.size(axis), lambda args, p=position, a=axis: args[p].size(a))  # type: ignore[misc]
                note(x.stride(axis), lambda args, p=position, a=axis: args[p].stride(a))  # type: ignore[misc]
    return found


def _device_of(graph: fx.Graph) -> torch.device:
    """An accelerator, if any tensor is on one."""
    devices = [traced.value(node).device for node in graph.nodes if traced.is_tensor(node)]
    device = next((x for x in devices if x.type != "cpu"), torch.device("cpu"))
    return _NO_DEVICE if support.device_refusal(device) else device


def _is_plain(x: Any) -> bool:
    return type(x) in support.PLAIN and x.layout is torch.strided and not x.is_nested


def _is_dense(x: Tensor) -> bool:
    return bool(x.permute(kernels.order_of(x)).is_contiguous())


class _Version:
    """The graph, compiled for a range of sizes."""

    def __init__(
        self,
        module: fx.GraphModule,
        imported: Imported,
        frozen: Collection[fx.Node],
        unaligned: Collection[fx.Node],
    ) -> None:
        self._sizes, cutting = imported.sizes, Cutting(module, imported, frozen)
        self.imported, self.segments = imported, [*cutting.calls]
        place = Place(TORCH, kernels.device_named(imported.device))
        self._runners = [Runner(x, imported, place, frozen, unaligned) for x in cutting.calls]
        compile_runners([x.graph for x in self._runners], torch.get_num_threads())
        for runner, call in zip(self._runners, cutting.calls.values(), strict=True):
            call.target = runner.run
        launches = [launch for runner in self._runners for launch in runner.graph.launches]
        self.entries = [*entries.of_launches(launches, imported)]
        for node in cutting.left:
            self.entries += entries.of_left(node, node.meta["reason"])
        self.entries += entries.of_inner_graphs(module)
        self.function = fx.GraphModule(module, cutting.graph).forward

    def state_for(self, symbols: tuple[int, ...]) -> State | None:
        sizes = self._sizes.values_for(symbols)
        state = None if sizes is None else State(symbols, sizes)
        return state if state and all(x.accepts(state) for x in self._runners) else None


class Compiled:
    """Make it while the graph is being traced. It compiles at its first call, and again for sizes
    that no version serves. `frozen` are the inputs whose packed copies it may keep."""

    def __init__(self, module: fx.GraphModule, frozen: Collection[fx.Node]) -> None:
        module.recompile()
        self._module, self._frozen, self._boxed_call = module, set(frozen), True
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._frees_arguments = any(traced.STORAGE in x.meta for x in self._inputs)
        symbols = _symbols_of(self._inputs)
        self._symbols, self._getters = [*symbols], [getter for getter, _ in symbols.values()]
        self._device = _device_of(module.graph)
        examples = tuple(example for _, example in symbols.values())
        with _disable_current_modes():
            self._traced = {examples: self._import(examples, False, self._device)}
        self._versions: list[_Version] = []
        self._states: dict[Any, tuple[_Version, State]] = {}

    def _import(self, symbols: Sequence[int], is_fixed: bool, device: torch.device) -> Imported:
        sizes = Sizes(dict(zip(self._symbols, symbols, strict=True)), is_fixed)
        return Imported(self._module.graph, sizes, device)

    def __call__(self, arguments: list[Any]) -> Any:
        symbols = tuple([get(arguments) for get in self._getters])
        version, state = self._states.get(symbols) or self._state_for(symbols, arguments)
        own = arguments if self._frees_arguments else [*arguments]
        try:
            if not reporting.RECORDINGS:
                return version.function(state, own)
            return self._reported(version, state, own)
        except BadIndex:
            pass
        if arguments:
            self._module.forward(*arguments)  # for PyTorch's own error
        raise IndexError(OUT_OF_RANGE)

    def _reported(self, version: _Version, state: State, arguments: list[Any]) -> Any:
        symbols = dict(zip(self._symbols, state.symbols, strict=True))
        reporting.announce(version.entries, symbols)
        given = [*arguments] if SEEN else []
        with reporting.scope(is_announced=True):
            outputs = version.function(state, arguments)
        if SEEN:
            graph = self._module, version.imported, version.segments
            SEEN[-1].add(GraphCall(*graph, symbols, given, [*outputs]))
        return outputs

    def _state_for(self, symbols: tuple[int, ...], arguments: list[Any]) -> tuple[_Version, State]:
        with BUILD_LOCK, _disable_current_modes():
            for version in self._versions:
                if state := version.state_for(symbols):
                    break
            else:
                version, state = self._new_version(symbols, arguments)
                self._versions.append(version)
            return remember(self._states, symbols, (version, state), _REMEMBERED_SIZES)

    def _orders(self, arguments: list[Any]) -> dict[fx.Node, Sequence[int]]:
        """A forward graph lays out what it saves as suits it."""
        return {
            node: kernels.order_of(x)
            for node, x in zip(self._inputs, arguments, strict=True)
            if node.meta.get(IS_UNGUARDED) and _is_plain(x) and _is_dense(x)
        }

    @collector_paused()
    def _new_version(
        self, symbols: tuple[int, ...], arguments: list[Any]
    ) -> tuple[_Version, State]:
        """For a range of sizes if it can be, or else for these, or else all in PyTorch."""
        unaligned = {
            node
            for node, x in zip(self._inputs, arguments, strict=True)
            if _is_plain(x) and x.data_ptr() % ALIGNMENT_BYTES
        }
        is_empty, failure = 0 in symbols, ""
        for is_fixed in (False, True)[is_empty : 1 + bool(symbols)]:
            try:
                imported = self._traced.pop(symbols, None) if not is_fixed else None
                imported = imported or self._import(symbols, is_fixed, self._device)
                imported.orders = self._orders(arguments)
                version = _Version(self._module, imported, self._frozen, unaligned)
                if state := version.state_for(symbols):
                    return version, state
            except KernelError as error:
                _LOG.debug("a graph did not compile", exc_info=True)
                failure = str(error)
        imported = self._import(symbols, True, _NO_DEVICE)
        imported.orders = self._orders(arguments)
        version = _Version(self._module, imported, (), ())
        version.entries = entries.failed(version.entries, failure)
        return version, State(symbols, ())
