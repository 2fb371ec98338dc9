"""Redirected loads, nests left alone, and division by sizes."""

import pytest

from tests.passes.kernels import (
    GROUP,
    LANE,
    PLAIN,
    SOURCE,
    counter,
    find,
    kernel_of,
    load,
    loop,
    register,
)
from tilewright.ir import arith, magic, values
from tilewright.ir.expr import TRUE, ZERO, Zeros, size_symbol
from tilewright.ir.stmt import Barrier, Send, Set, TensorMap
from tilewright.ir.types import F32, INDEX
from tilewright.passes.divide_by_magic import divide_by_magic
from tilewright.passes.drop_unused_parameters import drop_unused_parameters
from tilewright.passes.redirect_masked_loads import redirect_masked_loads
from tilewright.passes.reduce_strength import reduce_strength

C, X, N = counter("c", 8), register("x", F32), register("n", INDEX)
INSIDE = GROUP > 0
HEIGHT, WIDTH = size_symbol("height"), size_symbol("width")


def test_loads_of_one_row_share_one_choice_of_pointer():
    loads = [load(X, 400 * GROUP + 8 * C + shift, INSIDE) for shift in (-4, -8)]
    kernel = redirect_masked_loads(kernel_of(loop(C, *loads)), PLAIN)
    row = values.select(INSIDE, SOURCE + (400 * GROUP - 8), Zeros(PLAIN.zero_page_bytes))
    assert [(s.pointer, s.offset, s.mask) for s in find(Send, kernel.body)] == [
        (row, 8 * C + 4, TRUE),
        (row, 8 * C, TRUE),
    ]


@pytest.mark.parametrize(
    "message",
    [
        load(X, 4 * C, C < 5),
        load(register("x"), 4 * C, LANE < 5),
        load(X, 4 * C, INSIDE, values.constant(-0.0, F32)),
        load(X, PLAIN.zero_page_bytes // 4 * C, INSIDE),
    ],
    ids=["varying mask", "lane mask", "other fill", "beyond the zeros"],
)
def test_other_loads_keep_their_masks(message):
    kernel = kernel_of(loop(C, message))
    assert redirect_masked_loads(kernel, PLAIN) == kernel


def test_a_nest_with_a_barrier_keeps_its_indices():
    kernel = kernel_of(loop(C, load(X, 4 * C), Barrier(ZERO, 1)))
    assert reduce_strength(kernel) == kernel


def test_a_triangular_nest_is_reduced_row_by_row():
    row = counter("row", 8)
    nest = loop(row, loop(C, load(X, 32 * row + 4 * C), stop=row))
    (outer,) = reduce_strength(kernel_of(nest)).body
    assert find(Send, outer.body)[0].pointer is SOURCE + 32 * row


def test_magics_are_named_for_their_divisors():
    divisors = (WIDTH, arith.ceil_div(WIDTH, 4), WIDTH * HEIGHT)
    body = [Set(N, op(5 * C, d)) for d in divisors for op in (arith.divide, arith.remainder)]
    kernel = divide_by_magic(kernel_of(loop(C, *body), sizes=(HEIGHT, WIDTH)))
    derived = kernel.derive({HEIGHT: 2, WIDTH: 9})
    assert kernel.parameters[-3:] == tuple(derived)
    assert {var.name: value for var, value in derived.items()} == {
        "width_magic": magic.encode(9),
        "width_divup_4_magic": magic.encode(3),
        "divisor_magic": magic.encode(18),
    }


@pytest.mark.parametrize("dividend", [C - 1, 2**30 * C], ids=["negative", "large"])
def test_a_dividend_out_of_range_is_really_divided(dividend):
    kernel = kernel_of(loop(C, Set(N, dividend // WIDTH)), sizes=[WIDTH])
    assert divide_by_magic(kernel) == kernel


def test_only_the_body_and_tensor_maps_keep_parameters():
    surface = TensorMap("surface", F32, SOURCE, (HEIGHT,), (), (16,), (1,), 0)
    kernel = kernel_of(Set(N, C // WIDTH), sizes=(HEIGHT, WIDTH), tensor_maps=(surface,))
    kept = drop_unused_parameters(divide_by_magic(kernel)).parameters
    assert [p.name for p in kept] == ["source", "height", "width_magic"]
