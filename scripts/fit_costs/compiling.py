"""Picks the candidates of a layer that are worth timing, and compiles them. It needs no device."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from random import Random

from records import Host, Layer

from tilewright.passes.pipeline import lower_program
from tilewright.plan.costs import Costs
from tilewright.plan.request import Refused
from tilewright.runtime.compiling import split_preparations
from tilewright.runtime.recipes import Noting
from tilewright.schedules.assembly import Candidate, Kind
from tilewright.schedules.select import build_program
from tilewright.targets.host_program import HostProgram
from tilewright.targets.hosting import host_program_of

_PROMISING_KIND, _PROMISING_TILE = 2.5, 1.6  # times the cheapest candidate's estimate


@dataclass
class Compiled:
    """The last of the `stages` runs on every call, and the others pack frozen weights."""

    labels: list[str]
    stages: list[tuple[HostProgram, bytes]]
    chosen_by: list[str] = field(default_factory=list)


def _diverse(candidates: list[Candidate], chance: Random) -> Iterator[Candidate]:
    """By turns: the best of another kind, the next cheapest, and one drawn from further down."""
    least, kinds = candidates[0].clocks, dict[Kind, Candidate]()
    for candidate in candidates:
        if candidate.clocks < _PROMISING_KIND * least:
            kinds.setdefault(candidate.kind, candidate)
    # A schedule that has many kinds must not crowd the others out.
    leaders = {kind[0]: candidate for kind, candidate in reversed(kinds.items())}
    by_kind = [*sorted(leaders.values(), key=lambda each: each.clocks), *kinds.values()]
    near = list(enumerate(c for c in candidates if c.clocks < _PROMISING_TILE * least))
    drawn = [c for _, c in sorted(near, key=lambda x: chance.expovariate(1 / (3 + x[0])))]
    seen = {candidates[0].label}
    for turn in itertools.zip_longest(
        *((c for c in source if c.label not in seen) for source in (by_kind, candidates, drawn))
    ):
        for candidate in turn:
            if candidate and candidate.label not in seen:
                seen.add(candidate.label)
                yield candidate


class _Shortlist(Noting):
    """Takes `first` for the first contraction, or else the model's choice."""

    def __init__(self, first: Candidate | None = None) -> None:
        super().__init__()
        self._first = first
        self.found: list[Candidate] = []

    def __call__(self, candidates: list[Candidate]) -> list[Candidate]:
        if not self.taken:
            self.found, candidates = candidates, [self._first] if self._first else candidates
        return super().__call__(candidates)


def compiled(
    host: Host, constants: dict[str, Costs], count: int, layer: Layer
) -> tuple[Layer, list[Compiled]]:
    """The choice of each set of `constants`, and `count` more that the last set favours."""
    recipe, compiler, caps = layer.recipe(host.target), host.compiler(), host.capabilities()
    found: dict[tuple[str, ...], Compiled] = {}

    def add(shortlist: _Shortlist, costs: Costs) -> Compiled:
        own = replace(caps, costs=costs)
        program = build_program(recipe.problem, own, recipe.constants, shortlist=shortlist)
        if (key := shortlist.taken_labels) not in found:
            parts = split_preparations(lower_program(program, own), recipe)
            stages = [(host_program_of(x), compiler.code_of(compiler.source(x))) for x in parts]
            found[key] = Compiled(list(key), stages)
        return found[key]

    for name, costs in constants.items():
        add(untuned := _Shortlist(), costs).chosen_by.append(name)
    others = _diverse(untuned.found, Random(layer.case.name))
    for candidate in itertools.islice(others, count):
        try:
            add(_Shortlist(candidate), costs)
        except Refused:
            continue
    return layer, list(found.values())
