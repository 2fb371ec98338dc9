"""Spec items L1 to L13, and L15: blocked layouts and their algebra."""

from dataclasses import replace

import pytest

from tilewright.errors import ArgumentError, KernelError
from tilewright.ir.expr import size_symbol, variable
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import F16, F32, S4, S8, S16, S32
from tilewright.tensor import algebra
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.tags import HostDescriptor, export, layout_from_tag, parse_layout
from tilewright.tensor.tile import Coord, Region, Tile

SHAPE = Tile(a=2, b=20, c=3, d=3)
BLOCKED = layout_from_tag("aBcd16b", F32, SHAPE)
PITCHED = Layout.strided(F32, Tile(a=4, b=3), {"a": 8, "b": 1})


def parsed(text, type_=F32):
    return parse_layout(text, type_)


def strides(layout):
    return [block.stride for block in reversed(layout.blocks)]


def offsets(layout):
    return {point: layout.offset(point) for point in layout.tile.origins()}


def test_l1_a_dimension_may_own_several_blocks():
    layout = replace(parsed("2a3b4a"), base=7)
    assert layout.tile == Tile(a=8, b=3)
    for point, offset in offsets(layout).items():
        assert offset == 7 + point["a"] % 4 + 4 * point["b"] + 12 * (point["a"] // 4)


def test_l1_sizes_and_strides_may_be_symbolic():
    m, n = size_symbol("m"), size_symbol("n")
    layout = Layout.dense(F32, Tile(b=2, m=m, n=n))
    assert layout.offset(Coord(b=1, m=2, n=3)) is m * n + 2 * n + 3


def test_l2_tags_block_and_round_up():
    assert str(BLOCKED) == "2a2b3c3d16b"
    assert BLOCKED.tile["b"] == 32
    assert str(layout_from_tag("axb", F32, SHAPE)) == "2a3c3d20b"


def test_l2_printing_marks_gaps_and_unknown_strides():
    assert str(PITCHED) == "4a*3b"
    assert str(Layout(F32, (Block("b", 3, 1), Block("a", 4, None)))) == "4a?3b"


@pytest.mark.parametrize("tag", ["abc", "abcc", "abcd16b", "aBcd", "aBcd0b", "aBcd16", "aBcd16e"])
def test_l2_a_malformed_tag_is_refused(tag):
    with pytest.raises(ArgumentError, match=tag):
        layout_from_tag(tag, F32, SHAPE)


def test_l3_offsets_in_elements_and_bytes():
    point = Coord(a=1, b=17, c=2, d=1)
    assert strides(BLOCKED) == [288, 144, 48, 16, 1]
    assert (BLOCKED.offset(point), BLOCKED.offset_bytes(point)) == (545, 2180)
    based = replace(BLOCKED, base=5)
    assert (based.offset(point), based.offset(point, with_base=False)) == (550, 545)


def test_l3_offsets_may_be_symbolic():
    i = variable("i", low=0)
    assert BLOCKED.offset(Coord(b=16 * i + 1)) is 144 * i + 1
    assert substitute(BLOCKED.offset(Coord(b=i)), {i: 17}) == 145


def test_l3_the_outermost_block_never_wraps():
    assert BLOCKED.offset(Coord(b=48)) == 3 * 144


def test_l4_storage_size():
    assert BLOCKED.size_bytes() == 2304
    assert (PITCHED.size_bytes(), PITCHED.size_bytes(multiple=96)) == (128, 192)
    assert parsed("16a16b", S4).size_bytes() == 128
    assert replace(parsed("4a"), base=2).size_bytes() == 24


def test_l5_normalising_keeps_the_function():
    layout = parsed("2a1c3a2b4b")
    assert str(layout.normalised()) == "6a8b"
    assert offsets(layout.normalised()) == offsets(layout)


def test_l5_comparison_is_normalised_with_or_without_the_base():
    moved = replace(parsed("2a3a"), base=1)
    assert parsed("6a").matches(parsed("2a1b3a"))
    assert not parsed("6a").matches(moved)
    assert parsed("6a").matches(moved, with_base=False)


def test_l5_split_make_dense_and_change_type():
    assert parsed("2a12b").split_block(0, 4) == parsed("2a3b4b")
    assert PITCHED.made_dense() == parsed("4a3b")
    assert parsed("4a").with_type(F16) == parsed("4a", F16)


def test_l5_a_sub_layout_addresses_its_region():
    layout, region = parsed("4a2b8a"), Region(Tile(a=16, b=2), Coord(a=16))
    for point, offset in offsets(layout.sub(region)).items():
        assert offset == layout.offset(point + region.origin)
    with pytest.raises(KernelError):
        layout.sub(Region(Tile(a=12), Coord()))


def test_l6_inner_blocking():
    layout = layout_from_tag("ABcd8b16a2b", F32, Tile(a=16, b=64, c=3, d=3))
    assert [layout.inner_block("b", count) for count in (1, -1, None)] == [2, 16, 64]


def test_l7_restriding_scales_the_outer_blocks():
    wide = algebra.restride(parsed("4a8b"), 0, 2)
    assert strides(wide) == [16, 2]
    assert algebra.restride(wide, 0, 1) == parsed("4a8b")
    with pytest.raises(KernelError, match="divides"):
        algebra.restride(wide, 0, 3)


def test_l8_reinterpreting_goes_both_ways():
    assert algebra.reinterpret(parsed("16a16b", S8), S32) == parsed("16a4b", S32)
    assert algebra.reinterpret(parsed("16a4b", S32), S8) == parsed("16a16b", S8)


@pytest.mark.parametrize(
    "layout",
    [
        parsed("4a6b", S8),
        algebra.restride(parsed("4a8b", S8), 0, 2),
        replace(parsed("4a8b", S8), base=2),
        replace(parsed("4a8b", S8), base=size_symbol("base")),
        Layout.strided(S8, Tile(a=2, b=4), {"a": 6, "b": 1}),
    ],
)
def test_l8_reinterpreting_needs_even_division(layout):
    assert algebra.reinterpret(layout, S32) is None


def test_l9_a_copy_widens_as_far_as_both_sides_and_the_tile_allow():
    six, eight, crossed = (parsed(text, S8) for text in ("4a6b", "4a8b", "8b4a"))
    assert algebra.widen_copy(six, six) == (parsed("4a3b", S16),) * 2
    assert algebra.widen_copy(eight, eight) == (parsed("4a2b", S32),) * 2
    assert algebra.widen_copy(eight, eight, Tile(b=2)) == (parsed("4a4b", S16),) * 2
    assert algebra.widen_copy(eight, crossed) == (eight, crossed)


def test_l10_aligning_cuts_blocks_where_the_other_layout_does():
    assert algebra.align(parsed("32a"), parsed("4a2b8a")) == parsed("4a8a")
    one, other = parsed("2a2b16a"), parsed("8a2b4a")
    for layout in (algebra.align(one, other), algebra.align(other, one)):
        assert [block.size for block in layout.blocks_of("a")] == [4, 4, 2]


def test_l11_an_inner_tile_grows_a_prime_at_a_time():
    tiles, outside = zip(*algebra.grow_inner_tiles(parsed("2a12b")), strict=True)
    assert list(map(str, tiles)) == ["b2", "b4", "b12", "a2 b12"]
    assert outside[1].blocks == (Block("b", 3, 4), Block("a", 2, 12))


def test_l12_the_largest_inner_tile_within_a_budget():
    assert algebra.largest_inner_tile(parsed("8a12b"), 32) == Tile(a=2, b=12)
    assert algebra.largest_inner_tile(PITCHED, 6) == Tile(a=2, b=3)
    assert algebra.largest_inner_tile(PITCHED, 6, dense_only=True) == Tile(b=3)


def test_l13_remapping_renames_merges_and_drops():
    assert algebra.remap(parsed("2a3b4c"), {"c": "b"}) == parsed("2a12b")
    assert algebra.remap(parsed("2a1b4c"), {"a": "m", "b": None}) == parsed("2m4c")
    with pytest.raises(KernelError, match="change the size"):
        algebra.remap(parsed("2a3b"), {"b": None})


def test_l15_export_for_the_host():
    expected = HostDescriptor((2, 20, 3, 3), (2, 32, 3, 3), (288, 144, 48, 16), ((1, 16),), 7)
    assert export(replace(BLOCKED, base=7), SHAPE) == expected
    with pytest.raises(ArgumentError, match="not dense"):
        export(algebra.restride(BLOCKED, 0, 2), SHAPE)
