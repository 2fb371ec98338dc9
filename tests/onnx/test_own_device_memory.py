"""NumPy arrays with `target="cuda"`, against a driver whose device memory is the host's."""

import ctypes
import gc
from dataclasses import replace

import numpy as np

import tilewright as tw
from tests.export.models import aligned
from tests.onnx.support import normal, saved
from tests.runtime.cards import CARDS
from tests.runtime.mock_driver import CONTEXT, MockDriver
from tilewright.runtime import machines
from tilewright.targets.cuda import driver
from tilewright.targets.cuda.target import CudaTarget

CARD = replace(CARDS[90], context=CONTEXT, driver_version=13_000)


class Adder(MockDriver):
    """Whatever it launches adds its first two arrays into its third."""

    def __init__(self):
        super().__init__(3)
        self.memory, self.mode = {}, None

    def cuThreadExchangeStreamCaptureMode(self, mode):  # noqa: N802
        before, self.mode = self.mode, mode
        return 0, before

    def cuMemAllocAsync(self, size_bytes, stream):  # noqa: N802
        block = aligned(bytes(size_bytes))
        self.memory[block.ctypes.data] = block
        return 0, block.ctypes.data

    def cuMemFreeAsync(self, address, stream):  # noqa: N802
        assert self.mode == self.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        del self.memory[address]
        return (0,)

    def cuMemcpyHtoDAsync(self, target, source, size_bytes, stream):  # noqa: N802
        assert size_bytes == self.memory[target].size
        ctypes.memmove(target, source, size_bytes)
        return (0,)

    def cuMemcpyDtoHAsync(self, target, source, size_bytes, stream):  # noqa: N802
        assert size_bytes == self.memory[source].size
        ctypes.memmove(target, source, size_bytes)
        return (0,)

    def LaunchKernelEx(self, config, function, table):  # noqa: N802
        super().LaunchKernelEx(config, function, table)
        a, b, out = (self.memory[address].view("f") for address in self.launched[-1].words)
        out[:] = a + b


def test_inputs_and_weights_are_copied_in_and_results_out_and_all_is_freed(tmp_path, monkeypatch):
    x, w = normal(16, 8), normal(8, 16)
    path = saved(tmp_path, "net (float[8, 16] x) => (float[8, 16] y) { y = Add(x, w) }", {"w": w})
    target = CudaTarget("cuda", CARD)
    monkeypatch.setattr(machines, "_named", lambda *_: machines.Machine(target, "mock", target))
    monkeypatch.setattr(driver, "open_device", lambda number: CARD)
    driver.compiler_version()  # so that NVRTC is the real one
    with Adder().installed() as gpu:
        model = tw.load(path, target="cuda")
        for _ in range(2):
            np.testing.assert_array_equal(model(x.T), x.T + w)
            assert [block.size for block in gpu.memory.values()] == [w.nbytes]
        del model
        gc.collect()
        assert not gpu.memory
