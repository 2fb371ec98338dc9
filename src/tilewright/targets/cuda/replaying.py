"""CUDA graphs of a host program's own, which start hundreds of kernels for the price of a few.

A graph is a chain of the program's kernels, with a frame that remembers what each node was last
given. A replay sets only the nodes whose arguments differ, so a new input or result costs a node or
two, and nothing is copied. The sizes and bases on which many nodes depend, such as a batch or the
memory of the activations, choose among a few graphs instead.
"""

from __future__ import annotations

import ctypes
import weakref
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tilewright.errors import DeviceError
from tilewright.targets.cuda.arguments import KernelArguments
from tilewright.targets.cuda.driver import Device, call, current, entry_point, relaxed_capture
from tilewright.targets.routines import WORD_BYTES, Assembler, Word

LEAST_KERNELS = 8  # fewer are as quick to launch one by one
MOST_GRAPHS = 8

_REMEMBERED_KEYS = 256
_MANY = 0.25  # of the nodes
_DRIVER_WITH_EDGE_DATA = 12_030
_EARLY_EDGE = 0x01_00_01  # a `CUgraphEdgeData` with the programmatic port and type


class Layout(NamedTuple):
    """Where a frame has each node's parameters, and takes the handles of a graph."""

    parameters: list[Word]
    updates: list[Word]  # for each node, the executable's handle and then its own
    launch: Word  # the executable's again


def write_replay(code: Assembler, kernels: Sequence[KernelArguments], stream: Word) -> Layout:
    """Writes the actions that update a graph and launch it, once the tensor maps are encoded."""
    parameters, updates, blank = [x.node_parameters() for x in kernels], [], code.constant(0)
    update = entry_point("cuGraphExecKernelNodeSetParams")
    for kernel, first in zip(kernels, parameters, strict=True):
        with code.when_changed(kernel.words):
            updates.append(code.call(update, blank, blank, code.address_of(first)))
    return Layout(parameters, updates, code.call(entry_point("cuGraphLaunch"), blank, stream))


def widely_used(code: Assembler, kernels: Sequence[KernelArguments]) -> set[Word]:
    """The inputs on which many of the kernels depend."""
    users = Counter(word for kernel in kernels for word in code.inputs_of(kernel.words))
    return {word for word, count in users.items() if count > _MANY * len(kernels)}


class Graph:
    def __init__(self, frame: Any, layout: Layout, device: Device, is_early: bool) -> None:
        """The frame holds the arguments of a call."""
        self.frame, count = frame, len(layout.parameters)
        graph, executable = handles = ctypes.c_uint64(), ctypes.c_uint64()
        weakref.finalize(self, _destroy, *handles).atexit = False
        nodes = (ctypes.c_uint64 * count)()
        first, start = ctypes.addressof(nodes), ctypes.addressof(frame)
        is_early = is_early and device.driver_version >= _DRIVER_WITH_EDGE_DATA
        with current(device), relaxed_capture():
            call("cuGraphCreate", ctypes.addressof(graph), 0)
            for position, word in enumerate(layout.parameters):
                node = first + position * WORD_BYTES
                before = (node - WORD_BYTES, 1) if position and not is_early else (0, 0)
                call("cuGraphAddKernelNode", node, graph.value, *before, start + word * WORD_BYTES)
            if is_early:
                edges = (ctypes.c_uint64 * count)(*[_EARLY_EDGE] * count)
                chain = first, first + WORD_BYTES, ctypes.addressof(edges), count - 1
                call("cuGraphAddDependencies", graph.value, *chain, version=_DRIVER_WITH_EDGE_DATA)
            call("cuGraphInstantiateWithFlags", ctypes.addressof(executable), graph.value, 0)
        frame[layout.launch] = executable.value
        for word, node in zip(layout.updates, nodes, strict=True):
            frame[word], frame[word + 1] = executable.value, node


def _destroy(graph: ctypes.c_uint64, executable: ctypes.c_uint64) -> None:
    """The driver waits for replays that are under way. In a forked child it refuses."""
    with suppress(DeviceError), relaxed_capture():
        if executable:
            call("cuGraphExecDestroy", executable.value)
        if graph:
            call("cuGraphDestroy", graph.value)


class Graphs:
    """The idle graphs, least recently used first. A call takes one out, so no two share it."""

    def __init__(self) -> None:
        self.idle: OrderedDict[Hashable, Graph] = OrderedDict()
        self.room = MOST_GRAPHS
        self._seen: set[Hashable] = set()

    def has_seen(self, key: Hashable) -> bool:
        """Whether it was asked before. A graph is not worth making for one call."""
        if key in self._seen:
            return True
        if len(self._seen) >= _REMEMBERED_KEYS:
            self._seen.clear()
        self._seen.add(key)
        return False

    def spare(self) -> Graph | None:
        """The oldest, if there is no room for another. Updating it is cheaper than replacing it."""
        with suppress(KeyError):
            if len(self.idle) >= self.room:
                return self.idle.popitem(last=False)[1]
        return None
