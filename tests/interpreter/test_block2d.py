"""Xe's 2D messages, against the lane rules of `cl_intel_subgroup_2d_block_io`."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.interpreter import machines as m
from tests.interpreter.machines import XE, Machine, X, Y, Z, aligned, index, rejected, store
from tilewright.ir import values
from tilewright.ir.stmt import Action, BlockShape, Header2D, Multiply, Send2D, Set
from tilewright.ir.types import BF16, F32, INDEX, U8, U16, U32


def message(action, shape, slots, unit=1, pointer=X, header=None, **changes):
    fields = {"offset": 0, "width": 64, "height": 32, "pitch": 64, "x": 0, "y": 0} | changes
    return Send2D(action, shape, pointer, *map(index, fields.values()), slots, unit, header=header)


def loaded(shape, type_, count, unit=1, header=None, **changes):
    """The surface, and what each lane receives from it."""
    machine = Machine(XE)
    surface = aligned(np.arange(1, 1 + 2048 // type_.bytes).reshape(32, -1), None)
    surface = aligned(surface.astype(type_.numpy_name))
    slots, out = machine.registers(type_, count), aligned(np.zeros((count, 16), surface.dtype))
    body = []
    if header:
        fields = machine.registers(INDEX, 7, uniform=True)
        body = list(map(Set, fields, (values.cast(X, INDEX), *map(index, header))))
        header = Header2D(*fields)
    body.append(message(Action.LOAD, shape, slots, unit, header=header, **changes))
    body += [store([s], Y, (16 * i + machine.lane) * type_.bytes) for i, s in enumerate(slots)]
    machine.run(body, surface, out)
    return surface, out.T


@pytest.mark.parametrize(
    ("shape", "type_", "count", "unit", "place"),
    [
        (m.PLAIN, U16, 8, 1, lambda lane, i: (i, lane)),
        (m.VNNI, U16, 16, 2, lambda lane, i: (i, lane)),
        (m.WIDE, U8, 4, 2, lambda lane, i: (i // 2, 2 * lane + i % 2)),
        (m.NARROW, U32, 4, 1, lambda lane, i: (lane // 8 + i % 2 * 2, lane % 8 + i // 2 * 8)),
        (m.TRANSPOSED, U32, 8, 1, lambda lane, i: (lane, i)),
        (m.TRANSPOSED, U16, 16, 2, lambda lane, i: (lane, i)),
        (m.TALL, U32, 16, 2, lambda lane, i: (2 * lane + i % 2, i // 2)),
    ],
)
def test_each_lane_receives_its_elements(shape, type_, count, unit, place):
    surface, lanes = loaded(shape, type_, count, unit)
    np.testing.assert_array_equal(lanes, surface[place(*np.indices(lanes.shape))])


@pytest.mark.parametrize("how", [{"x": 24, "y": -2}, {"header": (63, 31, 63, 24, -2, 0x70F)}])
def test_what_lies_outside_the_surface_loads_as_zero(how):
    surface, lanes = loaded(m.PLAIN, U16, 8, **how)
    np.testing.assert_array_equal(lanes.T, np.pad(surface[:6, 24:], ((2, 0), (0, 8))))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"offset": 32}, "base is misaligned"),
        ({"width": 60}, "width 60 is outside"),
        ({"width": 66, "pitch": 80}, "width is misaligned"),
        ({"pitch": 72}, "pitch is misaligned"),
        ({"width": 128}, "pitch 64 is outside"),
        ({"height": 0}, "height 0 is outside"),
        ({"x": 1}, "x is misaligned"),
        ({"height": 40, "y": 28}, "out of bounds"),
        ({"shape": BlockShape(16, 1, 3, 16)}, "does not support a 2D load of 1x3x16"),
        ({"count": 4}, "has 4 slots, not 8"),
        ({"unit": 2}, "deals 4 bytes to a lane at a time, not 2"),
        ({"header": (64, 31, 63, 0, 0, 0x70F)}, "width is misaligned"),
        ({"header": (63, 31, 63, 0, 0, 0x30F)}, "header's shape is 0x30f"),
    ],
)
def test_a_broken_rule_is_rejected(changes, cause):
    with rejected(cause):
        loaded(**{"shape": m.PLAIN, "type_": U16, "count": 8} | changes)


def test_loads_feed_dpas_and_the_store_is_clipped():
    machine, random = Machine(XE), np.random.default_rng(0)
    x, y = (aligned(random.integers(-4, 5, (32, 32)), bfloat16) for _ in range(2))
    a, b, sums = (machine.registers(*r) for r in ((BF16, 8), (BF16, 16), (F32, 8)))
    body = [
        message(Action.PREFETCH, m.PLAIN, ()),
        message(Action.LOAD, m.PLAIN, a),
        message(Action.LOAD, m.VNNI, b, 2, Y),
        *m.zeroed(sums),
        Multiply("dpas", sums, a, b),
        message(Action.STORE, m.STORED, sums, 1, Z, height=5),
    ]
    out = aligned(np.zeros((5, 16), np.float32))
    assert machine.run(body, x, y, out)["multiplications"] == 8 * 16 * 16
    np.testing.assert_array_equal(out, x[:5, :16].astype(float) @ y[:16, :16].astype(float))
