"""TMA copies: what the planner makes of a view, and the reason for each refusal."""

from dataclasses import replace

import pytest

from tests.spec.planning import K, M, any_tile, at, multiple, tensor
from tilewright.ir import arith, values
from tilewright.ir.expr import variable
from tilewright.ir.stmt import Action, Im2col
from tilewright.ir.types import BF16, F32, INDEX, Space, pointer_type
from tilewright.plan.copy import LinearCopy, plan_copy, stage_tile
from tilewright.plan.request import Refused, Request
from tilewright.plan.tma import plan_tma
from tilewright.targets.cuda.table import SM90
from tilewright.tensor.grid import Grid
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View

LANE = variable("lane", INDEX.with_lanes(32), 0, 31)
STAGING = variable("staging", pointer_type(Space.STAGING), multiple=1024)
MATRIX = tensor(BF16, m=1000, k=128)


def staged(view, row_dim="k", type_=None):
    return stage_tile(view.extents, type_ or view.type, row_dim).at("staged", STAGING)


def tma_plan(view, action=Action.LOAD, into=None, **request):
    return plan_tma(Request(action, view, LANE, **request), into or staged(view), SM90.tma)


def tile(view):
    return any_tile(view, m=64, k=64)


def strided(**strides):
    sizes = Tile(dict.fromkeys(strides, 3)) | Tile(m=1000, k=60)
    return tile(View.of("data", MATRIX.pointer, Layout.strided(BF16, sizes, strides)))


def padded_rows(step):
    rows = tensor(BF16, r=1000, k=128)
    return tile(rows.compose(Tile(m=128, k=128), r=step * index_of("m") - 1))


def windows(padding=1, dilation=1, size=14):
    """Rows that count through images and positions, for one of 3 x 3 taps."""
    outputs = size + 2 * padding - 2 * dilation
    moves = {
        axis: index_of(position) + dilation * index_of(tap) - padding
        for axis, position, tap in ("hyr", "wxs")
    }
    rows = Tile(n=4, y=outputs, x=outputs)
    view = tensor(BF16, n=4, h=size, w=size, k=64).compose(rows | Tile(r=3, s=3, k=64), **moves)
    return tile(view.fuse("m", rows))


def test_a_ragged_matrix_tile_is_one_clipped_copy():
    plan = tma_plan(tile(MATRIX))
    surface = plan.tensor_map
    assert (surface.sizes, surface.strides_bytes) == ((128, 1000), (256,))
    assert (surface.box, surface.swizzle_bytes, plan.total_bytes) == ((64, 64), 128, 8192)
    (message,) = plan.messages
    assert [at(x, m_tile=15, k_tile=1) for x in message.coordinates] == [64, 960]


def test_a_tile_wider_than_a_swizzled_row_takes_several_copies():
    plan = tma_plan(any_tile(MATRIX, m=8, k=128))
    assert [message.staging_offset_bytes for message in plan.messages] == [0, 1024]


def test_windows_over_fused_rows_are_gathered():
    plan = tma_plan(windows())
    assert plan.tensor_map.gather == Im2col(64, (-1, -1), (-1, -1))
    (message,) = plan.messages
    assert [at(x, m_tile=4) for x in message.coordinates] == [0, 3, 3, 1]
    assert [at(shift, r_tile=2, s_tile=1) for shift in message.shifts] == [1, 2]


def test_symbolic_sizes_need_facts_which_become_requirements():
    view = tile(tensor(BF16, m=M, k=K))
    with pytest.raises(Refused, match="strides of n x 16 bytes"):
        tma_plan(view)
    assert tma_plan(view, known=multiple(K, 8)).requirements == multiple(K, 8)


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (tile(tensor(BF16, 8, m=1000, k=128)), "an address that is a multiple of 16 bytes"),
        (tile(tensor(BF16, m=1000, k=100)), "positive strides of n x 16 bytes, not 200"),
        (strided(m=-64, k=1), "positive strides"),
        (strided(m=2**40, k=1), "positive strides"),
        (strided(m=128, k=2), "k to be contiguous"),
        (MATRIX.tile(Tile(m=64, k=64), {"k": 4}), "each row to start on a multiple of 16 bytes"),
        (any_tile(MATRIX, m=64, k=4), "multiples? of 16 bytes"),
        (tile(tensor(BF16, m=2**31, k=64)), "axes shorter than 2\\^31"),
        (strided(a=2**26, b=2**23, c=2**20, d=2**17, m=64, k=1), "at most 5 axes, not 6"),
        (padded_rows(9), "steps of at most 8"),
        (padded_rows(-1), "along the padded axis r by one even step"),
        (replace(tile(MATRIX), fill=values.constant(1, BF16)), "to read as zero"),
        (tile(MATRIX.where("band", index_of("m") - index_of("k"), 3)), "the bound of an axis"),
        (windows(padding=200), "a constant padding within 128"),
        (windows(padding=128, dilation=128), "shifts below 256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_what_was_needed(view, reason):
    with pytest.raises(Refused, match=f"TMA( tile| im2col)?: needs .*{reason}"):
        tma_plan(view)


def test_tma_converts_nothing():
    with pytest.raises(Refused, match="bf16 becomes f32"):
        tma_plan(tile(MATRIX), into=staged(tile(MATRIX), type_=F32))


def test_only_a_load_may_have_ragged_rows_or_gather():
    for view, reason in ((strided(m=64, k=1), "multiples of 16 bytes"), (windows(), "even step")):
        assert tma_plan(view).messages
        with pytest.raises(Refused, match=reason):
            tma_plan(view, Action.STORE)


def test_the_copy_that_replaces_tma_keeps_the_reason():
    view, grid = tile(tensor(BF16, m=1000, k=100)), Grid.of([1], [arith.as_index(0)])
    copy = plan_copy(Request(Action.LOAD, view, LANE), staged(view), grid, SM90)
    assert isinstance(copy, LinearCopy)
    assert (copy.asynchronous, copy.in_global.lane_bytes) == (True, 8)
    assert [refusal.plan for refusal in copy.refusals] == ["TMA"]
