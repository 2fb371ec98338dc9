"""A host program on an NVIDIA GPU: one native call puts all its kernels on a stream."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from tilewright.errors import DeviceError
from tilewright.targets.compiled import Code, Runner, Signature, Use
from tilewright.targets.cpu.executing import Routines
from tilewright.targets.cuda import replaying
from tilewright.targets.cuda.arguments import Encoders, KernelArguments
from tilewright.targets.cuda.driver import (
    Device,
    check_status,
    checked,
    cuda,
    current,
    entry_name,
    entry_point,
)
from tilewright.targets.host_program import HostProgram
from tilewright.targets.launches import place
from tilewright.targets.routines import CONTEXT, Assembler, Routine

_STREAM = CONTEXT
_MAX_GROUPS = 2**31 - 1
# A routine stops with these before it has launched anything. The driver's statuses are positive.
_OTHER_CONTEXT, _TOO_MANY_GROUPS, _NOT_FOR_A_GRAPH = -1, -2, -3


def load(program: HostProgram, cubin: bytes, device: Device) -> Code:
    """The module is never unloaded: a captured graph may still launch its kernels."""
    driver, functions = cuda(), []
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    with current(device):
        module = checked(driver.cuModuleLoadData(cubin))
        for position, launch in enumerate(program["launches"]):
            name = entry_name(launch["name"], position).encode()
            function = checked(driver.cuModuleGetFunction(module, name))
            checked(driver.cuFuncSetAttribute(function, limit, launch["staging_bytes"]))
            functions.append(int(function))
    return Code(program, functions)


def _checks(code: Assembler, kernels: Sequence[KernelArguments], device: Device | None) -> Routine:
    if device:
        found = code.reserve([0])
        code.call(entry_point("cuCtxGetCurrent"), code.address_of(found))
        code.act("^", found, found, code.constant(int(device.context)))
        code.stop_if(found, _OTHER_CONTEXT)
    most = code.combine("max", (kernel.groups for kernel in kernels))
    code.stop_if(code.compute("<", code.constant(_MAX_GROUPS), most), _TOO_MANY_GROUPS)
    return code.take()


def _checks_for_a_graph(code: Assembler, kernels: Sequence[KernelArguments]) -> Routine:
    """A node cannot be empty, and the caller's own capture is to record the kernels themselves."""
    least = code.combine("min", (kernel.groups for kernel in kernels))
    code.stop_if(code.compute("<", least, code.constant(1)), _NOT_FOR_A_GRAPH)
    with code.when(_STREAM):  # the default stream has no capture
        is_capturing = code.reserve([0])
        code.call(entry_point("cuStreamIsCapturing"), _STREAM, code.address_of(is_capturing))
        code.stop_if(is_capturing, _NOT_FOR_A_GRAPH)
    return code.take()


def assemble(
    uses: Sequence[Use], signature: Signature, device: Device | None, is_early: bool
) -> tuple[Assembler, list[KernelArguments], Routine]:
    """The actions that launch each kernel, the kernels, and the checks that come first.

    With no device they are an export's, and run in the caller's context.
    """
    code, placed = place(uses, signature, is_exported=device is None)
    encoders: Encoders = {}
    kernels = [KernelArguments(code, x, encoders) for x in placed if code.known(x.groups) != 0]
    code.repeat(checks := _checks(code, kernels, device))
    for kernel in kernels:
        with code.when(code.compute("<", code.constant(0), kernel.groups)):
            code.repeat(kernel.encoding)
            kernel.launch(is_early)
    return code, kernels, checks


class Launcher:
    """Kernels that wait for the stream's previous one themselves are launched early."""

    def __init__(
        self, uses: Sequence[Use], signature: Signature, device: Device, is_early: bool
    ) -> None:
        self._device, self._is_early = device, is_early
        code, kernels, checks = assemble(uses, signature, device, is_early)
        routines = [code.take()]
        if len(kernels) >= replaying.LEAST_KERNELS:
            encode = checks + _checks_for_a_graph(code, kernels)
            encode += (number for kernel in kernels for number in kernel.encoding)
            self._layout = replaying.write_replay(code, kernels, _STREAM)
            routines += encode, encode + code.take()
            wide = replaying.widely_used(code, kernels)
            self._key_sizes = [n for n, word in enumerate(code.sizes) if word in wide]
            self._key_bases = [n for n, word in enumerate(code.bases) if word in wide]
            self._graphs = replaying.Graphs()
        self._routines = Routines(code, routines)
        self._launching, *self._for_graphs = self._routines.addresses

    @property
    def run(self) -> Runner:
        return self._replay if self._for_graphs else self._launch_each

    def _recover(self, frame: Any, status: int) -> int:
        """Takes up a routine that has stopped. If this raises, the frame is not used again."""
        if status == _OTHER_CONTEXT:
            with current(self._device):
                status = self._routines.execute(frame)
        if status == _TOO_MANY_GROUPS:
            raise DeviceError(f"a kernel needs more blocks than the {_MAX_GROUPS} that CUDA allows")
        if status != _NOT_FOR_A_GRAPH:
            check_status(status)
        return status

    def _launch_each(
        self, sizes: Sequence[int], bases: Sequence[int], scalars: Sequence[float], stream: int
    ) -> None:
        routines = self._routines
        frame = routines.take_frame()
        routines.fill(frame, 0, self._launching, stream, *sizes, *scalars, *bases)
        if status := routines.execute(frame):
            self._recover(frame, status)
        routines.idle.append(frame)

    def _completes(self, frame: Any, routine: int, *inputs: float) -> bool:
        self._routines.fill(frame, 0, routine, *inputs)
        status = self._routines.execute(frame)
        return not (status and self._recover(frame, status))

    def _replay(
        self, sizes: Sequence[int], bases: Sequence[int], scalars: Sequence[float], stream: int
    ) -> None:
        # Replays of one graph take turns, so each stream has its own.
        key = stream, *[sizes[n] for n in self._key_sizes], *[bases[n] for n in self._key_bases]
        inputs, idle = (stream, *sizes, *scalars, *bases), self._graphs.idle
        if graph := idle.pop(key, None) or self._graph_for(key, inputs):
            has_run = self._completes(graph.frame, self._for_graphs[1], *inputs)
            idle[key] = graph
            if has_run:
                return
        self._launch_each(sizes, bases, scalars, stream)

    def _graph_for(self, key: Hashable, inputs: Sequence[float]) -> replaying.Graph | None:
        graphs = self._graphs
        if not (graphs.room and graphs.has_seen(key)):
            return None
        if spare := graphs.spare():
            return spare
        frame = self._routines.take_frame()
        if not self._completes(frame, self._for_graphs[0], *inputs):
            self._routines.idle.append(frame)
            return None
        try:
            return replaying.Graph(frame, self._layout, self._device, self._is_early)
        except DeviceError:  # the GPU's memory may be full, and launches need none
            graphs.room = len(graphs.idle)
            return None
