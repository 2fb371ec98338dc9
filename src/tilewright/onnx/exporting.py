"""The segments that one call went through, as the graphs of an export."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.export.graphs import Graph, Reading
from tilewright.graph.nodes import Node
from tilewright.onnx.rules import Seed
from tilewright.onnx.sizes import Sizes
from tilewright.runtime.graph_runners import Given, GraphRunner


@dataclass
class Recording:
    """The `inputs` are the model's own, and then the seeds of its random operators.

    `unread` has each element that the host has read since the last graph: its tensor, its position,
    and its place among the call's numbers.
    """

    target: str | None
    inputs: list[Given] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)
    unread: list[tuple[Node, int, int]] = field(default_factory=list)

    def add(
        self,
        runner: GraphRunner,
        sizes: Sizes,
        addresses: Sequence[int],
        stored: Sequence[Node],
        owner: object,
    ) -> None:
        sizing, known = sizes.sizing(), {x.node for x in self.inputs}
        seeds = (x for x in runner.inputs if isinstance(x.node, Seed) and x.node not in known)
        self.inputs += (x._replace(name="a seed for random numbers") for x in seeds)
        readings = [Reading(x, at, sizes.axis_or_number(n)) for x, at, n in self.unread]
        results = runner.results[: len(runner.results) - runner.has_check]
        graph = runner.inputs, results, sizing, addresses, runner.place.device, owner
        self.graphs.append(Graph(*graph, check=runner.check, readings=readings, stored=stored))
        self.unread = []
