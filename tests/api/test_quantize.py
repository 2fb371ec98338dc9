"""`tw.quantize`, and the kernels that read 4-bit and 8-bit weights as they are."""

import copy
import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
from tests.lang.support import BF16, aligned, normal
from tests.schedules.forcing import TABLES, machine_taking, target_for
from tilewright.targets.cpu.table import AMX

FLOAT8 = ml_dtypes.float8_e4m3fn


def plain(x):
    return x.float().cpu().numpy() if isinstance(x, torch.Tensor) else np.asarray(x)


def dequantised(q):
    """In float64, by the documented meaning."""
    codes = plain(q.values)
    if q.packed_axis:
        whole = np.moveaxis(codes.astype(np.int64), q.packed_axis, 0)
        pairs = np.stack([whole & 15, whole >> 4 & 15], 1).reshape(-1, whole.shape[1])
        codes = np.moveaxis((pairs ^ 8) - 8 if codes.dtype == np.int8 else pairs, 0, q.packed_axis)

    def spread(x):
        x = np.atleast_2d(plain(x)).astype(np.float64)
        return x.repeat(q.group_size or 1, 0)[: len(codes)] if len(x) > 1 else x

    return (codes.astype(np.float64) - spread(q.zero_point)) * spread(q.scale)


def assert_product(got, x, q):
    x, w = plain(x).astype(np.float64), dequantised(q)
    bound = (2e-6 if got.dtype.itemsize == 4 else 6e-3) * (abs(x) @ abs(w))
    assert (abs(plain(got).astype(np.float64) - x @ w) <= bound).all()


@pytest.mark.parametrize(
    ("dtype", "group_size", "terms"),
    [
        ("int8", None, 70),
        ("float8", None, 70),
        ("int4", None, 300),
        ("int4", 32, 71),
        ("int8", 16, 40),
    ],
)
def test_each_weight_gets_its_nearest_code(dtype, group_size, terms):
    w = normal(9, terms).T * np.float32(10.0) ** np.arange(-4, 5, dtype=np.float32)
    w[:, 2], w[:, 3] = 0, abs(w[:, 3])
    q = tw.quantize(w, dtype, group_size=group_size)
    size = group_size or (128 if dtype == "int4" else terms)
    assert q.scale.shape == (-(-terms // size), 9)
    assert q.values.dtype == {"int8": np.int8, "int4": np.uint8, "float8": FLOAT8}[dtype]
    assert len(q.values) == (terms // 2 if (dtype, terms % 2) == ("int4", 0) else terms)
    for start in range(0, terms, size):
        part, error = (x[start : start + size] for x in (w, abs(dequantised(q) - w)))
        span = np.maximum(part.max(0), 0) - np.minimum(part.min(0), 0)
        half_steps = {"int8": abs(part).max(0) / 254, "int4": span / 30}
        bound = half_steps.get(dtype, np.maximum(abs(part) / 16, abs(part).max(0) / 448 / 2**10))
        assert (error <= bound * 1.0001).all()
    assert_product(tw.Matmul(q)(x := normal(2, terms)), x, q)


@pytest.mark.parametrize("dtype", ["int8", "int4", "float8"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_stay_on_their_device_and_a_nan_is_not_hidden(dtype, device):
    w = torch.randn(64, 24, device=device).bfloat16()
    w[5, 7] = torch.nan
    q = tw.quantize(w, dtype)
    assert {x.device for x in (q.values, q.scale)} == {w.device}
    y = tw.Matmul(q)(torch.ones(1, 64, device=device).bfloat16())
    assert y.isnan().nonzero().tolist() == [[0, 7]]


@pytest.mark.parametrize(
    ("w", "arguments", "message"),
    [
        (normal(4, 4), {"dtype": "int3"}, "dtype must be"),
        (normal(4, 4), {"dtype": "int4", "group_size": 0}, "group_size"),
        (normal(4), {"dtype": "int8"}, r"shape \(K, N\)"),
        (normal(0, 4), {"dtype": "int8"}, "not be empty"),
        (np.ones((4, 4), np.int8), {"dtype": "int8"}, "must hold floats"),
    ],
)
def test_wrong_arguments_are_named(w, arguments, message):
    with pytest.raises(tw.TilewrightError, match=message):
        tw.quantize(w, **arguments)


def drawn(kind, terms, columns):
    rng, groups = np.random.default_rng(terms), -(-terms // 32)

    def integers(dtype, *shape):
        return aligned(rng.integers(0, 256, shape).astype(np.uint8).view(dtype), dtype)

    scale = aligned(rng.random((groups, columns)) + 0.5)
    return {
        "unsigned": lambda: tw.Quantized(
            integers(np.uint8, columns, terms // 2).T,
            scale,
            integers(np.uint8, groups, columns) & 15,
            32,
            -2,
        ),
        "signed": lambda: tw.Quantized(
            integers(np.int8, terms, columns // 2), scale.astype(BF16), 0, 32, -1
        ),
        "shifted": lambda: tw.Quantized(
            integers(np.uint8, terms // 2, columns), 0.25, scale, 32, -2
        ),
        "bytes": lambda: tw.Quantized(integers(np.int8, terms, columns), scale[0], -3),
        "float8": lambda: tw.Quantized(normal(terms, columns).astype(FLOAT8), scale[:, :1], 0, 32),
    }[kind]()


KINDS = ["unsigned", "signed", "shifted", "bytes", "float8"]


@pytest.mark.one_in(3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("machine", "word", "rows", "dtype"),
    [
        ("cpu", "narrow", 1, np.float32),
        ("cpu", "narrow", 11, BF16),
        ("cpu", "unpacking", 20, np.float32),
        ("cpu-amx", "unpacking", 20, BF16),
        ("sm90", "narrow", 3, BF16),
        ("sm80", "narrow", 20, BF16),
    ],
)
def test_each_kernel_reads_each_kind_of_codes(machine, word, rows, dtype, kind):
    q, x = drawn(kind, 138, 42), normal(rows, 138, dtype=dtype)
    target = machine_taking(target_for(machine, {**TABLES, "cpu-amx": AMX}.get(machine)), word)
    assert_product(tw.matmul(x, q, target=target), x, q)


@pytest.mark.parametrize("rows", [1, 48])
def test_every_float8_code_has_its_value_in_each_byte_of_a_word(rows):
    codes = np.zeros((4, 4, 256), np.uint8)
    codes[range(4), range(4)] = range(256)
    w, x = codes.reshape(4, -1).view(FLOAT8), np.full((rows, 4), 3, np.float32)
    with np.errstate(invalid="ignore"):
        exact = x @ w.astype(np.float64)
    np.testing.assert_array_equal(tw.Matmul(tw.Quantized(w, 0.5, group_size=4))(x), exact / 2)


def test_a_weight_of_zero_takes_nothing_from_a_large_activation():
    codes, x = np.full((64, 16), 0x99, np.uint8), normal(1, 128)
    codes[1:], x[0, :2] = 0xA3, 1e30
    q = tw.Quantized(codes, np.ones((1, 16), np.float32), 9, 128, -2)
    assert_product(tw.Matmul(q)(x), x, q)


@pytest.mark.parametrize("dtype", ["int4", "int8"])
def test_a_layer_holds_its_codes_once_for_any_rows(dtype):
    q = tw.quantize(normal(1024, 1024), dtype)
    inputs = [normal(rows, 1024) for rows in (1, 64, 3, 200)]
    compiled = tw.Matmul(q)
    for x in inputs:
        assert_product(compiled(x), x, q)
    tracemalloc.start()
    layer = copy.deepcopy(compiled)
    for x in inputs:
        assert (layer(x) == compiled(x)).all()
    gc.collect()
    arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    held = sum(x.size for x in tracemalloc.take_snapshot().filter_traces([arrays]).traces)
    tracemalloc.stop()
    assert q.values.nbytes <= held <= 1.15 * (q.values.nbytes + q.scale.nbytes)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("target", ["cuda", "cuda-sm80"])
def test_on_a_gpu_for_any_rows(target, kind):
    def moved(x):
        if not isinstance(x, np.ndarray):
            return x
        raw = torch.tensor(x.view(f"int{8 * x.itemsize}"), device="cuda")
        return raw.view(getattr(torch, x.dtype.name))

    q = drawn(kind, 1000, 330)
    layer = tw.Matmul(tw.Quantized(*map(moved, vars(q).values())), target=target)
    for rows in (1, 40, 7, 300):
        x = normal(rows, 1000, dtype=BF16)
        assert_product(layer(moved(x)), x, q)


@pytest.mark.parametrize(
    ("target", "rows", "terms", "columns", "group_size"),
    [
        ("cuda-sm90", 100, 1024, 1536, 32),
        ("cuda-sm90", 700, 1024, 4096, 16),
        ("cuda-sm80", 128, 64, 64, 16),
    ],
)
def test_the_parameters_of_small_groups_fit_in_staging(target, rows, terms, columns, group_size):
    scale = np.ones((terms // group_size, columns), np.float32)
    q = tw.Quantized(np.empty((columns, terms // 2), np.uint8).T, scale, scale, group_size, -2)
    plan = tw.explain(tw.matmul, np.empty((rows, terms), BF16), q, target=target)
    assert "narrow_" in plan.source
