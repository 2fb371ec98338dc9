"""Computing a plan's constants: packed weights, and whatever else follows from frozen arguments.

A constant is known by how it was made, so plans for other shapes find it and make no second copy.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.graph.partition.launches import Buffer, Launch, Role
from tilewright.runtime.arenas import allocate
from tilewright.runtime.arrays import HOST, Array
from tilewright.runtime.launching import Place
from tilewright.runtime.mapped_files import drop_pages
from tilewright.runtime.pages import Pages
from tilewright.runtime.stages import Stage
from tilewright.targets.cpu.compiler_pages import unmap_compiler
from tilewright.targets.host_program import Term, evaluate, pointer_names


class Step(NamedTuple):
    """One use of a stage. `arrays` has a buffer, if it is used, and an offset for each pointer.

    Steps with one `identity` compute the same from the same arrays.
    """

    stage: Stage
    arrays: Sequence[tuple[Buffer | None, Term]]
    scalars: Sequence[float]
    written: Sequence[Buffer]
    identity: Hashable
    launch: Launch


@dataclass(eq=False)
class Constant:
    memory: Array
    address: int


_MADE: weakref.WeakValueDictionary[Hashable, Constant] = weakref.WeakValueDictionary()


class _Making(NamedTuple):
    """What one call of `Folding.made` was given, and has done so far."""

    addresses: Mapping[Buffer, int]
    keys: dict[Buffer, Hashable] | None
    found: weakref.WeakValueDictionary[Buffer, Constant]
    pages: dict[Buffer, Pages]  # for those that it is to return


class Folding:
    def __init__(self, steps: Sequence[Step], sizes: Mapping[Buffer, Term], place: Place) -> None:
        self._sizes, self._place = sizes, place
        self._loaded: set[Stage] = set()
        self._writers = defaultdict[Buffer, list[Step]](list)
        for step in steps:
            for buffer in step.written:
                self._writers[buffer].append(step)

    def made(
        self,
        wanted: Sequence[Buffer],
        addresses: Mapping[Buffer, int],
        keys: Mapping[Buffer, Hashable] | None,
    ) -> list[Constant]:
        """`addresses` and `keys` are the arguments'. The caller holds the build lock.

        What was needed only on the way to one of them is freed before the next is begun.
        """
        paged = wanted if self._place.device == HOST else ()
        pages = dict.fromkeys(paged, Pages(map(self.size_bytes, paged)))
        known = dict(keys) if keys else None
        making = _Making(addresses, known, weakref.WeakValueDictionary(), pages)
        return [self._constant(buffer, making) for buffer in wanted]

    def _key(self, buffer: Buffer, known: dict[Buffer, Hashable]) -> Hashable:
        if buffer not in known:
            parts: list[Hashable] = [self._place.device]
            for step in self._writers[buffer]:
                parts += step.identity, *step.scalars
                for x, offset in step.arrays:
                    is_read = x and x.role.is_fixed and x not in step.written
                    parts += (
                        x is buffer,
                        evaluate(offset, {}),
                        x and is_read and self._key(x, known),
                    )
            known[buffer] = tuple(parts)
        return known[buffer]

    def _constant(self, buffer: Buffer, making: _Making) -> Constant:
        addresses, known, found, pages = making
        key = self._key(buffer, known) if known else None
        if constant := found.get(buffer) or _MADE.get(key):
            return constant
        constant = self.allocated(buffer, pages.pop(buffer, None))
        for step in self._writers[buffer]:
            held = {buffer: constant}
            for x in (x for x, _ in step.arrays if x and x not in addresses and x not in held):
                is_read = x.role is Role.CONSTANT and x not in step.written
                held[x] = self._constant(x, making) if is_read else self.allocated(x)
            starts = [
                (held[x].address if x in held else addresses[x]) + evaluate(offset, {}) if x else 0
                for x, offset in step.arrays
            ]
            pairs = zip(pointer_names(step.stage.host), step.arrays, strict=True)
            extents = {name: (0, self.size_bytes(x) if x else 0) for name, (x, _) in pairs}
            launch = step.stage.bind({}, extents)
            if self._place.device == HOST and step.stage not in self._loaded:
                self._loaded.add(step.stage)
                unmap_compiler()  # memory peaks as the last weights are packed
            launch(starts, step.scalars, self._place.stream())
            for x in (x for x, _ in step.arrays if x and x in addresses):
                drop_pages(addresses[x], self.size_bytes(x))
        found[buffer] = constant
        if key:
            _MADE[key] = constant
        return constant

    def allocated(self, buffer: Buffer, pages: Pages | None = None) -> Constant:
        size_bytes = self.size_bytes(buffer)
        return Constant(*(pages and pages.take(size_bytes)) or allocate(self._place, size_bytes))

    def size_bytes(self, buffer: Buffer) -> int:
        return evaluate(self._sizes[buffer], {})
