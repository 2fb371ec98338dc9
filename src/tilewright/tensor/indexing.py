"""The part of a view that tiling leaves alone: the map from its dimensions to a tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from tilewright.ir import arith
from tilewright.ir.expr import Expr, Index, Var
from tilewright.ir.rewrite import loaded_indices, split_linear, substituter
from tilewright.tensor.layout import Layout
from tilewright.tensor.mask import Mask
from tilewright.tensor.tile import Coord, Tile, index_of


@lru_cache(maxsize=1024)
def _first_step(offset: Expr, part: str, parts: tuple[str, ...]) -> Index:
    linear = split_linear(offset, index_of(part))
    if linear and isinstance(linear[0], int):
        return linear[0]
    at_zero = dict.fromkeys(map(index_of, parts), 0)
    moved = substituter({**at_zero, index_of(part): 1})(offset)
    return arith.plain(moved - substituter(at_zero)(offset))


@dataclass(frozen=True, eq=False)
class Indexing:
    """The map from a view's dimensions to a tensor's coordinates, with its bounds checks.

    `axes` gives each axis of a tensor of `shape` as an expression of `index_of` variables.

    `sizes` has the view's dimensions. A fused dimension counts through its `parts`, and `axes` and
    `masks` stay written over those parts, so that a planner can still see them. `masks` has only
    the tests that can fail for a point inside `sizes`.
    """

    layout: Layout
    shape: Tile
    axes: Mapping[str, Expr]
    masks: tuple[Mask, ...]
    sizes: Tile
    parts: Mapping[str, Tile] = field(default_factory=dict)

    def parts_of(self, dim: str) -> Tile:
        return self.parts.get(dim) or Tile({dim: self.sizes[dim]})

    @cached_property
    def over_dims(self) -> Callable[[Expr], Expr]:
        """Rewrites an expression of parts as one of the view's dimensions."""
        digits: dict[Var, Index] = {}
        for dim, parts in self.parts.items():
            digits |= {index_of(p): x for p, x in parts.unravel(index_of(dim)).items()}
        return substituter(digits)

    @cached_property
    def offset_over_parts(self) -> Expr:
        return arith.as_index(self.layout.offset(Coord(self.axes)))

    @cached_property
    def offset(self) -> Expr:
        """In elements. Parts that are contiguous in memory cost no division."""
        rest, total = self.offset_over_parts, arith.as_index(0)
        for dim, parts in self.parts.items():
            sizes: dict[str, Index] = {}
            steps: dict[str, Index] = {}
            inner = None
            for part in reversed([part for part in parts if parts[part] != 1]):
                linear = split_linear(rest, index_of(part))
                if linear and inner and linear[0] == arith.plain(steps[inner] * sizes[inner]):
                    sizes[inner] = sizes[inner] * parts[part]
                else:
                    inner = part if linear else None
                    sizes[part], steps[part] = parts[part], linear[0] if linear else 0
                rest = linear[1] if linear else rest
            for part, digit in Tile(reversed(sizes.items())).unravel(index_of(dim)).items():
                total += digit * steps[part]
        return self.over_dims(total + rest)

    @cached_property
    def masks_over_dims(self) -> tuple[Mask, ...]:
        return tuple(mask.mapped(self.over_dims) for mask in self.masks)

    @property
    def masks_only_axes(self) -> bool:
        """Whether every mask is the bound of a tensor axis, which hardware can check."""
        return all(self.axes.get(mask.name) is mask.value for mask in self.masks)

    @cached_property
    def gathered_axes(self) -> list[str]:
        """The axes that hold a loaded index, and all that are tied to those by a dimension."""
        dims = {
            axis: {dim for dim in self.sizes if index_of(dim) in self.over_dims(x).free}
            for axis, x in self.axes.items()
        }
        found = [axis for axis, x in self.axes.items() if loaded_indices(x)]
        for axis in found:  # which grows
            found += [other for other in dims if other not in found and dims[other] & dims[axis]]
        return [axis for axis in self.axes if axis in found]

    def stride_of(self, part: str) -> Index:
        """How far the offset moves for the first step of a part, or of an unfused dimension."""
        parts = tuple(p for dim in self.sizes for p in self.parts_of(dim))
        return _first_step(self.offset_over_parts, part, parts)

    def axes_moved_by(self, part: str) -> list[str]:
        """The tensor axes that depend on a part, or on an unfused dimension."""
        return [name for name, x in self.axes.items() if index_of(part) in x.free]

    def direct_axis(self, dim: str) -> str | None:
        """The tensor axis that is this dimension and nothing else."""
        return next((a for a, x in self.axes.items() if self.over_dims(x) is index_of(dim)), None)

    def readable_size(self, dim: str) -> Index:
        """The size with the zero padding that a blocked layout holds after it."""
        axis = self.direct_axis(dim)
        if axis is None or self.shape[axis] != self.sizes[dim]:
            return self.sizes[dim]
        return self.layout.tile[axis]
