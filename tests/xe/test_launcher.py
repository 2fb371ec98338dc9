"""Host arrays, pyopencl arrays, the command line, and what is said when there is no device."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw, wide
from tilewright.bench.contract import assert_close
from tilewright.cli import execute
from tilewright.targets.xe import devices
from tilewright.targets.xe.target import XeTarget

A, B = draw((9, 40), "float16"), draw((40, 17), "float16")


@pytest.fixture
def to_device(queue):
    import pyopencl.array

    return lambda values: pyopencl.array.to_device(queue, values)


def test_a_layer_on_pyopencl_arrays_stays_on_the_device(to_device):
    weights, scale = to_device(B), 0.5
    layer = tw.Matmul(weights, epilogue=lambda y: tw.tanh(y * scale))
    weights.set(np.zeros_like(B))
    rows = to_device(np.concatenate([A[:1], A]))[1:]
    for _ in range(2):
        result = layer(rows)
        assert (type(result), result.queue) == (type(rows), rows.queue)
        assert_close(result.get(), np.tanh(wide(A) @ wide(B) * scale))


def test_a_pyopencl_result_may_overlap_its_input(to_device):
    values = draw((33,))
    memory = to_device(values)
    tw.reorder(memory[:-1], "a", out=memory[1:])
    np.testing.assert_array_equal(memory.get()[1:], values[:-1])


def test_a_host_layer_writes_a_strided_result_and_not_its_gaps(queue):
    out = np.full((9, 34), 7, np.float16)
    tw.Matmul(B, target="xe")(A[::-1], out=out[:, 1::2])
    assert_close(out[:, 1::2], wide(A[::-1]) @ wide(B))
    assert (out[:, ::2] == 7).all()


def test_arrays_that_cannot_be_used_together_are_refused(queue, to_device):
    import pyopencl

    a, b = to_device(A), to_device(B)
    context = queue.context
    for other, keywords, message in (
        (B, {}, "is on cpu"),
        (b.with_queue(None), {}, "no queue"),
        (b.with_queue(pyopencl.CommandQueue(context)), {}, "is on xe:"),
        (b, {"target": "cpu"}, "needs cpu arrays"),
    ):
        with pytest.raises(ValueError, match=message):
            tw.matmul(a, other, **keywords)


@pytest.mark.parametrize("name", ["xe", "xe-pvc"])
def test_a_device_without_float64_refuses_it(queue, name, monkeypatch):
    has = devices._has
    monkeypatch.setattr(devices, "_has", lambda device, x: x != "cl_khr_fp64" and has(device, x))
    target, out = XeTarget(name), np.zeros((len(A), B.shape[1]))
    for a, b in ((wide(A), wide(B)), (A, B)):
        with pytest.raises(tw.DeviceError, match="has no float64"):
            tw.matmul(a, b, out=out, target=target)
    assert not out.any()
    assert_close(tw.matmul(A, B, target=target), wide(A) @ wide(B))


def test_dg2_has_no_float64_source():
    assert "double" in tw.explain(tw.matmul, wide(A), wide(B), target="xe-bmg").source
    with pytest.raises(tw.DeviceError, match="xe-dg2 has no float64"):
        _ = tw.explain(tw.matmul, wide(A), wide(B), target="xe-dg2").source


def test_info_and_run_name_the_device(queue, capsys):
    assert execute(["info"]) == 0
    assert queue.device.name.strip() in capsys.readouterr().out
    assert execute(["run", "3x8:8x5", "--target", "xe", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert queue.device.name.strip() in document["device"]
    assert document["counts"] == {"ok": 1}


@pytest.mark.parametrize(
    ("setup", "advice"),
    [("", "intel-opencl-icd"), ("sys.modules['pyopencl'] = None", "tilewright[xe]")],
)
def test_with_no_device_source_is_emitted_and_running_says_what_to_install(tmp_path, setup, advice):
    code = (
        f"import sys, numpy, tilewright as tw\n{setup}\nx = numpy.ones(4, 'float32')\n"
        "print(tw.explain(tw.reduce, x, 0, target='xe').source)\ntw.reduce(x, 0, target='xe')"
    )
    environment = {**os.environ, "OCL_ICD_VENDORS": str(tmp_path)}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "intel_reqd_sub_group_size(16)" in done.stdout
    last_line = done.stderr.splitlines()[-1]
    assert "DeviceError" in last_line
    assert advice in last_line
