"""Each tutorial's one source is right on every machine, by that machine's best instructions."""

import inspect

import numpy as np
import pytest

import tilewright as tw
from examples import attention, convolution, matmul, mlp, pooled_convolution
from tests.lang.support import (
    BF16,
    TARGETS,
    assert_close,
    convolved,
    normal,
    pooled,
    unwritten,
    wide,
)
from tilewright import lang

on_every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def test_the_matmul_is_short_and_uses_only_public_names():
    assert len(inspect.getsourcelines(matmul)[0]) <= 40
    for example in (matmul, convolution, pooled_convolution, mlp, attention):
        assert "from tilewright." not in inspect.getsource(example)


@pytest.mark.parametrize("example", [matmul, convolution, pooled_convolution, mlp, attention])
def test_it_runs_as_a_script(example, capsys):
    example.main()
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5


@on_every_target
def test_matmul(target):
    a, b, c = normal(70, 200, dtype=BF16), normal(200, 40, dtype=BF16), unwritten(70, 40)
    matmul.matmul(a, b, c, target=target)
    assert_close(c, np.matmul(*wide(a, b)))


@on_every_target
def test_convolution(target):
    x, w, y = (
        normal(2, 7, 9, 32, dtype=BF16),
        normal(3, 2, 32, 24, dtype=BF16),
        unwritten(2, 4, 5, 24),
    )
    convolution.convolution(x, w, y, stride=2, padding=1, target=target)
    assert_close(y, convolved(*wide(x, w), 2, 1))


@on_every_target
def test_pooled_convolution(target):
    x, w, bias = normal(2, 9, 6, 104, dtype=BF16), normal(104, 24, dtype=BF16), normal(24)
    y = unwritten(2, 4, 3, 24)
    pooled_convolution.pooled_convolution(x, w, bias, y, target=target)
    (rounded,) = wide(pooled(*wide(x)).astype(BF16))
    assert_close(y, np.maximum(rounded @ wide(w)[0] + bias, 0))


@pytest.mark.parametrize(
    ("target", "wanted"),
    [
        ("cuda-sm90", ["wgmma.m64n256k16", "load a m128 k64: 1 x TMA tile", "store c m64"]),
        ("cuda-sm80", ["mma.m16n8k16", "asynchronous copies"]),
        ("xe-pvc", ["dpas", "x 2d"]),
    ],
)
def test_a_large_matmul_gets_the_best_instructions(target, wanted):
    square = lang.Array((4096, 4096), "bfloat16")
    plan = tw.explain(matmul.matmul, square, square, square, target=target)
    assert [text for text in wanted if text not in str(plan)] == []


@pytest.mark.parametrize("target", ["cpu-avx2", "cpu-avx512"])
def test_a_users_convolution_sums_the_products_that_it_names(target):
    x, w = lang.Array((4, 28, 28, 64), "float32"), lang.Array((3, 3, 64, 64), "float32")
    plan = tw.explain(convolution.convolution, x, w, x, padding=1, target=target)
    assert "winograd" not in plan.schedule


def test_the_convolution_gathers_its_windows_by_tma_and_does_not_spill():
    pytest.importorskip("cuda.bindings")
    x, w = lang.Array((32, 28, 28, 128), "bfloat16"), lang.Array((3, 3, 128, 128), "bfloat16")
    plan = tw.explain(convolution.convolution, x, w, x, padding=1, target="cuda-sm90")
    assert "TMA im2col" in str(plan)
    assert "cp.async.bulk.tensor.4d" in plan.assembly
    (launch,) = plan.resources
    assert (launch.spilled_bytes, launch.registers > 32) == (0, True)
