"""Finding the sliding schedule's tile. Any dimension can take any extent, so there are too many
tiles to list: the search changes one extent at a time for as long as the estimate falls."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr
from tilewright.ir.types import F32, S32
from tilewright.problems.operations import Contraction
from tilewright.schedules import lanewise, traffic
from tilewright.schedules.assembly import (
    LAUNCH_CLOCKS,
    Assembly,
    Choice,
    kind_of,
    memory_clocks,
    overlapped,
    tensor_bytes,
)
from tilewright.schedules.footprint import Footprint
from tilewright.schedules.order import distance, in_memory_order, significant
from tilewright.schedules.repack import Repack, in_order, into_panels, repack_clocks
from tilewright.schedules.sliding import NAME, SUBGROUPS, Sliding, build_kernel
from tilewright.schedules.split import LONGEST_SUM, with_partial_sums
from tilewright.schedules.staged import sliding as staged_sliding
from tilewright.schedules.staged.form import Form, with_windows
from tilewright.tensor.algebra import divisors
from tilewright.tensor.flat import flattened
from tilewright.tensor.tile import Tile, index_of

_EXTENTS = (1, 2, 3, 4, 6, 7, 8, 12, 14, 16)
_LONGEST_STEP = 32
_MOST_PRODUCTS = 1200  # in one step; the compile time grows with them
_LARGEST_BOX = 4096  # elements, read or not; the time to plan their loads grows with them
_SMALL_BYTES = 2**21
_ISSUES_PER_CLOCK = 4
_LATENCY_CLOCKS = 500
_SPARE_REGISTERS = 36
_IN_FLIGHT = 40  # registers for loads that have been issued early
_STRIDED_CLOCKS = 4
_OFFERS = 12
_DENSE_SIDE = 16
_EXACT_IN_FLOAT32 = 2**24
_STAGED_OFFERS = 2
_WORTH_TRANSPOSING = 16  # terms
_MOST_TESTS = 40  # beyond which their results crowd out the registers
_LONGEST_ROW = 8
_PAGE_ELEMENTS, _MOST_STREAMS = 1024, 32  # that a core prefetches at once
_WORTH_A_VERSION = 0.25  # of the tiles

# For each dimension: its extent, negated for a dimension of the sum that is spread over lanes.
Extents: TypeAlias = tuple[int, ...]


def _packed_b(assembly: Assembly, problem: Contraction, lane_dim: str | None) -> Repack:
    """Ready to multiply, and in the order of the results, as neighbouring lanes will want it."""
    if lane_dim is not None and lane_dim in problem.b.sizes:
        lanes, type_ = assembly.caps.lanes, problem.sum_type
        return into_panels(assembly, problem.b, lane_dim, lanes, problem.k, type_)
    results = in_memory_order(problem.c, problem.batch | problem.n)
    order = problem.b.sizes.without(results) | problem.b.sizes.only(results)
    return in_order(assembly, problem.b, order, problem.sum_type)


class _Search:
    def __init__(
        self, assembly: Assembly, problem: Contraction, lane_dim: str | None, staged: bool = False
    ) -> None:
        self._is_staged, self._is_general = staged, not isinstance(problem.m.elements, int)
        self._caps, self._problem, self._lane_dim = assembly.caps, problem, lane_dim
        everything = problem.batch | problem.m | problem.n | problem.k
        # Neighbouring lanes follow the largest tensor through memory.
        largest = max((problem.c, problem.a, problem.b), key=tensor_bytes)
        self._exact = dict(in_memory_order(largest, everything).items())
        self._idle = [dim for dim in problem.m | problem.n if not distance(largest, dim)]
        self._all_dims = list(everything)
        if lane_dim:
            self._exact[lane_dim] = arith.ceil_div(self._exact[lane_dim], self._caps.lanes)
        self._sizes = {dim: typical(size) for dim, size in self._exact.items()}
        self._operands = Footprint(problem.a), Footprint(problem.b)
        self._cached = [
            tensor_bytes(v) < self._caps.rates.near_cache_bytes for v in (problem.a, problem.b)
        ]
        self._result = Footprint(problem.c)
        self._is_streamed = tensor_bytes(problem.c) > self._caps.rates.far_cache_bytes
        self._borders = [
            (dim, -(start // steps[index_of(dim)]))
            for steps, start in (arith.terms_of(mask.value) for mask in problem.a.indexing.masks)
            for dim in problem.m.only(self._sizes).without([lane_dim or ""])
            if steps.get(index_of(dim), 0) > 0 > start
        ]
        self._sum_registers = problem.sum_type.bytes // 4
        self.costs: dict[Extents, float] = {}

    def _options(self, dim: str) -> list[int]:
        if self._problem.true_terms and self._problem.true_terms.come_and_go_with(dim):
            return [self._sizes[dim]]  # so that the build can tell which terms there are
        size = 1 if dim == self._lane_dim else self._sizes[dim]
        if dim not in self._problem.k:
            return [n for n in _EXTENTS if n < size] + [size] * (size <= _EXTENTS[-1])
        steps = [n for n in divisors(size) if n <= _LONGEST_STEP]
        return steps + [-n for n in steps if n < size and not self._is_staged]

    def config(self, extents: Extents) -> Sliding:
        tile, counts, spread = self._split(extents)
        vectors = tuple((f.axis, self._loads(f, tile, counts)[1]) for f in self._operands)
        whole = Tile(dict.fromkeys(self._all_dims, 1)) | tile
        groups = self._caps.processor_registers // (
            SUBGROUPS * (self._registers(tile) + _IN_FLIGHT)
        )
        exact = Tile((dim, arith.ceil_div(self._exact[dim], tile[dim])) for dim in spread)
        if self._lane_dim:  # tiles that read the same part of the largest tensor follow each other
            exact = exact.without(self._idle) | exact.only(self._idle)
        has_interior = bool(self._lane_dim) and (
            self._is_general or self._is_staged or self._interior_share(tile) >= _WORTH_A_VERSION
        )
        return Sliding(whole, exact, vectors, self._lane_dim, max(1, min(groups, 8)), has_interior)

    def _split(self, extents: Extents) -> tuple[dict[str, int], dict[str, int], dict[str, int]]:
        signed = dict(zip(self._sizes, extents, strict=True))
        tile = {dim: abs(extent) for dim, extent in signed.items()}
        counts = {dim: -(-size // tile[dim]) for dim, size in self._sizes.items()}
        spread = {d: n for d, n in counts.items() if signed[d] < 0 or d not in self._problem.k}
        return tile, counts, spread

    def _loads(
        self, footprint: Footprint, tile: dict[str, int], counts: dict[str, int]
    ) -> tuple[int, int]:
        most = max(1, self._caps.linear.slot_bytes // footprint.element_bytes)
        return footprint.loads(tile, counts, most)

    def _registers(self, tile: dict[str, int]) -> int:
        sums, kept = self._result.elements(tile), min(f.elements(tile) for f in self._operands)
        moving = [extent for extent in tile.values() if extent > 1]
        if (
            self._lane_dim
            and len(moving) == 2
            and self._operands[0].elements(tile) == sum(moving) - 1
        ):
            kept = min(kept, sums + 1)  # along one window, each tap is soon done with
        live = sums + kept
        return live * self._sum_registers + (1 if self._lane_dim else _SPARE_REGISTERS)

    def _access_clocks(self, footprint: Footprint) -> float:
        """For one vector, by how far apart its lanes' elements are."""
        step = abs(footprint.strides.get(self._lane_dim or "", 0))
        if self._is_staged and footprint is not self._result:
            is_window = footprint is self._operands[0] and self._lane_dim in self._problem.m
            return 0.5 + is_window + 1.2 * (is_window and step == 2)  # which are not aligned
        if self._is_staged and staged_sliding.stages_c(self._problem, self._lane_dim or ""):
            return 0.5
        if step == 2:
            return _STRIDED_CLOCKS
        if step > 1:
            return min(_STRIDED_CLOCKS * step, 2 * self._caps.lanes)
        return 0.5 + 1.25 * footprint.is_masked + 0.75 * (footprint.element_bytes < 4)

    def _interior_share(self, tile: dict[str, int]) -> float:
        """Of a CPU's tiles, those whose windows meet no border."""
        share = 1.0
        for dim, padded in self._borders:
            count = -(-self._sizes[dim] // tile[dim])
            share *= max(0, count - 2 * -(-padded // tile[dim])) / count
        return share

    def _cpu_clocks(self, tile: dict[str, int], steps: int, tiles: int) -> float:
        sums, products = self._result.elements(tile), math.prod(tile.values())
        loaded = [footprint.elements(tile) for footprint in self._operands]
        loads = sum(n * self._access_clocks(f) for n, f in zip(loaded, self._operands, strict=True))
        work = products * (1.5 if self._problem.sum_type.is_integer else 0.5)
        step = max(work, 4 * products / sums, loads) + 0.2 * loads + 4
        stores = 3 * sums * self._access_clocks(self._result)
        window, by_rows = self._operands[0], self._lane_dim in self._problem.m
        if not (self._is_staged or self._cached[0]):
            near = [dim for dim, n in window.strides.items() if abs(n) < _PAGE_ELEMENTS]
            step += max(0, window.elements(tile | dict.fromkeys(near, 1)) - _MOST_STREAMS)
        if self._is_streamed and self._lane_dim in self._problem.n:
            # Going over a long row again and again, a line here and there, defeats prefetching.
            stores *= max(
                1, max((tile.get(d, 1) for d in self._problem.m), default=1) / _LONGEST_ROW
            )
        if by_rows and self._result.strides[self._lane_dim or ""] == 1:
            # Each column of results is a stream of its own.
            stores *= 1 + math.prod(tile.get(dim, 1) for dim in self._problem.n) / 4
        elif window.is_masked and not self._is_staged:
            # Each load of a wide window, or of an unknown size, has a test of its own.
            tests = (self._is_general or loaded[0] > 2.5 * sums) * 2.5 * loaded[0]
            step += tests * (1 - self._interior_share(tile)) * max(1, loaded[0] / _MOST_TESTS)
        cores = self._caps.rates.processors
        rounds = tiles / cores if self._is_staged else -(-tiles // cores)
        return rounds * (steps * step + stores + (10 if self._is_staged else 30))

    def _gpu_clocks(
        self, tile: dict[str, int], counts: dict[str, int], spread: dict[str, int], steps: int
    ) -> float:
        caps, lanes, left = self._caps, [], self._caps.lanes
        for dim, count in reversed(spread.items()):
            lanes.append((dim, tile[dim], min(left, count)))
            left = -(-left // count)
        issues, lines, far_bytes = math.prod(tile.values()) * self._sum_registers + 8.0, 0.0, 0.0
        for footprint, cached in zip(self._operands, self._cached, strict=True):
            (loads, width), elements = (
                self._loads(footprint, tile, counts),
                footprint.elements(tile),
            )
            touched, addresses = footprint.spread(lanes, caps.cache_line_bytes)
            issues += loads * (1.5 + 2 * footprint.is_masked) + elements * (
                footprint.element_bytes < 4
            )
            lines += loads * max(touched, width * footprint.element_bytes / 8)
            far_bytes += (not cached) * addresses * elements * footprint.element_bytes
        stores = self._loads(self._result, tile, counts)[0]
        store_lines = 2 * stores * self._result.spread(lanes, caps.cache_line_bytes)[0]
        once = 80 + 2 * self._result.elements(tile) + 3 * stores
        limits = (
            (steps * issues + once) / _ISSUES_PER_CLOCK,
            steps * lines + store_lines,
            steps * far_bytes / caps.rates.cache_bytes_per_clock,
        )
        subgroups = math.prod(spread.values()) / caps.lanes / caps.rates.processors
        resident = min(32, caps.processor_registers // (self._registers(tile) + _IN_FLIGHT))
        waiting = math.ceil(subgroups / resident) * (steps * (_LATENCY_CLOCKS + issues) + 2 * once)
        working = (
            math.ceil(subgroups / SUBGROUPS) * SUBGROUPS * (0.85 * max(limits) + 0.15 * sum(limits))
        )
        return max(working, waiting) + 0.25 * min(working, waiting)

    def _clocks(self, extents: Extents) -> float:
        tile, counts, spread = self._split(extents)
        most_registers = self._caps.registers if self._lane_dim else self._caps.registers * 2 // 3
        # Where messages take their addresses from headers, those take registers too (A11).
        if header_bytes := self._caps.linear.header_bytes_per_slot:
            loads = sum(self._loads(f, tile, counts)[0] for f in self._operands)
            most_registers -= loads * header_bytes // 4
        if math.prod(tile.values()) > _MOST_PRODUCTS or self._registers(tile) > most_registers:
            return math.inf
        if any(footprint.box_elements(tile) > _LARGEST_BOX for footprint in self._operands):
            return math.inf
        tiles = math.prod(spread.values())
        steps = math.prod(counts.values()) // tiles
        if self._lane_dim:
            clocks = self._cpu_clocks(tile, steps, tiles)
            # A part of the sum that is spread inside one that is not reads thin slices of memory.
            terms = [dim in spread for dim in counts if dim in self._problem.k and counts[dim] > 1]
            clocks *= 1 + (terms != sorted(terms, reverse=True))
        else:
            clocks = self._gpu_clocks(tile, counts, spread, steps)
        sums = self._result.elements(tile)
        if any(dim in self._problem.k for dim in spread):
            partial_bytes = tiles * sums * self._problem.sum_type.bytes
            clocks += (
                2 * LAUNCH_CLOCKS + 2 * partial_bytes / self._caps.rates.memory_bytes_per_clock
            )
        if self._is_staged:
            return clocks
        return clocks * max(1, steps * math.prod(tile.values()) / sums / LONGEST_SUM) ** 2

    def cost(self, extents: Extents) -> float:
        if extents not in self.costs:
            self.costs[extents] = self._clocks(extents)
        return self.costs[extents]

    def descend(self, extents: Extents) -> None:
        options = [self._options(dim) for dim in self._sizes]
        while True:
            near = [
                (*extents[:i], n, *extents[i + 1 :]) for i, ns in enumerate(options) for n in ns
            ]
            best = min(near, key=self.cost, default=extents)
            if self.cost(best) >= self.cost(extents):
                return
            extents = best

    def cheapest(self, count: int) -> list[Extents]:
        for start in self.starts():
            self.descend(start)
        return [x for x in sorted(self.costs, key=self.cost)[:count] if self.cost(x) < math.inf]

    def starts(self) -> Iterator[Extents]:
        """A window pays only with its positions and its taps both in the tile, so try them so."""
        problem, sizes = self._problem, self._sizes
        groups = (
            [dim for dim in reversed(list(dims)) if dim in sizes] for dims in (problem.m, problem.k)
        )
        rows, terms = groups
        contiguous = [dim for dim in list(sizes)[-1:] if dim not in problem.k]
        wishes = [
            dict.fromkeys(contiguous, width)
            | dict.fromkeys(rows[:depth], 8 // depth)
            | dict.fromkeys(terms[:depth], _LONGEST_STEP)
            for depth, width in itertools.product((1, 2), (1, 2, 4))
        ]
        if self._lane_dim in rows[:1] and len(rows) > 1:  # the window outside the lanes' own
            taps = [dim for dim in problem.k if dim in sizes][-3:-2]
            wishes.append(dict.fromkeys([*problem.n, rows[1], *taps], 3))
        for wanted in wishes:
            most = {dim: max(wanted.get(dim, 1), self._options(dim)[0]) for dim in sizes}
            fitting = ([n for n in self._options(dim) if 0 < n <= most[dim]] for dim in sizes)
            yield tuple(map(max, fitting))


def _build(problem: Contraction, packs: bool, config: Sliding, assembly: Assembly) -> None:
    if packs:
        packed = _packed_b(assembly, problem, config.lane_dim)
        packed.add_to(assembly)
        problem = replace(problem, b=packed.view)
    finish = None
    if config.spread.only(problem.k):
        splits = int(config.spread.only(problem.k).elements)
        problem, finish = with_partial_sums(assembly, problem, splits)
    assembly.kernels.append(build_kernel(assembly, problem, config))
    if finish:
        lanewise.add_sum(assembly, finish)


def _build_staged(
    form: Form, packs: bool, config: Sliding, cut: staged_sliding.Cut, assembly: Assembly
) -> None:
    problem, finish = form.problem, None
    if packs:
        packed = _packed_b(assembly, problem, config.lane_dim)
        packed.add_to(assembly)
        problem = replace(problem, b=packed.view)
    if cut.splits > 1:
        problem, finish = with_partial_sums(assembly, problem, cut.splits)
    form, block = replace(form, problem=problem), Tile(cut.block)
    assembly.kernels.append(staged_sliding.build_kernel(assembly, form, config, block, not packs))
    if finish:
        lanewise.add_sum(assembly, finish)


def _staged_choices(assembly: Assembly, problem: Contraction, small: bool) -> Iterator[Choice]:
    """Staging can put any dimension in the lanes; a long sum pays for transposing its results."""
    caps, results = assembly.caps, problem.batch | problem.m | problem.n
    lane_dims = _lane_dims(assembly, problem)
    if significant(results) and typical(problem.k.elements) >= _WORTH_TRANSPOSING:
        lane_dims.append(max(reversed(list(results)), key=lambda dim: typical(results[dim])))
        lane_dims += list(significant(problem.m))[-1:] + list(significant(problem.batch))[:1]
    form = with_windows(replace(problem, a=flattened(problem.a, may_overrun=True)))
    for lane_dim in dict.fromkeys(lane_dims):
        is_own = lane_dim in problem.m or distance(problem.c, lane_dim or "") == 1
        packs = small and is_own and assembly.is_constant(problem.b)
        seen = (
            replace(problem, b=_packed_b(assembly.fork(), problem, lane_dim).view)
            if packs
            else problem
        )
        search = _Search(assembly, seen, lane_dim, staged=True)
        for extents in search.cheapest(_STAGED_OFFERS):
            config, work = search.config(extents), search.cost(extents) * caps.rates.processors
            if cut := staged_sliding.best_cut(caps, form, config, not packs, work):
                clocks = (
                    cut.clocks * _crowding(problem) + traffic.activation_clocks(caps, problem) / 3
                )
                label = f"{NAME} {significant(config.tile)} by {lane_dim}, staged "
                label += f"{significant(Tile(cut.block))}{', packed' * packs}"
                kind = kind_of(NAME, "staged", packed=packs, splits=cut.splits > 1)
                yield Choice(label, kind, clocks, partial(_build_staged, form, packs, config, cut))


def _crowding(problem: Contraction) -> float:
    """Tiles are one vector wide, so a dense product reads its operands again and again."""
    rows, columns, terms = (typical(dims.elements) for dims in (problem.m, problem.n, problem.k))
    return 1.5 if min(rows, columns, terms // 4) >= _DENSE_SIDE else 1


def _lane_dims(assembly: Assembly, problem: Contraction) -> list[str | None]:
    if assembly.caps.subgroups > 1:
        return [None]
    results = significant(problem.batch | problem.m | problem.n)
    return [dim for dim in results if 1 in (distance(problem.c, dim), distance(problem.a, dim))]


def _in_floats(problem: Contraction) -> Contraction:
    """A CPU multiplies floats faster than integers, and a short sum of small ones is as exact."""
    if not (problem.sum_type is S32 and isinstance(terms := problem.k.elements, int)):
        return problem
    a, b = (max(map(abs, view.type.limits)) for view in (problem.a, problem.b))
    if a * b * terms > _EXACT_IN_FLOAT32:
        return problem

    def epilogue(total: Expr, *operands: Expr) -> Expr:
        return problem.epilogue(values.cast(total, S32), *operands)

    return replace(problem, product_type=F32, sum_type=F32, epilogue=epilogue)


def choices(assembly: Assembly, problem: Contraction, to_beat: float) -> Iterator[Choice]:
    caps = assembly.caps
    products = typical((problem.batch | problem.m | problem.n | problem.k).elements)
    on_gpu = caps.subgroups > 1
    problem = problem if on_gpu else _in_floats(problem)
    rate = caps.rates.processors * caps.lanes * (_ISSUES_PER_CLOCK if on_gpu else 2)
    least = products / rate * (1.2 if on_gpu else 1.2 * _crowding(problem))
    if not isinstance(problem.k.elements, int) or least > to_beat:
        return
    if not all(Footprint(view).is_even for view in (problem.a, problem.b, problem.c)):
        return
    small = tensor_bytes(problem.b) < min(_SMALL_BYTES, tensor_bytes(problem.c))
    packings = (False, True)[: 1 + small]
    if not on_gpu and assembly.is_constant(problem.b):
        packings = packings[-1:]
    for lane_dim, packs in itertools.product(_lane_dims(assembly, problem), packings):
        seen = (
            replace(problem, b=_packed_b(assembly.fork(), problem, lane_dim).view)
            if packs
            else problem
        )
        search = _Search(assembly, seen, lane_dim)
        for extents in search.cheapest(_OFFERS):
            config, clocks = search.config(extents), search.cost(extents)
            if on_gpu:
                clocks = overlapped(clocks, memory_clocks(caps, problem))
            else:
                far = traffic.activation_clocks(caps, problem) + traffic.weight_clocks(
                    caps, problem
                )
                clocks = traffic.beside(clocks, far) * _crowding(problem)
                clocks += (packs and not assembly.is_constant(problem.b)) * traffic.launch_clocks(
                    caps
                )
            clocks += packs * repack_clocks(assembly, problem.b)
            label = f"{NAME} {significant(config.tile)}{', packed' * packs}"
            label += "".join(f", spread {dim}" for dim in config.spread.only(problem.k))
            kind = kind_of(NAME, packed=packs, spread=config.spread.only(problem.k))
            yield Choice(label, kind, clocks, partial(_build, problem, packs, config))
    if not on_gpu:
        yield from _staged_choices(assembly, problem, small)
