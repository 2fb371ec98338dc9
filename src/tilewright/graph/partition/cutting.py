"""From a graph to its launches: rewrites of nodes, the partitioner, and rewrites of launches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tilewright.graph.nodes import Node, Product, in_order
from tilewright.graph.partition.bundles import gathered, with_brief_ones_merged
from tilewright.graph.partition.launches import Launch, Placement
from tilewright.graph.partition.narrowing import narrowed
from tilewright.graph.partition.neighbours import overlapping, to_and_fro
from tilewright.graph.partition.pairs import paired
from tilewright.graph.partition.partitioner import Partitioner, constants_in
from tilewright.graph.partition.splitting import with_split_sums
from tilewright.graph.partition.tallies import tallied
from tilewright.graph.partition.twins import twinned
from tilewright.graph.partition.windows import with_wider_windows
from tilewright.graph.quantizing import with_narrow_weights


def cut(
    given: Mapping[Node, Placement],
    results: Sequence[tuple[Node, Placement | None]],
    is_gpu: bool,
) -> tuple[list[Launch], list[Placement]]:
    """The launches, in order, that fill the `results` from the tensors that are `given`.

    Also returns where each result lies: one that is given no place gets a dense buffer of its own.
    One that is given an argument's place overwrites it.
    """
    origins: list[dict[Node, Node]] = []
    # A CPU gains more from Winograd's filters than from adding weights.
    widened = partial(with_wider_windows, adds_weights=is_gpu)
    rewrites: list[Callable[..., list[tuple[Node, Node]]]] = [
        with_narrow_weights,
        narrowed,
        widened,
    ]
    for rewrite in rewrites + [with_split_sums] * is_gpu:
        order = in_order(roots := [node for node, _ in results], given.__contains__)
        if pairs := rewrite(order, roots, given, constants_in(order, given)):
            new = dict(pairs)
            results = [(new.get(x, x), at) for x, at in results]
            alike = (x for x in pairs if isinstance(x[0], Product) <= isinstance(x[1], Product))
            origins.append({made: node for node, made in reversed([*alike])})
    partitioner = Partitioner(given, results, is_gpu)
    if is_gpu:
        launches = tallied(twinned(paired(partitioner.launches)))
        launches = [*with_brief_ones_merged(gathered(launches, bundles=True))]
        launches = [*overlapping([*to_and_fro(launches)])]
    else:
        launches = gathered(partitioner.launches, bundles=False)
    for old in reversed(origins):
        launches = [replace(x, nodes=tuple(filter(None, map(old.get, x.nodes)))) for x in launches]
    return launches, partitioner.results
