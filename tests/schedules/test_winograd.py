"""Winograd's transforms mix a tile's inputs, yet each output must keep its own terms' bound."""

from functools import cache

import numpy as np
import pytest

import tilewright as tw
from tests.schedules.forcing import machine_taking, with_processors
from tilewright.bench import reference
from tilewright.schedules.cpu.staged.cost import Model
from tilewright.targets.cpu.table import AVX2
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.interpreter.target import InterpreterTarget

CHANNELS = 24


@cache
def winograd():
    return machine_taking(CpuTarget(), "winograd")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_each_output_is_right(got, name, a, b, *more, **keywords):
    function = getattr(reference, name)
    with np.errstate(invalid="ignore"):
        want = function(a.astype(float), b.astype(float), *more, **keywords)
        terms = function(abs(a).astype(float), abs(b).astype(float), *more, **keywords)
        finite = np.isfinite(want)
        np.testing.assert_array_equal(got[~finite], want[~finite])
        assert (abs(got - want) <= 1e-5 * terms)[finite].all()


def check(name, a, b, *more, **keywords):
    got = getattr(tw, name)(a, b, *more, **keywords, target=winograd())
    assert_each_output_is_right(got, name, a, b, *more, **keywords)


def changed(x, where, value):
    x = x.copy()
    x[where] = value
    return x


def uneven_inputs(x):
    """The edges fall at each place within a tile."""
    for edge in range(5, 9):
        yield changed(x, np.s_[..., edge:], -3e7)
        yield changed(x, np.s_[..., :edge], 0)
        yield changed(x, np.s_[:, 3, ..., :edge], 5e4)
        yield changed(x, np.s_[:, 5, ..., edge], np.nan)
        yield changed(x, (0, 2, *[edge] * (x.ndim - 2)), 1e12)
    yield changed(x, np.s_[..., 0], 1e8)


def uneven_filters(w):
    yield w
    yield np.ones_like(w)
    yield changed(w, np.s_[..., -1], 0)  # causal
    yield changed(w, np.s_[1, ..., 0], 1e-9)  # in one filter only
    yield w * (normal(*w.shape, 1)[..., 0] > 0)  # pruned
    yield changed(w, np.s_[:, 1::2], -w[:, ::2])  # a fill value cancels between channels
    shift = np.zeros_like(w)
    shift[(range(len(w)), range(len(w)), *[0] * (w.ndim - 2))] = 1
    yield shift


@pytest.mark.parametrize(
    ("name", "size", "taps", "keywords"),
    [
        ("conv", (13, 14), (3, 3), {"padding": 1}),
        ("conv", (41,), (7,), {"padding": 3}),
        ("conv", (17, 19), (5, 5), {"stride": 2}),
        ("conv", (15, 17), (3, 3), {"padding": 2, "dilation": 2}),
        ("conv_transpose", (10, 11), (4, 4), {"padding": 1, "stride": 2}),
    ],
)
def test_an_output_has_no_error_from_what_it_does_not_read(name, size, taps, keywords):
    for w in uneven_filters(normal(CHANNELS, CHANNELS, *taps)):
        for x in uneven_inputs(normal(1, CHANNELS, *size)):
            check(name, x, w, **keywords)


def test_channels_may_have_any_scales_that_their_weights_undo():
    scales = (10.0 ** np.linspace(-9, 9, CHANNELS, dtype=np.float32))[:, None, None]
    w = normal(CHANNELS, CHANNELS, 3, 3) / scales
    for x in uneven_inputs(normal(1, CHANNELS, 13, 14)):
        check("conv", x * scales, w, padding=1)


def test_a_layer_redoes_a_tile_from_weights_that_it_has_packed():
    w = normal(16, 300, 3, 3)
    layer = tw.Conv(w, padding=1, target=winograd(), dynamic=(0, 2, 3))
    for size in (9, 14):
        for x in [*uneven_inputs(normal(1, 300, size, size))][::4]:
            assert_each_output_is_right(layer(x), "conv", x, w, padding=1)


@pytest.mark.parametrize("size", [(22, 23), (301,)])
def test_a_weight_gradient_has_no_error_from_outliers_that_a_tap_misses(size):
    x, dy = normal(2, 1, CHANNELS, *size)
    shape = (CHANNELS, CHANNELS, *[3] * len(size))
    for other in (dy, np.maximum(dy, 0), changed(dy, np.s_[..., 6:], 0)):
        for uneven in uneven_inputs(x):
            check("conv_backward_weights", other, uneven, shape, padding=1)
            check("conv_backward_weights", uneven, other, shape, padding=1)


def test_ordinary_tiles_are_not_multiplied_again():
    """Winograd's roundings show in sums of whole numbers, which a direct sum gets exactly."""
    x, w = np.round(50 * normal(1, 64, 30, 30)), np.round(50 * normal(32, 64, 3, 3))
    w[w == 0] = 1

    def direct_share(x):
        got = tw.conv(x, w, padding=1, target=winograd())
        return (got == np.round(got)).all(axis=1).mean()

    assert direct_share(x) == direct_share(np.maximum(x, 0)) == 0
    assert 0 < direct_share(changed(x, (0, 0, 14, 14), 2**30)) < 0.1


@pytest.mark.parametrize(("taps", "is_transformed"), [(3, False), (5, True), (7, False)])
def test_a_stride_that_would_fail_most_tiles_is_multiplied_directly(taps, is_transformed):
    x, w = normal(32, 32, 32, 32), normal(64, 32, taps, taps)
    options = {"stride": 2, "padding": taps // 2, "channels_last": True, "target": "cpu-avx2"}
    assert ("kernel: winograd" in str(tw.explain(tw.conv, x, w, **options))) == is_transformed


def test_a_redo_reads_only_what_was_staged():
    x, w = changed(normal(1, 8, 6, 7), np.s_[..., 4:], 1e9), normal(8, 8, 3, 3)
    machine = machine_taking(InterpreterTarget(with_processors(AVX2, 1)), "winograd")
    assert_each_output_is_right(tw.conv(x, w, padding=1, target=machine), "conv", x, w, padding=1)


@pytest.mark.parametrize("dynamic", [(), (0, 2, 3)])
def test_a_layer_may_keep_its_filters_untransformed(dynamic, monkeypatch):
    def unpacked(model, *arguments):
        return [x._replace(packs=model.is_packed) for x in dealt(model, *arguments)]

    dealt = Model.dealt
    monkeypatch.setattr(Model, "dealt", unpacked)
    w, target = normal(41, 700, 3, 3), machine_taking(CpuTarget(), "winograd")
    layer = tw.Conv(w, padding=1, target=target, dynamic=dynamic)
    for x in [*uneven_inputs(normal(1, 700, 9, 10))][::8]:
        assert_each_output_is_right(layer(x), "conv", x, w, padding=1)
