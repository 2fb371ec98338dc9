"""The extents, instructions and warpgroups that a program with multiplies could take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial

from tilewright.builder.long_sums import block_terms_of
from tilewright.builder.ring import most_consumer_registers
from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import variable
from tilewright.ir.stmt import Action
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.copy import contiguous_dim
from tilewright.plan.multiply import MultiplyPlan, plan_multiply, usable_instructions
from tilewright.plan.request import Refused, Request
from tilewright.plan.run import prove_run
from tilewright.problems.operations import Fused
from tilewright.schedules.generic.fused.chains import Chain
from tilewright.schedules.generic.fused.cost import estimated
from tilewright.schedules.generic.fused.counting import Counts
from tilewright.schedules.generic.fused.kernel import Fetch, Tiling
from tilewright.schedules.generic.fused.lanes import covering
from tilewright.schedules.generic.fused.products import Product
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir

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
_THREE_WARPGROUPS = (3, 1)  # for chains of asynchronous products
_GPU_SIDES = (8, 16, 32, 64, 96, 128, 192, 256)
_FURTHER_SIDES = (48, 80)  # for chains, whose tiles must fit few registers
_LONGEST_HELD_SUM = 256  # a chain's inner product takes a sum this short in one step
_MOST_UNROLLED = 4  # steps of plain multiply-adds, on a CPU
_ASYNCHRONOUS_SLOTS, _MATRIX_SLOTS, _PLAIN_SLOTS = 160, 128, 64  # for accumulators, in each lane
_UNSTAGED_CHAIN_SLOTS = 96  # where both operands of each product pass through registers
_ADDRESS_SLOTS = 16  # of those, where no 2D message spares each row an address
_FEWEST_SPARE = 16  # registers

Family = list[MultiplyInstruction]
Option = tuple[Tile, tuple[MultiplyPlan, ...]]


def _comes_in_words(view: View, side: str, product: Product) -> bool:
    """Whether the view can be copied four bytes or more at a time."""
    dim, count = contiguous_dim(view), max(1, 4 // view.type.bytes)
    if dim not in (product.roles[side], product.roles["k"]):
        return False
    at = Coord(
        (d, (count if d == dim else 1) * variable(d, low=0, high=arith.as_index(n).high // count))
        for d, n in view.sizes.items()
    )
    request = Request(Action.LOAD, view.tile({dim: count}, at), variable("lane"))
    return prove_run(request, Tile({dim: count}), 4, request.prover()) is not None


def _families(
    product: Product, caps: Capabilities, wants_tma: bool, has_producers: bool
) -> list[Family]:
    """Best first. A few producers cannot keep up element by element, so there all must help."""
    sum_type, reduced = product.start.value.type, product.multiply.reduced_precision
    usable = usable_instructions(caps, product.type, sum_type, reduced)
    usable = [i for i in usable if has_producers or not i.asynchronous]
    if any(contiguous_dim(view) == product.roles["n"] for view in product.sources):
        # A descriptor needs swizzled rows, and rows so short have no swizzle.
        usable = [i for i in usable if not i.asynchronous or i.n * i.b_type.bytes > 16]
    usable = [i for i in usable if i.spelling] or usable
    families = [list(group) for _, group in itertools.groupby(usable, lambda i: i.family)]
    if len(families) > 1 and families[0][0].asynchronous:
        readable = all(
            _comes_in_words(view, side, product)
            and (families[0][0].transposes or contiguous_dim(view) == product.roles["k"])
            for view, side in product.sources.items()
        )
        return families if wants_tma or readable else families[::-1]
    return families


class Search:
    """Tiles hold all of each dimension in `whole`."""

    def __init__(
        self,
        step: Fused,
        draft: ir.TileProgram,
        products: list[Product],
        caps: Capabilities,
        whole: Mapping[str, int],
    ) -> None:
        self._step, self._draft, self._products, self._caps = step, draft, products, caps
        self._whole, self._counts = whole, Counts(draft, products)
        self._sizes = self._counts.dimensions.sizes
        self._is_chain = any(product.is_chained for product in products)
        self._reduced = {dim for x in ir.find(draft.body, ir.Reduce) for dim in x.dims}
        # One that only takes over a product's result shares that one's registers.
        sums = {x.start.value for x in products}
        self._updated = {
            x.accumulator for x in ir.find(draft.body, ir.Update) if x.term not in sums
        }
        self._roles = dict.fromkeys(dim for product in products for dim in product.roles.values())

    def _sum_steps(self, product: Product, i: MultiplyInstruction) -> list[int]:
        """Along a dimension that is only summed: the longest useful step that pads the sum
        little."""
        caps, length = self._caps, self._sizes[product.roles["k"]]
        if caps.stages_in_cache and product.computed:
            return [max(caps.lanes, covering(typical(length), 2 * caps.lanes))]
        if caps.stages_in_cache:
            return [max(n for n in range(1, _MOST_UNROLLED + 1) if length % n == 0)]
        longest = caps.cache_line_bytes // i.a_type.bytes // (1 if i.asynchronous else 2)
        if caps.prefetches:
            longest = 2 * i.k if i.spelling else 4
        steps = [n for n in (longest, longest // 2, longest // 4) if n >= i.k]
        snug = (n for n in steps if arith.round_up(typical(length), n) * 4 <= typical(length) * 5)
        is_held = len(product.loops) > 1 and caps.async_copy_bytes and isinstance(length, int)
        held = [arith.round_up(int(length), max(steps[-1], 16))] if is_held else []
        return list(
            dict.fromkeys([next(snug, steps[-1]), *(n for n in held if n <= _LONGEST_HELD_SUM)])
        )

    def _extents_along(self, dim: str, families: list[Family]) -> list[int]:
        if dim in self._step.pins:
            return [self._step.pins[dim]]
        sides = {s for x in self._products for s in "mn" if x.roles[s] == dim}
        if not sides:
            pairs = zip(self._products, families, strict=True)
            summing = ((x, own[0]) for x, own in pairs if x.roles["k"] == dim)
            return self._sum_steps(*max(summing, key=lambda pair: pair[1].k))
        free: tuple[int, ...] = _GPU_SIDES
        if self._caps.stages_in_cache:
            free = tuple(n * (self._caps.lanes if "n" in sides else 1) for n in range(1, 9))
        elif self._is_chain:
            free = self._snug(dim, "m" in sides, families[0][0].asynchronous)
        return [n for n in free if n >= self._whole.get(dim, 1)]

    def _snug(self, dim: str, are_rows: bool, is_asynchronous: bool) -> tuple[int, ...]:
        """For each usual extent, the least that takes no more tiles."""
        size, grain = self._sizes[dim], 64 if are_rows else 16
        if not isinstance(size, int) or self._step.subgroups:
            return _GPU_SIDES
        if not is_asynchronous:  # its warps must divide the tile
            return tuple(sorted({*_GPU_SIDES, min(arith.round_up(size, 16), _GPU_SIDES[-1])}))
        counts = {-(-size // n) for n in (*_GPU_SIDES, *_FURTHER_SIDES) if n >= grain}
        is_result = all(dim != x.roles["k"] and dim != x.roles["m"] for x in self._products)
        if is_result:  # each further tile along it does all the earlier products again
            counts = set(sorted(counts)[:3])
        least = {arith.round_up(-(-size // count), grain) for count in counts}
        return tuple(sorted(least))

    def _other_extents(self) -> dict[str, int]:
        """A loop with no multiply goes along a contiguous dimension a vector at a time."""
        extents, loops = {}, ir.find(self._draft.body, ir.Loop)
        taken = [dim for x in self._products for loop in x.loops for dim in loop.nest.sizes]
        for loop in loops:
            views = (x.source for x in ir.find(loop.body, ir.Load) if isinstance(x.source, View))
            along = set(map(contiguous_dim, views))
            for dim, size in loop.nest.sizes.without(taken).items():
                usual = covering(typical(size), self._caps.lanes) if dim in along else 1
                extents[dim] = self._step.pins.get(dim, usual)
        return extents

    def _shares(self, size: int) -> Iterator[tuple[int, int]]:
        """How many warpgroups of this size go along the products' rows and their columns.

        All must agree on which dimension that is, and a reduction cannot cross warpgroups.
        """
        shareable = [
            len(dims) == 1 and dims.isdisjoint(self._reduced | summed)
            for summed in [{x.roles["k"] for x in self._products}]
            for dims in ({x.roles[side] for x in self._products} for side in "mn")
        ]
        for counts in _WARPGROUPS + (_THREE_WARPGROUPS,) * (self._is_chain and size > 1):
            subgroups = math.prod(counts) * size
            fits = subgroups + size * (size > 1) <= self._caps.subgroups
            is_allowed = all(can or n == 1 for can, n in zip(shareable, counts, strict=True))
            if fits and is_allowed and subgroups == (self._step.subgroups or subgroups):
                yield counts

    def _options(self, families: list[Family]) -> Iterator[Option]:
        @cache
        def plan(
            family: int, m: int, n: int, k: int, counts: tuple[int, int]
        ) -> MultiplyPlan | None:
            if self._caps.stages_in_cache:
                k = math.gcd(k, 2 * _MOST_UNROLLED) if k > 2 * self._caps.lanes else k
            with suppress(Refused):
                return plan_multiply(
                    families[family], Tile(m=m, n=n, k=k), Tile(m=counts[0], n=counts[1])
                )
            return None

        firsts = [families.index(family) for family in families]
        shares, others = list(self._shares(families[0][0].subgroups)), self._other_extents()
        for sides in itertools.product(
            *(self._extents_along(dim, families) for dim in self._roles)
        ):
            extents = dict(zip(self._roles, sides, strict=True))
            if self._is_chain and any(self._is_mostly_padding(d, n) for d, n in extents.items()):
                continue
            for counts in shares:
                if self._is_too_tall(extents, counts[0], families[0][0]):
                    continue
                plans = [
                    plan(first, *(extents[x.roles[role]] for role in "mnk"), counts)
                    for first, x in zip(firsts, self._products, strict=True)
                ]
                if all(plans) and self._agree(plans):
                    yield Tile(extents | others), tuple(filter(None, plans))

    def _is_too_tall(
        self, extents: Mapping[str, int], warpgroups: int, i: MultiplyInstruction
    ) -> bool:
        """In a chain, more warpgroups hide each other's waits, and more rows for each do not."""
        rows = self._products[0].roles["m"]
        is_free = rows not in self._step.pins and not self._step.subgroups
        return is_free and self._is_chain and i.asynchronous and extents[rows] > i.m * warpgroups

    def _agree(self, plans: list[MultiplyPlan | None]) -> bool:
        """Whether products that share an accumulator lay it out alike."""
        pairs = {
            (x.start, plan and plan.accumulator)
            for x, plan in zip(self._products, plans, strict=True)
        }
        return len(pairs) == len({x.start for x in self._products})

    def _is_mostly_padding(self, dim: str, extent: int) -> bool:
        is_free = dim not in self._step.pins and not self._step.subgroups
        return is_free and extent > max(64, 2 * typical(self._sizes[dim]))

    def _is_long(self, product: Product, plan: MultiplyPlan, extents: Tile) -> bool:
        """Whether its sum is taken in blocks, whose total needs as many registers again."""
        outside = [loop for loop in product.loops if product.start in ir.find(loop.body, ir.Start)]
        inside = [loop.nest.sizes.elements for loop in product.loops if loop not in outside]
        terms = arith.as_index(arith.product(inside)).high if inside else plan.tile.extent("k")
        return terms > block_terms_of(plan.instruction, product.start.block_terms)

    def _chained_slots(self, extents: Tile, plans: tuple[MultiplyPlan, ...]) -> Iterator[int]:
        """Those of the accumulators that no product has, and of the operands that are on their way
        from one product to the next, which mostly take the place of what they are made from."""
        lanes, own = plans[0].subgroups * self._caps.lanes, {x.start for x in self._products}
        for start in ir.find(self._draft.body, ir.Start):
            if start not in own and start.value in self._updated:
                yield int(extents.only(start.dims).elements) * start.value.type.bytes // 4 // lanes
        made = {
            x.operands["m"]: int(plan.tile.only("mk").elements) * x.type.bytes // 4 // lanes
            for x, plan in zip(self._products, plans, strict=True)
            if x.is_chained and x.operands["m"] not in self._updated
        }
        yield sum(made.values()) // 4

    def _slots(self, option: Option) -> tuple[int, int]:
        """How many registers a subgroup's accumulators take, and how many would leave enough."""
        caps, (extents, plans) = self._caps, option
        pairs = {x.start: (x, plan) for x, plan in zip(self._products, plans, strict=True)}
        i, slots = plans[0].instruction, []
        width = caps.lanes * i.sum_type.bytes / caps.register_bytes
        for x, plan in pairs.values():
            # A CPU keeps totals, and accumulators that are not in use, on its stack.
            has_total = self._is_long(x, plan, extents) and not caps.stages_in_cache
            slots.append(plan.sum_slots + plan.accumulator.slots * has_total)
        if self._is_chain and not caps.stages_in_cache:
            slots += self._chained_slots(extents, plans)
        if caps.stages_in_cache:
            vectors = max(plan.tile.extent("n") // i.n for plan in plans)
            taken = max(slots) if self._is_chain else sum(slots)
            return math.ceil(taken * width), caps.registers - 1 - math.ceil(vectors * width)
        room = _MATRIX_SLOTS if i.spelling and (caps.prefetches or self._is_chain) else _PLAIN_SLOTS
        if i.spelling and caps.prefetches and self._is_chain:
            room = _UNSTAGED_CHAIN_SLOTS - (0 if caps.block_2d else _ADDRESS_SLOTS)
        if i.asynchronous:
            room = _ASYNCHRONOUS_SLOTS if int(plans[0].warpgroups.elements) <= 2 else 0
        if i.asynchronous and self._is_chain:
            room = (
                most_consumer_registers(
                    caps, plans[0].subgroups, i.subgroups, self._counts.has_copies
                )
                - _FEWEST_SPARE
            )
        return math.ceil(sum(slots) * width), room

    def _family_choices(self) -> list[list[Family]]:
        """For all the products together, which must agree on whether there are producers."""
        wants_tma = "tma" in self._step.demands
        each = [_families(product, self._caps, wants_tma, True) for product in self._products]
        # An asynchronous instruction's subgroups share out its rows, so those cannot be reduced.
        if any(x.roles["m"] in self._reduced for x in self._products) or not all(
            any(family[0].asynchronous for family in own) for own in each
        ):
            each = [_families(product, self._caps, wants_tma, False) for product in self._products]
        # Products with the same choices choose alike, or there would be too many ways.
        keys = [tuple(family[0].name for family in own) for own in each]
        kinds = list(dict.fromkeys(keys))
        ways = (
            dict(zip(kinds, x, strict=True))
            for x in itertools.product(*map(range, map(len, kinds)))
        )
        choices = ([own[way[key]] for key, own in zip(keys, each, strict=True)] for way in ways)
        return [x for x in choices if len({family[0].asynchronous for family in x}) == 1]

    def _check_pins(self) -> None:
        free = self._other_extents()
        for dim, extent in self._step.pins.items():
            if extent > 1 and dim not in self._roles and dim not in free:
                tiled = ", ".join(self._roles)
                raise KernelError(f"beside a multiply along {tiled}, the extent of {dim} must be 1")
        if dims := [d for d, size in self._whole.items() if size > 1 and d not in self._roles]:
            raise KernelError(
                f"beside a multiply, a tile has one element along {dims[0]}, so a reduction "
                "along that can only be stored: to use it here, step through it with lang.pipeline"
            )

    def tilings(
        self, cut: tuple[str, ...], sought: tuple[str, ...]
    ) -> Iterator[tuple[Tiling, float]]:
        """Those of the best family of instructions that has any, with their estimated clocks."""
        self._check_pins()
        caps, choices, least = self._caps, self._family_choices(), []
        for families in choices:
            needs = {option: self._slots(option) for option in self._options(families)}
            least += [taken for taken, _ in needs.values()]
            roomy = [option for option, (taken, room) in needs.items() if taken <= room]
            # Rather than fail, a CPU spills a tile that was left to us.
            may_spill = caps.stages_in_cache and not self._step.pins
            most = max(caps.registers - 1, min(least, default=0) * may_spill)
            if usable := roomy or [x for x, (taken, _) in needs.items() if taken <= most]:
                # A tuned label applies even where its tile leaves few registers for the rest.
                usable += [
                    x
                    for label in sought
                    for x, (taken, _) in needs.items()
                    if f" {x[0]} by " in label and taken <= most and x not in usable
                ]
                chains = {}
                for extents, plans in usable:
                    if self._is_chain and plans[0].instruction.asynchronous:
                        chain = partial(Chain, self._counts, extents, plans, caps)
                        usual = chain()
                        for each in (usual, *(chain(x) for x in Fetch if x in usual.variants)):
                            chains[each] = needs[extents, plans][0]
                    else:
                        yield estimated(self._counts, extents, plans, caps, cut)
                # If none can be staged, the kernel's error says by how much.
                for each in [x for x in chains if x.can_be_staged] or chains:
                    yield from each.tilings(chains[each], cut)
                return
        if least:
            raise KernelError(
                f"the accumulators of this tile need {min(least)} registers in each warp, "
                f"but {caps.name} has {caps.registers}"
            )
        if dims := [dim for dim in self._roles if not self._extents_along(dim, choices[0])]:
            raise KernelError(
                f"a multiply's tile cannot hold all of {dims[0]}, so a reduction along that can "
                "only be stored: to use it here, step through it with lang.pipeline"
            )
        is_shared = any(any(self._shares(each[0][0].subgroups)) for each in choices)
        if not is_shared and (len(self._products) > 1 or self._reduced):
            raise KernelError(
                f"{self._step.subgroups} warps cannot share this tile on {caps.name}: they divide "
                "only rows or columns that every multiply has, and that nothing sums or reduces"
            )
        shapes = ", or ".join(
            f"{i.family} takes multiples of m{i.m} n{i.n} k{i.k} for each {i.subgroups} warps"
            for (i, *_), *_ in choices
        )
        raise KernelError(
            f"no multiply of {caps.name} fits the extents and warps given: {shapes}, "
            f"and a block has at most {caps.subgroups} warps"
        )
