"""Runs a program's kernels on an OpenCL queue, on its buffers or on copies of host arrays."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import DeviceError, ExecutionError
from tilewright.ir.expr import Var
from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.rewrite import substitute
from tilewright.ir.stmt import Action, Send, Send2D
from tilewright.ir.types import Kind
from tilewright.ir.walk import statements_of
from tilewright.targets.cfamily.expressions import is_wide
from tilewright.targets.xe.addresses import place_of
from tilewright.targets.xe.devices import build, is_emulated, opencl
from tilewright.targets.xe.emitter import entry_name

Place = tuple[Any, int]  # a buffer, and an offset into it

_KEPT_ALIGNMENT_BYTES = 64
_MAX_GROUPS = 2**31 - 1
# As stand_ins.h numbers them, from 1.
_SURFACE_RULES = (
    "a subgroup of 16 lanes",
    "a base that is a multiple of 64",
    "a width of 64 to 2^24 bytes",
    "a width that is a multiple of 4",
    "a height of 1 to 2^24",
    "a pitch of at least the width, and below 2^24",
    "a pitch that is a multiple of 16",
    "x on a multiple of 4 bytes",
)


def _pointers_used(program: Program, actions: set[Action]) -> set[object]:
    return {
        leaf
        for kernel in program.kernels
        for stmt in statements_of(kernel.body)
        if isinstance(stmt, Send | Send2D) and stmt.action in actions
        for leaf in stmt.pointer.free
    }


def _arguments(
    kernel: Kernel, places: Mapping[Var, Place], numbers: Mapping[Var, float]
) -> Iterator[Any]:
    for var in kernel.parameters:
        if var.type.kind is Kind.POINTER:
            buffer, offset_bytes = places[var]
            yield from (buffer, np.int64(offset_bytes))
        elif var.type.kind is Kind.INDEX and not is_wide(var):
            yield np.int32(numbers[var])
        else:
            yield np.dtype(var.type.numpy_name).type(numbers[var])


class DeviceExecutable:
    """For arrays in the queue's buffers. It only enqueues, unless the device is emulated."""

    def __init__(self, program: Program, source: str, queue: Any) -> None:
        cl, built = opencl(), build(source, queue)
        self._program, self._queue, self._lock = program, queue, threading.Lock()
        self._pointers = (*program.arrays, *(space.pointer for space in program.workspaces))
        self._entries = [cl.Kernel(built, entry_name(k, i)) for i, k in enumerate(program.kernels)]
        self._take_rule = (
            cl.Kernel(built, "take_broken_rule") if is_emulated(queue.device) else None
        )

    def __call__(
        self,
        addresses: Sequence[int],
        sizes: Sequence[int] = (),
        scalars: Sequence[float] = (),
        stream: int = 0,
    ) -> None:
        try:
            self._run(addresses, sizes, scalars)
        except opencl().Error as error:
            raise DeviceError(f"{self._queue.device.name}: {error}") from None

    def _run(
        self, addresses: Sequence[int], sizes: Sequence[int], scalars: Sequence[float]
    ) -> None:
        self._launch([place_of(address) for address in addresses], sizes, scalars)

    def _launch(self, places: list[Place], sizes: Sequence[int], scalars: Sequence[float]) -> None:
        program = self._program
        bound = dict(zip(program.sizes, sizes, strict=True))
        given = {**bound, **dict(zip(program.scalars, scalars, strict=True))}
        placed = dict(zip(self._pointers, places, strict=True))
        with self._lock:  # a kernel's arguments are state that threads would share
            for kernel, entry in zip(program.kernels, self._entries, strict=True):
                groups, items = (
                    int(substitute(kernel.groups, bound)),
                    kernel.subgroups * kernel.lanes,
                )
                if groups > _MAX_GROUPS:
                    raise DeviceError(f"the kernel needs {groups} groups, over {_MAX_GROUPS}")
                entry.set_args(*_arguments(kernel, placed, {**given, **kernel.derive(bound)}))
                opencl().enqueue_nd_range_kernel(self._queue, entry, (groups * items,), (items,))
            self._raise_broken_rule()

    def _raise_broken_rule(self) -> None:
        if self._take_rule is None:
            return
        cl, rule = opencl(), np.zeros(1, np.int32)
        cell = cl.Buffer(self._queue.context, cl.mem_flags.WRITE_ONLY, rule.nbytes)
        self._take_rule.set_args(cell)
        cl.enqueue_nd_range_kernel(self._queue, self._take_rule, (1,), (1,))
        cl.enqueue_copy(self._queue, rule, cell)
        if rule[0]:
            raise ExecutionError(f"a 2D message needs {_SURFACE_RULES[rule[0] - 1]}")


class HostExecutable(DeviceExecutable):
    """For arrays on the host: copies them in, waits for the kernels, and copies results out."""

    def __init__(
        self, program: Program, source: str, queue: Any, extents: Sequence[tuple[int, int]]
    ) -> None:
        super().__init__(program, source, queue)
        self._extents = extents
        read = _pointers_used(program, {Action.LOAD})
        written = _pointers_used(program, set(Action) - {Action.LOAD, Action.PREFETCH})
        # A workspace that is never read here is a preparation's result; the others stay behind.
        self._scratch = {space.pointer for space in program.workspaces} & read
        self._results = written - self._scratch

    def _run(
        self, addresses: Sequence[int], sizes: Sequence[int], scalars: Sequence[float]
    ) -> None:
        cl, queue = opencl(), self._queue
        places, results = [], []
        for var, address, (low, high) in zip(self._pointers, addresses, self._extents, strict=True):
            # The kernel was planned for the host address's alignment.
            start = (address + low) % _KEPT_ALIGNMENT_BYTES
            buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(1, start + high - low))
            places.append((buffer, start - low))
            if high == low or var in self._scratch:
                continue
            memory = (ctypes.c_uint8 * (high - low)).from_address(address + low)
            host = np.frombuffer(memoryview(memory), np.uint8)
            sent = host.copy() if var in self._results else host
            cl.enqueue_copy(queue, buffer, sent, dst_offset=start)
            if var in self._results:
                results.append((host, sent, buffer, start))
        self._launch(places, sizes, scalars)
        for host, sent, buffer, start in results:
            received = np.empty_like(sent)
            cl.enqueue_copy(queue, received, buffer, src_offset=start)
            # The gaps of a strided result are someone else's, and may have changed meanwhile.
            np.copyto(host, received, where=received != sent)
