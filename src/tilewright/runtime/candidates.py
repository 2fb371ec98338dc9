"""The candidates that the tuner tries: the cost model's choice, then the best of each kind."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from tilewright.build_lock import BUILD_LOCK
from tilewright.ir.kernel import Program
from tilewright.plan.request import Refused
from tilewright.runtime.compiling import digest_of, lowered_parts
from tilewright.runtime.machines import Machine
from tilewright.runtime.recipes import Noting, Recipe
from tilewright.runtime.stages import Build, NativeStage
from tilewright.runtime.tables import COUNTS
from tilewright.schedules.assembly import Candidate
from tilewright.targets.compiled import NativeTarget
from tilewright.targets.cpu.cores import allowed_processors, unbind
from tilewright.targets.hosting import host_program_of

Labels: TypeAlias = tuple[str, ...]

_PROMISING = 2.5  # times the cheapest candidate's clocks
_BATCH = 16  # compiled together, and then timed with no compiler running

BUILD_LOCK.take_first_at_forks()  # an executor has a lock that forks take


def diverse_labels(ranked: list[Candidate]) -> list[str]:
    """From candidates that are cheapest first. Promising kinds take turns, and the rest follow."""
    kinds: dict[str, list[str]] = {}
    for candidate in ranked:
        if candidate.clocks <= _PROMISING * ranked[0].clocks:
            kinds.setdefault(candidate.label.split()[0], []).append(candidate.label)
    turns = (label for turn in itertools.zip_longest(*kinds.values()) for label in turn if label)
    return list(dict.fromkeys([*turns, *(candidate.label for candidate in ranked)]))


class _Pick(Noting):
    """A shortlist of each contraction's label of that rank, or with no rank, of them all."""

    def __init__(self, rank: int | None) -> None:
        super().__init__()
        self._rank = rank
        self.most_labels = 0

    def __call__(self, ranked: list[Candidate]) -> list[Candidate]:
        labels = diverse_labels(ranked)
        self.most_labels = max(self.most_labels, len(labels))
        if self._rank is not None and self._rank < len(labels):
            ranked = [candidate for candidate in ranked if candidate.label == labels[self._rank]]
        return super().__call__(ranked)


def _planned(recipe: Recipe, machine: Machine) -> Iterator[tuple[Labels, Program]]:
    untuned = _Pick(None)
    program = recipe.program(machine, untuned)
    tried = {untuned.taken_labels}
    yield untuned.taken_labels, program
    for pick in map(_Pick, range(1, untuned.most_labels)):
        try:
            program = recipe.program(machine, pick)
        except Refused:
            continue
        if (labels := pick.taken_labels) not in tried:
            tried.add(labels)
            yield labels, program


def candidates(
    recipe: Recipe, machine: Machine, target: NativeTarget, count: int
) -> Iterator[tuple[Labels, Build]]:
    """The first is the cost model's. Threads compile while this one plans the next."""
    planned = itertools.islice(_planned(recipe, machine), count)
    while batch := _compiled(itertools.islice(planned, _BATCH), recipe, machine, target):
        yield from batch


def _compiled(
    planned: Iterator[tuple[Labels, Program]],
    recipe: Recipe,
    machine: Machine,
    target: NativeTarget,
) -> list[tuple[Labels, Build]]:
    pool = ThreadPoolExecutor(min(_BATCH, len(allowed_processors())), initializer=unbind)
    batch, builds = [], []
    with BUILD_LOCK:
        try:
            for labels, program in planned:
                parts = lowered_parts(program, recipe, machine)
                described = [(host_program_of(part), digest_of(part)) for part in parts]
                codes = [pool.submit(target.code_of, target.source(part)) for part in parts]
                batch.append((labels, list(zip(described, codes, strict=True))))
                COUNTS.compiled += len(program.kernels)
                BUILD_LOCK.allow_interrupt()
            for labels, stages in batch:
                compiled = [NativeStage(*x, code.result(), target) for x, code in stages]
                builds.append((labels, Build.of(compiled)))
                BUILD_LOCK.allow_interrupt()
        finally:
            pool.shutdown(cancel_futures=True)
    return builds
