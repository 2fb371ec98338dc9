"""The spec's items on placement, offsets and passes, from their worked examples."""

from dataclasses import replace

import pytest

from tests.passes.kernels import (
    GROUP,
    LANE,
    PLAIN,
    SOURCE,
    VECTOR,
    WITH_HEADERS,
    counter,
    find,
    floats,
    kernel_of,
    load,
    load_2d,
    loop,
    register,
    store,
)
from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Address, Buffer, size_symbol, variable
from tilewright.ir.printer import format_block
from tilewright.ir.rewrite import substitute
from tilewright.ir.stmt import Action, Alloc, For, If, Let, Send, Send2D, Set
from tilewright.ir.types import F32, INDEX, Space
from tilewright.passes.fold_pointer_offsets import fold_pointer_offsets
from tilewright.passes.hoist_header_fields import hoist_header_fields
from tilewright.passes.materialise_headers import materialise_headers
from tilewright.passes.pipeline import format_trace, lower
from tilewright.passes.place_buffers import place_buffers
from tilewright.passes.place_values import place_values
from tilewright.passes.reduce_strength import reduce_strength
from tilewright.passes.usage import peak_register_bytes, peak_staging_bytes

INNER, MIDDLE, OUTER = counter("i", 8), counter("j", 3), counter("l", 5)
X, Y = register("x"), register("y")
N = register("n", INDEX)
PITCH = size_symbol("pitch")


def lines(kernel):
    return format_block(kernel.body).splitlines()


def increments(kernel):
    """What each loop adds to each offset, innermost loop first."""
    loops = reversed(find(For, kernel.body))
    return [[s.value - s.slot for s in each.body if isinstance(s, Set)] for each in loops]


def initial_values(kernel):
    return [stmt.value for stmt in kernel.body if isinstance(stmt, Set)]


def test_i4_values_are_computed_once_where_they_are_invariant():
    offset = 4 * INNER + 64 * MIDDLE + 512 * GROUP
    inner = loop(
        INNER, Let(variable("unused"), INNER * 3), Set(N, offset + 16), Set(N, offset + 32)
    )
    assert lines(place_values(kernel_of(loop(MIDDLE, inner)))) == [
        "v = 512*group",
        "for j in 0 .. 3:",
        "  v1 = 64*j + v",
        "  for i in 0 .. 8:",
        "    v2 = 4*i + v1",
        "    n <- v2 + 16",
        "    n <- v2 + 32",
    ]


def test_i4_names_keep_what_is_known_of_their_values():
    kernel = place_values(kernel_of(loop(INNER, Set(N, 512 * GROUP + INNER))))
    assert kernel.body[0].var.bounds == (0, 512, 512)


def test_i4_conjunctions_are_grouped_by_depth_and_uniformity():
    mask = (INNER < 5) & (MIDDLE < 2) & (GROUP < 1) & (LANE < 9)
    kernel = place_values(kernel_of(loop(MIDDLE, loop(INNER, load(X, 0, mask)))))
    assert [str(let.value) for let in find(Let, kernel.body)] == [
        "group < 1",
        "lane < 9",
        "v and j < 2",
    ]
    assert str(find(Send, kernel.body)[0].mask) == "v2 and i < 5 and v1"


def test_i4_values_stay_in_their_branch_and_behind_writes():
    inner = loop(INNER, Set(X, floats(N * 3)), Set(Y, floats(GROUP)))
    kernel = kernel_of(If(GROUP < 1, (loop(MIDDLE, inner, Set(N, N + 1)),)))
    assert lines(place_values(kernel)) == [
        "if group < 1:",
        "  v = f32(group)",
        "  for j in 0 .. 3:",
        "    v1 = f32(3*n)",
        "    for i in 0 .. 8:",
        "      x <- v1",
        "      y <- v",
        "    n <- n + 1",
    ]


def test_i4_a_deep_graph_does_not_become_a_tree():
    value = X
    for _ in range(40):
        value = value * value
    assert len(place_values(kernel_of(Set(X, value))).body) == 40


def test_i5_allocations_leave_loops_for_the_smallest_scope():
    branch = If(GROUP < 1, (loop(INNER, Alloc(Y.buffer), Set(Y, X)),))
    kernel = kernel_of(Alloc(N.buffer), Alloc(X.buffer), Set(X, floats(LANE)), branch)
    assert lines(place_buffers(kernel)) == [
        "alloc x: f32x16[1]",
        "x <- f32(lane)",
        "if group < 1:",
        "  alloc y: f32x16[1]",
        "  for i in 0 .. 8:",
        "    y <- x",
    ]


def test_i5_peak_usage_is_read_from_the_ir():
    tile = Buffer("tile", F32, 100, Space.STAGING)
    small, large = (Buffer("side", VECTOR, count) for count in (2, 3))
    sides = [(Alloc(side), Set(side.slots[0], X)) for side in (small, large)]
    kernel = kernel_of(
        Alloc(tile),
        Alloc(X.buffer),
        If(GROUP < 1, *sides),
        Alloc(Y.buffer),
        store(Y, 0, pointer=Address(tile)),
    )
    assert peak_register_bytes(kernel) == 64 + 3 * 64
    assert peak_staging_bytes(kernel) == 400


def test_b6_an_offset_is_a_shared_scalar_a_shift_and_a_lane_vector():
    offset = 256 * INNER + 8 * LANE + 4096 * GROUP
    kernel = reduce_strength(kernel_of(loop(INNER, load(X, offset), load(Y, offset + 128))))
    allocation, start, _ = kernel.body
    first, second = find(Send, kernel.body)
    assert (allocation.buffer.type, start.value) == (INDEX, 0)
    assert first.pointer is second.pointer is SOURCE + 4096 * GROUP
    assert (first.offset, second.offset) == (start.slot + 8 * LANE, start.slot + 8 * LANE + 128)


def test_b7_increments_rewind_the_loop_inside():
    message = load(X, 4 * INNER + 100 * MIDDLE + 1000 * OUTER)
    kernel = reduce_strength(kernel_of(loop(OUTER, loop(MIDDLE, loop(INNER, message)))))
    assert increments(kernel) == [[4], [68], [700]]
    offset = kernel.body[0].buffer
    assert (offset.low, offset.multiple) == (0, 4)
    assert offset.high >= 5000


def test_b7_zero_increments_vanish_and_starts_go_into_the_offset():
    nest = loop(MIDDLE, loop(INNER, load(X, 4 * INNER + 32 * MIDDLE)), start=1)
    kernel = reduce_strength(kernel_of(nest))
    assert increments(kernel) == [[4], []]
    assert initial_values(kernel) == [32]


def test_b7_compound_increments_are_computed_once_outside():
    rows = 4 * PITCH * MIDDLE
    nest = loop(MIDDLE, loop(INNER, load(X, rows + 4 * INNER), store(X, rows + 8 * INNER)))
    kernel = place_values(reduce_strength(kernel_of(nest, sizes=[PITCH])))
    (let,) = find(Let, kernel.body)
    assert let in kernel.body
    assert increments(kernel)[1] == [let.var - 32, let.var - 64]


def test_b8_equal_offsets_share_scalar_storage_and_invariant_ones_have_none():
    column = 16 * INNER + LANE
    body = (
        load(X, 64 * INNER, column < PITCH),
        load(Y, 64 * INNER + 640, (column + 3 < PITCH) & (GROUP < 1)),
        store(X, 64 * GROUP),
    )
    kernel = reduce_strength(kernel_of(loop(INNER, *body), sizes=[PITCH]))
    assert [alloc.buffer.type for alloc in find(Alloc, kernel.body)] == [INDEX, INDEX]
    assert increments(kernel) == [[16, 64]]


def test_b10_a_2d_header_advances_base_x_and_y_separately():
    message = replace(
        load_2d(64 * MIDDLE, 32 * INNER, 8 * MIDDLE), action=Action.PREFETCH, slots=()
    )
    kernel = lower(kernel_of(loop(MIDDLE, loop(INNER, message))), WITH_HEADERS)
    (sent,) = find(Send2D, kernel.body)
    header = sent.header
    innermost = find(For, kernel.body)[-1].body
    assert header.address.buffer.alignment == 64
    assert sent.mask is TRUE
    assert [s.slot for s in innermost[: innermost.index(sent)]] == [
        header.address,
        header.x,
        header.y,
    ]
    outer = find(For, kernel.body)[0].body
    assert [s.value - s.slot for s in outer if isinstance(s, Set)] == [-256, 8, 64]


def test_t1_pointer_offsets_fold_into_every_lane():
    (message,) = fold_pointer_offsets(kernel_of(load(X, 4 * LANE, pointer=SOURCE + 64))).body
    assert message.pointer is SOURCE
    assert [substitute(message.offset, {LANE: n}) for n in range(4)] == [64, 68, 72, 76]


def test_t1_passes_can_be_traced():
    trace = []
    kernel = kernel_of(Alloc(X.buffer), load(X, 0, pointer=SOURCE + 64), store(X, 0))
    assert lower(kernel, PLAIN, trace) is trace[-1].kernel
    headings = [line.split()[1] for line in format_trace(trace).splitlines() if line[:2] == "=="]
    assert headings == ["input", "fold_pointer_offsets"]


def test_t2_a_1d_header_holds_the_address():
    message = load(X, 4 * (LANE + 8), LANE < 3, values.constant(1, F32))
    kernel = materialise_headers(kernel_of(message), WITH_HEADERS)
    _, filled, sent = kernel.body
    assert filled == Set(sent.header, values.cast(SOURCE, INDEX) + 4 * LANE + 32)
    assert (sent.mask, sent.fill) == (message.mask, message.fill)
    assert materialise_headers(kernel, WITH_HEADERS) == kernel


def test_t2_a_staging_header_fits_32_bits():
    tile = Buffer("tile", F32, 64, Space.STAGING)
    kernel = materialise_headers(kernel_of(load(X, 64, pointer=Address(tile))), WITH_HEADERS)
    assert 0 <= kernel.body[0].buffer.low <= kernel.body[0].buffer.high < 2**31


def test_t2_2d_fields_follow_the_hardware():
    kernel = materialise_headers(kernel_of(load_2d(0, 16, 3)), WITH_HEADERS)
    assert initial_values(kernel)[1:] == [199, 49, 207, 16, 3, 0x00011F0F]


def hoisted_fields(kernel):
    header = find(Send2D, kernel.body)[0].header
    outside = {stmt.slot for stmt in hoist_header_fields(kernel).body if isinstance(stmt, Set)}
    return [name for name, slot in vars(header).items() if slot in outside]


def with_header(message):
    return place_buffers(materialise_headers(kernel_of(loop(INNER, message)), WITH_HEADERS))


def test_t3_unchanging_fields_move_to_the_allocation():
    kernel = with_header(load_2d(0, 32 * INNER, 3))
    assert hoisted_fields(kernel) == ["width", "height", "pitch", "y", "shape"]


@pytest.mark.parametrize("height", [INNER + 1, N], ids=["out of scope", "mutable"])
def test_t3_a_field_that_varies_stays(height):
    assert "height" not in hoisted_fields(with_header(load_2d(0, 0, 0, height)))


def test_t3_a_field_that_differs_between_users_stays():
    allocation, nest = with_header(load_2d(0, 0, 0)).body
    message = nest.body[-1]
    body = (*nest.body, Set(message.header.height, arith.as_index(9)), message)
    assert hoisted_fields(kernel_of(allocation, replace(nest, body=body))) == [
        *("width", "pitch", "x", "y", "shape")
    ]
