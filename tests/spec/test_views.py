"""Spec items V1 to V12: views and masks.

The running example is a row of 10 pixels of 16 channels, read with stride 2 and padding 1.
"""

import pytest

from tilewright.ir import arith
from tilewright.ir.expr import FALSE, TRUE, size_symbol, variable
from tilewright.ir.requirements import Requirements
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import F16, F32, Space, pointer_type
from tilewright.tensor.algebra import largest_inner_tile
from tilewright.tensor.grid import Grid, best_split
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.mask import MaskTable, coarsen, fold_onto_lanes
from tilewright.tensor.tags import layout_from_tag, parse_layout
from tilewright.tensor.tile import Coord, Region, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tensor.window import bounding_window

POINTER = variable("src", pointer_type(Space.GLOBAL))
ow, kw = index_of("ow"), index_of("kw")
i = variable("i", low=0, high=3)
p, q = i < 1, i < 2


def identity(layout, shape=None):
    return View.of("src", POINTER, layout, shape)


ROW = identity(Layout.dense(F16, Tile(iw=10, ic=16)))


def windows(iw):
    return ROW.compose(Tile(ow=5, kw=3, ic=16), iw=iw)


WHOLE = windows(2 * ow + kw - 1)
EXAMPLE = WHOLE.tile(Tile(ow=4))


def channels(count, tag):
    shape = Tile(n=2, c=count)
    return identity(layout_from_tag(tag, F32, shape), shape)


def test_v1_a_view_makes_a_convolution_a_matrix():
    view = windows(2 * ow + 3 * kw - 2)
    for point in view.extents.origins():
        iw = 2 * point["ow"] + 3 * point["kw"] - 2
        assert view.position(point) == Coord(iw=iw, ic=point["ic"])
        assert bool(view.test(point)) == (0 <= iw < 10)


def test_v1_an_axis_may_be_constant():
    view = ROW.compose(Tile(ic=16), iw=3)
    assert (view.offset(Coord(ic=2)), view.masks()) == (50, [])


def test_v1_an_identity_view_has_tests_only_where_asked():
    assert ROW.masks() == []
    bounded = ROW.where("iw", index_of("iw"), 7)
    assert [bounded.test(Coord(iw=n)) for n in (6, 7)] == [TRUE, FALSE]


def test_v2_steps():
    assert [EXAMPLE.step("iw", dim) for dim in ("ow", "kw", "ic")] == [2, 1, 0]
    assert windows(ow // 2 + kw).step("iw", "ow") is None
    assert windows(ow * kw).step("iw", "ow") is None


def test_v3_addresses_with_and_without_the_origin():
    view, point = WHOLE.tile(Tile(ow=1), Coord(ow=i)), Coord(kw=2, ic=5)
    assert view.position(point) == Coord(iw=2 * i + 1, ic=5)
    assert view.offset(point) is 32 * i + 21
    assert view.offset_bytes(point) is 64 * i + 42
    assert view.offset_bytes(point, with_origin=False) == 42


def test_v3_a_fused_dimension_counts_through_its_parts():
    parts = Tile(kw=3, ic=16)
    fused = WHOLE.fuse("k", parts)
    for k, part in enumerate(parts.origins()):
        point = Coord(ow=i) + part
        assert fused.offset(Coord(ow=i, k=k)) is WHOLE.offset(point)
        assert fused.test(Coord(ow=i, k=k)) is WHOLE.test(point)


def test_v4_sub_views_add_origins_which_can_be_substituted():
    view = WHOLE.tile(Tile(ow=2), Coord(ow=i)).sub(Region(Tile(ic=4), Coord(ow=1, ic=8)))
    assert (view.extents, view.origin) == (Tile(ic=4), Coord(ow=i + 1, ic=8))
    assert view.substituted({i: 2}).origin == Coord(ow=3, ic=8)


def test_v4_another_type_and_dense_storage():
    pitched = identity(Layout.strided(F16, Tile(a=4, b=3), {"a": 8, "b": 1}))
    copy = pitched.stored_as("copy", POINTER, pitched.layout().made_dense().with_type(F32))
    assert (pitched.offset_bytes(Coord(a=1)), copy.offset_bytes(Coord(a=1))) == (16, 12)


def test_v4_splitting_over_a_grid_and_the_largest_inner_tile():
    grid = Grid.of([4], [i])
    own = EXAMPLE.sub(best_split(EXAMPLE.layout(), grid).region)
    assert (own.extents, own.origin) == (Tile(kw=3, ic=16), Coord(ow=i))
    assert largest_inner_tile(EXAMPLE.layout(), 50) == Tile(kw=3, ic=16)


def test_v4_tiles_cover_the_view():
    tiles = list(EXAMPLE.tiles(Tile(ow=2, ic=8)))
    points = [tile.origin + point for tile in tiles for point in tile.extents.origins()]
    assert len(points) == 192
    assert set(points) == set(EXAMPLE.extents.origins())


def test_v5_the_layout_of_a_view_may_overlap():
    blocks = Block("ic", 16, 1), Block("kw", 3, 16), Block("ow", 4, 32)
    assert EXAMPLE.layout() == Layout(F16, blocks, -16)
    assert EXAMPLE.layout().made_dense() == parse_layout("4ow3kw16ic", F16)


def test_v5_a_step_that_varies_gives_an_unknown_stride():
    assert Block("ow", 5, None) in windows(ow // 2 + kw).layout().blocks


def test_v5_an_axis_of_size_one_does_not_stop_fusing():
    assert identity(parse_layout("2a1b8a", F16)).layout() == parse_layout("16a", F16)


def test_v5_an_identity_view_gives_its_layout_back():
    layout = parse_layout("2a3b4a", F16)
    assert identity(layout).layout().matches(layout)
    assert identity(layout).layout().size_bytes() == 48


def test_v6_alignment():
    line = identity(parse_layout("1024x", F16))
    assert line.tile(Tile(x=8), Coord(x=48 * i + 32)).alignment() == 32
    assert (line.alignment(), line.alignment(Coord(x=256)), line.alignment(Coord(x=3))) == (
        128,
        128,
        2,
    )


def test_v7_a_whole_block_shares_its_tail_mask():
    view = channels(40, "aB16b").tile(Tile(c=64))
    coarse = view.masks(exact=False)
    assert [bool(view.test(Coord(c=c), coarse)) for c in range(64)] == [True] * 48 + [False] * 16
    assert {view.test(Coord(c=16 * i + c), coarse) for c in range(16)} == {i < 3}


def test_v7_a_plain_axis_has_an_exact_tail_and_no_overrun_has_none():
    c = variable("c", low=0, high=31)
    view = channels(20, "ab")
    assert view.tile(Tile(c=32)).test(Coord(c=c)) is (c < 20)
    assert view.tile(Tile(c=5), Coord(c=5 * i)).masks() == []


def test_v7_a_symbolic_size_needs_no_tail_if_the_tile_divides_it():
    size = size_symbol("size")
    view = channels(size, "ab").tile(Tile(c=8), Coord(c=8 * i))
    assert [mask.name for mask in view.masks()] == ["c"]
    known = Requirements([arith.equal(size % 16, 0)])
    assert view.masks(known=known) == view.tile(Tile(c=3), Coord(c=3)).masks(known=known) == []
    assert [mask.name for mask in view.tile(Tile(c=3), Coord(c=6)).masks(known=known)] == ["c"]


def test_v8_exact_masks_include_bounds_inside_zero_padding():
    view = channels(20, "aB16b").tile(Tile(c=32))
    assert view.masks(exact=False) == []
    assert [mask.name for mask in view.masks()] == ["c"]
    assert [view.test(Coord(c=c)) for c in (19, 20)] == [TRUE, FALSE]


def test_v9_a_mask_table_has_a_predicate_for_each_element():
    table = EXAMPLE.mask_table(Requirements())
    false = [point for point in EXAMPLE.extents.origins() if table[point] is not TRUE]
    assert false == [Coord(ic=ic) for ic in range(16)]
    assert table.sub(Region(Tile(kw=3), Coord(ic=4))).flat() == [FALSE, TRUE, TRUE]
    assert set(EXAMPLE.mask_table(Requirements(), names=["ic"]).flat()) == {TRUE}


def test_v9_predicates_are_shared_and_simplified_under_constraints():
    view = WHOLE.tile(Tile(ow=1), Coord(ow=i))
    assert set(view.mask_table(Requirements()).flat()) == {i > 0, TRUE}
    assert set(view.mask_table(Requirements([i > 0])).flat()) == {TRUE}


def test_v9_quirk_an_element_without_a_mask_is_true():
    assert MaskTable(Tile(a=2), {Coord(a=1): p}).flat() == [TRUE, p]


def test_v10_a_table_coarsens_only_where_each_unit_is_uniform():
    assert coarsen([p] * 4 + [q] * 4, 8 // F16.bytes) == [p, q]
    assert coarsen([p] * 4 + [q] * 4, 16 // F16.bytes) is None


def test_v11_a_table_folds_onto_lanes():
    assert fold_onto_lanes([p, q, p, q], 2) == [p, q]
    assert fold_onto_lanes([p, p, q, q], 2) is None
    assert fold_onto_lanes([p, p, p], 2) is None


def staged_reader(window):
    return window.read_from(identity(Layout.dense(F16, window.box.extents)))


def test_v12_overlapping_windows_are_staged_once():
    window = bounding_window(EXAMPLE)
    assert (window.box.extents, window.box.origin) == (Tile(iw=9, ic=16), Coord(iw=-1))
    assert window.axes["iw"] is 2 * ow + kw
    assert [window.box.test(Coord(iw=n)) for n in (0, 1)] == [FALSE, TRUE]
    assert staged_reader(window).masks() == []


def test_v12_quirk_a_negative_step_moves_the_origin():
    window = bounding_window(windows(ow - 2 * kw + 1).tile(Tile(ow=4)))
    assert (window.box.extents["iw"], window.box.origin["iw"]) == (8, -3)


@pytest.mark.parametrize("iw", [2 * ow + kw - 1, ow - 2 * kw + 1, ow + kw - size_symbol("pad", 0)])
def test_v12_reading_the_box_gives_the_original_elements(iw):
    view = windows(iw).tile(Tile(ow=2, ic=2), Coord(ow=i, ic=4))
    window = bounding_window(view)
    for point in view.extents.origins():
        in_box = staged_reader(window).position(point)
        assert window.box.offset(in_box) is view.offset(point)
        for start in range(4):
            tests = window.box.test(in_box), view.test(point)
            assert substitute(tests[0], {i: start}) is substitute(tests[1], {i: start})


def test_v12_uneven_steps_and_other_masks_are_refused():
    assert bounding_window(windows(ow // 2 + kw)) is None
    assert bounding_window(windows(size_symbol("stride") * ow + kw)) is None
    assert bounding_window(WHOLE.where("band", ow - kw, 2)) is None
