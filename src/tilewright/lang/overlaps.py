"""Arguments that share memory with an array which a kernel writes.

A kernel reads its other arguments as they were before the call. One that a written array overlaps
is copied first, unless each of its elements is read only just before that element is stored.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.lang.index_checks import index_arrays
from tilewright.lang.recipes import windows_in
from tilewright.lang.record import Load, Loop, Store
from tilewright.runtime.arrays import ArrayFacts

_MOST_WORK = 10**5
_ANY_ADDRESS = 2**60


def _as_numpy(facts: ArrayFacts, address: int) -> np.ndarray[tuple[int, ...], np.dtype[np.void]]:
    """Only to be asked about its addresses."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{facts.item_bytes}",
        "shape": facts.shape,
        "strides": tuple(step * facts.item_bytes for step in facts.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@lru_cache(maxsize=256)
def _share_an_element(a: ArrayFacts, b: ArrayFacts, distance_bytes: int) -> bool:
    """Slices of one array may interleave and yet be apart."""
    arrays = _as_numpy(a, _ANY_ADDRESS), _as_numpy(b, _ANY_ADDRESS + distance_bytes)
    return bool(np.may_share_memory(*arrays, max_work=_MOST_WORK))  # type: ignore[arg-type]


def _works_in_place(launches: Sequence[Loop], read: str, written: str) -> bool:
    """Whether the two may be one array."""
    if read in index_arrays(launches):
        return False
    touching = [
        x for x in launches if any(w.array.name in (read, written) for w, _ in windows_in(x))
    ]
    if len(touching) != 1:
        return not touching
    (launch,) = touching
    windows = [w for w, _ in windows_in(launch) if w.array.name in (read, written)]
    loads = [x for x in launch.all(Load) if x.window.array.name in (read, written)]
    stores = [x for x in launch.all(Store) if x.window.array.name == written]
    forms = {(w.positions, w.array.axes, w.array.type) for w in windows}
    if len(forms) > 1 or len(windows) > len(loads) + len(stores):
        return False
    order = list(launch.walk())
    repeats = any(
        store in loop.walk() and loop.sizes.without(store.window.sizes)
        for loop in (launch, *launch.all(Loop))
        for store in stores
    )
    return not repeats and all(order.index(x) < order.index(y) for x in loads for y in stores)


class Overlaps:
    """For the arrays of one signature, in the order of their addresses."""

    def __init__(
        self, arrays: Mapping[str, ArrayFacts], written: Collection[str], launches: Sequence[Loop]
    ) -> None:
        self._arrays, self._names = list(arrays.values()), list(arrays)
        self._written, self._launches = written, launches
        self._in_place: dict[tuple[str, str], bool] = {}
        # Two arrays' ranges meet if the distance between their addresses is within these bounds.
        self.bounds = [
            (i, j, out.extent_bytes[0] - x.extent_bytes[1], out.extent_bytes[1] - x.extent_bytes[0])
            for (i, out), (j, x) in itertools.permutations(enumerate(self._arrays), 2)
            if self._names[i] in written and not (out.is_empty or x.is_empty)
        ]

    def to_copy(self, addresses: Sequence[int]) -> set[str]:
        found = set()
        for i, j, low, high in self.bounds:
            distance, pair = addresses[j] - addresses[i], (self._names[j], self._names[i])
            if not (
                low < distance < high
                and _share_an_element(self._arrays[i], self._arrays[j], distance)
            ):
                continue
            if pair[0] in self._written:
                raise ArgumentError(f"{pair[1]} and {pair[0]} are both written, but they overlap")
            if pair not in self._in_place:
                self._in_place[pair] = _works_in_place(self._launches, *pair)
            if distance or not self._in_place[pair]:
                found.add(pair[0])
        return found
