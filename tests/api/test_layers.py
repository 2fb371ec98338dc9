"""Layers, the table of calls, and `explain`."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import CALLS, draw, every_device, every_operation, laid_out, on, to_numpy
from tilewright.api import dispatch
from tilewright.bench import reference
from tilewright.bench.contract import assert_close
from tilewright.runtime.arrays import Placeholder
from tilewright.runtime.machines import TARGET_NAMES, describe
from tilewright.targets.cpu.target import CpuTarget

A, B = draw((5, 19)), draw((19, 21))


@every_device
@pytest.mark.parametrize(
    ("name", "make"),
    [("conv", tw.Conv), ("conv_transpose", tw.ConvTranspose), ("matmul", tw.Matmul)],
)
def test_a_layer_keeps_its_own_weights(name, make, device):
    call = CALLS[name]
    x, w = (A, B) if name == "matmul" else call.draw()
    bias = draw(call.expect([x, w]).shape[1:2])
    y, given = call.expect([x, w, bias]), [on(device, w.copy()), on(device, bias.copy())]
    layer = make(*given, **call.keywords, epilogue=lambda y, skip: tw.relu(y + skip))
    for array in given:
        array *= 0
    skip = draw(y.shape)
    for _ in range(2):
        got = layer(on(device, x), (on(device, skip),))
        assert_close(to_numpy(got), np.maximum(y + skip, 0))


class LoggingTarget(CpuTarget):
    """Notes the arrays of each program that is run."""

    def __init__(self):
        super().__init__()
        self.runs = []

    def load(self, program, extents=()):
        executable = super().load(program, extents)

        def run(*arguments):
            self.runs.append({pointer.name for k in program.kernels for pointer in k.pointers})
            executable(*arguments)

        return run


def test_weights_are_prepared_once_for_all_input_shapes():
    b, target = draw((19, 21), "int4"), LoggingTarget()
    layer = tw.Matmul(tw.Quantized(b, 0.5, 3), target=target)
    for a in (A, A, A[:3], A):
        assert_close(layer(a), reference.matmul(a, b.astype(float) - 3) / 2)
    assert sum("b_ptr" in run for run in target.runs) == 1
    assert sum("a_ptr" in run for run in target.runs) == 4


def test_narrow_weights_are_read_as_the_layer_keeps_them():
    b, target = draw((19, 21), "int8"), LoggingTarget()
    layer = tw.Matmul(tw.Quantized(b, 0.5, 3), target=target)
    for a in (A, A[:3]):
        assert_close(layer(a), reference.matmul(a, b - 3.0) / 2)
    assert target.runs == [{"a_ptr", "b_ptr", "out_ptr"}] * 2


def test_layers_share_kernels_but_not_weights():
    first, second = (tw.Matmul(tw.Quantized(np.full((19, 4), n, np.int8), None, 1)) for n in (2, 3))
    once = first(A)
    compiled = tw.cache_info().compiled
    assert (second(A) == 2 * once).all()
    assert tw.cache_info().compiled == compiled


def test_a_copied_layer_outlives_the_original():
    layer = tw.Matmul(B, epilogue=tw.relu)
    want = layer(A)
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    del layer
    assert all((other(A) == want).all() for other in copies)


def test_a_repeated_call_is_a_hit_wherever_its_arrays_lie():
    x, w = draw((1, 2, 13)), draw((3, 2, 2))
    before = tw.cache_info()
    want = tw.conv(x, w, stride=3)
    first = tw.cache_info()
    assert first.compiled > before.compiled
    for stride in (3, [3], np.int64(3)):
        assert (tw.conv(laid_out(x, "offset"), w.copy(), stride=stride) == want).all()
    assert tw.cache_info() == (first.compiled, first.loaded, first.hits + 3)


def test_a_repeated_call_is_not_checked_again(monkeypatch):
    torch = pytest.importorskip("torch")
    x, w, y = torch.zeros(1, 2, 5), torch.ones(3, 2, 2), torch.ones(1, 3, 4)
    calls = [
        lambda: tw.conv_backward_data(y, w, x.shape, padding=[[0, 0]]),
        lambda: tw.conv_backward_data(y, w, x.shape, out=x),
    ]
    wanted = [call().clone() for call in calls]
    monkeypatch.delattr(dispatch.Dispatcher, "_call_slowly")
    assert all(call().equal(want) for call, want in zip(calls, wanted, strict=True))


def test_the_table_of_signatures_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_LAYER_SIGNATURES", 3)
    layer = tw.Matmul(B)
    for batch in range(8):
        assert layer(np.zeros((batch, 0, 19), np.float32)).shape == (batch, 0, 21)
    assert len(layer._dispatcher.table) == 3


def test_first_calls_from_several_threads():
    layer, inputs = tw.Matmul(B), [draw((rows, 19), seed=n) for n in range(4) for rows in (6, 7)]
    with ThreadPoolExecutor(4) as pool:
        for a, got in zip(inputs, pool.map(layer, inputs), strict=True):
            assert_close(got, reference.matmul(a, B))


def test_a_new_thread_count_is_planned_for():
    threads, layer = tw.get_num_threads(), tw.Matmul(B)
    layer(A)
    compiled = tw.cache_info().compiled
    try:
        tw.set_num_threads(threads + 1)
        assert tw.get_num_threads() == threads + 1
        assert_close(layer(A), reference.matmul(A, B))
    finally:
        tw.set_num_threads(threads)
    assert tw.cache_info().compiled > compiled


@every_operation
def test_explain_compiles_nothing(call):
    before = tw.cache_info()
    arrays = [Placeholder(shape, "float32") for shape in call.shapes]
    explanation = tw.explain(getattr(tw, call.name), *arrays, *call.extra, **call.keywords)
    assert explanation.schedule in str(explanation)
    assert len(str(explanation).splitlines()) < 50
    assert tw.cache_info() == before


@pytest.mark.parametrize("target", TARGET_NAMES)
def test_explain_needs_no_device(target):
    layer = tw.Conv(Placeholder((64, 64, 3, 3), "float16"), padding=1, epilogue=tw.relu)
    x = Placeholder((1, 64, 8, 8), "float16", (4096, 1, 512, 64))
    explanation = tw.explain(layer, x, target=target)
    assert "0 <= iw < 8" in str(explanation)
    assert "== input" in explanation.passes
    marker = {"cpu": "define", "cuda": "__global__"}.get(target.partition("-")[0], "kernel")
    assert marker in explanation.source


def test_describe_names_the_version_and_the_threads():
    rows = dict(describe())
    assert rows["tilewright"] == tw.__version__
    assert rows["cpu threads"] == str(tw.get_num_threads())
