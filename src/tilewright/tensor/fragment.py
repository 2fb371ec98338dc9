"""Fragment layouts: which subgroup, lane and register slot holds each element of a tile.

A coordinate is written in mixed radix, and each digit lives at one level. In a 16 x 8
tensor-core accumulator, `n` is 2 slots then 4 lanes, and `m` is 8 lanes then 2 slots:

    FragmentLayout.of(("n", 2, SLOT), ("n", 4, LANE), ("m", 8, LANE), ("m", 2, SLOT))

A digit of the dimension `COPIES` replicates. One of `OWN` says that each lane has a whole tile of
its own, at an origin that differs by lane. A slot or lane that no digits reach is padding.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from tilewright.errors import KernelError
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile, index_of

COPIES = "_"
OWN = "*"


class Level(Enum):
    SLOT = "slot"
    LANE = "lane"
    SUBGROUP = "subgroup"


SLOT, LANE, SUBGROUP = Level


@dataclass(frozen=True)
class Digit:
    """One digit of a coordinate. A step of it is `stride` slots, lanes or subgroups."""

    dim: str
    size: int
    level: Level
    stride: int


@dataclass(frozen=True)
class FragmentLayout:
    """How a tile is spread over registers: a list of digits, each of a dimension and at a level.

    A dimension's digits are in ascending significance.
    """

    digits: tuple[Digit, ...] = ()

    @staticmethod
    def of(*digits: tuple[str, int, Level]) -> FragmentLayout:
        """Each level is filled densely, in the order given."""
        layout = FragmentLayout()
        for dim, size, level in digits:
            layout = layout.repeated(dim, size, level)
        return layout

    @staticmethod
    def from_image(image: Layout, lanes: int, unit: int) -> FragmentLayout:
        """From a register image that is dealt to the lanes in turn, `unit` elements at a time."""
        digits: list[Digit] = []
        for block in image.blocks:
            size, stride = int(block.size), int(block.known_stride)
            for level, end, scale in (
                (SLOT, unit, 1),
                (LANE, unit * lanes, unit),
                (SLOT, 0, lanes),
            ):
                if size == 1 or stride >= end > 0:
                    continue
                part = min(size, end // stride) if end else size
                if size % part or stride % scale:
                    raise KernelError(f"{image} cannot be dealt evenly to {lanes} lanes")
                digits.append(Digit(block.dim, part, level, stride // scale))
                size, stride = size // part, stride * part
        return FragmentLayout(tuple(digits))

    def count(self, level: Level) -> int:
        """How many slots, lanes or subgroups it reaches over."""
        return max((d.size * d.stride for d in self.digits if d.level is level), default=1)

    @property
    def slots(self) -> int:
        return self.count(SLOT)

    @cached_property
    def tile(self) -> Tile:
        dims = dict.fromkeys(d.dim for d in reversed(self.digits) if d.dim not in (COPIES, OWN))
        return Tile((dim, math.prod(d.size for d in self.digits_of(dim))) for dim in dims)

    def digits_of(self, dim: str) -> list[Digit]:
        return [digit for digit in self.digits if digit.dim == dim]

    def repeated(self, dim: str, size: int, level: Level = SLOT) -> FragmentLayout:
        """With a further, most significant digit."""
        if size == 1:
            return self
        own = self.digits_of(dim)
        stride = self.count(level)
        if own and own[-1].level is level and own[-1].size * own[-1].stride == stride:
            wider = replace(own[-1], size=own[-1].size * size)
            return FragmentLayout(tuple(wider if d is own[-1] else d for d in self.digits))
        return FragmentLayout((*self.digits, Digit(dim, size, level, stride)))

    def covering(self, tile: Tile) -> FragmentLayout:
        """Repeated over more slots, last dimension first, until it holds the tile."""
        layout = self
        for dim in reversed(list(tile)):
            count, uneven = divmod(tile.extent(dim), self.tile.extent(dim))
            if uneven:
                raise KernelError(f"the fragment {self} does not divide the tile {tile}")
            layout = layout.repeated(dim, count)
        return layout

    def renamed(self, names: Mapping[str, str]) -> FragmentLayout:
        return FragmentLayout(tuple(replace(d, dim=names.get(d.dim, d.dim)) for d in self.digits))

    def unfused(self, dim: str, parts: Tile) -> FragmentLayout:
        """The same registers, with `dim` counted as these parts, outermost first."""
        left = [(part, parts.extent(part)) for part in parts if parts[part] != 1]
        digits = [digit for digit in self.digits if digit.dim != dim]
        for digit in self.digits_of(dim):
            while digit.size > 1:
                part, room = left.pop()
                size = math.gcd(room, digit.size)
                if size not in (room, digit.size):
                    raise KernelError(f"{parts} cuts the digits of {self} unevenly")
                digits.append(replace(digit, dim=part, size=size))
                left += [(part, room // size)] * (room > size)
                digit = replace(digit, size=digit.size // size, stride=digit.stride * size)
        return FragmentLayout(tuple(digits))

    def slots_first(self, dim: str, most: int) -> tuple[FragmentLayout, Expr]:
        """The same registers, renumbered so that a lane holds up to `most` neighbours along `dim`.

        The expression takes a position along `dim` in this layout to its number in that one, and
        does the same in each further tile.
        """
        own: list[Digit] = []
        run, rest = [], []
        for digit in self.digits_of(dim):
            size = math.gcd(digit.size, most) if digit.level is SLOT else 1
            most //= size
            low = replace(digit, size=size)
            high = replace(digit, size=digit.size // size, stride=digit.stride * size)
            run += [low] * (low.size > 1)
            rest += [high] * (high.size > 1)
            own += (part for part in (low, high) if part.size > 1)
        order = run + sorted(rest, key=lambda digit: digit.level is SLOT)
        places = Tile((str(i), digit.size) for i, digit in reversed(list(enumerate(own))))
        x, count = index_of(dim), self.tile[dim]
        held, position, weight = places.unravel(x % count), x // count * count, 1
        for digit in order:
            position += held[str(own.index(digit))] * weight
            weight *= digit.size
        others = (digit for digit in self.digits if digit.dim != dim)
        return FragmentLayout((*others, *order)), position

    def _with_dense_slots(self, digits: list[Digit]) -> FragmentLayout:
        stride = 1
        for i in sorted(range(len(digits)), key=lambda i: digits[i].stride):
            if digits[i].level is SLOT:
                digits[i] = replace(digits[i], stride=stride)
                stride *= digits[i].size
        return FragmentLayout(tuple(digits))

    def projected(self, dims: Collection[str]) -> FragmentLayout:
        """For a tile that has only these dimensions: other lanes get copies, other slots go."""
        kept = [d for d in self.digits if d.dim in dims or d.level is not SLOT]
        return self._with_dense_slots(
            [d if d.dim in dims else replace(d, dim=COPIES) for d in kept]
        )

    def inner(self, tile: Tile) -> FragmentLayout:
        """The layout of the sub-tile at the origin, which must leave out nothing but slots."""
        left = {dim: tile.extent(dim) for dim in self.tile}
        kept = []
        for digit in self.digits:
            wanted = digit.size if digit.dim == COPIES else left[digit.dim]
            size = min(wanted, digit.size)
            if wanted % size or (size != digit.size and digit.level is not SLOT):
                raise KernelError(f"the tile {tile} cuts the lanes or digits of {self} unevenly")
            left[digit.dim] = wanted // size
            kept += [replace(digit, size=size)] * (size > 1)
        return self._with_dense_slots(kept)

    def decode(self, level: Level, number: Index) -> tuple[Coord, Expr]:
        """What one level adds to the coordinate, and whether that number is not padding.

        The coordinate's `COPIES` entry is 0 for the first of each element's copies.
        """
        strides = sorted(d.stride for d in self.digits if d.level is level)
        tests = [arith.equal(number % strides[0], 0) if strides else arith.less(number, 1)]
        steps: dict[str, int] = {}
        coord = Coord()
        for digit in self.digits:
            step = steps.get(digit.dim, 1)
            steps[digit.dim] = step * digit.size
            if digit.level is level:
                value = number
                for outer in reversed([s for s in strides if s > digit.stride]):
                    value = value % outer
                value = value // digit.stride
                tests.append(arith.less(value, digit.size))
                coord += Coord({digit.dim: value * step})
        return coord, values.all_of(tests)

    @cached_property
    def slot_coords(self) -> dict[int, Coord]:
        """What each slot that is not padding adds to the coordinate."""
        coords = {0: Coord()}
        steps: dict[str, int] = {}
        for digit in self.digits:
            step = steps.get(digit.dim, 1)
            steps[digit.dim] = step * digit.size
            if digit.level is SLOT:
                coords = {
                    slot + i * digit.stride: coord + Coord({digit.dim: i * step})
                    for i in range(digit.size)
                    for slot, coord in coords.items()
                }
        return dict(sorted(coords.items()))

    @cached_property
    def slot_at(self) -> dict[Coord, int]:
        return {coord: slot for slot, coord in self.slot_coords.items()}

    def place(self, lane: Index, subgroup: Index) -> tuple[Coord, Expr]:
        """The coordinate in slot 0 of a lane, and whether that lane holds anything."""
        coord, holds = self.decode(LANE, lane)
        if self.count(SUBGROUP) == 1:
            return coord, holds
        return coord + self.decode(SUBGROUP, subgroup % self.count(SUBGROUP))[0], holds

    def locate(self, coord: Coord, level: Level) -> Index:
        """The slot, lane or subgroup that holds the first copy of an element."""
        left = dict(coord)
        number: Index = 0
        for digit in self.digits:
            position = left.get(digit.dim, 0)
            left[digit.dim] = position // digit.size
            if digit.level is level:
                number = number + position % digit.size * digit.stride
        return arith.plain(number)

    def __repr__(self) -> str:
        def digits(level: Level) -> str:
            own = sorted((d for d in self.digits if d.level is level), key=lambda d: -d.stride)
            return "".join(f"{d.size}{d.dim}" for d in own)

        return ", ".join(f"{lv.value}s {digits(lv)}" for lv in reversed(Level) if digits(lv))
