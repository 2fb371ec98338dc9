"""`tw.grouped_matmul`."""

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.lang.support import BF16, TARGETS, aligned, assert_close, normal, unwritten, wide
from tilewright.api import grouped


def expected(a, b, ends):
    a, b = wide(a, b)
    result = np.zeros((len(a), b.shape[2]))
    for matrix, start, end in zip(b, [0, *ends], ends, strict=False):
        result[start:end] = a[start:end] @ matrix
    return result


@pytest.mark.parametrize("target", TARGETS)
def test_groups_may_be_empty_or_long_and_later_rows_get_zeros(target):
    a, b, gain = normal(150, 40, dtype=BF16), normal(5, 24, 40, dtype=BF16), normal(150, 1)
    ends, out = aligned([0, 3, 3, 140, 147], np.int32), unwritten(150, 24, dtype=BF16)
    b[2], a[148] = np.nan, np.nan  # neither is in any product
    keywords = {"epilogue": lambda y, by: y * by + 1, "operands": (gain,), "out": out}
    tw.grouped_matmul(a, b.swapaxes(1, 2), ends, target=TARGETS[target], **keywords)
    assert_close(out, expected(a, b.swapaxes(1, 2), ends) * gain + 1, 5e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_new_ends_and_later_numbers_of_rows_compile_nothing(dtype):
    b, rng = normal(7, 300, 21, dtype=dtype), np.random.default_rng(0)
    for turn, rows in enumerate([9, 30, 50, 50, 2, 77, 400]):
        a, before = normal(rows, 300, dtype=dtype), tw.cache_info()
        ends = np.sort(rng.integers(0, rows + 1, 7))
        assert_close(tw.grouped_matmul(a, b, ends), expected(a, b, ends))
        assert turn < 3 or tw.cache_info().compiled == before.compiled


@pytest.mark.parametrize(("rows", "groups", "terms"), [(0, 2, 4), (3, 0, 4), (3, 2, 0)])
def test_empty_arrays(rows, groups, terms):
    ends = np.full(groups, rows)
    y = tw.grouped_matmul(normal(rows, terms), normal(groups, terms, 5), ends)
    assert y.shape == (rows, 5)
    assert not y.any()


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ([4, 2, 6], r"ends\[1\] is 2"),
        ([-1, 2, 6], r"ends\[0\] is -1"),
        ([2, 4, 7], r"6 rows .* ends\[2\] is 7"),
        ([2, 6], r"\(G,\)"),
        ([2.0, 4.0, 6.0], "must hold integers"),
    ],
)
def test_wrong_ends_are_named_and_nothing_is_written(ends, message):
    out = unwritten(6, 5)
    with pytest.raises(tw.TilewrightError, match=message):
        tw.grouped_matmul(normal(6, 4), normal(3, 4, 5), np.array(ends), out=out)
    assert np.isnan(out).all()


def test_a_gpus_kernel_touches_nothing_outside_its_arrays_for_wrong_ends(monkeypatch):
    monkeypatch.setattr(grouped, "_check_ends", lambda *_: None)
    a, b = normal(20, 16, dtype=BF16), normal(4, 16, 8, dtype=BF16)
    y = tw.grouped_matmul(a, b, aligned([-5, 9, 3, 2**40], np.int64), target="interpreter")
    assert_close(y, expected(a, b, [0, 9, 9, 20]), 5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda", "cuda-sm80"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_on_a_gpu(dtype, target):
    b = torch.randn(32, 200, 328, device="cuda").to(dtype).mT
    for rows in (5, 700, 3000, 90):
        a = torch.randn(rows, 328, device="cuda").to(dtype)
        ends = (torch.rand(32, device="cuda") ** 3 * rows).int().sort().values
        got = tw.grouped_matmul(a, b, ends, target=target)
        arrays = (x.double().cpu().numpy() for x in (got, a, b))
        assert_close(
            next(arrays), expected(*arrays, ends.tolist()), 5e-3 if dtype.itemsize == 2 else 1e-5
        )
