"""Views: a tensor seen through other loop variables, with a mask for what falls outside.

A sliding window over a row of 10 is a matrix whose elements overlap:

    row = View.of("row", pointer, Layout.dense(F16, Tile(w=10)))
    windows = row.compose(Tile(m=5, k=3), w=2 * index_of("m") + index_of("k") - 1)

Element `(m=0, k=0)` would be `w = -1`, so `compose` adds the mask `0 <= w < 10`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tilewright.errors import KernelError
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import FALSE, TRUE, UNBOUNDED, Expr, Index, Var, variable
from tilewright.ir.requirements import Requirements
from tilewright.ir.rewrite import split_linear, substitute, substituter
from tilewright.ir.types import Space, Type
from tilewright.tensor.algebra import divisors
from tilewright.tensor.indexing import Indexing
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.mask import Mask, MaskTable
from tilewright.tensor.tile import Coord, Region, Tile, index_of

MAX_ALIGNMENT_BYTES = 128
SWIZZLE_PIECE_BYTES = 16
SWIZZLE_LINE_BYTES = 128


def swizzled(offset_bytes: Expr, row_bytes: int) -> Expr:
    """XORs the number of a row's 16-byte piece with the number of its 128-byte line."""
    pieces = row_bytes // SWIZZLE_PIECE_BYTES
    piece = offset_bytes // SWIZZLE_PIECE_BYTES % pieces
    line = offset_bytes // SWIZZLE_LINE_BYTES % pieces
    start = offset_bytes // row_bytes * row_bytes
    return start + (piece ^ line) * SWIZZLE_PIECE_BYTES + offset_bytes % SWIZZLE_PIECE_BYTES


def _can_fail(mask: Mask, sizes: Tile) -> bool:
    # Bounds lose how sizes relate, so try the ends of each dimension that the value is linear in.
    lowest = highest = mask.value
    for dim, size in sizes.items():
        linear = split_linear(mask.value, index_of(dim))
        if linear and isinstance(linear[0], int):
            ends = (0, size - 1) if linear[0] >= 0 else (size - 1, 0)
            lowest, highest = (
                substitute(x, {index_of(dim): end})
                for x, end in zip((lowest, highest), ends, strict=True)
            )
    inside = {
        index_of(dim): variable(dim, low=0, high=arith.as_index(size).high - 1)
        for dim, size in sizes.items()
    }
    return substitute((lowest >= 0) & (highest < mask.bound), inside) is not TRUE


@dataclass(frozen=True, eq=False)
class View:
    """A tile of a tensor, indexed by loop variables, with a mask for what falls outside.

    `indexing` maps the dimensions to the tensor, and the tile is the `extents` at `origin` of
    those. Coordinates given to a view count from that origin. A dimension that the view lacks is
    ignored wherever it is named: the view broadcasts.

    `grain` remembers the first tile size that was cut from each dimension, if it started on a
    multiple of itself. Where that divides the dimension's size, no tile needs a mask for the tail.
    """

    name: str
    pointer: Expr
    indexing: Indexing
    extents: Tile
    origin: Coord = field(default_factory=Coord)
    fill: Expr | None = None  # what a masked element reads as; None is zero
    swizzle_bytes: int = 0
    grain: Tile = field(default_factory=Tile)

    @staticmethod
    def of(name: str, pointer: Expr, layout: Layout, shape: Tile | None = None) -> View:
        """The identity view. `shape` is the logical one, where the layout has zero padding."""
        sizes = layout.tile if shape is None else shape
        axes = {dim: index_of(dim) for dim in sizes}
        return View(name, pointer, Indexing(layout, sizes, axes, (), sizes), sizes)

    @property
    def type(self) -> Type:
        return self.indexing.layout.type

    @property
    def space(self) -> Space | None:
        return self.pointer.type.space

    @property
    def sizes(self) -> Tile:
        return self.indexing.sizes

    @property
    def touched_bytes(self) -> int:
        """How much of its tensor the whole view can reach, typically."""
        elements = min(typical(self.indexing.shape.elements), typical(self.sizes.elements))
        return elements * self.type.bytes

    def _whole(self, action: str) -> Indexing:
        if self.extents != self.sizes or not self.origin.is_zero:
            raise KernelError(f"{action} the view {self.name} before cutting it into tiles")
        return self.indexing

    def compose(self, sizes: Tile, /, **dims: Index) -> View:
        """A view over `sizes`, given the old dimensions as expressions of the new ones.

        An old dimension that is not given keeps its name, or is 0 if `sizes` lacks it.
        """
        old = self._whole("compose")
        same = {dim: index_of(dim) if dim in sizes else 0 for dim in old.sizes}
        given = {dim: arith.as_index(dims.get(dim, same[dim])) for dim in old.sizes}
        rename = substituter({index_of(dim): x for dim, x in given.items()})
        masks = [mask.mapped(rename) for mask in old.masks_over_dims]
        masks += [Mask(old.direct_axis(d) or d, x, old.sizes[d]) for d, x in given.items()]
        axes = {axis: rename(old.over_dims(x)) for axis, x in old.axes.items()}
        needed = tuple(mask for mask in masks if _can_fail(mask, sizes))
        indexing = Indexing(old.layout, old.shape, axes, needed, sizes)
        return replace(self, indexing=indexing, extents=sizes)

    def extended(self, sizes: Tile, /, **dims: Index) -> View:
        """Like `compose`, but only the tensor bounds the old dimensions, and not their sizes."""
        old = self._whole("extend")
        if not old.masks_only_axes:
            raise KernelError(f"{self.name} has a mask that is not the bound of an axis")
        same = {dim: index_of(dim) if dim in sizes else 0 for dim in old.sizes}
        rename = substituter({index_of(dim): dims.get(dim, same[dim]) for dim in old.sizes})
        axes = {axis: rename(old.over_dims(x)) for axis, x in old.axes.items()}
        return self.with_axes(sizes, axes)

    def with_axes(self, sizes: Tile, axes: Mapping[str, Index]) -> View:
        """Another view of the same tensor, given its axes as expressions of `sizes`."""
        whole = View.of(self.name, self.pointer, self.indexing.layout, self.indexing.shape)
        return replace(whole, fill=self.fill).compose(sizes, **axes)

    def joined(self, outer: str, inner: str) -> View | None:
        """The same view, of a tensor in which the axis `inner` goes on through `outer`.

        None unless that is how they lie in memory, and `inner` stays within its bound.
        """
        old = self._whole("join")
        blocks = [old.layout.blocks_of(axis) for axis in (inner, outer)]
        stays = old.masks_only_axes and all(mask.name != inner for mask in old.masks)
        if not stays or old.parts or any(len(own) != 1 for own in blocks):
            return None
        (first,), (second,) = blocks
        if first.span != second.stride or first.size != old.shape[inner]:
            return None
        both = Block(inner, arith.plain(first.size * second.size), first.stride)
        kept = tuple(both if b is first else b for b in old.layout.blocks if b is not second)
        shape = old.shape.without([outer]) | {inner: first.size * old.shape[outer]}
        whole = View.of(self.name, self.pointer, replace(old.layout, blocks=kept), shape)
        axes = Coord(old.axes) | {inner: old.axes[outer] * first.size + old.axes[inner]}
        return replace(whole, fill=self.fill).compose(old.sizes, **axes.without([outer]))

    def where(self, name: str, value: Expr, bound: Index) -> View:
        """With the further mask `0 <= value < bound`, such as a band or a block diagonal."""
        masks = (*self.indexing.masks, Mask(name, value, bound))
        return replace(self, indexing=replace(self.indexing, masks=masks))

    def fuse(self, dim: str, parts: Tile) -> View:
        """With `parts`, outermost first, counted as the one dimension `dim`."""
        old = self._whole("fuse")
        if not any(part in old.sizes for part in parts):
            return self
        if any(part in old.parts for part in parts) or (dim in old.sizes and dim not in parts):
            raise KernelError(f"cannot fuse {parts} of {self.name} as {dim}: a name is taken")
        if dim in parts:
            renamed = {f"{dim}_" if part == dim else part: size for part, size in parts.items()}
            return self.rename({dim: f"{dim}_"}).fuse(dim, Tile(renamed))
        sizes = old.sizes.without(parts) | {dim: parts.elements}
        indexing = replace(old, sizes=sizes, parts={**old.parts, dim: parts})
        return replace(self, indexing=indexing, extents=sizes)

    def rename(self, names: Mapping[str, str]) -> View:
        """With other names for its dimensions, all changed at once."""
        old = self.indexing
        change = substituter({index_of(a): index_of(b) for a, b in names.items() if a in old.sizes})

        def keys(items: Mapping[str, Index]) -> list[tuple[str, Index]]:
            return [(names.get(dim, dim), x) for dim, x in items.items()]

        indexing = replace(
            old,
            axes={axis: change(x) for axis, x in old.axes.items()},
            masks=tuple(mask.mapped(change) for mask in old.masks),
            sizes=Tile(keys(old.sizes)),
            parts={names.get(dim, dim): parts for dim, parts in old.parts.items()},
        )
        extents, origin, grain = keys(self.extents), keys(self.origin), keys(self.grain)
        return replace(
            self, indexing=indexing, extents=Tile(extents), origin=Coord(origin), grain=Tile(grain)
        )

    def tile(self, extents: Mapping[str, Index], origin: Mapping[str, Index] | None = None) -> View:
        """A sub-view, which must start inside this one but may run past its end.

        A dimension with an origin and no extent is fixed there; one with neither is kept whole.
        A warpgroup's part may start past the end, so it must be cut from its group's tile.
        """
        start = Coord(origin or {}).only(self.sizes)
        cut = Tile({**dict.fromkeys(start, 1), **extents}).only(self.sizes)
        grain = self.grain | {d: self._grain_after(d, start[d], n) for d, n in cut.items()}
        return replace(self, extents=self.extents | cut, origin=self.origin + start, grain=grain)

    def _grain_after(self, dim: str, start: Index, extent: Index) -> Index:
        aligned, outer = start % extent == 0, self.extents[dim]
        if dim not in self.grain:
            return extent if aligned else 0
        inside = (aligned and outer % extent == 0) or arith.less(outer, start + extent) is FALSE
        return self.grain[dim] if inside else 0

    def sub(self, region: Region) -> View:
        return self.tile(Tile(dict.fromkeys(self.sizes, 1)) | region.tile, region.origin)

    def tiles(self, extents: Tile) -> Iterator[View]:
        return (self.sub(Region(extents, origin)) for origin in self.extents.origins(extents))

    def substituted(self, bindings: Mapping[Var, Index]) -> View:
        """With variables of its origin replaced."""
        moved = Coord((dim, substitute(x, bindings)) for dim, x in self.origin.items())
        return replace(self, origin=moved)

    def stored_as(self, name: str, pointer: Expr, layout: Layout) -> View:
        """The same view of a copy of the tensor in another layout or type."""
        indexing = replace(self.indexing, layout=layout)
        return replace(self, name=name, pointer=pointer, indexing=indexing)

    def at(self, value: Expr, coord: Coord, with_origin: bool = True) -> Expr:
        """An expression of the view's dimensions, at a point."""
        point = self.origin + coord if with_origin else coord
        return substitute(value, {index_of(dim): point[dim] for dim in self.sizes})

    def position(self, coord: Coord, with_origin: bool = True) -> Coord:
        """The tensor's coordinate."""
        over_dims, axes = self.indexing.over_dims, self.indexing.axes
        return Coord((a, self.at(over_dims(x), coord, with_origin)) for a, x in axes.items())

    def offset(self, coord: Coord, with_origin: bool = True) -> Expr:
        return self.at(self.indexing.offset, coord, with_origin)

    def offset_bytes(self, coord: Coord, with_origin: bool = True) -> Expr:
        offset = self.offset(coord, with_origin) * self.type.bits // 8
        return swizzled(offset, self.swizzle_bytes) if self.swizzle_bytes else offset

    def alignment(self, coord: Coord | None = None) -> int:
        """The largest power of two, up to 128, that is proved to divide the byte offset."""
        multiple = self.offset_bytes(coord or Coord()).multiple | MAX_ALIGNMENT_BYTES
        return multiple & -multiple

    def step(self, axis: str, dim: str) -> Index | None:
        """How far a tensor axis moves for a step of a dimension; None if that varies."""
        linear = split_linear(self.indexing.over_dims(self.indexing.axes[axis]), index_of(dim))
        if linear is None or any(index_of(d) in arith.as_index(linear[0]).free for d in self.sizes):
            return None
        return linear[0]

    def step_in_tile(self, axis: str, dim: str) -> Index | None:
        """As `step`, but it has to be even only within this tile."""
        point = self.any_point()
        linear = split_linear(self.position(point)[axis], arith.as_index(point[dim]))
        return linear[0] if linear and isinstance(linear[0], int) else None

    def masks(self, exact: bool = True, known: Requirements | None = None) -> list[Mask]:
        """The tests that may fail in this tile: those of the axes, and the tails that it overruns.

        Unless `exact`, zero padding counts as inside, so that a whole block shares one test.
        """
        masks = list(self.indexing.masks_over_dims)
        for dim, size in self.sizes.items():
            bound = size if exact else self.indexing.readable_size(dim)
            grain = (self.sizes | self.grain)[dim]
            # Bounds cannot show that a tile ends within a symbolic size, but its grain can.
            symbolic = isinstance(bound, Expr) and grain != 0
            if not (symbolic and (known or Requirements()).proves(arith.equal(bound % grain, 0))):
                masks.append(Mask(dim, index_of(dim), bound))
        anywhere = self.any_point()
        return [mask for mask in masks if self.at(mask.test, anywhere) is not TRUE]

    def test(self, coord: Coord, masks: Collection[Mask] | None = None) -> Expr:
        """Whether the point exists, by the given masks or else by the exact ones."""
        chosen = self.masks() if masks is None else masks
        return values.all_of(arith.within(self.at(m.value, coord), m.bound) for m in chosen)

    def mask_table(self, known: Requirements, names: Collection[str] | None = None) -> MaskTable:
        masks = [m for m in self.masks(known=known) if names is None or m.name in names]
        tests = {p: known.simplify(self.test(p, masks)) for p in self.extents.origins()}
        return MaskTable(self.extents, tests)

    def any_point(self, multiple_of: Tile | None = None) -> Coord:
        """A symbolic point of the tile: what is proved of it holds for them all."""
        steps = multiple_of or Tile()
        counts = {d: arith.as_index(n).high // steps.extent(d) for d, n in self.extents.items()}
        return Coord(
            (dim, steps[dim] * variable(f"any_{dim}", low=0, high=count - 1))
            for dim, count in counts.items()
            if count > 1
        )

    def _even_block(self, dim: str, below: int, size: int) -> Block | None:
        """The block of `size` steps of `below` along `dim`, if the offset moves evenly in it."""
        digit = variable("digit", low=0, high=size - 1)
        inside = variable("inside", low=0, high=below - 1) if below > 1 else 0
        point = self.any_point(Tile({dim: below * size})) + Coord({dim: digit * below + inside})
        linear = split_linear(self.offset(point), digit)
        return Block(dim, size, linear[0]) if linear else None

    def layout(self) -> Layout:
        """Blocks over the view's own dimensions, by ascending stride. They may overlap."""
        blocks = []
        for dim in reversed(list(self.extents)):
            below, left = 1, self.extents.extent(dim)
            while left > 1:
                even = (self._even_block(dim, below, size) for size in divisors(left)[:0:-1])
                block = next(filter(None, even), Block(dim, left, None))
                blocks.append(block)
                below, left = below * int(block.size), left // int(block.size)
        return Layout(self.type, self._by_stride(blocks), arith.plain(self.offset(Coord())))

    def _by_stride(self, blocks: list[Block]) -> tuple[Block, ...]:
        """An unknown stride counts as its first step. A dimension's blocks keep their order."""
        start = self.offset(Coord(), with_origin=False)
        below, keys, keyed = Tile(), dict[str, int](), []
        for block in blocks:
            step = self.offset(Coord({block.dim: below[block.dim]}), with_origin=False) - start
            keys[block.dim] = max(keys.get(block.dim, 0), abs(typical(step)) or UNBOUNDED)
            keyed.append((keys[block.dim], block))
            below |= {block.dim: below[block.dim] * block.size}
        return tuple(block for _, block in sorted(keyed, key=lambda pair: pair[0]))

    def __repr__(self) -> str:
        axes = ", ".join(
            f"{axis}={x}".replace("_idx", "") for axis, x in self.indexing.axes.items()
        )
        return f"{self.name}[{axes}]: {self.type} {self.indexing.layout}"
