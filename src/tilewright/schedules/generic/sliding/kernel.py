"""The sliding contraction, for products too thin for a matrix instruction.

A lane keeps a small tile of results, over any of the problem's dimensions, and takes a small tile
of the sum at each step. Where windows overlap it loads their bounding box once: 8 results of 3
taps need 10 elements, not 24. Every lane has a tile of its own. On a CPU those are neighbours
along one dimension, so that the lanes' loads make one vector.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from tilewright.builder.access import Loading, load, request, store
from tilewright.builder.fragment import Fragment, map_elements, zeros
from tilewright.builder.interior import with_interior
from tilewright.builder.kernel import Builder
from tilewright.builder.long_sums import summing_nest
from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Expr, Index
from tilewright.ir.stmt import Action
from tilewright.ir.types import F32, Type
from tilewright.plan.access import plan_access
from tilewright.plan.request import Refused
from tilewright.problems.operations import Contraction
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.gpu.halo.kernel import window_of
from tilewright.schedules.rewrites.matrices import SPLIT, tile_origin
from tilewright.tensor.fragment import LANE, OWN, FragmentLayout
from tilewright.tensor.mask import Mask
from tilewright.tensor.tile import Coord, Region, Tile, index_of
from tilewright.tensor.view import View

NAME = "sliding"
SUBGROUPS = 4


@dataclass(frozen=True)
class Sliding:
    """`tile` is one lane's. `spread` counts the tiles that go to different lanes, outermost first;
    a dimension of the sum that is among them makes partial sums.

    `vectors` gives, for `a` and `b`, an axis and how many of its elements one load should take.
    If it `has_interior`, tiles that meet no border get code of their own.
    """

    tile: Tile
    spread: Tile
    vectors: tuple[tuple[str, int], ...]
    lane_dim: str | None = None
    resident_groups: int = 1
    has_interior: bool = False


def factor_type(problem: Contraction) -> Type:
    """What is multiplied. Where that is not the sum's type, each step has a sum of its own."""
    return F32 if problem.product_type is F32 and problem.sum_type.is_integer else problem.sum_type


def _aligned(box: View, axis: str, width: int) -> tuple[View, int]:
    """The box grown to whole vectors, and how far its start has moved back."""
    if width == 1:
        return box, 0
    back = arith.terms_of(box.origin[axis])[1] % width
    extent = arith.round_up(box.extents.extent(axis) + back, width)
    origin = box.origin + Coord({axis: -back})
    return replace(box, extents=box.extents | {axis: extent}, origin=origin), back


def _layout(k: Builder, tile: Tile) -> FragmentLayout:
    return FragmentLayout.of((OWN, k.caps.lanes, LANE)).covering(tile)


class _Operand:
    """The registers that hold a tile's bounding box, loaded as they are first needed."""

    def __init__(self, k: Builder, view: View, vector: tuple[str, int]) -> None:
        window = window_of(view)
        box, back = _aligned(window.box, *vector)
        layout = _layout(k, box.extents)
        self._loading = Loading(k, plan_access(request(k, Action.LOAD, box, layout), k.caps))
        # Slots are numbered densely over the box, so a step along a dimension is a fixed stride.
        slot_of = {axis: layout.slot_at.get(Coord({axis: 1}), 0) for axis in window.axes}
        slot = arith.weighted_sum((x, slot_of[axis]) for axis, x in window.axes.items())
        terms, self._first = arith.terms_of(slot + back * slot_of.get(vector[0], 0))
        self._strides = {dim: terms.get(index_of(dim), 0) for dim in window.extents}

    def slot(self, point: Coord) -> int:
        return self._first + sum(int(point[dim]) * n for dim, n in self._strides.items())

    def value(self, slot: int) -> Expr:
        register = self._loading.fragment.slots[slot]
        self._loading.need([register])
        return register


def _is_a_term(problem: Contraction, point: Coord) -> bool:
    """The zeros that pad a sum are left out, and so spread no infinity."""
    exists = problem.true_terms.has_term(point) if problem.true_terms else TRUE
    if exists.free:
        raise Refused(NAME, "a lane's tile to hold all the phases and their taps")
    return exists is TRUE


def _step(k: Builder, problem: Contraction, config: Sliding, at: Coord, sums: Fragment) -> None:
    a, b = (
        _Operand(k, view.tile(config.tile, at), vector)
        for view, vector in zip((problem.a, problem.b), config.vectors, strict=True)
    )
    products = [
        (a.slot(point), b.slot(point), sums.at(point.without(problem.k)))
        for point in config.tile.origins()
        if _is_a_term(problem, at + point)
    ]
    # Using up the larger operand element by element keeps only the smaller one in registers.
    larger = max((0, 1), key=lambda side: len({product[side] for product in products}))
    for i, j, total in sorted(products, key=lambda product: (product[0], product[1])[larger]):
        left, right = (values.cast(x, sums.type) for x in (a.value(i), b.value(j)))
        k.assign(total, values.fma(left, right, total))


def _start(
    assembly: Assembly, problem: Contraction, config: Sliding
) -> tuple[Builder, Coord, Mask]:
    """A builder, each lane's place among the tiles, and the test that the lane has one."""
    caps, count, dim = assembly.caps, config.spread.elements, config.lane_dim
    if dim is not None:
        k = Builder(NAME, caps, count, known=assembly.known)
        place = config.spread.unravel(k.group)
        position = k.lane + place[dim] * caps.lanes
        size = (problem.batch | problem.m | problem.n)[dim]
        return k, place | {dim: position}, Mask("surplus", position, size)
    lanes = SUBGROUPS * caps.lanes
    k = Builder(NAME, caps, arith.ceil_div(count, lanes), SUBGROUPS, known=assembly.known)
    k.resident_groups = config.resident_groups
    number = k.group * lanes + k.consumer * caps.lanes + k.lane
    # Lanes past the end repeat the last tile's work.
    place = config.spread.unravel(values.minimum(number, count - 1))
    return k, place, Mask("surplus", number, count)


def add_kernel(assembly: Assembly, problem: Contraction, config: Sliding) -> None:
    k, place, busy = _start(assembly, problem, config)
    tile = config.tile
    k.note(f"each lane has {tile}")
    origin = Coord(dict.fromkeys(tile, 0)) | tile_origin(place, tile)
    split: Index = 0
    for dim, size in config.spread.only(problem.k).items():
        split = split * size + place[dim]
    loops = Tile((dim, size // tile[dim]) for dim, size in problem.k.without(config.spread).items())
    sum_tile(k, problem, config, origin | {SPLIT: split}, loops, busy)
    assembly.kernels.append(k.finish())


def sum_tile(
    k: Builder, problem: Contraction, config: Sliding, origin: Coord, loops: Tile, busy: Mask
) -> None:
    """Takes so many steps of the sum from `origin`, and stores the results of `busy` lanes."""
    write = partial(_sum_tile, k, problem, config, origin, loops, busy)
    if config.has_interior:
        with_interior(k, write)
    else:
        write()


def _sum_tile(
    k: Builder, problem: Contraction, config: Sliding, origin: Coord, loops: Tile, busy: Mask
) -> None:
    region = Region(config.tile.without(problem.k), origin)
    sums = zeros(k, "sums", _layout(k, region.tile), problem.sum_type)
    block_steps = problem.block_terms // int(config.tile.only(problem.k).elements)
    with summing_nest(k, sums, loops, block_steps) as step:
        type_ = factor_type(problem)
        part = sums if type_ is sums.type else zeros(k, "part", sums.layout, type_)
        _step(k, problem, config, origin + tile_origin(step, config.tile), part)
        if part is not sums:
            map_elements(k, lambda x, y: x + values.cast(y, x.type), sums, part, into=sums)
    result, *views = (
        view.where(busy.name, busy.value, busy.bound).sub(region)
        for view in (problem.c, *problem.operands)
    )
    operands = [load(k, view, sums.layout) for view in views]
    store(k, result, map_elements(k, problem.epilogue, sums, *operands))
