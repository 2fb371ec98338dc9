"""A view as a strided surface whose bounds hardware can check.

Both a 2D block message and a TMA copy ask this of a view. A masked tensor axis stays an axis of
the surface. The unmasked axes only add up to an offset, and there each dimension of the view
becomes an axis with whatever stride it has: every second row of 56 is a surface of 28 rows.

Axes that go through a loaded index stay axes too, and need to be even only within the tile. Of
`pages[table[t // 64], t % 64]`, a tile of 64 along `t` is one page.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.ir import arith
from tilewright.ir.expr import Expr, Index
from tilewright.ir.requirements import Prover
from tilewright.ir.rewrite import split_linear
from tilewright.plan.request import Refused, Request
from tilewright.tensor.tile import Coord, index_of
from tilewright.tensor.view import View


@dataclass(frozen=True)
class Axis:
    """One axis of a surface, with its size and stride.

    The tile starts at `start`, and its dimension `dim`, if any, moves `step` along the axis.
    """

    start: Index
    size: Index
    stride: Index  # in elements
    can_fail: bool
    dim: str | None = None
    step: int = 1


@dataclass(frozen=True)
class Surface:
    """A strided array whose bounds hardware checks, with the axes that a tile moves along.

    `offset` is in elements and does not depend on the tile.
    """

    offset: Index
    moving: dict[str, Axis]
    fixed: tuple[Axis, ...]


def axis_stride(view: View, axis: str, plan: str) -> Index:
    blocks = view.indexing.layout.normalised().blocks_of(axis)
    if len(blocks) > 1:
        raise Refused(plan, f"one stride along {axis}, which is blocked")
    return blocks[0].known_stride if blocks else 0


def _joined(inner: Axis, outer: Axis) -> Axis | None:
    if inner.can_fail or outer.stride != arith.plain(inner.size * inner.stride):
        return None
    start, size = outer.start * inner.size + inner.start, outer.size * inner.size
    return replace(inner, start=start, size=arith.plain(size), can_fail=outer.can_fail)


def join_contiguous(axes: list[Axis]) -> list[Axis]:
    """Fewer axes for the same elements: one that cannot fail joins the axis that follows it."""
    for inner in axes:
        for outer in axes:
            if outer is not inner and outer.dim is None and (both := _joined(inner, outer)):
                return join_contiguous([both if a is inner else a for a in axes if a is not outer])
    return axes


def _masked_axis(
    request: Request, name: str, failing: set[str], plan: str, is_gathered: bool
) -> Axis:
    view = request.view
    step_of = view.step_in_tile if is_gathered else view.step
    steps = {d: step_of(name, d) for d, extent in view.extents.items() if extent != 1}
    moves = {dim: step for dim, step in steps.items() if step != 0}
    start, stride = view.position(Coord())[name], axis_stride(view, name, plan)
    axis = Axis(start, view.indexing.shape[name], stride, can_fail=True)
    if not moves:
        return axis
    (dim, step), *others = moves.items()
    if others or not isinstance(step, int) or step < 0:
        axis_name = name if is_gathered else f"the padded axis {name}"
        raise Refused(plan, f"the tile to move along {axis_name} by one even step")
    if dim in failing - request.loose:
        raise Refused(plan, f"the tile to end within {dim}")
    return replace(axis, dim=dim, step=step)


def _dimension_axes(view: View, dim: str, offset: Expr, can_fail: bool, plan: str) -> list[Axis]:
    """An axis for the dimension, or one for each of its parts if the tile stays at one point."""
    parts = view.indexing.parts_of(dim)
    starts = parts.unravel(view.origin[dim])
    axes: list[Axis] = []
    for part in [part for part in parts if parts[part] != 1] or list(parts)[:1]:
        linear = split_linear(offset, index_of(part))
        if linear is None or any(v.name.endswith("_idx") for v in arith.as_index(linear[0]).free):
            raise Refused(plan, f"one stride along {part}")
        start = view.origin[dim] if parts.elements == 1 else starts[part]
        axes.append(Axis(start, parts[part], linear[0], can_fail and not axes))
    is_broadcast = view.sizes[dim] != 1 and all(axis.stride == 0 for axis in axes)
    if view.extents[dim] == 1 or is_broadcast:
        return [axis for axis in axes if axis.stride != 0]
    inner, *outer = reversed(axes)
    for axis in outer:
        both = _joined(inner, axis)
        if both is None:
            raise Refused(plan, f"one stride along {dim}, whose parts {parts} are not contiguous")
        inner = both
    return [replace(inner, start=view.origin[dim], dim=dim)]


def find_surface(request: Request, prover: Prover, plan: str) -> Surface:
    view, indexing = request.view, request.view.indexing
    if view.fill is not None:
        raise Refused(plan, "masked elements to read as zero")
    failing = {mask.name for mask in request.masks(prover)}
    gathered = indexing.gathered_axes
    masked = [mask.name for mask in indexing.masks if mask.name not in gathered] + gathered
    if not indexing.masks_only_axes:
        raise Refused(plan, "every mask to be the bound of an axis")
    axes = [_masked_axis(request, name, failing, plan, name in gathered) for name in masked]
    unmasked = Coord(indexing.axes).without(masked)
    offset = arith.as_index(indexing.layout.offset(unmasked))
    for dim in view.sizes:
        axes += _dimension_axes(view, dim, offset, dim in failing, plan)
    for dim, extent in view.extents.items():
        if extent != 1 and sum(axis.dim == dim for axis in axes) != 1:
            raise Refused(plan, f"{dim} to move along exactly one axis")
        if dim in failing - request.loose and extent == 1 and not _clips(axes, view.origin[dim]):
            raise Refused(plan, f"an axis that bounds {dim}")
    return Surface(
        arith.plain(view.at(indexing.over_dims(offset), Coord(), with_origin=False)),
        {axis.dim: axis for axis in axes if axis.dim},
        tuple(join_contiguous([axis for axis in axes if not axis.dim])),
    )


def _clips(axes: list[Axis], position: Index) -> bool:
    return any(axis.can_fail and axis.start == position for axis in axes)
