"""Running one segment of a graph on tensors."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from tilewright.api.explain_graphs import Origin, timed_graph
from tilewright.graph.nodes import Node, Shape
from tilewright.graph.partition.launches import span, strides_in
from tilewright.runtime.arrays import HOST
from tilewright.runtime.graph_runners import ALIGNMENT_BYTES, Given, GraphRunner, Sized, Wanted
from tilewright.runtime.launching import Place
from tilewright.torch import traced
from tilewright.torch.aten.importing import Imported
from tilewright.torch.aten.segments import Segment, with_strides
from tilewright.torch.aten.watching import SEEN
from tilewright.torch.constants import Constants, Folded

IS_UNGUARDED = "tilewright_is_unguarded"  # marks an argument whose strides no guard has seen
OUT_OF_RANGE = "an index is out of range"


class BadIndex(Exception):
    """On the host. PyTorch's own operators then have their turn, to raise their own error."""


@dataclass
class State:
    """All that follows from the values of a call's symbols."""

    symbols: tuple[int, ...]
    sizes: tuple[int, ...]
    sized: dict[Runner, Sized] = field(default_factory=dict)
    strides: dict[Runner, list[tuple[int, ...]]] = field(default_factory=dict)


class Runner:
    """Compile its `graph` before it is called."""

    def __init__(
        self,
        segment: Segment,
        imported: Imported,
        place: Place,
        frozen: Collection[fx.Node],
        unaligned: Collection[fx.Node],
    ) -> None:
        def strides_of(node: Node, x: fx.Node) -> Shape:
            if x in imported.orders:
                return strides_in(imported.orders[x], node.shape)
            return imported.strides_of(traced.value(x))

        updated = {old for _, old in segment.updates}
        inputs = [
            Given(
                node,
                strides_of(node, x),
                x in frozen,
                x not in unaligned,
                storage=None
                if node in updated or x.op != "placeholder"
                else x.meta.get(traced.STORAGE),
            )
            for node, x in segment.inputs.items()
        ]
        results = [
            Wanted(node, None if x in segment.saved else strides_of(node, x))
            for node, x in segment.results
        ]
        sizes, sources = [*imported.sizes.variables], [*segment.inputs.values()]
        trains = bool(segment.saved) or any(x.storage for x in inputs)
        self.graph = GraphRunner(
            inputs,
            results,
            sizes,
            place,
            updates=segment.updates,
            check=segment.check,
            may_pause=trains,
        )
        self._origins = {
            x: Origin(traced.layer_of(imported.origins[x]), traced.name_of(imported.origins[x]))
            for launch in self.graph.launches
            for x in launch.nodes
            if x in imported.origins
        }
        # Guards fix an argument's strides, but an operator's need not be those that were traced.
        self._unsure = [
            n for n, x in enumerate(sources) if x.op != "placeholder" or x.meta.get(IS_UNGUARDED)
        ]
        self._aligned = [n for n, x in enumerate(inputs) if x.is_aligned]
        self._live = [n for n, x in enumerate(inputs) if not x.is_frozen]
        self._folded = Folded([n for n, x in enumerate(inputs) if x.is_frozen], place)

    def accepts(self, state: State) -> bool:
        """If so, it has prepared the state for its calls."""
        graph = self.graph
        if (sized := graph.sized(state.sizes)) is None:
            return False
        unsure = (graph.inputs[number].strides for number in self._unsure)
        state.sized[self] = sized
        state.strides[self] = [graph.numbers(strides, state.sizes) for strides in unsure]
        return True

    def run(self, state: State, inputs: list[Tensor]) -> Sequence[Tensor]:
        """It drops from the list what it has done with."""
        graph = self.graph
        given = [inputs[number] for number in graph.updated]
        for number, strides in zip(self._unsure, state.strides[self], strict=True):
            if inputs[number].stride() != strides:
                inputs[number] = with_strides(inputs[number], strides)
        if (constants := self._folded.find(inputs)) and len(self._live) < len(inputs) / 2:
            addresses = constants.given.copy()
            for number in self._live:
                addresses[number] = inputs[number].data_ptr()
        else:
            addresses = list(map(Tensor.data_ptr, inputs))
        if math.gcd(ALIGNMENT_BYTES, *addresses) < ALIGNMENT_BYTES:
            for number in (n for n in self._aligned if addresses[n] % ALIGNMENT_BYTES):
                inputs[number] = _aligned(inputs[number])
                addresses[number] = inputs[number].data_ptr()
                constants = constants if number in self._live else None
        constants = constants or self._folded.make(graph.plan, inputs, addresses)
        if SEEN:
            self._profile(state, inputs, constants)
        results = graph.run(state.sized[self], addresses, constants.addresses, inputs)
        for number, original in zip(graph.updated, given, strict=True):
            if inputs[number] is not original:
                original.copy_(inputs[number])
        if graph.has_check and graph.place.device != HOST:
            torch._assert_async(results[-1], OUT_OF_RANGE)
        elif graph.has_check and not results[-1]:
            raise BadIndex
        return results

    def _profile(self, state: State, inputs: Sequence[Tensor], constants: Constants) -> None:
        """On copies of the arguments that it updates."""
        graph, sized = self.graph, state.sized[self]
        tensors = [_aligned(x) if n in graph.updated else x for n, x in enumerate(inputs)]
        addresses = [*map(Tensor.data_ptr, tensors)]
        timed = timed_graph(graph, sized, addresses, constants.addresses, self._origins)
        SEEN[-1].graphs.append(timed)


def _aligned(x: Tensor) -> Tensor:
    """A copy of all the memory that it spans, as its elements may overlap."""
    whole = x.detach().as_strided([int(span(tuple(x.shape), x.stride()))], [1])
    return whole.clone().as_strided(x.shape, x.stride())
