"""The laws of fragment layouts, checked at every place of seeded random layouts."""

import itertools
from random import Random

import pytest

from tilewright.errors import KernelError
from tilewright.ir.expr import variable
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import BF16
from tilewright.tensor.fragment import COPIES, LANE, SLOT, SUBGROUP, FragmentLayout, Level
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.tags import parse_layout
from tilewright.tensor.tile import Coord, Tile, index_of


@pytest.fixture(params=range(25))
def layout(request):
    random, digits = Random(request.param), []
    for _ in range(random.randint(1, 5)):
        level = random.choice(list(Level))
        dim = random.choice(["m", "n"] + [COPIES] * (level is not SLOT))
        digits.append((dim, random.choice((2, 2, 3)), level))
    return FragmentLayout.of(*digits)


def contents(layout):
    """The coordinate at each `(slot, lane, subgroup)` that holds one."""
    held = {}
    for lane, subgroup in itertools.product(*map(range, map(layout.count, (LANE, SUBGROUP)))):
        start, holds = layout.place(lane, subgroup)
        if holds:
            held |= {(s, lane, subgroup): start + c for s, c in layout.slot_coords.items()}
    return held


def elements(layout):
    return {place: coord.without([COPIES]) for place, coord in contents(layout).items()}


def test_every_element_is_held_and_locate_finds_its_first_copy(layout):
    held = contents(layout)
    assert len(set(held.values())) == len(held)
    assert set(elements(layout).values()) == set(layout.tile.origins())
    for point in layout.tile.origins():
        assert held[tuple(layout.locate(point, level) for level in Level)] == point


def test_decoding_a_symbolic_number_agrees_with_each_constant(layout):
    for level in Level:
        number = variable("number", low=0, high=layout.count(level))
        coord, holds = layout.decode(level, number)
        for n in range(layout.count(level)):
            bound = Coord((dim, substitute(x, {number: n})) for dim, x in coord.items())
            assert (bound, substitute(holds, {number: n})) == layout.decode(level, n)
        assert not substitute(holds, {number: layout.count(level)})


def test_slots_decode_to_their_coordinates(layout):
    assert {s: layout.decode(SLOT, s)[0] for s in range(layout.slots)} == layout.slot_coords
    assert all(layout.slot_at[coord] == slot for slot, coord in layout.slot_coords.items())


def test_covering_repeats_over_slots_and_inner_undoes_it(layout):
    tile = Tile(m=2 * layout.tile["m"], n=3 * layout.tile["n"])
    larger = layout.covering(tile)
    assert (larger.tile, larger.slots) == (tile, 6 * layout.slots)
    assert contents(layout).items() <= contents(larger).items()
    assert contents(larger.inner(layout.tile)) == contents(layout)


@pytest.mark.parametrize("most", [1, 2, 8])
def test_slots_first_renumbers_every_place_as_its_expression_says(layout, most):
    dealt, position = layout.slots_first("m", most)
    moved = {
        place: (substitute(position, {index_of("m"): coord["m"]}), coord["n"])
        for place, coord in elements(layout).items()
    }
    assert moved == {place: (c["m"], c["n"]) for place, c in elements(dealt).items()}


def test_slots_first_gives_the_next_neighbours_to_the_next_lane():
    sums = FragmentLayout.of(("n", 2, SLOT), ("n", 4, LANE), ("n", 8, SLOT))
    held = contents(sums.slots_first("n", 8)[0])
    assert [held[slot, 1, 0]["n"] for slot in range(16)] == [*range(8, 16), *range(40, 48)]


def test_a_projection_gives_each_lane_the_coordinates_that_it_had(layout):
    def by_lane(held):
        return {(*place[1:], coord["m"]) for place, coord in held.items()}

    projected = layout.projected(["m"])
    assert projected.tile == layout.tile.only(["m"])
    assert by_lane(contents(projected)) == by_lane(contents(layout))


def test_renaming_moves_nothing(layout):
    swapped = elements(layout.renamed({"m": "n", "n": "m"}))
    assert swapped == {p: Coord(m=c["n"], n=c["m"]) for p, c in elements(layout).items()}


@pytest.mark.parametrize(
    ("image", "unit"),
    [
        (parse_layout("8m16n", BF16), 1),
        (parse_layout("4m32n", BF16), 2),
        (parse_layout("6m8n", BF16), 1),
        (parse_layout("2n8k16n2k", BF16), 2),
        (Layout(BF16, (Block("n", 12, 1), Block("m", 3, 16))), 1),
        (Layout(BF16, (Block("n", 6, 1), Block("m", 4, 8))), 1),
        (Layout(BF16, (Block("n", 32, 2),)), 2),
    ],
)
def test_an_image_is_dealt_to_the_lanes_a_unit_at_a_time(image, unit):
    expected = {}
    for point in image.tile.origins():
        turn, member = divmod(image.offset(point), unit)
        expected[turn // 16 * unit + member, turn % 16, 0] = point
    assert contents(FragmentLayout.from_image(image, 16, unit)) == expected


def test_uneven_cuts_are_refused():
    row = FragmentLayout.of(("n", 16, LANE))
    with pytest.raises(KernelError, match="does not divide"):
        row.covering(Tile(n=24))
    with pytest.raises(KernelError, match="unevenly"):
        row.inner(Tile(n=8))
    with pytest.raises(KernelError, match="evenly"):
        FragmentLayout.from_image(parse_layout("24n", BF16), 16, 1)
