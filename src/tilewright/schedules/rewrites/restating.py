"""Candidates for a contraction that is first restated over copies of its operands."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from tilewright.problems.operations import Contraction, Map, Terms
from tilewright.schedules.analysis.order import distance, is_masked, significant
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.generic.plain import kernel as plain
from tilewright.schedules.rewrites.matrices import innermost
from tilewright.schedules.rewrites.repack import (
    Repack,
    in_order,
    repack_clocks,
    with_contiguous_axis,
)

Search = Callable[[Assembly, Contraction], Iterator[Candidate]]


@dataclass(frozen=True)
class Restated:
    """The copies that go before the problem and after it, and what they cost."""

    problem: Contraction
    before: list[Repack]
    clocks: float
    after: Map | None = None


def with_dense_weights(assembly: Assembly, problem: Contraction) -> Restated:
    order = problem.b.sizes.only(problem.batch | problem.n | problem.k)
    dense = in_order(assembly, problem.b, order, problem.b.type)
    clocks = 0 if assembly.is_constant(problem.b) else repack_clocks(assembly, dense.view)
    return Restated(replace(problem, b=dense.view, true_terms=Terms.of(problem)), [dense], clocks)


def _build(restate: Callable[[Assembly], Restated], inner: Candidate, assembly: Assembly) -> None:
    restated = restate(assembly)  # names its workspaces as it did for the candidate
    for repack in restated.before:
        repack.add_to(assembly)
    inner.build(assembly)
    if restated.after:
        plain.add_map(assembly, restated.after)


def restated_candidates(
    assembly: Assembly, restate: Callable[[Assembly], Restated], name: str, search: Search
) -> Iterator[Candidate]:
    trial = assembly.fork()
    restated = restate(trial)
    for inner in search(trial, restated.problem):
        build = partial(_build, restate, inner)
        clocks = inner.clocks + restated.clocks
        yield replace(inner, clocks=clocks, build=build).with_feature(name.split()[0], name)


def _with_axes_last(problem: Contraction, axes: list[str], assembly: Assembly) -> Restated:
    a, b = copies = [
        with_contiguous_axis(assembly, view, axis, view.type, list(problem.batch), joins=True)
        for view, axis in zip((problem.a, problem.b), axes, strict=True)
    ]
    clocks = repack_clocks(assembly, problem.a) + repack_clocks(assembly, problem.b)
    return Restated(replace(problem, a=a.view, b=b.view), copies, clocks)


def copied_candidates(
    assembly: Assembly, problem: Contraction, search: Search
) -> Iterator[Candidate]:
    """For windows that slide along the sum, with the channels of both operands copied innermost.

    One copy is enough to fetch TMA tiles, but a summing halo and merged groups need both.
    """
    (row,), (column,) = innermost(problem.m), innermost(problem.n)
    sides = [(problem.a, row), (problem.b, column)]
    axes = [view.indexing.direct_axis(dim) for view, dim in sides if distance(view, dim) > 1]
    slides = len(significant(problem.m)) > 1 and is_masked(problem.a, *innermost(problem.k))
    if slides and len(known := [axis for axis in axes if axis]) == len(sides):
        yield from restated_candidates(
            assembly, partial(_with_axes_last, problem, known), "copied", search
        )


def dense_candidates(
    assembly: Assembly, problem: Contraction, search: Search
) -> Iterator[Candidate]:
    """For a problem whose weights are already masked."""
    return restated_candidates(
        assembly, lambda trial: with_dense_weights(trial, problem), "padded", search
    )
