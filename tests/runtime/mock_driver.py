"""A CUDA driver that records what it is given. Native code calls its functions as the real ones."""
# ruff: noqa: N802

import contextlib
import ctypes
import gc
import inspect
import itertools
from collections import Counter
from ctypes import c_int32, c_uint32, c_uint64
from typing import NamedTuple
from unittest import mock

import pytest

from tilewright.targets.cuda import driver

bindings = pytest.importorskip("cuda.bindings.driver")

CONTEXT = 7
_COUNTS = {"TensorMapEncodeTiled": 12, "TensorMapEncodeIm2col": 15}  # of parameters, in cuda.h


class Launched(NamedTuple):
    shape: list[int]  # the grid, the block and the shared memory
    words: list[int]  # the first of each argument: a tensor map's is its address
    is_early: bool
    stream: int


def numbers_at(address, count, type_=c_uint64):
    return list((type_ * count).from_address(address))


def _store(address, number, type_=c_uint64):
    type_.from_address(address).value = number


class MockDriver:
    """`cuda-bindings` gives the enumerations and the structures' layouts."""

    def __init__(self, argument_count):
        self.launched, self.maps, self.counts = [], [], Counter()
        self.contexts, self.capturing, self.failing = [CONTEXT], set(), set()
        self.graphs, self.executables = {}, {}
        self._argument_count, self._handles, self._callbacks = (
            argument_count,
            itertools.count(1),
            [],
        )

    @contextlib.contextmanager
    def installed(self):
        def forget():
            gc.collect()  # a graph is destroyed by the driver that made it
            driver.cuda.cache_clear()
            driver.entry_point.cache_clear()

        forget()
        with mock.patch.object(driver, "_binding", return_value=self):
            try:
                yield self
            finally:
                forget()

    def __getattr__(self, name):
        return getattr(bindings, name) if name[0].isupper() else lambda *_: (0, 13_000)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (0,)

    def cuCtxPopCurrent(self):
        return 0, self.contexts.pop()

    def cuGetProcAddress(self, symbol, version, flags):
        name = symbol.decode().removeprefix("cu")
        function = getattr(type(self), name).__get__(self)

        def counted(*arguments):
            self.counts[name] += 1
            if name in self.failing:
                return int(bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
            function(*arguments)
            return 0

        count = _COUNTS.get(name) or len(inspect.signature(function).parameters)
        self._callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *[c_uint64] * count)(counted))
        return 0, ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value, 0

    def _kernel(self, structure, table):
        shape = [getattr(structure, f"{x}Dim{axis}") for x in ("grid", "block") for axis in "XYZ"]
        words = [numbers_at(cell, 1)[0] for cell in numbers_at(table, self._argument_count)]
        return [*shape, structure.sharedMemBytes], words

    def _node(self, address):
        parameters = bindings.CUDA_KERNEL_NODE_PARAMS(_ptr=address)
        return self._kernel(parameters, int(parameters.kernelParams))

    def CtxGetCurrent(self, found):
        _store(found, self.contexts[-1])

    def StreamIsCapturing(self, stream, found):
        _store(found, stream in self.capturing, c_int32)

    def _encode(self, encoded, rank, address, wide, steps, *rest):
        assert not encoded % 64
        sizes, strides = numbers_at(wide[0], rank), numbers_at(wide[1], rank - 1)
        self.maps.append((sizes, strides, numbers_at(steps, rank, c_uint32), *rest))
        _store(encoded, address)

    def TensorMapEncodeTiled(
        self, encoded, type_, rank, address, sizes, strides, box, steps, *style
    ):
        box = numbers_at(box, rank, c_uint32)
        self._encode(encoded, rank, address, (sizes, strides), steps, box, type_, *style)

    def TensorMapEncodeIm2col(self, encoded, type_, rank, address, sizes, strides, *rest):
        lower, upper, channels, rows, steps, *style = rest
        walk = [*(numbers_at(x, rank - 2, c_int32) for x in (lower, upper)), channels, rows]
        self._encode(encoded, rank, address, (sizes, strides), steps, walk, type_, *style)

    def TensorMapReplaceAddress(self, encoded, address):
        _store(encoded, address)

    def LaunchKernelEx(self, address, function, table):
        config = bindings.CUlaunchConfig(_ptr=address)
        early = bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        is_early = False
        if config.numAttrs:  # the bindings show no attributes that they did not set
            attribute = bindings.CUlaunchAttribute(_ptr=numbers_at(address, 6)[5])
            is_early = (
                attribute.id == early and attribute.value.programmaticStreamSerializationAllowed
            )
        self.launched.append(Launched(*self._kernel(config, table), is_early, int(config.hStream)))

    def GraphCreate(self, found):
        _store(found, graph := next(self._handles))
        self.graphs[graph] = {}, {}

    def GraphAddKernelNode(self, found, graph, before, count, parameters):
        nodes, edges = self.graphs[graph]
        _store(found, node := next(self._handles))
        nodes[node] = self._node(parameters)
        edges.update(dict.fromkeys(numbers_at(before, count), (node, False)))

    def GraphAddDependencies(self, graph, sources, targets, data, count):
        pairs = zip(numbers_at(sources, count), numbers_at(targets, count), strict=True)
        for n, (source, target) in enumerate(pairs):
            edge = bindings.CUgraphEdgeData(_ptr=data + 8 * n)
            self.graphs[graph][1][source] = target, edge.from_port == edge.type == 1

    def GraphInstantiateWithFlags(self, found, graph):
        _store(found, executable := next(self._handles))
        self.executables[executable] = tuple(map(dict, self.graphs[graph]))

    def GraphExecKernelNodeSetParams(self, executable, node, parameters):
        self.executables[executable][0][node] = self._node(parameters)

    def GraphLaunch(self, executable, stream):
        """Follows the edges. Only they can say that a kernel is early."""
        nodes, edges = self.executables[executable]
        node, is_early = min(nodes), edges[min(nodes)][1]
        while node:
            self.launched.append(Launched(*nodes[node], is_early, stream))
            node, is_early = edges.get(node, (0, False))

    def GraphExecDestroy(self, executable):
        del self.executables[executable]

    def GraphDestroy(self, graph):
        del self.graphs[graph]
