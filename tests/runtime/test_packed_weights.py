"""A layer packs its weights once, in a layout that serves inputs of any size."""

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw, laid_out
from tests.cpu.stand_ins import target_named
from tilewright.api.named_calls import named_call
from tilewright.bench import reference
from tilewright.bench.contract import assert_close
from tilewright.runtime.arrays import Placeholder, dense_strides
from tilewright.runtime.compiling import digest_of, split_preparations

TYPES = {"float32": "float32", "bfloat16": "bfloat16", "int8": "uint8"}  # of the inputs


def preparations(layer, shape, dtype, order):
    """The digest and the size in bytes of each, for the kernel that would serve this input."""
    x = Placeholder(shape, TYPES[dtype], dense_strides(shape, order))
    call = named_call("explain", layer, (x,), {}, to_run=False)
    recipe = call.dispatcher.families.serving_recipe(call.recipe, call.binding.machine)
    *parts, _ = split_preparations(recipe.program(call.binding.machine), recipe)
    return tuple((digest_of(x), int(x.workspaces[0].size_bytes)) for x in parts)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("target", ["cpu-avx2", "cpu-avx512", "cpu-amx", "cuda-sm80", "cuda-sm90"])
def test_a_matrix_has_one_small_copy_for_any_rows(target, dtype):
    b = draw((256, 203), dtype)
    found = {
        preparations(tw.Matmul(b, target=target, dynamic=dynamic), (rows, 256), dtype, (0, 1))
        for rows, dynamic in ((1, ()), (7, ()), (2000, ()), (128, (0,)))
    }
    (parts,) = found
    assert parts or target.startswith("cuda")
    assert sum(size_bytes for _, size_bytes in parts) <= 1.1 * b.nbytes


@pytest.mark.parametrize(("target", "dtype"), [("cpu-avx2", "float32"), ("cpu-amx", "bfloat16")])
@pytest.mark.parametrize("filters", [4, 96])
def test_a_pointwise_convolution_has_one_copy_for_any_image_and_layout(target, dtype, filters):
    w, first, last = draw((filters, 64, 1, 1), dtype), (0, 1, 2, 3), (0, 2, 3, 1)
    calls = [((1, 1), last, ()), ((56, 56), first, ()), ((7, 7), last, ()), ((9, 8), last, (2, 3))]
    found = {
        preparations(tw.Conv(w, target=target, dynamic=dynamic), (1, 64, *image), dtype, order)
        for image, order, dynamic in calls
    }
    assert len(found) == 1


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("cpu", "float32"),
        ("cpu-avx2", "bfloat16"),
        ("cpu-avx2", "int8"),
        ("cpu-avx512-vnni", "int8"),
        ("cpu-amx", "bfloat16"),
    ],
)
def test_any_rows_read_the_packed_copy_rightly(target, dtype):
    b = draw((75, 110), dtype)
    layer = tw.Matmul(b, target=target_named(target), dynamic=(0,))
    for rows in (40, 1, 2, 5, 13, 203):
        a = draw((rows, 75), TYPES[dtype])
        assert_close(layer(a), reference.matmul(a, b))


def test_a_layer_holds_one_copy_whatever_shapes_it_has_met():
    w = draw((48, 24, 3, 3))
    layer = tw.Conv(w, stride=3)
    for shape in ((1, 24, 3, 3), (2, 24, 30, 21), (1, 24, 9, 12), (3, 24, 14, 40)):
        x = laid_out(draw(shape), "channels_last")
        assert_close(layer(x), reference.conv(x, w, stride=3))
    assert len(layer._dispatcher._prepared) == 1


def test_padding_columns_and_terms_spread_no_infinity():
    a, b = draw((3, 33)), draw((33, 17))
    a[1, -1] = b[-1, -1] = np.inf
    with np.errstate(invalid="ignore"):
        assert_close(tw.Matmul(b)(a), reference.matmul(a, b))
