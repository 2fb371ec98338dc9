"""Running one segment of a graph on tensors."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from tilewright.graph.nodes import Node, Shape
from tilewright.graph.partition.cutting import cut
from tilewright.graph.partition.launches import (
    Buffer,
    Placement,
    Role,
    span,
    stored_type,
    strides_in,
)
from tilewright.runtime.arrays import HOST
from tilewright.runtime.frameworks.base import Allocator
from tilewright.runtime.launching import Place
from tilewright.runtime.plans import Arguments, Plan
from tilewright.targets.host_program import evaluate
from tilewright.targets.hosting import term_of
from tilewright.torch import explaining, traced
from tilewright.torch.aten.importing import Imported
from tilewright.torch.aten.segments import Segment, with_strides
from tilewright.torch.constants import Folded

ALIGNMENT_BYTES = 16
IS_UNGUARDED = "tilewright_is_unguarded"  # marks an argument whose strides no guard has seen
OUT_OF_RANGE = "an index is out of range"


class BadIndex(Exception):
    """On the host. PyTorch's own operators then have their turn, to raise their own error."""


@dataclass
class State:
    """All that follows from the values of a call's symbols."""

    symbols: tuple[int, ...]
    sizes: tuple[int, ...]
    allocators: dict[Runner, list[Allocator]] = field(default_factory=dict)
    strides: dict[Runner, list[tuple[int, ...]]] = field(default_factory=dict)


class Runner:
    """Set its `plan`, of its `launches` and `arguments`, before it is called."""

    plan: Plan

    def __init__(
        self,
        segment: Segment,
        imported: Imported,
        place: Place,
        frozen: Collection[fx.Node],
        unaligned: Collection[fx.Node],
    ) -> None:
        self._place, self._variables = place, [*imported.sizes.variables]
        self._has_check, sources = segment.check is not None, [*segment.inputs.values()]

        def placed(node: Node, original: fx.Node | None, role: Role) -> Placement:
            strides = imported.strides_of(traced.value(original)) if original else ()
            if original in imported.orders:
                strides = strides_in(imported.orders[original], node.shape)
            element_bytes = stored_type(node.type).bytes
            alignment = element_bytes if original in unaligned else ALIGNMENT_BYTES
            return Placement(
                Buffer(role, span(node.shape, strides) * element_bytes, alignment), strides
            )

        given = {
            node: placed(node, x, Role.FROZEN if x in frozen else Role.ARGUMENT)
            for node, x in segment.inputs.items()
        }
        wanted = [*segment.results, *([(segment.check, None)] if segment.check else [])]
        asked = [
            (node, None if x in segment.saved else placed(node, x, Role.RESULT))
            for node, x in wanted
        ]
        asked += [(new, given[old]) for new, old in segment.updates]
        self.launches, places = cut(given, asked, is_gpu=place.device != HOST)
        self._sources = {x: explaining.source_of(x, imported.origins) for x in self.launches}
        self._written = [[*given].index(old) for _, old in segment.updates]
        self._results = [(node, at) for (node, _), at in zip(wanted, places, strict=False)]
        self._inputs = [*given.items()]
        buffers = [at.buffer for _, at in (*self._inputs, *self._results)]
        self.arguments = Arguments(buffers, self._variables)
        # Guards fix an argument's strides, but an operator's need not be those that were traced.
        self._unsure = [
            n for n, x in enumerate(sources) if x.op != "placeholder" or x.meta.get(IS_UNGUARDED)
        ]
        self._aligned = [n for n, x in enumerate(sources) if x not in unaligned]
        self._folded = Folded([n for n, x in enumerate(sources) if x in frozen], place)

    def accepts(self, state: State) -> bool:
        """If so, it has prepared the state for its calls."""
        if self.plan.layout(state.sizes) is None:
            return False
        named = {x.name: size for x, size in zip(self._variables, state.sizes, strict=True)}

        def numbers(sizes: Shape) -> tuple[int, ...]:
            each = (x if isinstance(x, int) else evaluate(term_of(x), named) for x in sizes)
            return tuple(each)

        framework, device = self._place.framework, self._place.device
        state.allocators[self] = [
            framework.allocator(numbers(x.shape), numbers(at.strides), x.type, device)
            for x, at in self._results
        ]
        state.strides[self] = [numbers(self._inputs[n][1].strides) for n in self._unsure]
        return True

    def run(self, state: State, *given: Tensor) -> Sequence[Tensor]:
        inputs = list(given)
        for number, strides in zip(self._unsure, state.strides[self], strict=True):
            if inputs[number].stride() != strides:
                inputs[number] = with_strides(inputs[number], strides)
        addresses = list(map(Tensor.data_ptr, inputs))
        if math.gcd(ALIGNMENT_BYTES, *addresses) < ALIGNMENT_BYTES:
            for number in (n for n in self._aligned if addresses[n] % ALIGNMENT_BYTES):
                inputs[number] = _aligned(inputs[number])
                addresses[number] = inputs[number].data_ptr()
        constants = self._folded(self.plan, inputs, addresses)
        if explaining.GRAPHS:
            self._profile(state, inputs, constants.addresses)
        results = []
        for allocate in state.allocators[self]:
            result, address = allocate()
            results.append(result)
            addresses.append(address)
        addresses += constants.addresses
        self.plan(addresses, state.sizes)
        for number in self._written:
            if inputs[number] is not given[number]:
                given[number].copy_(inputs[number])
        if self._has_check and self._place.device != HOST:
            torch._assert_async(results[-1], OUT_OF_RANGE)
        elif self._has_check and not results[-1]:
            raise BadIndex
        return results

    def _profile(self, state: State, inputs: Sequence[Tensor], constants: Sequence[int]) -> None:
        """On copies of the arguments that it updates, and results that are thrown away."""
        tensors = [_aligned(x) if n in self._written else x for n, x in enumerate(inputs)]
        tensors += [allocate()[0] for allocate in state.allocators[self]]
        seconds = self.plan.seconds([*map(Tensor.data_ptr, tensors), *constants], state.sizes)
        sizes = dict(zip(self._variables, state.sizes, strict=True))
        explaining.GRAPHS[-1].append(explaining.graph_of(self.plan, self._sources, sizes, seconds))


def _aligned(x: Tensor) -> Tensor:
    """A copy of all the memory that it spans, as its elements may overlap."""
    whole = x.detach().as_strided([int(span(tuple(x.shape), x.stride()))], [1])
    return whole.clone().as_strided(x.shape, x.stride())
