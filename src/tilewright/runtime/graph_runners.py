"""Running a graph on the arrays of any framework. Importers call this, and decide nothing.

    runner = GraphRunner([Given(x, strides), Given(w, strides, is_frozen=True)], [Wanted(y, ...)],
                         sizes, place)                         # cuts the graph into launches
    compile_runners([runner], processes)                       # under the build lock
    sized = runner.sized((batch,))                             # keep it for calls of these sizes
    constants = runner.plan.constants(addresses, keys)         # under the build lock; keep them
    results = runner.run(sized, addresses, [x.address for x in constants])

`addresses` are those of the inputs, in order. The caller sees that each has its `Given` strides,
and is a multiple of `ALIGNMENT_BYTES` unless it was declared not to be.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tilewright.graph.nodes import Node, Shape
from tilewright.graph.partition.cutting import cut
from tilewright.graph.partition.launches import Buffer, Placement, Role, span, stored_type
from tilewright.ir.expr import Index, Var
from tilewright.runtime.arrays import HOST, Array
from tilewright.runtime.frameworks.base import Allocator
from tilewright.runtime.launching import Place
from tilewright.runtime.plans import Arguments, Leg, Plan, compile_launches
from tilewright.targets.host_program import evaluate
from tilewright.targets.hosting import index_term

ALIGNMENT_BYTES = 16


class Given(NamedTuple):
    """An input, with strides in elements. What follows from frozen ones alone is computed once.

    One with a `storage` can be freed during a call, together with all that have the same.
    """

    node: Node
    strides: tuple[Index, ...]
    is_frozen: bool = False
    is_aligned: bool = True
    name: str = ""  # for an export's header
    storage: Hashable = None


class Wanted(NamedTuple):
    """A result. With no strides, it is dense in whichever order suits the kernels."""

    node: Node
    strides: tuple[Index, ...] | None = None
    name: str = ""


class Sized(NamedTuple):
    """What the calls with these values of the size variables share."""

    sizes: tuple[int, ...]
    allocators: Sequence[Allocator]  # of the results


class CutGraph:
    """A graph as `launches`, with the `arguments` of their plan: the inputs, and then the results.

    `updates` pairs a node with the input that it overwrites. `check` is a boolean with no axes
    that holds unless an index is out of range; it is one more of the `results`, the last.
    """

    def __init__(
        self,
        inputs: Sequence[Given],
        results: Sequence[Wanted],
        sizes: Sequence[Var],
        is_gpu: bool,
        updates: Sequence[tuple[Node, Node]] = (),
        check: Node | None = None,
    ) -> None:
        self.inputs, self.sizes, self.updates, self.check = inputs, sizes, updates, check
        self.has_check = check is not None
        given = {
            x.node: _placed(x, Role.FROZEN if x.is_frozen else Role.ARGUMENT, x.is_aligned)
            for x in inputs
        }
        wanted = [*results, *([Wanted(check, ())] if check else [])]
        asked = [(x.node, None if x.strides is None else _placed(x, Role.RESULT)) for x in wanted]
        asked += [(new, given[old]) for new, old in updates]
        self.launches, places = cut(given, asked, is_gpu)
        self.updated = [[*given].index(old) for _, old in updates]  # positions among the inputs
        places = places[: len(wanted)]
        self.results = [
            x._replace(strides=at.strides) for x, at in zip(wanted, places, strict=True)
        ]
        self.arguments = Arguments([at.buffer for at in (*given.values(), *places)], sizes)


class GraphRunner(CutGraph):
    """It has a `plan` once `compile_runners` has seen it.

    If it `may_pause`, a call is several native ones where that lowers its peak of memory.
    """

    plan: Plan

    def __init__(
        self,
        inputs: Sequence[Given],
        results: Sequence[Wanted],
        sizes: Sequence[Var],
        place: Place,
        *,
        updates: Sequence[tuple[Node, Node]] = (),
        check: Node | None = None,
        target: str | None = None,
        may_pause: bool = False,
    ) -> None:
        super().__init__(inputs, results, sizes, place.device != HOST, updates, check)
        self.place, self.target = place, target
        if may_pause:
            buffers = self.arguments.buffers
            storages = [*(x.storage for x in inputs), *buffers[len(inputs) :]]
            transient = {x: key for x, key in zip(buffers, storages, strict=True) if key}
            self.arguments = self.arguments._replace(transient=transient)

    def numbers(self, shape: Shape, sizes: Sequence[int]) -> tuple[int, ...]:
        """A shape or strides at these values of the size variables."""
        named = {x.name: size for x, size in zip(self.sizes, sizes, strict=True)}
        return tuple(evaluate(index_term(x), named) for x in shape)

    def sized(self, sizes: tuple[int, ...]) -> Sized | None:
        """For sizes within their variables' bounds. None if a kernel's requirement fails."""
        if self.plan.layout(sizes) is None:
            return None
        allocator, device = self.place.framework.allocator, self.place.device
        allocators = [
            allocator(self.numbers(x.shape, sizes), self.numbers(at or (), sizes), x.type, device)
            for x, at, _ in self.results
        ]
        return Sized(sizes, allocators)

    def run(
        self,
        sized: Sized,
        addresses: list[int],
        constants: Sequence[int],
        inputs: list[Array] | None = None,
    ) -> list[Array]:
        """Allocates the results and launches. It adds to `addresses`, so give each call its own.

        The results are as the framework's allocator made them, before its `deliverer`. Those of the
        `inputs` that have a `storage` may be replaced by None, once they have been read.
        """
        first, allocators = len(addresses), sized.allocators
        results: list[Array] = [None] * len(allocators)
        addresses += [0] * len(allocators)
        addresses += constants

        def prepare(leg: Leg) -> None:
            if inputs:
                for position in leg.spent:
                    inputs[position] = None
            for position in leg.new:
                results[position - first], addresses[position] = allocators[position - first]()

        self.plan(addresses, sized.sizes, prepare)
        return results

    def seconds(
        self, sized: Sized, addresses: Sequence[int], constants: Sequence[int]
    ) -> list[float]:
        """The time of each of the plan's steps. Inputs that it updates are left with no meaning."""
        results = [allocate() for allocate in sized.allocators]
        return self.plan.seconds([*addresses, *(at for _, at in results), *constants], sized.sizes)


def _placed(x: Given | Wanted, role: Role, is_aligned: bool = True) -> Placement:
    strides, element_bytes = x.strides or (), stored_type(x.node.type).bytes
    alignment = ALIGNMENT_BYTES if is_aligned else element_bytes
    return Placement(Buffer(role, span(x.node.shape, strides) * element_bytes, alignment), strides)


def compile_runners(runners: Sequence[GraphRunner], processes: int) -> None:
    """Gives each its plan. They share sizes, place and target. The caller holds the build lock."""
    launches = [launch for runner in runners for launch in runner.launches]
    if launches and runners[0].target in (None, runners[0].place.device.kind):
        compile_launches(launches, runners[0].sizes, runners[0].place, processes)
    for x in runners:
        x.plan = Plan(x.launches, x.arguments, x.place, x.target)
