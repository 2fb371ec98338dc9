"""Spec items A3 to A12: requests, plans and 1D messages."""

from collections import Counter
from dataclasses import replace

import pytest

from tests.spec.planning import (
    LANE,
    XE,
    XE_1D,
    K,
    M,
    any_tile,
    at,
    covered,
    matrix_tile,
    multiple,
    plan,
    tensor,
)
from tilewright.errors import KernelError
from tilewright.ir.expr import TRUE, size_symbol
from tilewright.ir.requirements import Requirements
from tilewright.ir.stmt import Action
from tilewright.ir.types import BF16, F32, S4, S8, S32, Space
from tilewright.plan.access import plan_access, try_plan_access
from tilewright.plan.request import MessageKind, Refused, Request
from tilewright.tensor.fragment import LANE as LANES
from tilewright.tensor.fragment import SLOT, FragmentLayout
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View

BLOCK, SCATTERED = MessageKind.BLOCK, MessageKind.SCATTERED


def message_bytes(planned):
    return planned.tile.elements * planned.request.view.type.bytes


def test_a3_an_open_request_uses_only_what_is_provable():
    planned = plan(matrix_tile(F32, 8, 32))
    assert planned.kind is SCATTERED
    assert not planned.requirements


def test_a3_a_demanded_kind_may_add_requirements():
    assert plan(matrix_tile(F32, 8, 32), "block").requirements == multiple(K, 16)


def test_a3_a_plan_carries_only_the_known_facts_that_it_relies_on():
    known = multiple(K, 32) | multiple(size_symbol("n"), 3)
    assert plan(matrix_tile(F32, 8, 32), known=known).requirements == multiple(K, 32)


def test_a3_a_failed_attempt_leaves_no_requirement_behind():
    request = Request(Action.LOAD, matrix_tile(F32, 8, 8), LANE, kind=BLOCK)
    planned = plan_access(request, XE_1D, downgrade=True)
    assert planned.kind is SCATTERED
    assert not planned.requirements


def test_a3_a_fact_that_contradicts_the_known_ones_is_not_assumed():
    with pytest.raises(Refused, match="no block"):
        plan(matrix_tile(F32, 8, 32), "block", known=Requirements([K < 16]))


def test_a4_names_parse_and_print():
    names = ["open", "block", "scattered", "2d", "compressed_prefetch"]
    assert [MessageKind(name).value for name in names] == names
    names = ["load", "store", "prefetch", "atomic_add", "atomic_fadd"]
    assert [Action(name).value for name in names] == names
    assert Space("staging") is Space.STAGING


def test_a4_failure_is_an_error_or_no_plan():
    request = Request(Action.LOAD, matrix_tile(BF16, 4, 8), LANE, kind=BLOCK)
    assert try_plan_access(request, XE) is None
    with pytest.raises(Refused, match="no block: needs 32 adjacent"):
        plan_access(request, XE)


def test_a4_a_2d_request_can_be_downgraded():
    narrow = any_tile(tensor(F32, m=64, k=8), m=8, k=8)
    request = Request(Action.LOAD, narrow, LANE, kind=MessageKind.BLOCK_2D)
    planned = plan_access(request, XE, downgrade=True)
    assert planned.kind is BLOCK
    assert "rows of 64 bytes" in str(planned.refusals[0])


def test_a4_masks_can_be_omitted():
    planned = plan(matrix_tile(F32, 8, 32), omit=frozenset("mk"))
    assert all(message.mask is TRUE for message in planned.messages)


@pytest.mark.parametrize(("cap", "wanted"), [(None, 512), (128, 128)])
def test_a4_the_payload_is_capped(cap, wanted):
    assert message_bytes(plan(any_tile(tensor(F32, k=4096), k=512), payload_bytes=cap)) == wanted


def test_a4_the_consumer_gets_the_layout_that_it_needs():
    layout = FragmentLayout.of(("m", 16, LANES), ("k", 4, SLOT))
    planned = plan(matrix_tile(F32, 16, 4), layout=layout, known=multiple(K, 4))
    assert (planned.layout, planned.lane_bytes) == (layout, 8)
    with pytest.raises(KernelError, match="the fragment holds"):
        plan(matrix_tile(F32, 16, 8), layout=layout)


def test_a4_staging_memory_gets_no_2d_message():
    staged = any_tile(tensor(BF16, space=Space.STAGING, m=64, k=64), m=32, k=64)
    assert plan(staged, caps=XE).kind is BLOCK


@pytest.mark.parametrize("known", [Requirements(), multiple(K, 4), multiple(K, 64)], ids=str)
@pytest.mark.parametrize("type_", [S8, BF16, F32], ids=str)
@pytest.mark.parametrize(("m", "k"), [(1, 1), (3, 5), (8, 32), (7, 64), (2, 24)])
def test_a5_messages_cover_the_tile_exactly_once(m, k, type_, known):
    planned = plan(matrix_tile(type_, m, k), known=known)
    assert Counter(covered(planned)) == Counter(Tile(m=m, k=k).origins())
    assert planned.message_count * planned.tile.elements == m * k


def test_a5_a_plan_is_readable():
    dump = plan(matrix_tile(F32, 2, 16), "block").dump()
    assert dump.startswith("load data m2 k16: 2 x block")
    assert "(m=1): base + 4*k if" in dump
    assert "requires k % 16 == 0" in dump


def test_a6_a_run_grows_while_the_data_is_dense():
    assert plan(any_tile(tensor(F32, m=64, k=16), m=4, k=16)).tile == Tile(m=4, k=16)
    assert plan(any_tile(tensor(F32, m=64, k=32), m=4, k=16)).tile == Tile(k=16)


def test_a6_a_run_is_all_in_or_all_out_of_bounds():
    assert plan(any_tile(tensor(F32, k=48), k=32)).tile == Tile(k=16)
    assert plan(any_tile(tensor(F32, k=44), k=32)).kind is SCATTERED


def test_a6_a_masked_run_that_is_no_power_of_two_just_stops_growing():
    assert plan(matrix_tile(F32, 1, 48), known=multiple(K, 48)).tile == Tile(k=16)


def test_a6_scattered_and_atomic_messages_have_their_own_limits():
    row = any_tile(tensor(S32, k=4096), k=256)
    assert message_bytes(plan(row, "scattered")) == 256
    assert plan(row, action=Action.ATOMIC_ADD).tile == Tile(k=32)


def test_a6_a_block_request_assumes_only_enough_to_fill_a_register():
    planned = plan(matrix_tile(BF16, 1, 128), "block")
    assert (message_bytes(planned), planned.requirements) == (64, multiple(K, 32))


@pytest.mark.parametrize(
    ("type_", "divisor", "slot_bytes"),
    [(BF16, 1, 2), (BF16, 2, 4), (BF16, 12, 8), (BF16, 16, 8), (S8, 2, 1), (S8, 4, 4)],
)
def test_a7_a_slot_is_the_largest_power_of_two_in_the_run(type_, divisor, slot_bytes):
    planned = plan(matrix_tile(type_, 8, 64), known=multiple(K, divisor))
    assert (planned.kind, planned.lane_bytes) == (SCATTERED, slot_bytes)


def test_a7_a_scattered_request_never_comes_back_as_a_block():
    row = any_tile(tensor(F32, k=4096), k=64)
    assert (plan(row).kind, plan(row, "scattered").kind) == (BLOCK, SCATTERED)


@pytest.mark.parametrize("action", [Action.ATOMIC_ADD, Action.ATOMIC_FLOAT_ADD])
def test_a7_atomics_take_one_element_a_slot(action):
    planned = plan(any_tile(tensor(F32, k=4096), k=64), action=action)
    assert (planned.kind, planned.lane_bytes) == (SCATTERED, 4)


def test_a7_sub_byte_elements_are_not_planned_as_whole_bytes():
    with pytest.raises(KernelError, match="s4 is not a whole number of bytes"):
        plan(any_tile(tensor(S4, k=4096), k=256))


def test_a8_a_message_takes_in_further_blocks_up_to_32_slots():
    planned = plan(matrix_tile(F32, 16, 4))
    assert (planned.tile, planned.message_count) == (Tile(m=8, k=4), 2)


def test_a8_narrow_slots_take_four_register_bytes():
    image = plan(matrix_tile(S8, 4, 8)).image
    assert (image.offset_bytes(Coord(k=1)), image.size_bytes()) == (4, 128)


def test_a8_each_payload_starts_on_a_register():
    planned = plan(matrix_tile(F32, 7, 5))
    starts = [planned.image.offset_bytes(m.coord) for m in planned.messages[:: planned.rounds]]
    assert starts == [64 * number for number in range(7)]


def strided(type_, pitch, base=0, alignment=64):
    layout = replace(Layout.strided(type_, Tile(m=8, k=16), {"m": pitch, "k": 1}), base=base)
    return View.of("data", tensor(type_, alignment).pointer, layout)


@pytest.mark.parametrize(
    "view", [strided(F32, 17), strided(F32, 18, base=1), strided(F32, 18, alignment=4)], ids=repr
)
def test_a9_every_term_of_every_address_is_aligned(view):
    assert plan(strided(F32, 18)).kind is BLOCK
    planned = plan(view)
    assert (planned.kind, planned.lane_bytes) == (SCATTERED, 4)


def test_a9_alignment_follows_the_targets_rules():
    assert plan(strided(F32, 18), action=Action.STORE).kind is SCATTERED
    assert plan(strided(F32, 20), action=Action.STORE).kind is BLOCK


def test_a10_masks_test_both_ends_of_a_padded_axis():
    padded = tensor(F32, w=10).compose(Tile(x=16), w=index_of("x") - 1)
    (message,) = plan(padded).messages
    assert [bool(at(message.mask, lane=n)) for n in range(16)] == [0 < n < 11 for n in range(16)]


def test_a10_an_axis_that_is_a_multiple_of_the_tile_needs_no_mask():
    view = matrix_tile(F32, 8, 32)
    masked = {size for m in plan(view, known=multiple(K, 32)).messages for size in m.mask.free}
    assert M in masked
    assert K not in masked
    planned = plan(view, known=multiple(K, 32) | multiple(M, 8))
    assert all(message.mask is TRUE for message in planned.messages)
    assert planned.requirements == multiple(K, 32) | multiple(M, 8)


@pytest.mark.parametrize(
    ("type_", "tile", "divisor", "kind", "messages", "size", "payload", "cost"),
    [
        (F32, (8, 32), 32, "open", (8, BLOCK), 128, 1024, 1536),
        (F32, (8, 32), 1, "open", (8, SCATTERED), 32 * 4, 1024, 3072),
        (F32, (8, 32), 1, "block", (16, BLOCK), 64, 1024, 2048),
        (BF16, (4, 8), 1, "open", (1, SCATTERED), 32 * 2, 128, 384),
        (BF16, (4, 8), 4, "open", (1, SCATTERED), 8 * 8, 64, 128),
    ],
)
def test_a11_register_cost(type_, tile, divisor, kind, messages, size, payload, cost):
    planned = plan(matrix_tile(type_, *tile), kind, caps=XE, known=multiple(K, divisor))
    assert (planned.message_count, planned.kind) == messages
    assert message_bytes(planned) == size
    assert (planned.payload_bytes, planned.register_cost_bytes) == (payload, cost)


def test_a12_a_compressed_prefetch_touches_each_line_once():
    planned = plan(matrix_tile(F32, 8, 64), "compressed_prefetch", Action.PREFETCH)
    assert (planned.message_count, planned.requirements) == (1, multiple(K, 16))
    offsets = [int(at(m.offset_bytes, lane=n, k=64)) for m in planned.messages for n in range(16)]
    assert sorted(offsets) == list(range(0, 8 * 64 * 4, 64))


@pytest.mark.parametrize(
    "view", [matrix_tile(F32, 8, 24), any_tile(tensor(F32, m=8, k=72), m=8, k=32)], ids=repr
)
def test_a12_the_tile_and_the_bound_are_whole_lines(view):
    with pytest.raises(Refused, match="whole cache lines"):
        plan(view, "compressed_prefetch", Action.PREFETCH)
