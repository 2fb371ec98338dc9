"""The language's kernels on an NVIDIA GPU."""

import numpy as np
import pytest

import tilewright as tw
from examples.convolution import convolution
from examples.matmul import matmul
from tests.lang.kernels import CASES
from tests.lang.support import BF16, assert_close, convolved, normal, wide
from tilewright import lang

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


def on_gpu(array):
    if not isinstance(array, np.ndarray):
        return array
    dtype = getattr(torch, array.dtype.name)
    return torch.from_numpy(array.astype(np.float64, order="K")).to("cuda", dtype)


@pytest.mark.parametrize("target", ["cuda", "cuda-sm80"])
@pytest.mark.parametrize("make", CASES.values(), ids=CASES)
def test_a_kernel_is_right(make, target):
    kernel, arguments, wanted = make()
    arguments = list(map(on_gpu, arguments))
    kernel(*arguments, target=target)
    for position, want in wanted.items():
        assert_close(arguments[position].double().cpu().numpy(), want)


def test_dynamic_axes_share_one_kernel():
    general = lang.kernel(dynamic={"x": (0, 1, 2), "y": (0, 1, 2)})(convolution.__wrapped__)
    w, counts = normal(3, 3, 64, 32, dtype=BF16), set()
    for shape in [(2, 15, 16), (5, 37, 23)]:
        x, y = normal(*shape, 64, dtype=BF16), torch.empty(*shape, 32, device="cuda")
        general(on_gpu(x), on_gpu(w), y, padding=1)
        assert_close(y.cpu().numpy(), convolved(*wide(x, w), 1, 1))
        counts.add(tw.cache_info().compiled)
    assert len(counts) == 1


def test_a_tuned_kernel_runs_under_torch_compile():
    a, b = (torch.randn(512, 512, device="cuda", dtype=torch.bfloat16) for _ in range(2))

    def model(a, b):
        c = torch.empty(512, 512, device="cuda")
        matmul(a, b, c)
        return c

    assert tw.tune(matmul, a, b, model(a, b), candidates=3).candidates == 3
    got = torch.compile(model, backend="aot_eager", fullgraph=True)(a, b)
    assert_close(got.cpu().numpy(), (a.double() @ b.double()).cpu().numpy())
