"""Spec items P4 and P5: tiles, coordinates and regions."""

from tilewright.ir.expr import size_symbol, variable
from tilewright.tensor.tile import Coord, Region, Tile, nest

i = variable("i", low=0, high=7)


def test_p4_absent_names_have_extent_one_and_coordinate_zero():
    assert (Tile(m=4)["n"], Coord(m=i)["n"]) == (1, 0)
    assert {Tile(m=4, n=1), Tile(m=4)} == {Tile(m=4)}
    assert Coord(m=i, n=0) == Coord(m=i) != Coord(m=1)


def test_p4_a_tile_counts_its_elements():
    n = size_symbol("n")
    assert (Tile().elements, Tile(m=4, n=8).elements) == (1, 32)
    assert Tile(m=4, n=n).elements is 4 * n


def test_p4_points_and_sub_tile_origins_are_visited_in_order():
    tile = Tile(m=2, n=6)
    points = [Coord(m=m, n=n) for m in range(2) for n in range(6)]
    assert list(tile.origins()) == points == [tile.unravel(at) for at in range(12)]
    assert list(tile.origins(Tile(m=2, n=3))) == [Coord(), Coord(n=3)]


def test_p5_nesting_adds_origins_and_keeps_the_inner_extents():
    outer = Region(Tile(m=16, n=32), Coord(m=16 * i, n=32))
    nested = nest(outer, Region(Tile(m=4, n=8), Coord(m=4)))
    assert nested == Region(Tile(m=4, n=8), Coord(m=16 * i + 4, n=32))
    assert str(nested) == "m4 n8 at (m=16*i + 4, n=32)"


def test_p5_quirk_an_origin_is_zero_only_if_all_of_it_is():
    assert Coord(m=0, n=0).is_zero
    assert not Coord(m=0, n=3).is_zero
    assert str(Region(Tile(m=4), Coord(m=0))) == "m4"
    assert str(Region(Tile(m=4), Coord(m=0, n=3))) == "m4 at (m=0, n=3)"


def test_p5_quirk_nesting_in_no_region_gives_no_region():
    region = Region(Tile(m=4), Coord())
    assert nest(None, region) is None
    assert nest(region, None) is None
