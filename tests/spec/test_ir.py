"""Spec items I1 to I3: types, integer arithmetic, and simplification under constraints."""

import pytest

from tilewright.errors import KernelError
from tilewright.ir import arith, values
from tilewright.ir import types as t
from tilewright.ir.expr import FALSE, TRUE, Buffer, Const, size_symbol, variable
from tilewright.ir.requirements import Requirements
from tilewright.ir.rewrite import substitute
from tilewright.ir.stmt import For, If, Let, Set

i, j = variable("i", low=-100, high=100), variable("j", low=0, high=3)
lane = variable("lane", t.INDEX.with_lanes(16), 0, 15)
x, v = variable("x", t.F32), variable("v", t.F32.with_lanes(16))
p = variable("p", t.pointer_type(t.Space.GLOBAL), multiple=64)


def test_i1_scalars_have_4_to_64_bits():
    for kind in (t.Kind.SIGNED, t.Kind.UNSIGNED, t.Kind.FLOAT):
        assert {s.bits for s in t.ELEMENT_TYPES.values() if s.kind is kind} == {4, 8, 16, 32, 64}
    assert (t.S4.limits, t.U8.limits) == ((-8, 7), (0, 255))


def test_i1_a_pointer_keeps_its_space_and_alignment():
    assert t.pointer_type(t.Space.STAGING) is not p.type
    moved = p + 16 * lane
    assert (moved.type.space, moved.type.lanes, moved.multiple) == (t.Space.GLOBAL, 16, 16)


def test_i1_broadcast_shuffle_select_and_conversion_are_expressions():
    assert values.broadcast(x, 16).type is v.type
    assert values.shuffle(v, lane ^ 1).type is v.type
    assert values.select(lane < 3, x, 0.0).type is v.type
    assert values.cast(v, t.BF16).type is t.BF16.with_lanes(16)
    assert (x + v).type is v.type


@pytest.mark.parametrize(
    "build",
    [
        lambda: x + i,
        lambda: i + 0.5,
        lambda: x % 2,
        lambda: x & x,
        lambda: p * 2,
        lambda: p + x,
        lambda: v + values.broadcast(x, 8),
        lambda: values.cast(x, t.BF16) + 1,
        lambda: values.cast(p, t.F32),
        lambda: values.bitcast(x, t.U16),
        lambda: values.broadcast(v, 8),
        lambda: values.shuffle(v, lane + 1),
        lambda: values.select(i, x, x),
        lambda: values.select(i < 0, x, i),
        lambda: values.select(lane < 3, values.broadcast(x, 8), x),
        lambda: values.constant(256, t.U8),
        lambda: bool(i < 0),
        lambda: Let(x, v),
        lambda: Set(Buffer("b", t.F32, 1).slots[0], i),
        lambda: If(lane < 3, ()),
        lambda: For(i, j, lane, j, ()),
    ],
)
def test_i1_ill_typed_ir_is_rejected_where_it_is_built(build):
    with pytest.raises(KernelError):
        build()


@pytest.mark.parametrize("dividend", [-9, -8, -1, 0, 7])
def test_i2_division_and_remainder_round_down(dividend):
    d = size_symbol("d")
    for divisor in (4, d):
        assert substitute(i // divisor, {i: dividend, d: 4}) == dividend // 4
        assert substitute(i % divisor, {i: dividend, d: 4}) == dividend % 4


def test_i2_bounds_tell_where_the_unsigned_forms_are_safe():
    assert (j - 1).low < 0 <= (j + 1).low
    assert ((j - 1) // 2).low == -1
    assert (i % 4).low == 0


def test_i2_a_divisor_must_be_positive():
    with pytest.raises(KernelError, match="not known to be positive"):
        i // j


def test_i3_bounds_simplify():
    assert (4 * i + j) // 4 is i
    assert (4 * i + j) % 4 is j
    assert (j < 8) is TRUE
    assert (j > 3) is FALSE
    assert not isinstance(j < 3, Const)


def test_i3_divisibility_simplifies():
    k, n = variable("k", multiple=8), size_symbol("n")
    assert k % 4 == 0
    assert arith.equal(k, 3) is FALSE
    assert Requirements([arith.equal(n % 8, 0)]).simplify((n + j) % 4) is j
