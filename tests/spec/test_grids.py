"""Spec items G1 to G6: grids of subgroups, and the division of layouts among them."""

import itertools

import pytest

from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.expr import TRUE, variable
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import F32
from tilewright.tensor.grid import Dealer, Grid, best_split, exact_split, split_tile
from tilewright.tensor.tags import parse_layout
from tilewright.tensor.tile import Coord, Region, Tile


def sources(grid):
    return [axis.source for axis in grid.axes]


def members(part, whole):
    """The bindings of the whole grid's indices that belong to a part of it."""
    points = itertools.product(*(range(axis.extent) for axis in whole.axes))
    bindings = (dict(zip(sources(whole), point, strict=True)) for point in points)
    return [binding for binding in bindings if substitute(part.is_member, binding)]


def assert_one_owner_each(layout, split, whole):
    owned = [
        layout.offset(
            Coord((d, substitute(x, binding)) for d, x in split.region.origin.items()) + p
        )
        for binding in members(split.grid, whole)
        for p in split.region.tile.origins()
    ]
    assert sorted(owned) == list(range(layout.tile.elements))


def test_g1_size_lookup_equality_and_printing():
    grid = Grid.of([2, 8])
    assert (grid.size, str(grid), grid.is_member) == (16, "2 x 8", TRUE)
    assert grid.axis_of(sources(grid)[1]) == 1
    assert grid == Grid.of([2, 8]) != Grid.of([8, 2])
    given = variable("warp", low=0, high=3)
    assert Grid.of([4], [given]).axes[0].index is given


def test_g1_selecting_and_resizing():
    grid = Grid.of([2, 8])
    assert grid.select([1]).axes == grid.axes[1:]
    assert str(grid.resized([2, 3])) == "2 x 3"


def test_g1_quirk_selecting_and_resizing_keep_the_membership_test():
    grid = Grid.of([2, 8])
    smaller = grid.resized([2, 3])
    assert smaller.is_member is (sources(grid)[1] < 3)
    assert smaller.select([0]).is_member is smaller.select([1]).is_member is smaller.is_member


def test_g2_a_slice_has_a_rebased_index_and_only_the_comparisons_needed():
    grid = Grid.of([8])
    (i,) = sources(grid)
    middle, first = grid.slice(0, 2, 4), grid.slice(0, 0, 4)
    assert (middle.axes[0].index, middle.is_member) == (i - 2, arith.within(i - 2, 4))
    assert (first.axes[0].index, first.is_member) == (i, i < 4)
    assert grid.slice(0, 4, 4).is_member is (i >= 4)


def test_g2_slices_nest():
    grid = Grid.of([8])
    middle = grid.slice(0, 2, 4)
    assert [[*m.values()] for m in members(middle.slice(0, 1, 2), grid)] == [[3], [4]]
    with pytest.raises(KernelError, match="not within"):
        middle.slice(0, 3, 2)


def test_g3_halving_takes_the_last_even_axis():
    grid = Grid.of([4, 2, 1])
    first, second = grid.halve(), grid.halve(second=True)
    assert str(first) == str(second) == "4 x 1 x 1"
    assert {m[sources(grid)[1]] for m in members(first, grid)} == {0}
    assert {m[sources(grid)[1]] for m in members(second, grid)} == {1}
    assert Grid.of([3, 1]).halve() is None


def test_g4_factors_are_dealt_last_axis_first():
    grid = Grid.of([2, 8, 1])
    (i0, i1, _), dealer = sources(grid), Dealer(grid)
    assert [dealer.take(n) for n in (4, 2, 2)] == [i1 % 4, i1 // 4, i0]
    with pytest.raises(KernelError, match="does not divide"):
        Dealer(grid).take(3)


def test_g5_an_exact_split_gives_each_element_one_owner():
    layout, grid = parse_layout("16a32b", F32), Grid.of([2, 4])
    (i0, i1), split = sources(grid), exact_split(layout, grid)
    assert split.region == Region(Tile(a=2, b=32), Coord(a=2 * i1 + 8 * i0))
    assert [(block.dim, block.size) for block in split.distributed] == [("a", 8)]
    assert_one_owner_each(layout, split, grid)


def test_g5_the_tile_may_be_prescribed():
    layout, grid = parse_layout("16a32b", F32), Grid.of([2, 4])
    split = exact_split(layout, grid, Tile(a=4, b=16))
    assert split.region.tile == Tile(a=4, b=16)
    assert_one_owner_each(layout, split, grid)


def test_g5_an_uneven_split_fails():
    assert exact_split(parse_layout("6a5b", F32), Grid.of([4])) is None
    assert exact_split(parse_layout("4a4b", F32), Grid.of([2]), Tile(a=4)) is None
    assert exact_split(parse_layout("6a4b", F32), Grid.of([4]), Tile(b=6)) is None


def test_g5_splitting_by_a_number_gives_a_tile():
    assert split_tile(parse_layout("16a32b", F32), 4) == Tile(a=4, b=32)


def test_g6_the_best_split_guards_off_the_threads_it_leaves_out():
    grid = Grid.of([4])
    (i,), split = sources(grid), best_split(parse_layout("6a4b", F32), grid)
    assert (split.grid.size, split.region.tile) == (3, Tile(a=2, b=4))
    assert split.grid.is_member is (i < 3)
    assert [substitute(split.region.origin["a"], {i: n}) for n in range(3)] == [0, 2, 4]


@pytest.mark.parametrize("text", ["7a", "6a4b", "3a5b2a", "2a9b", "1a"])
@pytest.mark.parametrize("extents", [[4], [2, 3], [3, 1, 4]])
def test_g6_every_best_split_is_exact(text, extents):
    layout, grid = parse_layout(text, F32), Grid.of(extents)
    assert_one_owner_each(layout, best_split(layout, grid), grid)
