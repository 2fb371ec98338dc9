"""Spec items A13 to A18: 2D block messages."""

from collections import Counter
from dataclasses import replace

import pytest

from tests.spec.planning import XE, K, M, any_tile, at, covered, matrix_tile, plan, tensor
from tilewright.ir.expr import TRUE
from tilewright.ir.stmt import Action, Transform
from tilewright.ir.types import BF16, F32, S8
from tilewright.plan.request import Refused
from tilewright.targets.xe.table import PVC
from tilewright.tensor.fragment import LANE, SLOT, FragmentLayout
from tilewright.tensor.layout import Layout
from tilewright.tensor.tags import layout_from_tag
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View

DPAS = {i.a_type: i for i in XE.multiplies if i.spelling}


def plan_2d(view, action=Action.LOAD, caps=XE, **request):
    return plan(view, "2d", action, caps, **request)


def tile_of(type_, **extents):
    return any_tile(tensor(type_, **dict.fromkeys(extents, 768)), **extents)


def messages_of(planned):
    """How many, then count, height and width, then the transform."""
    shape = planned.plane.shape
    return planned.message_count, (shape.count, shape.height, shape.width), shape.transform


def every_second_row(rows):
    view = tensor(BF16, iw=rows, c=64).compose(Tile(ow=28, c=64), iw=2 * index_of("ow"))
    return any_tile(view, ow=8, c=32)


def test_a13_a_row_step_multiplies_the_pitch_and_divides_the_height():
    plane = plan_2d(every_second_row(56)).plane
    assert (plane.width_bytes, plane.pitch_bytes, plane.height) == (128, 256, 28)


def test_a13_a_step_must_divide_a_padded_axis_exactly():
    view = tensor(BF16, iw=55, c=64).compose(Tile(ow=32, c=64), iw=2 * index_of("ow"))
    with pytest.raises(Refused, match="multiple of 2"):
        plan_2d(any_tile(view, ow=8, c=32))


def test_a13_the_other_axes_go_into_the_base_address():
    (message,) = plan_2d(any_tile(tensor(BF16, b=4, m=64, k=64), m=8, k=32)).messages
    assert at(message.offset_bytes, b_tile=3, m_tile=1, k_tile=1) == 3 * 64 * 64 * 2
    assert (at(message.x, k_tile=1), at(message.y, m_tile=1)) == (32, 8)


def test_a13_a_blocked_or_spread_axis_makes_no_plane():
    plain = tensor(BF16, m=64, k=128)
    blocked = View.of("data", plain.pointer, layout_from_tag("Ba32b", BF16, plain.sizes))
    spread = plain.compose(Tile(m=64, k=64), k=2 * index_of("k"))
    for view, reason in ((blocked, "one stride along k"), (spread, "one of them contiguous")):
        with pytest.raises(Refused, match=reason):
            plan_2d(any_tile(view, m=8, k=64))


@pytest.mark.parametrize(
    ("action", "rows", "columns", "shape"),
    [
        (Action.LOAD, 48, 32, (1, 24, 32)),
        (Action.LOAD, 7, 48, (1, 7, 24)),
        (Action.PREFETCH, 64, 32, (1, 32, 32)),
        (Action.STORE, 12, 32, (1, 6, 32)),
    ],
)
def test_a14_the_block_is_the_largest_divisor_within_the_limits(action, rows, columns, shape):
    assert messages_of(plan_2d(tile_of(BF16, m=rows, k=columns), action))[1] == shape


def test_a14_there_is_no_2d_atomic():
    with pytest.raises(Refused, match="no 2D block"):
        plan_2d(tile_of(F32, m=8, k=16), Action.ATOMIC_FLOAT_ADD)


def operand(type_, side, **extents):
    layout = getattr(DPAS[type_], side).covering(Tile(extents))
    return plan_2d(tile_of(type_, **extents), layout=layout, reduction="k")


@pytest.mark.parametrize(("type_", "k"), [(BF16, 16), (S8, 32)])
def test_a15_b_loads_packed_and_one_subgroup_wide(type_, k):
    assert messages_of(operand(type_, "b", k=k, n=16)) == (1, (1, k, 16), Transform.VNNI)


def test_a15_a_loads_plainly_if_k_is_contiguous():
    assert messages_of(operand(BF16, "a", m=8, k=16)) == (1, (1, 8, 16), Transform.PLAIN)


def test_a15_a_with_m_contiguous_loads_transposed_or_packed():
    k_across_lanes = FragmentLayout.of(("k", 16, LANE), ("m", 8, SLOT))
    words = plan_2d(tile_of(F32, k=16, m=8), caps=PVC, layout=k_across_lanes, reduction="k")
    assert messages_of(words) == (1, (1, 16, 8), Transform.TRANSPOSE)
    pairs = plan_2d(tile_of(BF16, k=16, m=16), reduction="k")
    assert messages_of(pairs) == (1, (1, 16, 16), Transform.VNNI)
    assert Counter(covered(pairs)) == Counter(Tile(k=16, m=16).origins())


def test_a15_b_with_k_contiguous_loads_transposed_as_words():
    planned = operand(BF16, "b", n=16, k=16)
    assert messages_of(planned) == (1, (1, 16, 8), Transform.TRANSPOSE)
    assert planned.plane.shape.bits == 32


def test_a15_a_four_byte_b_needs_no_packing():
    assert messages_of(operand(F32, "b", k=8, n=16)) == (1, (1, 8, 16), Transform.PLAIN)


def test_a15_a_packed_height_is_whole_reduction_blocks():
    assert messages_of(operand(BF16, "b", k=48, n=16)) == (3, (1, 16, 16), Transform.VNNI)


def test_a15_a_tile_shorter_than_the_reduction_block_gets_a_real_shape():
    planned = plan_2d(tile_of(BF16, k=8, n=16), reduction="k")
    assert messages_of(planned)[:2] == (1, (1, 8, 16))


def test_a16_adjacent_blocks_share_a_message():
    plain, result = tile_of(BF16, k=32, n=64), tile_of(F32, m=32, n=32)
    assert messages_of(plan_2d(plain)) == (2, (1, 32, 32), Transform.PLAIN)
    assert messages_of(plan_2d(plain, reduction="k")) == (2, (2, 32, 16), Transform.VNNI)
    assert messages_of(plan_2d(result, Action.STORE)) == (8, (1, 8, 16), Transform.PLAIN)


def test_a16_a_target_lists_the_shapes_that_it_offers():
    planned = plan_2d(tile_of(BF16, k=32, n=64), caps=PVC)
    assert messages_of(planned) == (2, (2, 32, 16), Transform.PLAIN)


def test_a17_the_surface_rules_go_through_the_prover():
    requirements = plan_2d(matrix_tile(BF16, 8, 32)).requirements
    assert requirements.first_failure({M: 5, K: 40}) is None
    for m, k in ((5, 36), (5, 24), (5, 2**23), (2**24 + 1, 40)):
        assert requirements.first_failure({M: m, K: k}) is not None


def rows_apart(pitch):
    layout = Layout.strided(BF16, Tile(m=64, k=64), {"m": pitch, "k": 1})
    return any_tile(View.of("data", tensor(BF16).pointer, layout), m=8, k=32)


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (any_tile(tensor(BF16, 32, m=64, k=64), m=8, k=32), "the base to be a multiple of 64"),
        (tensor(BF16, m=64, k=64).tile(Tile(m=8, k=32), {"k": 1}), "the first column"),
        (rows_apart(68), "the pitch to be a multiple of 16"),
        (rows_apart(32), "rows that do not overlap"),
        (replace(rows_apart(64), fill=TRUE), "to read as zero"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a17_an_illegal_surface_is_refused(view, reason):
    with pytest.raises(Refused, match=reason):
        plan_2d(view)


def test_a17_only_the_other_axes_leave_a_predicate():
    ragged = tensor(BF16, h=5, w=20, c=40)
    assert all(m.mask is TRUE for m in plan_2d(any_tile(ragged, w=8, c=32)).messages)
    padded = tensor(BF16, h=5, w=24, c=64).compose(Tile(y=7, w=24, c=64), h=index_of("y") - 1)
    (message,) = plan_2d(any_tile(padded, w=8, c=32)).messages
    assert [bool(at(message.mask, y_tile=y)) for y in range(7)] == [0, 1, 1, 1, 1, 1, 0]


def test_a17_messages_go_along_x_first():
    corners = [(at(m.x), at(m.y)) for m in plan_2d(tile_of(BF16, m=64, k=64)).messages]
    assert corners == [(0, 0), (32, 0), (0, 32), (32, 32)]


def test_a18_plain_rows_are_padded_to_a_power_of_two():
    planned = plan_2d(tile_of(BF16, m=3, k=12))
    assert (planned.image.offset(Coord(m=1)), planned.payload_bytes) == (16, 128)


def test_a18_a_transposed_block_has_its_columns_innermost():
    image = operand(F32, "b", n=16, k=8).image
    assert (image.offset(Coord(n=1)), image.offset(Coord(k=1))) == (1, 16)


def test_a18_packed_rows_are_innermost():
    image = plan_2d(tile_of(BF16, k=32, n=64), reduction="k").image
    assert (repr(image), image.offset(Coord(k=5, n=19))) == ("4n16k16n2k", 583)
