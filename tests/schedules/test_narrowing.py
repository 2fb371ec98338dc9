"""On NVIDIA GPUs, results are rounded to 16 bits in pairs, and their clamps follow the rounding."""

import math

import pytest

import tilewright as tw
from tilewright.runtime.arrays import Placeholder

EPILOGUES = {
    "relu": (tw.relu, (0, None)),
    "relu6": (lambda y: tw.minimum(tw.relu(y), 6), (0, 6)),
    "uneven": (lambda y: tw.maximum(tw.minimum(y, 1e5), -0.3), (-0.3, 1e5)),
}


def body_of(epilogue):
    a, b = (Placeholder((256, 256), "bfloat16", (256, 1)) for _ in "ab")
    bias = Placeholder((256,), "bfloat16", (1,))
    source = tw.explain(tw.matmul, a, b, bias=bias, epilogue=epilogue, target="cuda-sm90").source
    return source.partition("__global__")[2]


@pytest.mark.parametrize("epilogue", [tw.gelu, tw.silu, tw.relu])
def test_no_result_is_rounded_alone(epilogue):
    body = body_of(epilogue)
    assert "to_bf16x2(" in body
    assert "to_bf16(" not in body


def test_a_bias_is_loaded_before_the_multiplies():
    body = body_of(None)
    assert 0 < body.rindex("ld.global") < body.index("wgmma.mma_async")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", EPILOGUES)
def test_clamping_a_pair_gives_the_bits_of_clamping_first(name, dtype):
    torch = pytest.importorskip("torch")
    (epilogue, limits), dtype = EPILOGUES[name], getattr(torch, dtype)
    special = torch.tensor([math.nan, math.inf, -math.inf, 0, 6, 6.01, -0.3001, 7e4, 1e-7, -1e-7])
    y = torch.cat([special, torch.linspace(-8, 8, 246)]).cuda()
    zeros = torch.zeros(256, 256, dtype=dtype, device="cuda")
    found = tw.matmul(zeros, zeros, bias=y, epilogue=epilogue)
    expected = y.clamp(*limits).to(dtype).expand(256, 256)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
