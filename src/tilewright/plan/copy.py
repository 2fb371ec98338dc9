"""Copies between global and staging memory, and the layout that a staged tile gets."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.ir.expr import Expr
from tilewright.ir.requirements import Requirements
from tilewright.ir.stmt import Action
from tilewright.ir.types import Type
from tilewright.plan.access import plan_access
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.request import AccessPlan, MessageKind, Refused, Request
from tilewright.plan.tma import TmaPlan, plan_tma
from tilewright.tensor.grid import Grid, best_split
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import SWIZZLE_LINE_BYTES, SWIZZLE_PIECE_BYTES, View

SWIZZLE_ROWS = 8


@dataclass(frozen=True)
class StagedTile:
    """The layout of a tile in staging memory.

    Its rows run along `row_dim` for up to 128 bytes, swizzled so that reading a column meets no
    bank conflict.
    """

    layout: Layout
    shape: Tile
    swizzle_bytes: int

    @property
    def alignment(self) -> int:
        return max(SWIZZLE_ROWS * self.swizzle_bytes, SWIZZLE_LINE_BYTES)

    @property
    def size_bytes(self) -> int:
        return self.layout.size_bytes(self.alignment)

    def at(self, name: str, pointer: Expr) -> View:
        view = View.of(name, pointer, self.layout, self.shape)
        return replace(view, swizzle_bytes=self.swizzle_bytes)


def contiguous_dim(view: View) -> str | None:
    """The dimension along which neighbours are, at least mostly, adjacent in memory."""
    for dim, extent in view.extents.items():
        parts = view.indexing.parts_of(dim)
        inner = [part for part in parts if parts[part] != 1][-1:]
        if extent != 1 and any(view.indexing.stride_of(part) in (1, -1) for part in inner):
            return dim
    return None


def stage_tile(extents: Tile, type_: Type, row_dim: str, grain: int = 0) -> StagedTile:
    """A row's length divides `grain`, so that a reader may start at any multiple of that."""
    shape = Tile((dim, extent) for dim, extent in extents.items() if extent != 1 or dim == row_dim)
    length = shape.extent(row_dim)
    row = math.gcd(length, grain, SWIZZLE_LINE_BYTES // type_.bytes)
    swizzles = row * type_.bytes > SWIZZLE_PIECE_BYTES and len(shape) > 1
    row = row if swizzles else length
    blocks = [(row_dim, length // row), *shape.without([row_dim]).items(), (row_dim, row)]
    return StagedTile(Layout.dense(type_, blocks), shape, row * type_.bytes * swizzles)


@dataclass(frozen=True)
class LinearCopy:
    """A copy between global and staging memory by 1D messages, for where TMA cannot be used.

    Each subgroup for which `guard` holds moves its share. If the copy is `asynchronous`, the
    messages of the two plans pair up as `cp.async`; otherwise the data passes through registers.
    """

    in_global: AccessPlan
    in_staging: AccessPlan
    guard: Expr
    asynchronous: bool
    refusals: tuple[Refused, ...]

    @property
    def requirements(self) -> Requirements:
        return self.in_global.requirements

    def __str__(self) -> str:
        how = "asynchronous copies" if self.asynchronous else "through registers"
        return f"{self.in_global} for each subgroup, {how}"


def _plan_linear_copy(
    request: Request, staged: View, grid: Grid, caps: Capabilities, refusals: list[Refused]
) -> LinearCopy:
    view, loads = request.view, request.action is Action.LOAD
    # A source whose neighbours are adjacent only in places is still best read in that order.
    order = [*view.extents.without([first := contiguous_dim(view) or ""]), first]
    split = best_split(Layout.dense(view.type, view.extents.only(order)).normalised(), grid)
    in_global = plan_access(replace(request, view=view.sub(split.region)), caps)
    share = Request(
        Action.STORE if loads else Action.LOAD,
        staged.sub(split.region),
        request.lane,
        layout=in_global.layout,
        kind=MessageKind.SCATTERED,
    )
    in_staging = plan_access(share, caps)
    paired = [m.slots for m in in_global.messages] == [m.slots for m in in_staging.messages]
    as_it_is = view.type is staged.type and view.fill is None
    asynchronous = loads and paired and as_it_is and in_global.lane_bytes in caps.async_copy_bytes
    if loads and caps.async_copy_bytes and not asynchronous:
        least = min(caps.async_copy_bytes)
        refusals.append(Refused("asynchronous copy", f"aligned runs of {least} bytes, unconverted"))
    return LinearCopy(in_global, in_staging, split.grid.is_member, asynchronous, tuple(refusals))


def plan_copy(
    request: Request, staged: View, grid: Grid, caps: Capabilities
) -> TmaPlan | LinearCopy:
    """The grid's subgroups load the request's view into `staged`, or store it from there."""
    refusals = []
    if caps.tma is not None:
        try:
            return plan_tma(request, staged, caps.tma)
        except Refused as refusal:
            refusals.append(refusal)
    return _plan_linear_copy(request, staged, grid, caps, refusals)


class Rewrite(NamedTuple):
    """A staged tile becomes `function(tile, *operands)`, except where its view is masked.

    The operands are whole views over that view's dimensions, and are the same for all its rows.
    """

    function: Callable[..., Expr]
    operands: tuple[View, ...]


@dataclass(frozen=True)
class Feed:
    """A tile to fetch, and how to stage it; by default, as it is. See `Request` for `loose`.

    With `lanes_along`, the tile is read along that dimension, and transposed on its way to staging.
    """

    view: View
    staged: StagedTile | None = None
    loose: frozenset[str] = frozenset()
    lanes_along: str | None = None
    rounds_to_tf32: bool = False
    rewrite: Rewrite | None = None  # by the producers of a ring that has only this feed

    @property
    def staging(self) -> StagedTile:
        row_dim = contiguous_dim(self.view) or list(self.view.extents)[-1]
        return self.staged or stage_tile(self.view.extents, self.view.type, row_dim)
