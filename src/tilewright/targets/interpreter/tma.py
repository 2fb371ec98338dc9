"""Tensor maps, and the TMA copies through them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewright.ir.stmt import Action, Im2col, TensorMap, TmaCopy
from tilewright.ir.types import Space
from tilewright.plan.capabilities import TmaRules
from tilewright.targets.interpreter.clocks import Work
from tilewright.targets.interpreter.context import Context, require_space
from tilewright.targets.interpreter.fault import Fault, require
from tilewright.targets.interpreter.staging import swizzle
from tilewright.targets.interpreter.state import Step, Subgroup
from tilewright.targets.interpreter.synchronisation import mbarrier_finder
from tilewright.targets.interpreter.values import Array, nearest_tf32, require_aligned

_MAX_SIZE = 2**32


def _check_gather(gather: Im2col, middle_axes: int, rules: TmaRules) -> None:
    require(1 <= middle_axes <= len(rules.gather), f"cannot gather over {middle_axes} axes")
    require(len(gather.lower) == len(gather.upper) == middle_axes, "needs two corners an axis")
    require(1 <= gather.rows <= rules.max_gather_rows, f"cannot gather {gather.rows} rows")
    limit, corners = rules.gather[middle_axes - 1].corner, gather.lower + gather.upper
    require(all(-limit <= c < limit for c in corners), f"a corner of {corners} is beyond {limit}")


def _check_shape(map_: TensorMap, rules: TmaRules) -> None:
    rank, box, steps = len(map_.sizes), map_.box, map_.steps
    require(1 <= rank <= rules.max_rank, f"its rank {rank} is outside 1 .. {rules.max_rank}")
    lengths = len(map_.strides_bytes) + 1, len(steps), len(box)
    require(lengths == (rank, rank, 1 if map_.gather else rank), "its fields differ in rank")
    require(all(1 <= n <= rules.max_side for n in box), f"a side of {box} is out of range")
    require(all(1 <= n <= rules.max_step for n in steps), f"a step of {steps} is out of range")
    require(steps[0] == 1, "its innermost step must be 1")
    row_bytes, width = box[0] * map_.type.bytes, map_.swizzle_bytes
    require_aligned(row_bytes, rules.alignment, "the box's row")
    require(width in (0, 32, 64, 128), f"there is no swizzle of {width} bytes")
    require(not width or row_bytes <= width, f"a row of {row_bytes} bytes exceeds the swizzle")
    # The driver takes narrower rows too, but does not say where they land.
    require(row_bytes >= width, f"a row of {row_bytes} bytes does not fill the swizzle")
    if map_.gather:
        _check_gather(map_.gather, rank - 2, rules)


@dataclass(frozen=True)
class _Surface:
    base: int
    sizes: list[int]
    strides_bytes: list[int]


class CompiledMap:
    """Call it to evaluate and check a tensor map, as the host would when it encodes one."""

    def __init__(self, map_: TensorMap, context: Context) -> None:
        rules = context.capabilities.tma
        context.require_supported(rules, "tensor maps")
        assert rules is not None
        self.map, self.rules = map_, rules
        try:
            require_space(map_.pointer, Space.GLOBAL)
            _check_shape(map_, rules)
        except Fault as fault:
            raise Fault(f"tensor map {map_.name}: {fault}") from None
        self._base = context.uniform(map_.pointer)
        self._sizes = [context.uniform(size) for size in map_.sizes]
        self._strides = [context.uniform(stride) for stride in map_.strides_bytes]

    def __call__(self, subgroup: Subgroup) -> _Surface:
        rules, name = self.rules, f"tensor map {self.map.name}"
        base, sizes = self._base(subgroup), [size(subgroup) for size in self._sizes]
        strides = [stride(subgroup) for stride in self._strides]
        require_aligned(base, rules.alignment, f"the base of {name}")
        require_aligned(np.array(strides), rules.alignment, f"a stride of {name}")
        in_range = all(0 <= stride < rules.max_stride_bytes for stride in strides)
        require(in_range, f"a stride of {name} is out of range: {strides}")
        require(all(1 <= n <= _MAX_SIZE for n in sizes), f"a size of {name} is out of range")
        return _Surface(base, sizes, strides)


def _box_rows(map_: TensorMap, start: list[int]) -> list[Array]:
    """Each row's coordinate along every axis but the first."""
    sides = zip(start[1:], map_.box[1:], map_.steps[1:], strict=True)
    axes = [np.arange(first, first + side, step) for first, side, step in sides]
    return [grid.ravel() for grid in np.meshgrid(*axes[::-1], indexing="ij")][::-1]


def _gathered_rows(
    gather: Im2col, steps: tuple[int, ...], sizes: list[int], start: list[int], shifts: list[int]
) -> list[Array]:
    moves, rows = np.arange(gather.rows), []
    for axis, (lower, upper) in enumerate(zip(gather.lower, gather.upper, strict=True), 1):
        first, last, step = start[axis], sizes[axis] - 1 + upper, steps[axis]
        require(lower <= first <= last, f"starts at {first}, outside the corners {lower} .. {last}")
        beyond = moves - ((last - first) // step + 1)
        carries, place = np.divmod(beyond, (last - lower) // step + 1)
        positions = np.where(beyond < 0, first + moves * step, lower + place * step)
        rows.append(positions + shifts[axis - 1])
        moves = np.where(beyond < 0, 0, carries + 1)
    return [*rows, start[-1] + moves * steps[-1]]


def _locate(
    compiled: CompiledMap, surface: _Surface, start: list[int], shifts: list[int]
) -> tuple[Array, Array]:
    """Which bytes of the dense box lie inside the map, and the addresses of those."""
    map_, element = compiled.map, compiled.map.type.bytes
    require_aligned(start[0] * element, compiled.rules.alignment, "the box's start")
    if map_.gather:
        limit = compiled.rules.gather[len(shifts) - 1].shift
        require(all(0 <= n < limit for n in shifts), f"a shift of {shifts} is outside [0, {limit})")
        rows = _gathered_rows(map_.gather, map_.steps, surface.sizes, start, shifts)
    else:
        rows = _box_rows(map_, start)
    row_starts, row_inside = np.array([surface.base]), np.array([True])
    for position, size, stride in zip(rows, surface.sizes[1:], surface.strides_bytes, strict=True):
        row_starts = row_starts + position * stride
        row_inside = row_inside & (position >= 0) & (position < size)
    columns = start[0] * element + np.arange(map_.box[0] * element)
    inside = row_inside[:, None] & (columns >= 0) & (columns < surface.sizes[0] * element)
    return inside.ravel(), (row_starts[:, None] + columns)[inside]


def compile_tma_copy(copy: TmaCopy, context: Context) -> Step:
    map_ = next((m for m in context.kernel.tensor_maps if m.name == copy.map_name), None)
    if map_ is None:
        raise Fault(f"the kernel has no tensor map {copy.map_name}")
    compiled, rank, loads = CompiledMap(map_, context), len(map_.sizes), copy.action is Action.LOAD
    context.require_supported(loads or copy.action is Action.STORE, f"a TMA {copy.action.value}")
    require(len(copy.coordinates) == rank, f"needs {rank} coordinates")
    shift_count = rank - 2 if map_.gather else 0
    require(len(copy.shifts) == (shift_count if loads else 0), "has the wrong number of shifts")
    require(
        (copy.mbarrier is not None) == loads, "a TMA load has an mbarrier, and a store has none"
    )
    require_space(copy.staging, Space.STAGING)
    coordinates = [context.uniform(x) for x in copy.coordinates]
    shifts = [context.uniform(x) for x in copy.shifts]
    staging, reach = context.uniform(copy.staging), context.placement.reach(copy.staging)
    find_mbarrier = None if copy.mbarrier is None else mbarrier_finder(copy.mbarrier, context)

    def run(subgroup: Subgroup) -> None:
        group, who = subgroup.group, subgroup.knowledge
        start = [x(subgroup) for x in coordinates]
        moved = [x(subgroup) for x in shifts] or [0] * shift_count
        inside, at = _locate(compiled, compiled(subgroup), start, moved)
        group.memory.check(at)
        first = staging(subgroup)
        require_aligned(first, compiled.rules.staging_alignment, "the staging address")
        staged = swizzle(np.arange(first, first + len(inside)), map_.swizzle_bytes)

        def land_load() -> None:
            group.staging.data[staged] = 0
            loaded = group.memory.read(at)
            if map_.rounds_to_tf32:
                loaded = nearest_tf32(loaded.view(np.float32)).view(np.uint8)
            group.staging.data[staged[inside]] = loaded

        def land_store() -> None:
            group.memory.write(at, group.staging.data[staged[inside]], group.number)

        if find_mbarrier:
            mbarrier = find_mbarrier(subgroup)
            group.staging.note_write(who, (mbarrier.agent, mbarrier.ticket), staged, reach)
            mbarrier.add_load(len(staged), land_load)
        else:
            require(min(start) >= 0, f"a TMA store cannot start at the negative {start}")
            group.staging.note_read(who, Work.TMA_STORE, staged[inside], reach)
            subgroup.defer(Work.TMA_STORE, land_store)

    return run
