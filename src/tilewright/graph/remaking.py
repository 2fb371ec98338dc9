"""Making a graph again, with some of its products replaced."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from tilewright.graph.nodes import Node, Product


def remade(
    order: Sequence[Node],
    given: Container[Node],
    constants: Container[Node],
    rule: Callable[[Node, tuple[Node, ...]], Node | None],
) -> list[tuple[Node, Node]]:
    """Each node in `order` with those that replace it, the last of which has its value. Empty if
    the `rule` replaces none.

    That takes a node and what has replaced its inputs. Its result is a product, or has one behind
    its first inputs.
    """
    new, pairs, is_changed = dict[Node, Node](), list[tuple[Node, Node]](), False
    for node in order:
        inputs = tuple(new.get(x, x) for x in node.inputs)
        is_kept = node in given or node in constants
        if not is_kept and (product := rule(node, inputs)):
            new[node], is_changed = product, True
            while not isinstance(product, Product):
                product = product.inputs[0]
            pairs.append((node, product))
        else:  # from the first change on, so that the serials keep the model's order
            new[node] = replace(node, inputs=inputs) if is_changed and not is_kept else node
        pairs.append((node, new[node]))
    return pairs if is_changed else []
