"""What a call does once its program is known: allocate, and launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.ir.types import U8
from tilewright.runtime.arrays import ALIGNMENT_BYTES, Array, ArrayFacts, Device
from tilewright.runtime.frameworks.base import Allocator, Framework
from tilewright.runtime.graphs import keep_new_for_graph
from tilewright.runtime.stages import Build, Extents
from tilewright.targets.compiled import Bound
from tilewright.targets.cuda.capture import capture_query
from tilewright.targets.host_program import Workspace, evaluate

# Takes the addresses and numbers that change from call to call, and `out`. Returns the result.
Run: TypeAlias = Callable[[list[int], list[float], Array], Array]
WorkspaceAllocator: TypeAlias = Callable[[], tuple[Array, list[int]]]


@dataclass(frozen=True)
class Place:
    """The framework and device of a call, which give it its stream and its workspaces."""

    framework: Framework
    device: Device

    @property
    def stream(self) -> Callable[[], int]:
        return self.framework.stream(self.device) or int  # `int()` is 0, the default stream

    def keep_for_graph(self, new: Array) -> None:
        """Gives an array that was just allocated to the graph being captured, if there is one."""
        if self.device.kind == "cuda":
            keep_new_for_graph(self.stream(), self.framework, (new,))

    def workspace_allocator(
        self, workspaces: Sequence[Workspace], sizes: Mapping[str, int]
    ) -> WorkspaceAllocator | None:
        """Gives one allocation for them all, to hold while they are used, and their addresses."""
        if not workspaces:
            return None
        alignment = max(ALIGNMENT_BYTES, *(space["alignment_bytes"] for space in workspaces))
        offsets, end = [], 0
        for workspace in workspaces:
            offsets.append(end)
            end += evaluate(workspace["size_bytes"], sizes)
            end += -end % alignment
        size_bytes = end + alignment - ALIGNMENT_BYTES
        allocate_bytes = self.framework.allocator((size_bytes,), (1,), U8, self.device)

        def allocate() -> tuple[Array, list[int]]:
            memory, start = allocate_bytes()
            start += -start % alignment
            return memory, [start + offset for offset in offsets]

        return allocate


def runner(
    launch: Bound,
    stream: Callable[[], int],
    allocate_result: Allocator | None,
    allocate_workspaces: WorkspaceAllocator | None,
    deliver: Callable[[Array], Array] | None,
    fixed_addresses: list[int],
    fixed_numbers: list[float],
    framework: Framework | None = None,
    owner: object = None,
) -> Run:
    """A call gives the first addresses and numbers; the rest never change.

    With the `framework` of CUDA arrays, a graph that captures the call keeps what it allocates, and
    the `owner` of the fixed addresses.
    """
    if framework:
        query = capture_query()

    def run(addresses: list[int], numbers: list[float], result: Array) -> Array:
        new = workspaces = None
        if allocate_result:
            new, address = allocate_result()
            result = new
            addresses.append(address)
        addresses += fixed_addresses
        numbers += fixed_numbers
        if allocate_workspaces:
            workspaces, starts = allocate_workspaces()
            addresses += starts
        launch(addresses, numbers, handle := stream())
        if handle and framework and query(handle)[1]:
            keep_new_for_graph(handle, framework, (new, workspaces), owner)
        return deliver(result) if deliver else result

    return run


def with_further_results(run: Run, place: Place, results: Sequence[ArrayFacts]) -> Run:
    """Returns a tuple, of the usual result and these new ones. Their addresses come first."""
    framework, device = place.framework, place.device
    allocators = [framework.allocator(x.shape, x.strides, x.type, device) for x in results]
    deliver, stream, on_gpu = framework.deliverer(device), place.stream, device.kind == "cuda"

    def run_all(addresses: list[int], numbers: list[float], out: Array) -> Array:
        arrays, own = zip(*[allocate() for allocate in allocators], strict=True)
        first = run([*own, *addresses], numbers, out)
        if on_gpu:
            keep_new_for_graph(stream(), framework, arrays)
        return first, *(map(deliver, arrays) if deliver else arrays)

    return run_all


class Overlaps:
    """Finds the arrays that may share memory with `out`, whose address a call gives last."""

    def __init__(
        self, inputs: Mapping[str, ArrayFacts], out: ArrayFacts, in_place: Sequence[str]
    ) -> None:
        """The arrays named `in_place` may be `out` itself: an element is read, and then written."""
        start, end = out.extent_bytes
        # Two ranges meet if the distance between their addresses is within these bounds.
        self._bounds = [
            (position, name, start - facts.extent_bytes[1], end - facts.extent_bytes[0])
            for position, (name, facts) in enumerate(inputs.items())
            if not (facts.is_empty or out.is_empty)
        ]
        self._in_place = frozenset(in_place)

    def find(self, addresses: Sequence[int]) -> list[str]:
        out = addresses[-1]
        return [
            name
            for position, name, low, high in self._bounds
            if low < addresses[position] - out < high
            and not (addresses[position] == out and name in self._in_place)
        ]


class Prepared:
    """The workspaces that a layer has filled from its constants, shared by all its programs."""

    def __init__(self) -> None:
        self._filled: dict[Hashable, tuple[Array, list[int]]] = {}

    def fork(self) -> Prepared:
        """One that reuses these workspaces, but keeps any new ones to itself."""
        forked = Prepared()
        forked._filled.update(self._filled)
        return forked

    def __len__(self) -> int:
        return len(self._filled)

    def addresses(
        self,
        build: Build,
        place: Place,
        machine_key: Hashable,
        addresses: Mapping[str, int],
        numbers: Mapping[str, float],
        extents: Extents,
    ) -> list[int]:
        """The addresses of the preparations' workspaces, which are filled if they are new."""
        known, found = dict(addresses), []
        for stage in build.preparations:
            sources, workspaces = [known[x] for x in stage.host["arrays"]], stage.host["workspaces"]
            key = (stage.digest, machine_key, *sources)
            if key not in self._filled:
                allocate = place.workspace_allocator(workspaces, {})
                assert allocate
                memory, starts = allocate()
                scalars = [numbers[name] for name in stage.host["scalars"]]
                stage.bind({}, extents)([*sources, *starts], scalars, place.stream())
                place.keep_for_graph(memory)
                self._filled[key] = memory, starts
            starts = self._filled[key][1]
            known.update(zip((space["name"] for space in workspaces), starts, strict=True))
            found += starts
        return found
