"""Windows that are indexed by the elements of other windows, as `pages[table[b, t // 16], d]` is.

The loaded index becomes part of the window's positions, so it is masked like any other, and every
load, store and multiply takes such a window as it is. `index_checks` reports the bad indices.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from tilewright.errors import KernelError
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr
from tilewright.ir.types import S64
from tilewright.lang.indices import Index, Source
from tilewright.lang.record import RECORDING, Window
from tilewright.tensor.loaded import confined, index_in
from tilewright.tensor.tile import index_of
from tilewright.tiles.lines import Line


@dataclass(frozen=True, eq=False)
class Gather(Window):
    """A window with a loaded index among its `indices`, which the user wrote at `line`."""

    indices: tuple[Index, ...] = field(default=(), repr=False)
    line: Line = field(default_factory=Line.calling, repr=False)

    @staticmethod
    def of(window: Window, indices: Sequence[Index]) -> Gather:
        parts = {part: n for d in window.dimensions for part, n in d.parts.items()}
        positions = tuple(
            confined(arith.as_index(x._value), parts, size, x._exists) if x._sources else x._value
            for x, size in zip(indices, window.array.shape, strict=True)
        )
        return Gather(window.array, positions, window.dimensions, window.fill, None, (*indices,))

    @property
    def loaded_axes(self) -> list[int]:
        return [axis for axis, index in enumerate(self.indices) if index._sources]

    def __str__(self) -> str:
        return f"{self.array.name}[{', '.join(map(str, self.indices))}]"


def inside(window: Window, axes: Collection[int]) -> Expr:
    """Whether the window's positions along these axes are in its array."""
    names = {f"axis_{axis}" for axis in axes}
    return values.all_of(mask.test for mask in window.view.indexing.masks if mask.name in names)


def index_from(window: Window) -> Index:
    """The elements of a window of integers, as an index for other arrays."""
    name, fill = window.array.name, window.fill
    if any(name in record.written for record in RECORDING[-1:]):
        raise KernelError(f"{name} is written, so it cannot be an index: use two kernels")
    value = index_in(window.view)
    if fill is None:
        exists = inside(window, window.loaded_axes if isinstance(window, Gather) else ())
        return Index(value, window.dimensions, None, (Source(value, window),), exists)
    low, high = S64.limits
    if not (low < fill <= high and fill == int(fill)):
        raise KernelError(f"{name} is an index, so its fill must be an integer, not {fill}")
    value = values.select(inside(window, range(window.array.rank)), value, int(fill))
    return Index(value, window.dimensions, None, (Source(value, window),))


def split_gathered(window: Window) -> tuple[Window, Window]:
    """The axes that go through a loaded index, and the others. The two share no dimension."""
    gathered = window.view.indexing.gathered_axes if isinstance(window, Gather) else []
    first = [axis for axis in range(window.array.rank) if f"axis_{axis}" in gathered]
    second = [axis for axis in range(window.array.rank) if axis not in first]
    used = {leaf for axis in first for leaf in arith.as_index(window.positions[axis]).free}
    moving = [d for d in window.dimensions if not used.isdisjoint(map(index_of, d.parts))]

    def along(axes: list[int]) -> Window:
        dimensions = (d for d in window.dimensions if (d in moving) == (axes is first))
        positions = (window.positions[axis] for axis in axes)
        return Window(window.array.arranged(axes), (*positions,), (*dimensions,), window.fill)

    return along(first), along(second) if first else window
