"""The staged schedule's offers: each way round, with each instruction, and by Winograd."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from functools import partial
from operator import attrgetter

from tilewright.ir.estimate import typical
from tilewright.ir.types import F32, Type
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan, usable_instructions
from tilewright.problems.operations import Contraction
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.cpu.staged import direct_search as direct_model
from tilewright.schedules.cpu.staged.config import Offer
from tilewright.schedules.cpu.staged.cost import Costs
from tilewright.schedules.cpu.staged.direct import Direct
from tilewright.schedules.cpu.staged.form import Arrangement, arrangement, form_of, oriented
from tilewright.schedules.cpu.staged.kernel import Blocking, add_kernels
from tilewright.schedules.cpu.winograd import candidates as winograd_model
from tilewright.schedules.cpu.winograd.kernel import MOST_TAPS, Winograd, with_short_windows
from tilewright.schedules.rewrites import padded_taps
from tilewright.schedules.rewrites.split_k import split_k
from tilewright.tensor.tile import Tile

_OFFERS = 6  # of each form


def _build(problem: Contraction, arranged: Arrangement, offer: Offer, assembly: Assembly) -> None:
    with split_k(assembly, problem, offer.sharing.splits) as part:
        _add_kernels(assembly, part, arranged, offer)


def _add_kernels(
    assembly: Assembly, problem: Contraction, arranged: Arrangement, offer: Offer
) -> None:
    sharing = offer.sharing
    plan = MultiplyPlan(
        offer.instruction, Tile(m=offer.rows, n=offer.width, k=offer.unroll), Tile()
    )
    blocking, form = Blocking(plan, Tile(offer.block), *sharing[1:]), form_of(problem, arranged)
    if offer.windows:
        form = with_short_windows(form, offer.windows, MOST_TAPS[offer.channels])
        add_kernels(assembly, Winograd(form, blocking, Tile(offer.tile), offer.channels))
    else:
        weights = oriented(problem, arranged.swapped).b
        total = padded_taps.total_of(assembly, weights, problem.sum_type) if offer.skips else None
        add_kernels(assembly, Direct(form, blocking, Tile(offer.tile), offer.skips, total))


def _takes(instruction_type: Type, stored: Type) -> bool:
    if not (instruction_type.is_integer and stored.is_integer):
        return instruction_type is stored
    (low, high), (least, most) = stored.limits, instruction_type.limits
    return least <= low and high <= most


def _packed_instruction(
    caps: Capabilities, a: Type, b: Type, total: Type
) -> MultiplyInstruction | None:
    fitting = (
        i
        for i in caps.packed_multiplies
        if i.sum_type is total and _takes(i.a_type, a) and _takes(i.b_type, b)
    )
    return max(fitting, key=lambda i: i.m * i.k / i.clocks, default=None)


def _best(
    problem: Contraction, arranged: Arrangement, offers: Iterator[Offer]
) -> Iterator[Candidate]:
    kinds: dict[tuple[int, ...], list[Offer]] = {}
    for offer in offers:
        kinds.setdefault((offer.width, *offer.tile.values()), []).append(offer)
    clocks = attrgetter("clocks")
    leading = (offer for kind in kinds.values() for offer in heapq.nsmallest(2, kind, key=clocks))
    for offer in heapq.nsmallest(_OFFERS, leading, key=clocks):
        build = partial(_build, problem, arranged, offer)
        yield Candidate(
            offer.label(arranged.swapped), offer.kind(arranged.swapped), offer.clocks, build
        )


def _direct_choices(
    assembly: Assembly, problem: Contraction, swapped: bool, fma: MultiplyInstruction | None
) -> Iterator[Candidate]:
    a, b = (problem.b, problem.a) if swapped else (problem.a, problem.b)
    packed = _packed_instruction(assembly.caps, a.type, b.type, problem.sum_type)
    for instruction in filter(None, (packed, fma)):
        arranged = arrangement(problem, swapped, not assembly.is_constant(b), instruction.k)
        costs = Costs(assembly, form_of(problem, arranged), instruction)
        yield from _best(problem, arranged, direct_model.offers(costs))


def _winograd_choices(
    assembly: Assembly, problem: Contraction, fma: MultiplyInstruction
) -> Iterator[Candidate]:
    for channels, least_inner in (("k", 2), ("m", 1)):
        arranged = arrangement(problem, False, not assembly.is_constant(problem.b), least_inner)
        form = form_of(problem, arranged)
        if windows := winograd_model.suitable_windows(form, channels):
            costs = Costs(assembly, with_short_windows(form, windows, MOST_TAPS[channels]), fma)
            yield from _best(problem, arranged, winograd_model.offers(costs, windows, channels))
            return


def choices(assembly: Assembly, problem: Contraction, to_beat: float) -> list[Candidate]:
    """Searching takes time, so what has no chance against `to_beat` is left out."""
    caps, found = assembly.caps, list[Candidate]()
    (fma,) = usable_instructions(caps, problem.product_type, problem.sum_type)
    rows, columns, terms = (typical(dims.elements) for dims in (problem.m, problem.n, problem.k))
    products = typical(problem.batch.elements) * rows * columns * terms
    least = products * fma.clocks / caps.lanes / caps.rates.processors
    direct = fma if 1.1 * least < to_beat else None
    if columns > 1:
        found += _direct_choices(assembly, problem, False, direct)
    # Weights that are packed once are better columns than rows, if they fill a vector.
    if min(rows, columns) > 1 and not (assembly.is_constant(problem.b) and columns >= caps.lanes):
        found += _direct_choices(assembly, problem, True, direct)
    has_chance = all(least < 4 * choice.clocks for choice in found)
    is_wide = columns >= winograd_model.FEWEST_CHANNELS and isinstance(problem.k.elements, int)
    if problem.sum_type is F32 and is_wide and has_chance:
        found += _winograd_choices(assembly, problem, fma)
    return found
