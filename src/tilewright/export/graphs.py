"""A model as an export takes it, from any importer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.graph.nodes import Node
from tilewright.ir.expr import MAX_SIZE, Var
from tilewright.runtime.arrays import Device
from tilewright.runtime.graph_runners import Given, Wanted
from tilewright.targets.host_program import Term


class Axis(NamedTuple):
    """A size that the caller passes. The kernels are chosen for the `example`."""

    example: int
    low: int = 1
    high: int = MAX_SIZE


class Sizing(NamedTuple):
    """The `axes` by their names, in the order of the entry point's parameters.

    The graph's size `variables` are terms of those names, and so are the `facts` that must hold.
    """

    axes: Mapping[str, Axis]
    variables: Mapping[Var, Term]
    facts: Sequence[Term] = ()


@dataclass(frozen=True)
class Graph:
    """The frozen `inputs` are its weights. They lie at their `addresses` on the `device`, and the
    `owner` keeps them there. `updates` and `check` are as a `CutGraph` has them."""

    inputs: Sequence[Given]
    results: Sequence[Wanted]
    sizing: Sizing
    addresses: Sequence[int]
    device: Device
    owner: object
    updates: Sequence[tuple[Node, Node]] = ()
    check: Node | None = None
