"""A model as an export takes it, from any importer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.errors import ArgumentError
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


class Reading(NamedTuple):
    """The host reads the element of a dense tensor at this `position`.

    With a name for `value`, it becomes that axis. With a number, it must equal that.
    """

    tensor: Node
    position: int
    value: str | float


@dataclass(frozen=True)
class Graph:
    """The frozen `inputs` are its weights. They lie at their `addresses` on the `device`, and the
    `owner` keeps them there. `updates` and `check` are as a `CutGraph` has them.

    Where graphs follow one another, the `readings` come before this one runs, and add to the end of
    the earlier graph's axes. Later graphs know its results, which have strides, as the `stored`
    nodes.
    """

    inputs: Sequence[Given]
    results: Sequence[Wanted]
    sizing: Sizing
    addresses: Sequence[int]
    device: Device
    owner: object
    updates: Sequence[tuple[Node, Node]] = ()
    check: Node | None = None
    readings: Sequence[Reading] = ()
    stored: Sequence[Node] = ()

    @property
    def varying(self) -> list[Given]:
        return [x for x in self.inputs if not x.is_frozen]


def refusal(reason: str) -> ArgumentError:
    return ArgumentError(f"the model cannot be exported: {reason}")
