"""A mistake is reported at the line marked `# here`, with its cause, and nothing is written."""

import inspect

import numpy as np
import pytest

import tilewright as tw
from tests.lang.support import normal, unwritten
from tilewright import lang

MISTAKES = {}


def mistake(cause, target="cpu", dtype="float32"):
    def register(function):
        MISTAKES[function.__name__] = function, cause, target, dtype
        return function

    return register


def views(a, b, c):
    m, n, k = lang.dims(m=a.shape[0], n=b.shape[1], k=a.shape[1])
    return a[m, k], b[k, n], c[m, n]


@mistake("m + 1 may be out of bounds for axis 0 of a, which has 64")
def out_of_bounds(a, b, c):
    (m,) = lang.dims(m=64)
    a[m + 1, 0]  # here


@mistake("axis 1 of a has 64 elements, but k counts 60")
def mismatched_size(a, b, c):
    m, k = lang.dims(m=64, k=60)
    a[m, k]  # here


@mistake("a has 2 axes, but 1 indices")
def wrong_rank(a, b, c):
    a[0]  # here


@mistake("varies along k, which c[m, n] lacks")
def wrong_dimensions(a, b, c):
    a, b, c = views(a, b, c)
    for tile in lang.tiles(a, c):
        lang.store(c[tile], lang.load(a[tile]))  # here


@mistake("cut k with [tile] or lang.pipeline")
def not_a_tile(a, b, c):
    a, b, c = views(a, b, c)
    for tile in lang.tiles(c):
        lang.load(a[tile])  # here


@mistake("a is only read")
def undeclared_write(a, b, c):
    a, b, c = views(a, b, c)
    for tile in lang.tiles(a):
        lang.store(a[tile], 0)  # here


@mistake("every tile along k would read and store the same part")
def racing_stores(a, b, c):
    a, b, c = views(a, b, c)
    for tile in lang.tiles(a, c, k=2):
        lang.store(c[tile], lang.load(c[tile]) + 1)  # here


@mistake("after the loop that made it")
def rebinding_in_a_loop(a, b, c):
    m, k = lang.dims(m=64, k=64)
    for tile in lang.tiles(m):
        total = 0
        for part in lang.pipeline(a[m, k][tile]):
            total = total + lang.reduce(lang.load(part), k)
        lang.store(c[m, 0][tile], total)  # here


@mistake("left early")
def leaving_a_loop(a, b, c):
    a, b, c = views(a, b, c)
    for tile in lang.tiles(c):
        for _ in lang.pipeline(a[tile]):  # here
            break
        lang.store(c[tile], 0)


@mistake("cannot branch on a value")
def branching(a, b, c):
    a, b, c = views(a, b, c)
    for tile in lang.tiles(c):
        if lang.load(c[tile]) > 0:  # here
            pass


@mistake("can be read again only in the next")
def reading_what_was_stored(a, b, c):
    a, b, c = views(a, b, c)
    for tile in lang.tiles(c):
        lang.store(c[tile], 1)
        lang.load(c[tile])  # here


@mistake("storing c[m, n] could overwrite c[n, m]")
def transposing_in_place(a, b, c):
    m, n = lang.dims(m=64, n=64)
    for tile in lang.tiles(m, n):
        lang.store(c[m, n][tile], lang.load(c[n, m][tile]))  # here


@mistake("cannot multiply float16 by float32", dtype="float16")
def wrong_type(a, b, c):
    a, b, c = views(a, b, c)
    for tile in lang.tiles(c):
        sums = lang.Accumulator(tile)
        for parts in lang.pipeline(a[tile], b[tile]):
            lang.multiply(sums, *parts)  # here
        lang.store(c[tile], sums)


@mistake("bytes of staging memory", "interpreter")
def too_much_shared_memory(a, b, c):
    a, b, c = views(a, b, c)
    for tile in lang.tiles(c, m=64, n=64):
        sums = lang.Accumulator(tile)
        for parts in lang.pipeline(a[tile], b[tile], k=8, stages=60):  # here
            lang.multiply(sums, *parts)
        lang.store(c[tile], sums)


@mistake("registers in each warp")
def too_many_sums(a, b, c):
    a, b, c = views(a, b, c)
    for tile in lang.tiles(c, m=128, n=256):  # here
        sums = lang.Accumulator(tile)
        for parts in lang.pipeline(a[tile], b[tile]):
            lang.multiply(sums, *parts)
        lang.store(c[tile], sums)


@mistake("fma takes multiples of m16 n32", "interpreter")
def a_tile_that_no_instruction_divides(a, b, c):
    a, b, c = views(a, b, c)
    for tile in lang.tiles(c, m=7):  # here
        sums = lang.Accumulator(tile)
        for parts in lang.pipeline(a[tile], b[tile]):
            lang.multiply(sums, *parts)
        lang.store(c[tile], sums)


@mistake("one tile does not hold all of k")
def using_a_reduction_across_tiles(a, b, c):
    m, k = lang.dims(m=64, k=64)
    for tile in lang.tiles(m, k, k=8):
        row = lang.load(a[m, k][tile])
        lang.store(c[m, k][tile], row / lang.reduce(row, k))  # here


@mistake("an accumulator over k must be inside a loop that cuts it")
def an_accumulator_outside_its_loop(a, b, c):
    m, k = lang.dims(m=64, k=64)
    for _ in lang.tiles(m):
        lang.Accumulator((m, k))  # here


@mistake("already cut m")
def stepping_through_a_tile(a, b, c):
    (m,) = lang.dims(m=64)
    for _ in lang.tiles(m):
        lang.pipeline(m)  # here


@mistake("k is a value only inside a loop over k")
def an_index_outside_its_loop(a, b, c):
    m, k = lang.dims(m=64, k=64)
    for tile in lang.tiles(m):
        lang.store(c[m, 0][tile], k * 0.5)  # here


@mistake("the tile's n, which sums lacks")
def summing_over_tiles(a, b, c):
    m, n, k = lang.dims(m=64, n=64, k=64)
    for tile in lang.tiles(m, n):
        sums = lang.Accumulator(m)
        for parts in lang.pipeline(a[m, k][tile], b[k, n][tile]):
            lang.multiply(sums, *parts)  # here


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_reported_at_its_line(name):
    function, cause, target, dtype = MISTAKES[name]
    lines, first = inspect.getsourcelines(function)
    (marked,) = (number for number, line in enumerate(lines, first) if "# here" in line)
    c = unwritten(64, 64)
    with pytest.raises((ValueError, TypeError)) as caught:
        lang.kernel(function)(normal(64, 64, dtype=dtype), normal(64, 64), c, target=target)
    assert isinstance(caught.value, tw.TilewrightError)
    assert str(caught.value).startswith(f"{__file__}:{marked}: ")
    assert cause in str(caught.value)
    assert np.isnan(c).all()


@lang.kernel
def demanding(a, b, c, plan):
    a, b, c = views(a, b, c)
    for tile in lang.tiles(c):
        sums = lang.Accumulator(tile)
        for parts in lang.pipeline(a.demand(plan)[tile], b[tile]):
            lang.multiply(sums, *parts)
        lang.store(c[tile], sums)


def planned(k, plan, target):
    a, b, c = (lang.Array(shape, "bfloat16") for shape in ((256, k), (k, 256), (256, 256)))
    return str(tw.explain(demanding, a, b, c, plan, target=target))


def test_a_demand_that_cannot_be_met_says_why_and_its_advice_works():
    with pytest.raises(tw.KernelError, match="54 elements in a row: a multiple of 8") as caught:
        planned(54, "tma", "cuda-sm90")
    assert "strides of n x 16 bytes, not 108" in str(caught.value)
    assert "lang.multiply(sums, *parts)" in str(caught.value)
    assert "TMA tile" in planned(56, "tma", "cuda-sm90").split("load a")[1].splitlines()[0]
    with pytest.raises(tw.KernelError, match="TMA, which cuda-sm80 does not have"):
        planned(56, "tma", "cuda-sm80")
    assert "asynchronous" in planned(56, "async", "cuda-sm80")


def test_the_language_works_only_in_a_kernel():
    with pytest.raises(tw.KernelError, match=r"@lang\.kernel"):
        lang.tiles(*lang.dims(m=4))
