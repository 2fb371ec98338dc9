"""Exports of models that read their data on the host, against ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from tests.export.models import BAD_SIZE, OK, TOO_SMALL, Built, aligned
from tests.onnx.support import assert_close, normal, reference, saved


def built(path, *arrays):
    tw.explain(tw.load(path), *arrays).export(path.with_name("net"))
    return Built(path.with_name("net"))


def copies(*arrays):
    return [aligned(x.tobytes()) for x in arrays]


def test_a_length_that_follows_from_durations(tmp_path):
    graph = """net (float[n, 4] x, int64[n] durations) => (float[frames, 4] y) {
        e = Tanh(x)  mean = ReduceMean(e, first)
        total = ReduceSum<keepdims = 0>(durations)
        steps = Range(zero, total, one)  real = Cast<to = 1>(steps)  column = Unsqueeze(real, last)
        y = Mul(column, mean)
    }"""
    path = saved(tmp_path, graph, {"zero": 0, "one": 1, "first": [0], "last": [1]})
    export, frames = built(path, normal(3, 4), np.array([2, 1, 4])), np.zeros(1, np.int64)
    given = normal(5, 4), np.array([3, 1, 4, 1, 5])
    assert (export(*copies(*given), sizes=(5, 13), found=[frames])[0], frames[0]) == (TOO_SMALL, 14)
    status, (y,) = export(*copies(*given), sizes=(5, 50), found=[frames])
    assert status == OK
    assert_close(y.view(np.float32).reshape(50, 4)[: frames[0]], reference(path)(*given))


def test_the_places_of_elements_that_are_not_zero(tmp_path):
    path = saved(tmp_path, "net (float[n, 5] x) => (int64[2, count] y) { y = NonZero(x) }")
    export, count = built(path, normal(3, 5).clip(0)), np.zeros(1, np.int64)
    x = normal(7, 5).clip(0)
    x[0, 0], x[6, 4] = np.nan, 0
    assert export(*copies(x), sizes=(7, 3), found=[count])[0] == TOO_SMALL
    status, (y,) = export(*copies(x), sizes=(7, 35), found=[count])
    assert status == OK
    assert y.view(np.int64)[: 2 * count[0]].tolist() == np.ravel(np.nonzero(x)).tolist()
    assert export(*copies(np.zeros_like(x)), sizes=(7, 35), found=[count])[0] == BAD_SIZE


def test_an_input_that_the_importer_read_must_keep_its_value(tmp_path):
    graph = """net (float[3, 3] x, int64[1] axes) => (float[3] y) {
        y = ReduceSum<keepdims = 0>(x, axes)
    }"""
    path, x = saved(tmp_path, graph), normal(3, 3)
    export = built(path, x, np.array([0]))
    status, (y,) = export(*copies(x, np.array([0])))
    assert status == OK
    assert_close(y.view(np.float32), reference(path)(x, np.array([0])))
    assert export(*copies(x, np.array([1])))[0] == BAD_SIZE


def test_a_branch_on_an_input_is_refused(tmp_path):
    graph = """net (float[4] x, bool test) => (float[4] y) {
        y = If(test) <
            then_branch = yes () => (float[4] a) { a = Neg(x) },
            else_branch = no () => (float[4] b) { b = Abs(x) }
        >
    }"""
    with pytest.raises(tw.ArgumentError, match="cannot be exported: its If node"):
        built(saved(tmp_path, graph), normal(4), np.array(True))


def test_an_operator_that_only_the_host_has_is_refused(tmp_path):
    graph = "net (float[4] x) => (float[2] y, int64[2] at) { [best] y, at = TopK(x, k) }"
    with pytest.raises(tw.ArgumentError, match=r"(?s)cannot be exported.*TopK in best"):
        built(saved(tmp_path, graph, {"k": [2]}), normal(4))


def test_the_caller_gives_the_seed(tmp_path):
    path = saved(tmp_path, "net (float[500] x) => (float[500] y) { y = RandomUniformLike(x) }")
    export = built(path, x := normal(500))
    first, again, other = (
        export(*copies(x, np.int32(seed)))[1][0].view(np.float32)
        for seed in ([1, 2], [1, 2], [3, 4])
    )
    assert (first == again).all()
    assert (first != other).mean() > 0.99
    assert abs(other.mean() - 0.5) < 0.05
