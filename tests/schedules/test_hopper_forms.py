"""Each way that a GPU restates a layer, forced, and run by the interpreter and on the device."""

from dataclasses import replace
from random import Random

import pytest

from tests.schedules.cases import Tensor, channels_last, convolution_case, matmul_case
from tests.schedules.forcing import TABLES, lowered, with_processors
from tests.schedules.running import assert_right, on_gpu
from tilewright.ir.types import BF16, E4M3, E5M2, F16, F32, S8, S32, U8
from tilewright.targets.cuda.driver import open_device
from tilewright.targets.cuda.target import CudaTarget
from tilewright.targets.interpreter.target import InterpreterTarget


def layer(x, w, stride=1, dilation=1, last=False, function="conv", types=(BF16,) * 3, skip=False):
    """Padded by half a filter. `x` and `w` are the forward convolution's shapes."""
    reaches = [(n - 1) * dilation for n in w[2:]]
    sizes = [(n - reach % 2 - 1) // stride + 1 for n, reach in zip(x[2:], reaches, strict=True)]
    shapes = {"x": x, "w": w, "y": (x[0], w[0], *sizes)}
    order, names = channels_last(len(x)) * last, "xwy" if function == "conv" else "ywx"
    tensors = [Tensor(n, t, shapes[n], order) for n, t in zip(names, types, strict=True)]
    steps = [stride] * len(sizes), [n // 2 for n in reaches], [dilation] * len(sizes)
    case = convolution_case(function, *tensors, *steps, x[1] // w[1])
    bias = Tensor("bias", case.output.type, (case.output.shape[1], *[1] * len(sizes)))
    return replace(case, bias=bias, skip=replace(case.output, name="skip")) if skip else case


def product(a, b, c, terms=320):
    return matmul_case(
        Tensor("a", a, (70, terms)), Tensor("b", b, (terms, 48), (1, 0)), Tensor("c", c, (70, 48))
    )


BACK = "conv_backward_data"
# A name, the words that the choice's label must have, and the problem.
FORMS = [
    ("flat", "flat transposed", layer((3, 32, 6, 10), (32, 32, 3, 3))),
    ("flat-odd", "flat transposed swapped", layer((2, 24, 7, 7), (64, 24, 3, 3), skip=True)),
    ("flat-strided", "flat transposed", layer((2, 32, 10, 12), (16, 32, 3, 3), stride=2)),
    ("flat-1x1", "flat transposed", layer((2, 80, 9, 9), (16, 80, 1, 1), stride=2)),
    ("flat-dilated", "flat transposed", layer((1, 16, 5, 5, 6), (8, 16, 3, 3, 3), dilation=2)),
    ("flat-gradient", "flat transposed", layer((2, 16, 9, 10), (32, 16, 3, 3), 2, function=BACK)),
    ("flat-int8", "flat transposed", layer((2, 32, 6, 8), (16, 32, 3, 3), types=(U8, S8, S32))),
    ("box", "halo oh ow64 transposed", layer((1, 16, 3, 72), (16, 16, 3, 3), skip=True)),
    ("box-streamed", "halo ow transposed", layer((1, 128, 80), (128, 128, 7), skip=True)),
    ("diagonal", "halo diagonal", layer((1, 40, 9, 8), (40, 4, 3, 3), last=True, skip=True)),
    ("diagonal-first", "transposed diagonal", layer((2, 48, 6, 6), (24, 8, 3, 3), skip=True)),
    ("diagonal-strided", "diagonal", layer((1, 32, 9, 8), (32, 4, 3, 3), 2, last=True)),
    ("band", "halo band", layer((2, 3, 9, 24), (3, 1, 5, 7), skip=True)),
    ("band-blocks", "halo band", layer((1, 2, 9, 80), (2, 1, 5, 5), dilation=2, function=BACK)),
    ("band-last", "band", layer((1, 16, 7, 19), (16, 1, 5, 5), last=True, skip=True)),
    ("band-last-blocks", "halo band", layer((2, 8, 5, 70), (8, 1, 5, 5), last=True)),
    ("thin", "thin runs", layer((2, 3, 12, 16), (32, 3, 7, 7), 2, last=True, skip=True)),
    ("thin-first", "thin runs", layer((1, 3, 12, 32), (24, 3, 3, 3), 2, types=(F16, F16, F16))),
    ("thin-odd", "thin", layer((2, 1, 203), (40, 1, 10), 5, skip=True)),
    ("thin-wide", "thin n64", layer((1, 3, 8, 32), (64, 3, 3, 3), last=True, skip=True)),
    ("thin-3d", "thin", layer((1, 1, 3, 8, 16), (16, 1, 3, 3, 3))),
    ("thin-gradient", "thin", layer((1, 16, 8, 16), (3, 16, 3, 3), last=True, function=BACK)),
    ("thin-float32", "thin", layer((1, 3, 8, 16), (32, 3, 3, 3), 2, types=(F32,) * 3)),
    ("residual", "wgmma splits", layer((1, 64, 12, 12), (160, 64, 1, 1), last=True, skip=True)),
    ("residual-halo", "halo swapped", layer((1, 64, 16, 8), (64, 64, 3, 3), last=True, skip=True)),
    ("skipping", "wgmma splits", layer((2, 16, 20, 20), (16, 16, 3, 3), dilation=12, last=True)),
    ("skipping-back", "wgmma splits", layer((1, 16, 20, 9), (16, 16, 3, 3), 1, 12, True, BACK)),
    (
        "phases",
        "wgmma all phases",
        layer((2, 16, 9, 10), (32, 16, 3, 3), 2, 1, True, BACK, skip=True),
    ),
    (
        "phases-first",
        "transposed all phases",
        layer((2, 8, 10, 12), (32, 8, 4, 4), 2, function=BACK),
    ),
    (
        "phases-gaps",
        "all phases",
        layer((1, 16, 8, 8), (16, 16, 1, 1), 2, function=BACK, skip=True),
    ),
    ("phases-depthwise", "sliding all", layer((1, 4, 12, 16), (4, 1, 3, 3), 2, function=BACK)),
    ("phases-odd", "sliding all", layer((1, 4, 11, 15), (4, 1, 5, 5), 2, function=BACK, skip=True)),
    ("sparse", "wgmma repack a", layer((2, 32, 8, 8), (16, 32, 1, 1), 2)),
    ("float8", "wgmma", product(E4M3, E4M3, F32)),
    ("float8-mixed", "wgmma swapped", product(E5M2, E4M3, BF16)),
    (
        "float8-halo",
        "halo",
        layer((1, 64, 8, 8), (16, 64, 3, 3), 1, 1, True, types=(E4M3, E4M3, F32)),
    ),
    ("float8-blocks", "wgmma 1x1 128x16", product(E4M3, E4M3, F32, terms=128)),
    ("uint8", "wgmma swapped", product(U8, S8, S32)),
]
EACH_FORM = pytest.mark.parametrize(
    ("words", "case"), [pytest.param(*f[1:], id=f[0]) for f in FORMS]
)
TABLE = with_processors(TABLES["sm90"], 2)


def program_with(words, case, seed=None):
    """By the cheapest choice that has the words, or with a seed by any of them."""

    def shortlist(choices):
        matching = [c for c in choices if all(word in c.label for word in words.split())]
        return matching[:1] if seed is None else [Random(seed).choice(matching[:60])]

    return lowered(case, TABLE, shortlist)


@EACH_FORM
@pytest.mark.one_in(2)
def test_it_is_right_and_keeps_infinities_to_their_own_outputs(words, case):
    program = program_with(words, case)
    assert_right(case, program, InterpreterTarget(TABLE, 0), infinities=1)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [None, 1])
@EACH_FORM
def test_it_is_right_on_the_gpu(words, case, seed):
    if open_device(0).compute_capability != 90:
        pytest.skip("needs a Hopper GPU")
    program, target = program_with(words, case, seed), CudaTarget(TABLE.name, 0, TABLE)
    assert_right(case, program, target, on_gpu, infinities=3 * (seed is None))
