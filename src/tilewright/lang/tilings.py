"""The extents, warps and stages that a loop over tiles could take, given its pins."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import variable
from tilewright.ir.stmt import Action
from tilewright.ir.types import Type
from tilewright.lang.products import Product
from tilewright.lang.record import Load, Loop, Mistake, Reduce, Start, Store, Window
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.copy import contiguous_dim
from tilewright.plan.multiply import MultiplyPlan, plan_multiply, usable_instructions
from tilewright.plan.request import Refused, Request
from tilewright.plan.run import prove_run
from tilewright.tensor.fragment import COPIES, LANE, SLOT, SUBGROUP, FragmentLayout
from tilewright.tensor.tile import Coord, Tile

_CONSUMERS = 4
_ROWS = (2, 1, 4)  # vectors that each lane holds, the usual number first
_MOST_SLOTS = 256
_WARPGROUPS = (
    (1, 1),
    (2, 1),
    (1, 2),
    (2, 2),
    (4, 1),
    (1, 4),
    (4, 2),
    (2, 4),
    (8, 1),
    (8, 2),
    (4, 4),
)
_GPU_SIDES = (8, 16, 32, 64, 96, 128, 192, 256)
_LINE_BYTES = 128
_OUTPUT_BUFFER_BYTES = 8192
_MBARRIER_BYTES = 2048  # with what alignment loses
_MOST_STAGES = 6
_STEP_CLOCKS, _TILE_CLOCKS = 30, 600


@dataclass(frozen=True)
class Tiling:
    """`extents` are by the user's names. A loop with no `plan` gives each subgroup its own tile."""

    extents: Tile
    consumers: int
    layout: FragmentLayout
    clocks: float
    plan: MultiplyPlan | None = None
    stages: int = 2
    output_buffers: int = 1

    def __str__(self) -> str:
        if self.plan is None:
            return f"lanes {self.extents}, {self.consumers} warps"
        family, warpgroups = self.plan.instruction.family, self.plan.warpgroups
        return f"{family} {self.extents} by warpgroups {warpgroups}, {self.stages} stages"


def dealt(tile: Tile, run: int, lanes: int, subgroups: int = 1) -> FragmentLayout:
    """From the first dimension on: a run for each lane, then the lanes, then the subgroups."""
    layout, left = FragmentLayout(), {dim: tile.extent(dim) for dim in tile}
    for level, count, dims in (
        (SLOT, run, list(left)[:1]),
        (LANE, lanes, list(left)),
        (SUBGROUP, subgroups, list(left)[::-1]),
    ):
        for dim in dims:
            size = math.gcd(count, left[dim])
            layout = layout.repeated(dim, size, level)
            left[dim], count = left[dim] // size, count // size
        if level is not SLOT:
            layout = layout.repeated(COPIES, count, level)
    return layout.covering(Tile(reversed(list(tile.items()))))


def run_length(caps: Capabilities, type_: Type) -> int:
    return max(1, caps.linear.slot_bytes // type_.bytes)


def all_sizes(launch: Loop) -> tuple[Tile, dict[str, int]]:
    """Those of the tile's dimensions and its pipelines', and the extents that are settled."""
    sizes, pins = Tile(), dict[str, int]()
    for loop in (launch, *launch.all(Loop)):
        for what, old, new in (("size", sizes, loop.sizes), ("extent", pins, loop.pins)):
            if changed := [dim for dim in new if dim in old and old[dim] != new[dim]]:
                raise Mistake(loop.line, f"{changed[0]} has another {what} here than above")
        sizes, pins = sizes | loop.sizes, {**pins, **loop.pins}
    return sizes, pins


def _covering(size: int, most: int) -> int:
    return min(most, 1 << (size - 1).bit_length())


def _whole_dims(launch: Loop) -> dict[str, int]:
    """A tile must hold all of any of its own dimensions that is reduced."""
    whole = {}
    for statement in launch.all(Reduce):
        for dim, size in launch.sizes.only(statement.dims).items():
            if not isinstance(size, int) or launch.pins.get(dim, size) < size:
                raise Mistake(
                    statement.line,
                    f"one tile does not hold all of {dim}: step through it with lang.pipeline",
                )
            whole[dim] = size
    return whole


def lane_tilings(launch: Loop, caps: Capabilities) -> Iterator[Tiling]:
    """Lanes lie along the dimension in which the largest view is contiguous."""
    sizes, pins = all_sizes(launch)
    pins = {dim: _covering(n, 2 * n) for dim, n in _whole_dims(launch).items()} | pins
    windows = [x.window for x in launch.all(Store)] + [x.window for x in launch.all(Load)]
    main = max(windows, key=lambda window: typical(window.sizes.elements))
    first = contiguous_dim(main.view) or next(reversed(list(main.sizes)), None)
    order = [dim for dim in (first, *reversed(list(launch.sizes))) if dim and sizes[dim] != 1]
    run = min(run_length(caps, window.array.type) for window in windows)
    for rank, rows in enumerate(_ROWS):
        extents = dict.fromkeys(order, 1) | pins
        for dim in [dim for dim in dict.fromkeys(order) if dim not in pins]:
            room = max(1, caps.lanes * run * rows // math.prod(extents.values()))
            extents[dim] = _covering(typical(sizes[dim]), 1 << room.bit_length() - 1)
            if dim == first and caps.linear.block_lane_masks:  # a vector lies along one dimension
                extents[dim] = max(extents[dim], caps.lanes)
        tile = Tile(extents)
        if int(tile.elements) > _MOST_SLOTS * caps.lanes:
            raise KernelError(
                f"a tile of {tile} does not fit the registers of {caps.name}, which hold "
                f"{_MOST_SLOTS * caps.lanes} elements: step through it with lang.pipeline"
            )
        consumers = launch.warps or min(_CONSUMERS, caps.subgroups)
        yield Tiling(tile, consumers, dealt(tile, run, caps.lanes), 1 + rank / 10)


def _comes_in_words(window: Window, side: str, product: Product) -> bool:
    """Whether the view can be copied four bytes or more at a time."""
    view, dim = window.view, contiguous_dim(window.view)
    count = max(1, 4 // view.type.bytes)
    if dim not in (product.roles[side], product.roles["k"]):
        return False
    at = Coord(
        (d, (count if d == dim else 1) * variable(d, low=0, high=arith.as_index(n).high // count))
        for d, n in view.sizes.items()
    )
    request = Request(Action.LOAD, view.tile({dim: count}, at), variable("lane"))
    return prove_run(request, Tile({dim: count}), 4, request.prover()) is not None


def _families(product: Product, caps: Capabilities) -> list[list[MultiplyInstruction]]:
    """Best first. A few producers cannot keep up element by element, so there all must help."""
    reduced = all(multiply.reduced_precision for multiply in product.factors)
    usable = usable_instructions(caps, product.type, product.sum_type, reduced)
    usable = [i for i in usable if i.spelling] or usable
    if any(contiguous_dim(window.view) == product.roles["n"] for window in product.fed):
        # A descriptor needs swizzled rows, and rows so short have no swizzle.
        usable = [i for i in usable if not i.asynchronous or i.n * i.b_type.bytes > 16]
    families = [list(group) for _, group in itertools.groupby(usable, lambda i: i.family)]
    if len(families) > 1 and families[0][0].asynchronous:
        demanded = any(window.demand == "tma" for window in product.fed)
        readable = all(
            _comes_in_words(window, side, product)
            and (families[0][0].transposes or contiguous_dim(window.view) == product.roles["k"])
            for window, side in product.fed.items()
        )
        return families if demanded or readable else families[::-1]
    return families


def _step(product: Product, caps: Capabilities, i: MultiplyInstruction) -> int:
    """The extent along k: the longest of the useful ones that pads the sum little."""
    length = product.loop.sizes[product.roles["k"]]
    if caps.stages_in_cache and product.computed:
        return max(caps.lanes, _covering(typical(length), 2 * caps.lanes))
    if caps.stages_in_cache:
        return max(n for n in range(1, 5) if length % n == 0)
    longest = _LINE_BYTES // i.a_type.bytes // (1 if i.asynchronous else 2)
    if caps.prefetches:
        longest = 2 * i.k if i.spelling else 4
    steps = [n for n in (longest, longest // 2, longest // 4) if n >= i.k]
    snug = (n for n in steps if arith.round_up(typical(length), n) * 4 <= typical(length) * 5)
    return next(snug, steps[-1])


def _plans(
    launch: Loop, product: Product, caps: Capabilities, family: list[MultiplyInstruction]
) -> Iterator[MultiplyPlan]:
    pins, whole, roles = all_sizes(launch)[1], _whole_dims(launch), product.roles
    free = {"m": _GPU_SIDES, "n": _GPU_SIDES, "k": (_step(product, caps, family[0]),)}
    if caps.stages_in_cache:
        free |= {"m": tuple(range(1, 9)), "n": tuple(caps.lanes * n for n in range(1, 9))}
    sides = [
        [pins[dim]] if dim in pins else [n for n in free[role] if n >= whole.get(dim, 1)]
        for role, dim in roles.items()
    ]
    for (m, n, k), (down, across) in itertools.product(itertools.product(*sides), _WARPGROUPS):
        consumers = down * across * family[0].subgroups
        shared = {roles["m"]: down, roles["n"]: across}
        if consumers != (launch.warps or consumers) or any(shared.get(d, 1) > 1 for d in whole):
            continue
        if (
            family[0].subgroups > 1 and roles["m"] in whole
        ):  # a warpgroup's warps share out its rows
            continue
        if consumers + family[0].subgroups * family[0].asynchronous > caps.subgroups:
            continue
        try:
            yield plan_multiply(family, Tile(m=m, n=n, k=k), Tile(m=down, n=across))
        except Refused:
            continue


def _registers(
    plan: MultiplyPlan, launch: Loop, product: Product, caps: Capabilities
) -> tuple[int, int]:
    """How many a subgroup's sums take, and how many would leave enough for the rest."""
    i = plan.instruction
    width = caps.lanes * i.sum_type.bytes / caps.register_bytes
    # A CPU keeps a long sum's totals on its stack.
    tiles = len(launch.all(Start)) + product.extra_sums(i) * (not caps.stages_in_cache)
    taken = math.ceil(plan.sums.slots * width * tiles)
    if caps.stages_in_cache:
        return taken, caps.registers - 1 - math.ceil(plan.tile.extent("n") // i.n * width)
    if i.asynchronous:
        return taken, 160 if int(plan.warpgroups.elements) <= 2 else 0
    return taken, 128 if caps.prefetches and i.spelling else 64


def _timed(plan: MultiplyPlan, launch: Loop, product: Product, caps: Capabilities) -> Tiling:
    i, roles, rates = plan.instruction, product.roles, caps.rates
    m, n, k = (plan.tile.extent(dim) for dim in "mnk")
    extents, warpgroups = (
        Tile((roles[dim], plan.tile[dim]) for dim in "mnk"),
        int(plan.warpgroups.elements),
    )
    stage_bytes = sum(
        plan.tile.extent(side) * k * max(window.array.type.bytes, i.a_type.bytes)
        for window, side in product.fed.items()
    )
    computed_bytes = sum(plan.tile.extent(side) * k * i.a_type.bytes for side in product.computed)
    output_bytes = warpgroups * _OUTPUT_BUFFER_BYTES * len(launch.all(Store))
    room = caps.staging_bytes - _MBARRIER_BYTES - computed_bytes - output_bytes
    fitting = room // max(1, stage_bytes) if caps.async_copy_bytes else _MOST_STAGES
    stages = product.loop.stages or max(2, min(fitting, _MOST_STAGES if i.asynchronous else 3))
    buffers = 1 + (i.asynchronous and room - stages * stage_bytes >= output_bytes)

    work = len(product.factors) * m * n * k / (i.m * i.n * i.k) * i.clocks
    feed = stage_bytes / rates.cache_bytes_per_clock
    if caps.stages_in_cache:
        reads = k * (m + n / i.n) / 2 + stage_bytes * bool(computed_bytes) / caps.register_bytes
        step = max(work, reads, feed, 4 * k) + 0.2 * (feed + reads)
    else:
        # An operand in registers is read once by each warpgroup, and one in staging at each use.
        height, width = (i.m, i.n) if i.asynchronous else map(int, plan.warpgroup_tile.values())
        rows_read = m * n / (height * width) * (height + width)
        reads = (rows_read * k * i.a_type.bytes + stage_bytes * bool(computed_bytes)) / _LINE_BYTES
        step = max(work, reads, feed) + 0.4 * feed + 0.2 * reads + _STEP_CLOCKS
        # With few stages or few subgroups, nothing hides a wait.
        step *= (1 + 1 / (stages - 1) ** 3) * (1 + 1 / plan.subgroups)
    tiles, steps = (
        math.prod(-(-typical(size) // extents.extent(dim)) for dim, size in loop.sizes.items())
        for loop in (launch, product.loop)
    )
    storing = m * n / caps.lanes + _TILE_CLOCKS * (not caps.stages_in_cache)
    clocks = -(-tiles // rates.processors) * (steps * step + storing)
    clocks *= 1 if stages <= fitting else 100 * stages * stage_bytes
    return Tiling(extents, plan.subgroups, plan.sums, clocks, plan, stages, buffers)


def product_tilings(launch: Loop, product: Product, caps: Capabilities) -> Iterator[Tiling]:
    """Those of the best family of instructions that has any."""
    pins = all_sizes(launch)[1]
    if others := [dim for dim in pins if pins[dim] > 1 and dim not in product.roles.values()]:
        tiled = ", ".join(product.roles.values())
        raise KernelError(f"beside a multiply along {tiled}, the extent of {others[0]} must be 1")
    families = _families(product, caps)
    options = [list(_plans(launch, product, caps, family)) for family in families]
    needs = {plan: _registers(plan, launch, product, caps) for plans in options for plan in plans}
    for plans in options:
        roomy = [plan for plan in plans if needs[plan][0] <= needs[plan][1]]
        if usable := roomy or [plan for plan in plans if needs[plan][0] < caps.registers]:
            yield from (_timed(plan, launch, product, caps) for plan in usable)
            return
    if needs:
        raise KernelError(
            f"the sums of this tile need {min(needs.values())[0]} registers in each warp, "
            f"but {caps.name} has {caps.registers}"
        )
    shapes = ", or ".join(
        f"{i.family} takes multiples of m{i.m} n{i.n} k{i.k} for each {i.subgroups} warps"
        for i, *_ in families
    )
    raise KernelError(
        f"no multiply of {caps.name} fits the extents and warps given: {shapes}, "
        f"and a block has at most {caps.subgroups} warps"
    )
