"""Spec items B11 and B12: a kernel's arguments, and division by run-time sizes."""

import random

import pytest

from tilewright.errors import KernelError
from tilewright.ir import arith, magic
from tilewright.ir.expr import size_symbol, variable
from tilewright.ir.kernel import Derived, Kernel
from tilewright.ir.stmt import Let
from tilewright.ir.types import F32, INDEX, Space, pointer_type
from tilewright.passes.divide_by_magic import divide_by_magic

GLOBAL = pointer_type(Space.GLOBAL)
src, dst = variable("src", GLOBAL), variable("dst", GLOBAL)
ow, scale = size_symbol("ow"), variable("scale", F32)
group = variable("group", low=0, high=2**31 - 1)


def kernel(body=(), **fields):
    ids = group, variable("subgroup", low=0, high=0), variable("lane", INDEX.with_lanes(8), 0, 7)
    return Kernel("copy", (src, ow, dst, scale), ow, *ids, body, **fields)


def test_b11_pointer_arguments_are_listed():
    assert kernel().pointers == (src, dst)


def test_b11_an_argument_is_found_by_name_and_type():
    assert kernel().parameter("dst", GLOBAL) is dst
    assert kernel().find_parameter("bias", GLOBAL) is None
    with pytest.raises(KernelError, match="copy has no parameter bias; it has src, ow, dst, scale"):
        kernel().parameter("bias", GLOBAL)
    with pytest.raises(KernelError, match="scale of copy is f32, not index"):
        kernel().find_parameter("scale", INDEX)


def test_b11_the_host_derives_a_grid_size():
    size = variable("ow_grid_size")
    derived = (Derived(size, arith.ceil_div(ow, 8)),)
    assert kernel(derived=derived).derive({ow: 50}) == {size: 7}


def test_b11_the_host_derives_magics_named_for_their_divisors():
    body = tuple(Let(variable(f"q{c}"), group // arith.ceil_div(ow, c)) for c in (1, 8))
    derived = divide_by_magic(kernel(body)).derive({ow: 50})
    expected = {"ow_magic": magic.encode(50), "ow_divup_8_magic": magic.encode(7)}
    assert {var.name: value for var, value in derived.items()} == expected


def test_b12_worked_examples():
    assert [magic.encode(d) for d in (3, 7, 8)] == [0x2055555556, 0x2292492493, 0x300000000]


def test_b12_quotients_are_exact_below_two_to_the_31():
    limit, chance = 2**31, random.Random(0)
    divisors = [*range(1, 300), *(2**p + d for p in range(2, 31) for d in (-1, 0, 1)), limit - 1]
    for d in divisors + [chance.randrange(1, limit) for _ in range(300)]:
        last_multiple = (limit - 1) // d * d
        dividends = [0, d - 1, d, last_multiple - 1, last_multiple, limit - 1]
        number = magic.encode(d)
        assert [magic.divide(x, number) for x in dividends] == [x // d for x in dividends]


@pytest.mark.parametrize("divisor", [0, -3, 2**31])
def test_b12_a_divisor_out_of_range_is_refused(divisor):
    with pytest.raises(KernelError, match="cannot divide"):
        magic.encode(divisor)
