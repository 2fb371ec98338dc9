"""Which nodes one kernel stores together.

Beside the teams that compositions ask for, the chunks of long sums share a kernel where they read
the same large tensor, as the gradients of a norm's weight and bias do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence

from tilewright.graph.nodes import Join, Map, Node, Reduce, View, in_order


def _sources(node: Node, given: Container[Node]) -> list[Node]:
    """What its terms are made from, behind all maps and views."""

    def is_source(x: Node) -> bool:
        return x in given or bool(x.team) or not isinstance(x, Map | View | Join)

    return [x for x in in_order(node.inputs, is_source) if is_source(x)]


def teams_of(
    order: Sequence[Node], given: Container[Node], constants: Container[Node]
) -> dict[Node, list[Node]]:
    """For each node that is in a team, all its members in order.

    The `constants` are computed once, so they share no kernel with the others.
    """
    teams = defaultdict[object, list[Node]](list)
    readers: dict[object, list[Node]] = {}
    found = {}
    for node in order:
        if not node.team or node in given:
            continue
        team = teams[node.team, node in constants]
        if isinstance(node, Reduce):
            sources, terms = _sources(node, given), node.inputs[0]
            large = [
                (x, terms.shape, node in constants)
                for x in sources
                if 2 * x.typical_elements > terms.typical_elements
            ]
            # One whose sources all come before a team's first member cannot depend on that.
            others = (readers[key] for key in large if key in readers)
            team = next((x for x in others if x[0].serial > sources[-1].serial), team)
            readers |= dict.fromkeys(large, team)
        team.append(node)
        found[node] = team
    return found
