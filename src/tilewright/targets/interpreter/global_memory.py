"""Global memory: the host's own bytes, behind a check of every address."""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from tilewright.targets.interpreter.fault import Fault, require
from tilewright.targets.interpreter.values import Array

_NOBODY = -1


def zeros_address(size_bytes: int) -> int:
    """Made up, above every real address, so that each size of zero page has its own bounds."""
    return 2**60 + (size_bytes << 28)


@dataclass(frozen=True)
class Extent:
    name: str
    start: int
    stop: int
    starts_unwritten: bool = False


class _Region:
    def __init__(self, extent: Extent, data: Array) -> None:
        self.name, self.start, self.stop = extent.name, extent.start, extent.stop
        self.data = data
        self.written = np.zeros(len(data), bool) if extent.starts_unwritten else None
        self.storing_group: Array | None = None


def _merged(extents: Iterable[Extent]) -> list[Extent]:
    """Arrays that overlap share one region, so that their stores meet."""
    merged: list[Extent] = []
    for extent in sorted(extents, key=lambda extent: extent.start):
        if merged and extent.start < merged[-1].stop:
            last = merged.pop()
            extent = Extent(f"{last.name}/{extent.name}", last.start, max(last.stop, extent.stop))
        if extent.start < extent.stop:
            merged.append(extent)
    return merged


class GlobalMemory:
    """Reads and writes a call's arrays, and faults on any address outside them.

    Every method takes the address of each byte, in an array of any shape.
    """

    def __init__(self, extents: Iterable[Extent], zero_pages: Iterable[int]) -> None:
        self._regions = []
        for extent in _merged(extents):
            host = (ctypes.c_uint8 * (extent.stop - extent.start)).from_address(extent.start)
            self._regions.append(_Region(extent, np.ctypeslib.as_array(host)))
        for size in sorted(zero_pages):
            page = Extent("the zero page", zeros_address(size), zeros_address(size) + size)
            self._regions.append(_Region(page, np.frombuffer(bytes(size), np.uint8)))
        self._starts = [region.start for region in self._regions]

    def begin_kernel(self) -> None:
        for region in self._regions:
            region.storing_group = None

    def _region_of(self, address: int) -> _Region:
        require(self._regions, "out of bounds: there is no global memory")
        region = self._regions[max(bisect_right(self._starts, address) - 1, 0)]
        if region.start <= address < region.stop:
            return region
        near = min(self._regions, key=lambda r: max(r.start - address, address - r.stop))
        where = f"byte {address - near.start} of {near.name}, which has {len(near.data)}"
        raise Fault(f"out of bounds: {where}")

    def _parts(self, at: Array) -> Iterator[tuple[_Region, Array | EllipsisType, Array]]:
        """Each region that is touched, which of the addresses are in it, and their offsets."""
        if not at.size:
            return
        region = self._region_of(int(at.min()))
        if at.max() < region.stop:
            yield region, ..., at - region.start
            return
        left = np.ones(at.shape, bool)
        while left.any():
            region = self._region_of(int(at[left].min()))
            inside = left & (at < region.stop)
            left &= ~inside
            yield region, inside, at[inside] - region.start

    def check(self, at: Array) -> None:
        list(self._parts(at))

    def read(self, at: Array) -> Array:
        data = np.empty(at.shape, np.uint8)
        for region, chosen, offsets in self._parts(at):
            if region.written is not None and not region.written[offsets].all():
                first = offsets[~region.written[offsets]].min()
                raise Fault(f"reads byte {first} of {region.name}, which was never written")
            data[chosen] = region.data[offsets]
        return data

    def write(self, at: Array, data: Array, group: int, atomic: bool = False) -> None:
        for region, chosen, offsets in self._parts(at):
            require(region.data.flags.writeable, f"stores to {region.name}, which is read-only")
            if region.storing_group is None:
                region.storing_group = np.full(len(region.data), _NOBODY, np.int32)
            earlier = region.storing_group[offsets]
            clash = (earlier != _NOBODY) & (earlier != group)
            if clash.any():
                where = f"byte {offsets[clash][0]} of {region.name}"
                raise Fault(f"groups {earlier[clash][0]} and {group} both store to {where}")
            if not atomic:
                region.storing_group[offsets] = group
            if region.written is not None:
                region.written[offsets] = True
            region.data[offsets] = data[chosen]
