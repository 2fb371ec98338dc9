"""The limits that the manual states: at each a call works, and past it the refusal is clear."""

import os
from functools import reduce

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw
from tilewright.api import limits
from tilewright.bench.contract import assert_close
from tilewright.problems import batch
from tilewright.runtime.arrays import Placeholder

A = draw((2, 3))


def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)


def repeated(count, step):
    return lambda y: reduce(lambda value, _: step(value), range(count), y)


def assert_refused(message, function, *arguments, **keywords):
    """Before anything is compiled."""
    before = tw.cache_info().compiled
    with pytest.raises(tw.ArgumentError, match=message):
        function(*arguments, **keywords)
    assert tw.cache_info().compiled == before


def test_rank():
    x = draw((2, 1) * 8 + (1,) * 14 + (3, 3))
    assert x.ndim == limits.MAX_RANK
    assert_close(tw.matmul(x, x), x.astype(float) @ x)
    assert_close(tw.reduce(x, (0, 31)), x.sum((0, 31), float))
    assert_refused("a has 33 axes, and at most 32", tw.matmul, x[None], x)
    assert_refused("x has 33 axes, and at most 32", tw.reduce, x[None], 0)


def test_an_empty_blocked_buffer_may_have_any_strides():
    empty = tw.Tensor(np.zeros((2, 0, 3, 16), np.float32), "aBc16b", (2, 0, 3))
    assert tw.reorder(empty, "abc").shape == (2, 0, 3)


def test_a_layout_names_23_axes_and_x_stands_for_more():
    x = draw((2, 3) + (1,) * 20 + (2,))
    assert np.array_equal(tw.reorder(x, "wvutsrqponmlkjihgfedcba"), x)
    assert np.array_equal(tw.reorder(x[None, None, None], "axb"), x[None, None, None])


@pytest.mark.parametrize("target", ["cpu", "cuda-sm90"])
def test_elements(target):
    x = Placeholder((2**20, 2**20), "bfloat16")
    assert tw.explain(tw.matmul, x, x, target=target).schedule != "plain"
    most = r"and at most 2\*\*40 elements"
    assert_refused(f"a has shape .* {most}", tw.matmul, ones(2, 2**56), ones(2**56, 2))
    image, w = ones(1, 1, 4, 4), ones(1, 1, 3, 3)
    assert_refused(f"the result has shape .* {most}", tw.conv, image, w, padding=2**31 - 1)


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_the_longest_epilogue(target):
    longest = repeated(limits.MAX_OPERATIONS // 2, lambda y: y * 0.99 + 0.5)
    got = tw.reorder(A, "ab", epilogue=longest, target=target)
    assert_close(got, longest(A.astype(float)))


def test_the_most_functions_and_operands():
    def epilogue(y, *operands):
        return repeated(limits.MAX_FUNCTIONS, tw.tanh)(y) + sum(operands)

    got = tw.reorder(A, "ab", epilogue=epilogue, operands=(A,) * limits.MAX_OPERANDS)
    assert_close(got, repeated(32, np.tanh)(A.astype(float)) + 64 * A.astype(float))


@pytest.mark.parametrize(
    ("epilogue", "operands", "message"),
    [
        (repeated(257, lambda y: y + 1.0), 0, "257 operations, and at most 256"),
        (repeated(5000, lambda y: y + 1.0), 0, "at most 256"),
        (repeated(33, tw.gelu), 0, "33 functions such as exp and gelu, and at most 32"),
        (lambda *values: sum(values), 65, "65 operands, and at most 64"),
    ],
)
def test_a_larger_epilogue_is_refused(epilogue, operands, message):
    assert_refused(message, tw.reorder, A, "ab", epilogue=epilogue, operands=(A,) * operands)


@pytest.mark.skipif(not hasattr(os, "sysconf"), reason="the system itself refuses")
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_result_larger_than_memory(framework):
    column = pytest.importorskip(framework).ones((2**20, 1), dtype=float)
    with pytest.raises(MemoryError, match=r"needs 8192\.0 GiB for a new result") as caught:
        tw.matmul(column, column.T)
    assert isinstance(caught.value, tw.TilewrightError)


@pytest.mark.skipif(not hasattr(os, "sysconf"), reason="the system itself refuses")
def test_a_workspace_larger_than_memory_leaves_out_untouched():
    out = np.zeros((1024, 1024), np.float32)
    with pytest.raises(MemoryError, match="GiB of workspace, but this machine has"):
        tw.matmul(ones(1024, 2**30), ones(2**30, 1024), out=out, out_dtype="float32")
    assert not out.any()


def test_files_that_each_include_the_next_twice(tmp_path):
    for depth in range(30):
        (tmp_path / f"level{depth}").write_text(f"--batch=level{depth + 1} " * 2)
    (tmp_path / "level30").write_text("--reset")
    assert_refused("included more than 2000 times", batch.read_batch, tmp_path / "level0")


def test_lists_that_multiply(tmp_path, monkeypatch):
    sizes, tags = ",".join(map(str, range(1, 60_000))), ",".join(["any"] * 2000)
    path = tmp_path / "batch"
    path.write_text(f"--mb={sizes} --dt=f32,f16 2x3:3x4")
    assert_refused("batch:1: .* more than 100000 runs", batch.read_batch, path)
    path.write_text(f"--stag={tags} --wtag={tags} --dtag={tags} 2x3:3x4")
    assert len(batch.read_batch(path)) == 1
    monkeypatch.setattr("tilewright.problems.tasks.MAX_TASKS", 2)
    path.write_text("2x3:3x4\n" * 3)
    assert_refused("batch:3: .* more than 2 runs", batch.read_batch, path)
