"""What a call does once its program is known: allocate, and launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir import arith
from tilewright.ir.expr import Var
from tilewright.ir.kernel import Workspace
from tilewright.ir.types import U8
from tilewright.runtime.arrays import ALIGNMENT_BYTES, Array, ArrayFacts, Device
from tilewright.runtime.compiling import Stage
from tilewright.runtime.frameworks.base import Allocator, Framework


@dataclass(frozen=True)
class Place:
    """Whose memory and stream a call uses."""

    framework: Framework
    device: Device

    def workspace_allocator(
        self, workspaces: Sequence[Workspace]
    ) -> Callable[[], tuple[Array, list[int]]]:
        """Gives one allocation for them all, to hold while they are used, and their addresses."""
        alignment = max(ALIGNMENT_BYTES, *(workspace.pointer.multiple for workspace in workspaces))
        offsets, end = [], 0
        for workspace in workspaces:
            offsets.append(end)
            end += arith.round_up(int(workspace.size_bytes), alignment)
        size_bytes = end + alignment - ALIGNMENT_BYTES
        allocate_bytes = self.framework.allocator((size_bytes,), (1,), U8, self.device)

        def allocate() -> tuple[Array, list[int]]:
            memory, start = allocate_bytes()
            start += -start % alignment
            return memory, [start + offset for offset in offsets]

        return allocate


class Launcher:
    """Runs a stage. A call gives the first addresses and numbers; the rest never change."""

    def __init__(
        self,
        stage: Stage,
        place: Place,
        allocate_result: Allocator | None,
        deliver: Callable[[Array], Array] | None,
        fixed_addresses: Sequence[int] = (),
        fixed_numbers: Sequence[float] = (),
    ) -> None:
        program = stage.program
        self._executable = stage.executable if program.kernels else None
        self._allocate_result = allocate_result
        self._allocate_workspaces = (
            place.workspace_allocator(program.workspaces) if program.workspaces else None
        )
        self._stream = place.framework.stream(place.device)
        self._deliver = deliver
        self._fixed_addresses, self._fixed_numbers = list(fixed_addresses), list(fixed_numbers)

    def run(self, addresses: list[int], numbers: list[float], result: Array) -> Array:
        if self._allocate_result:
            result, address = self._allocate_result()
            addresses.append(address)
        addresses += self._fixed_addresses
        numbers += self._fixed_numbers
        if self._allocate_workspaces:
            _held, starts = self._allocate_workspaces()
            addresses += starts
        if self._executable is not None:
            self._executable(addresses, (), numbers, self._stream() if self._stream else 0)
        return self._deliver(result) if self._deliver else result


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
        preparations: Sequence[Stage],
        place: Place,
        addresses: Mapping[Var, int],
        numbers: Mapping[Var, float],
    ) -> list[int]:
        """The addresses of the preparations' workspaces, which are filled if they are new."""
        known, found = dict(addresses), []
        for stage in preparations:
            program = stage.program
            sources = [known[pointer] for pointer in program.arrays]
            key = (stage.text, stage.machine.key, *sources)
            if key not in self._filled:
                memory, starts = place.workspace_allocator(program.workspaces)()
                stream = place.framework.stream(place.device)
                scalars = [numbers[scalar] for scalar in program.scalars]
                stage.executable([*sources, *starts], (), scalars, stream() if stream else 0)
                self._filled[key] = memory, starts
            starts = self._filled[key][1]
            known.update(zip((w.pointer for w in program.workspaces), starts, strict=True))
            found += starts
        return found
