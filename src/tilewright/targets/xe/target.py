"""The Xe target: a device's table, its source, and its executables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.errors import DeviceError, TargetUnavailable
from tilewright.ir.kernel import Program
from tilewright.ir.types import F64
from tilewright.passes.analysis import nodes_in
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.xe import devices
from tilewright.targets.xe.emitter import emit_program
from tilewright.targets.xe.launcher import DeviceExecutable, HostExecutable
from tilewright.targets.xe.table import BMG, DG2, PVC

_TABLES = {table.name: table for table in (PVC, BMG, DG2)}


def _refuse_float64(program: Program, lacking: str) -> None:
    """An epilogue may compute in float64 though no array of the call has that type."""
    nodes = (node for kernel in program.kernels for node in nodes_in(kernel.body))
    if any(node.type.scalar is F64 for node in nodes):
        raise TargetUnavailable(
            f"{lacking} has no float64, which this call needs: use float32, or the CPU target"
        )


class XeTarget:
    """`name` is `xe`, for the device found, or a generation's. Emitting needs no device.

    With a pyopencl `queue` it runs on that queue's buffers, and without one on host arrays.
    """

    def __init__(self, name: str = "xe", queue: Any = None) -> None:
        self._queue = queue
        try:
            self._table = _TABLES.get(name) or devices.table_for(self._usable_queue().device)
        except DeviceError:  # `load` raises it again; a plan can be shown without a device
            self._table = PVC

    def _usable_queue(self) -> Any:
        queue = self._queue or devices.default_queue()
        if reason := devices.unfitness(queue.device):
            raise TargetUnavailable(f"{queue.device.name} cannot run Xe kernels: {reason}")
        return queue

    @property
    def capabilities(self) -> Capabilities:
        return self._table

    def source(self, program: Program) -> str:
        if not self._table.has_float64:
            _refuse_float64(program, self._table.name)
        return emit_program(program, self._table)

    def load(self, program: Program, extents: Sequence[tuple[int, int]] = ()) -> DeviceExecutable:
        queue, name = self._usable_queue(), self._table.name
        own = devices.table_for(queue.device)
        if not devices.is_emulated(queue.device) and own.lanes != self._table.lanes:
            raise TargetUnavailable(
                f"target {name} cannot run on {queue.device.name}: use {own.name}"
            )
        if not own.has_float64:
            _refuse_float64(program, queue.device.name)
        if self._queue is None:
            return HostExecutable(program, self.source(program), queue, extents)
        return DeviceExecutable(program, self.source(program), queue)
