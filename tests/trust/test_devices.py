"""A GPU that is missing, failing, full, or used from several streams."""

import gc
import importlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw, every_device, on, to_numpy
from tests.runtime.cards import CARDS
from tilewright.bench import reference
from tilewright.bench.contract import assert_close
from tilewright.runtime import machines
from tilewright.runtime.arrays import Device
from tilewright.runtime.frameworks.numpy import NumpyFramework
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.cuda import driver
from tilewright.targets.cuda.target import CudaTarget


def status(name):
    return (SimpleNamespace(name=name),)


@pytest.fixture
def bindings(monkeypatch):
    """Stands in for cuda-bindings, in a process that has not yet opened a device."""
    fake = mock.Mock()
    monkeypatch.setattr(driver, "importlib", mock.Mock(importlib, import_module=fake))
    for name in ("_binding", "cuda", "open_device", "_nvrtc"):
        monkeypatch.setattr(driver, name, getattr(driver, name).__wrapped__)
    monkeypatch.setattr("tilewright.targets.cuda.target.open_device", driver.open_device)
    monkeypatch.setattr(machines, "_named", machines._named.__wrapped__)
    return fake


def assert_cannot_open(message):
    with pytest.raises(tw.DeviceError, match=message):
        machines.machine_for(None, Device("cuda", 0), to_run=True)


def test_without_the_extra(bindings):
    bindings.side_effect = ImportError
    assert_cannot_open(r"pip install 'tilewright\[cuda\]'")


def test_without_a_driver(bindings):
    bindings().cuInit.side_effect = RuntimeError("Failed to dlopen libcuda.so.1\nand so on")
    assert_cannot_open(r"no usable NVIDIA driver: Failed to dlopen libcuda\.so\.1$")


def test_a_driver_that_finds_no_device(bindings):
    bindings().cuInit.return_value = status("CUDA_ERROR_NO_DEVICE")
    assert_cannot_open("no usable NVIDIA driver: .*CUDA_ERROR_NO_DEVICE")


def test_a_device_with_no_room_for_a_context(bindings):
    cuda = bindings()
    cuda.cuDriverGetVersion.return_value = (0, 13_000)
    cuda.cuInit.return_value = cuda.cuDeviceGet.return_value = (0, 0)
    cuda.cuDeviceGetAttribute.return_value, cuda.cuDeviceGetName.return_value = (0, 9), (0, b"GPU")
    cuda.cuDevicePrimaryCtxRetain.return_value = status("CUDA_ERROR_OUT_OF_MEMORY")
    assert_cannot_open("CUDA_ERROR_OUT_OF_MEMORY")


@pytest.mark.parametrize(
    ("supported", "bindings_version", "message"),
    [
        (11_080, 12_090, r"driver is too old: it supports CUDA 11\.8, and tilewright needs 12\.0"),
        (12_020, 13_000, r"CUDA 12\.2, is too old for cuda-bindings 13\.0.*'cuda-bindings<13'"),
    ],
)
def test_an_old_driver_is_named_as_the_cause(bindings, supported, bindings_version, message):
    cuda = bindings()
    cuda.cuInit.return_value, cuda.cuDriverGetVersion.return_value = (0,), (0, supported)
    cuda.CUDA_VERSION = bindings_version
    assert_cannot_open(message)


@pytest.mark.parametrize(
    ("version", "supported", "capability", "message"),
    [
        ((13, 1), 12_080, 86, r"driver, which supports CUDA 12\.8, is too old for NVRTC 13\.1"),
        ((12, 6), 13_000, 120, r"NVRTC 12\.6 does not know the .*RTX 5090, which is sm120"),
        ((11, 8), 13_000, 86, r"NVRTC 11\.8 is too old"),
        (RuntimeError("Failure finding libnvrtc.so"), 13_000, 86, "NVRTC was not found"),
        ((12, 9), 12_020, 86, None),
        ((12, 6), 13_000, 90, None),
    ],
)
def test_nvrtc_must_suit_the_driver_and_the_card(bindings, version, supported, capability, message):
    nvrtc = bindings()
    nvrtc.nvrtcVersion.side_effect = (lambda: (0, *version)) if type(version) is tuple else version
    nvrtc.nvrtcGetSupportedArchs.return_value = (0, [80, 86, 89, 90])
    target = CudaTarget(device=replace(CARDS[capability], driver_version=supported))
    with pytest.raises(tw.DeviceError, match=message) if message else nullcontext():
        assert target.toolchain.endswith(f"NVRTC {version[0]}.{version[1]}")


def test_host_arrays_are_refused_for_a_gpu_before_a_driver_is_sought(bindings):
    a = draw((2, 2))
    with pytest.raises(tw.ArgumentError, match="needs cuda arrays, but these are on cpu"):
        tw.matmul(a, a, target="cuda")
    assert not bindings.called


@pytest.mark.parametrize(
    ("owner", "method", "outputs"),
    [(CpuTarget, "code_of", 23), (CpuTarget, "load_code", 25), (NumpyFramework, "allocator", 27)],
)
def test_a_layer_recovers_from_a_failure_at_any_step(owner, method, outputs):
    w, x = draw((outputs, 16, 3, 3)), draw((1, 16, 9, 9))
    layer, out = tw.Conv(w), np.zeros((1, len(w), 7, 7), np.float32)
    failure = tw.DeviceError("out of memory")
    with mock.patch.object(owner, method, side_effect=failure), pytest.raises(tw.DeviceError):
        layer(x, out=out)
    assert not out.any()
    assert_close(layer(x, out=out), reference.conv(x, w))


@pytest.mark.gpu
def test_a_result_larger_than_the_gpu():
    import torch

    column = torch.ones(2**19, 8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        tw.matmul(column, column.T)
    assert (tw.matmul(column[:8], column[:8]) == 8).all()


@pytest.mark.gpu
def test_a_workspace_that_does_not_fit_leaves_out_untouched():
    import torch

    x = torch.ones(64, 64, 128, 128, device="cuda", dtype=torch.bfloat16)
    out = torch.zeros(64, 64, 3, 3, device="cuda")
    arguments, keywords = (x, x, out.shape), {"padding": 1, "out": out}
    assert "workspace" in str(tw.explain(tw.conv_backward_weights, *arguments, **keywords))
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    fillers = []
    try:
        # The limit stops only new segments, so fill the gaps in those that other tests have left.
        for size_bytes in (2**20 + 512, 2**12):  # the least of the large pool, and a small one
            with suppress(torch.OutOfMemoryError):
                while True:
                    fillers.append(torch.empty(size_bytes, dtype=torch.uint8, device="cuda"))
        with pytest.raises(torch.OutOfMemoryError):
            tw.conv_backward_weights(*arguments, **keywords)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        fillers.clear()
    assert not out.any()
    assert (tw.conv_backward_weights(*arguments, **keywords)[..., 1, 1] == 64 * 128 * 128).all()


@every_device
def test_streams_share_a_layer_and_keep_their_workspaces_apart(device):
    """On a CPU, threads stand in for streams."""
    torch = pytest.importorskip("torch")
    w, images = draw((64, 64, 3, 3), "bfloat16"), draw((4, 2, 64, 14, 14), "bfloat16")
    layer = tw.Conv(on(device, w), padding=1)

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            if device == "cuda":
                # A launch on any other stream would run before its input is there.
                placed, source = on(device, np.zeros_like(x)), on(device, x)
                torch.cuda._sleep(10**8)
                placed.copy_(source)
            else:
                placed = x
            results = [
                (layer(placed), tw.conv_backward_weights(placed, placed, w.shape, padding=1))
                for _ in range(10)
            ]
            return [[to_numpy(each) for each in pair] for pair in results]

    with ThreadPoolExecutor(len(images)) as pool:
        for x, results in zip(images, pool.map(work, images), strict=True):
            wanted = (
                reference.conv(x, w, padding=1),
                reference.conv_backward_weights(x, x, w.shape, padding=1),
            )
            for pair in results:
                for got, want in zip(pair, wanted, strict=True):
                    assert_close(got, want)
