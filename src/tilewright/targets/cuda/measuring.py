"""What the tuner needs of a GPU, whichever framework owns the arrays. Every function waits."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.targets.cuda.driver import Device, checked, cuda, current, open_device

_REPLAYS = 5


class Gpu:
    def __init__(self, device: int | Device) -> None:
        self._device = open_device(device) if isinstance(device, int) else device
        self.rotated_bytes = self._device.l2_bytes * 5 // 2

    @contextlib.contextmanager
    def _alone(self) -> Iterator[Any]:
        """The driver, with nothing running before or after."""
        driver = cuda()
        with current(self._device):
            checked(driver.cuCtxSynchronize())
            yield driver
            checked(driver.cuCtxSynchronize())

    def fill(self, address: int, byte: int, size_bytes: int) -> None:
        with self._alone() as driver:
            checked(driver.cuMemsetD8(address, byte, size_bytes))

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        with self._alone() as driver:
            checked(driver.cuMemcpyDtoD(destination, source, size_bytes))

    def read(self, host_destination: int, source: int, size_bytes: int) -> None:
        with self._alone() as driver:
            checked(driver.cuMemcpyDtoH(host_destination, source, size_bytes))

    def seconds(self, launch: Callable[[int], None]) -> float:
        """The time of what `launch` puts on a stream. A graph hides the cost of launching."""
        with self._alone() as driver, contextlib.ExitStack() as cleanup:

            def owned(result: tuple[Any, ...], destroy: Callable[[Any], object]) -> Any:
                cleanup.callback(destroy, checked(result))
                return result[-1]

            apart = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            stream = owned(driver.cuStreamCreate(apart), driver.cuStreamDestroy)
            mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            checked(driver.cuStreamBeginCapture(stream, mode))
            try:
                launch(int(stream))
            finally:
                captured = driver.cuStreamEndCapture(stream)
            graph = owned(captured, driver.cuGraphDestroy)
            replay = owned(driver.cuGraphInstantiate(graph, 0), driver.cuGraphExecDestroy)
            start, end = (owned(driver.cuEventCreate(0), driver.cuEventDestroy) for _ in range(2))
            milliseconds = []
            for _ in range(1 + _REPLAYS):  # the first replay also uploads the graph
                checked(driver.cuEventRecord(start, stream))
                checked(driver.cuGraphLaunch(replay, stream))
                checked(driver.cuEventRecord(end, stream))
                checked(driver.cuEventSynchronize(end))
                milliseconds.append(float(checked(driver.cuEventElapsedTime(start, end))))
        return statistics.median(milliseconds[1:]) / 1000
