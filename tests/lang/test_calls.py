"""Calling a kernel: the caches, pins, dynamic sizes, the tuner, arguments, and `torch.compile`."""

import numpy as np
import pytest

import tilewright as tw
from examples.convolution import convolution
from examples.matmul import matmul
from tests.lang.kernels import axpy, softmax
from tests.lang.support import BF16, TARGETS, assert_close, convolved, normal, unwritten, wide
from tilewright import lang
from tilewright.runtime import compiling


def scaling(factor):
    @lang.kernel
    def scale(x, y):
        (i,) = lang.dims(i=x.shape[0])
        for tile in lang.tiles(i):
            lang.store(y[i][tile], factor * lang.load(x[i][tile]))

    return scale


def test_the_names_that_are_promised():
    assert " ".join(lang.__all__) == (
        "Accumulator Array Index Kernel Tile View dims kernel "
        "load multiply pipeline reduce store tiles"
    )


def test_a_new_float_compiles_nothing_and_is_used():
    x, y = normal(9), np.zeros((2, 9), np.float32)
    axpy(x, 1.0, y)
    before = tw.cache_info()
    axpy(x, alpha=2.5, y=y)
    assert tw.cache_info().compiled == before.compiled
    assert_close(y, np.stack([3.5 * x] * 2))


def test_the_disk_cache_goes_by_what_the_function_does(monkeypatch):
    x, y = normal(20), unwritten(20)
    scaling(2.0)(x, y)
    monkeypatch.setattr(compiling, "_BUILDS", {})
    before = tw.cache_info()
    scaling(2.0)(x, y)
    assert tw.cache_info()[:2] == (before.compiled, before.loaded + 1)
    scaling(3.0)(x, y)
    assert_close(y, 3 * x)


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_dynamic_axes_share_one_kernel(target):
    dynamic = {"x": (0, 1, 2), "y": (0, 1, 2)}
    general, w = (
        lang.kernel(dynamic=dynamic)(convolution.__wrapped__),
        normal(3, 3, 16, 8, dtype=BF16),
    )
    counts = set()
    for n, h, width in [(2, 5, 6), (1, 7, 3), (3, 4, 9), (0, 4, 9)]:
        x, y = normal(n, h, width, 16, dtype=BF16), unwritten(n, h, width, 8)
        general(x, w, y, padding=1, target=target)
        if n:
            assert_close(y, convolved(*wide(x, w), 1, 1))
        counts.add(tw.cache_info().compiled)
    assert len(counts) == 1


@pytest.mark.parametrize("target", ["sm80", "sm90"])
def test_a_warpgroup_that_starts_past_a_dynamic_size_stores_nothing(target):
    general = lang.kernel(dynamic={"b": (1,), "c": (1,)})(matmul.__wrapped__)
    for n in (64, 8, 24):
        a, b, c = normal(16, 32, dtype=BF16), normal(32, n, dtype=BF16), unwritten(16, n)
        general(a, b, c, target=TARGETS[target])
        assert_close(c, np.matmul(*wide(a, b)))


def test_dynamic_sizes_are_still_checked():
    general = lang.kernel(dynamic={"a": (0,), "c": (0,)})(matmul.__wrapped__)
    general(normal(5, 4), normal(4, 8), unwritten(5, 8))
    with pytest.raises(tw.KernelError, match="axis 0 of a has 5 elements, but m counts 6"):
        general(normal(5, 4), normal(4, 8), unwritten(6, 8))


def test_pins_are_followed():
    @lang.kernel
    def pinned(a, b, c):
        m, n, k = lang.dims(m=a.shape[0], n=b.shape[1], k=a.shape[1])
        for tile in lang.tiles(m, n, m=128, n=48, warps=4):
            sums = lang.Accumulator(tile)
            for parts in lang.pipeline(a[m, k][tile], b[k, n][tile], k=32, stages=3):
                lang.multiply(sums, *parts)
            lang.store(c[m, n][tile], sums)

    a, b, c = normal(130, 112, dtype=BF16), normal(112, 56, dtype=BF16), unwritten(130, 56)
    plan = str(tw.explain(pinned, a, b, c, target="cuda-sm90"))
    assert "multiply m128 n48 k32: wgmma.m64n48k16.bf16 by warpgroups m1 n1" in plan
    assert "4 tiles, 3 stages" in plan
    pinned(a, b, c, target="interpreter")
    assert_close(c, np.matmul(*wide(a, b)))


def test_tuning_writes_no_argument_and_is_then_followed():
    a, b, c = normal(24, 32), normal(32, 40), unwritten(24, 40)
    found = tw.tune(matmul, a, b, c, candidates=3)
    assert found.candidates == 3
    assert np.isnan(c).all()
    assert f"tuning prefers {found.schedules[0]}" in str(tw.explain(matmul, a, b, c))
    matmul(a, b, c)
    assert_close(c, np.matmul(*wide(a, b)))
    x, y, top = normal(3, 70), unwritten(3, 70), unwritten(3)
    assert tw.tune(softmax, x, y, top, candidates=2).candidates == 2
    assert np.isnan(y).all()


def test_a_blocked_tensor_is_indexed_by_its_logical_axes():
    a, b, c = normal(5, 12), normal(12, 20), unwritten(5, 20)
    matmul(a, tw.reorder(b, "Ba8b"), c)
    assert_close(c, np.matmul(*wide(a, b)))


def test_names_that_c_lacks_are_no_trouble():
    @lang.kernel
    def größe(δ, out):
        (i,) = lang.dims(i=4)
        for tile in lang.tiles(i):
            lang.store(out[i][tile], lang.load(δ[i][tile]))

    x, y = normal(4), unwritten(4)
    größe(x, y)
    assert_close(y, x)
    assert tw.explain(größe, x, y, target="cuda-sm90").source.isascii()


def read_only():
    array = unwritten(4, 4)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ((), "missing a required argument: 'c'"),
        (({},), "c must be a NumPy"),
        ((read_only(),), "read-only"),
        ((np.lib.stride_tricks.as_strided(unwritten(4), (4, 4), (0, 4)),), "overlap"),
        ((lang.Array((4, 4)),), "only tw.explain"),
    ],
)
def test_a_wrong_argument_is_named(last, cause):
    with pytest.raises(tw.TilewrightError, match=cause):
        matmul(normal(4, 4), normal(4, 4), *last)


def test_a_wrong_declaration_is_refused_at_once():
    with pytest.raises(tw.ArgumentError, match="no parameter 'z'"):
        lang.kernel(writes=("z",))(matmul.__wrapped__)


def test_torch_compile_calls_it_in_one_graph():
    torch = pytest.importorskip("torch")

    def model(a, b, alpha):
        c = a.new_empty(a.shape[0], b.shape[1])
        matmul(a + 1, b, c)
        axpy(b[0], alpha=alpha, y=c)
        return c * 2

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for rows, alpha in ((5, 0.5), (7, 0.25)):
        a, b = torch.randn(rows, 6), torch.randn(6, 9)
        torch.testing.assert_close(compiled(a, b, alpha), 2 * ((a + 1) @ b + alpha * b[0]))


def test_views_work_alone_and_draw_themselves():
    (i, p), r = lang.dims(m=(2, 3), r=3)
    windows = lang.Array((2, 5), layout="ba").padded()[i, 2 * p + r - 1]
    assert windows.sizes == {"m": 6, "r": 3}
    assert [windows.offset(m=3, r=r) for r in range(3)] == [None, 1, 3]
    assert windows._repr_html_().count("url(#masked") == 4
    picture = lang.Array((2, 6), layout="Ba4b")._repr_html_()
    offsets = [int(text.split("<")[0].split(">")[1]) for text in picture.split("<text")[1:]]
    assert offsets == [0, 1, 2, 3, 8, 9, 4, 5, 6, 7, 12, 13]
