"""Plans TMA copies between global and staging memory, which the hardware clips to the tensor.

A tile whose dimensions each move along one tensor axis is a *TMA tile*. One whose rows count
through several axes, as a fused dimension does, takes *TMA im2col*: the hardware walks the
positions itself. As in CUDA's API, a tensor map's `box` is the extent of one copy.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.ir import arith
from tilewright.ir.expr import Binary, Expr, Index, Op
from tilewright.ir.requirements import Prover, Requirements
from tilewright.ir.rewrite import split_linear
from tilewright.ir.stmt import Action, Im2col, TensorMap
from tilewright.plan.capabilities import TmaRules
from tilewright.plan.request import Refused, Request
from tilewright.plan.surface import Axis, axis_stride, find_surface, join_contiguous
from tilewright.tensor.algebra import divisors
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View

_TMA, _TILE, _IM2COL = "TMA", "TMA tile", "TMA im2col"


@dataclass(frozen=True)
class TmaMessage:
    coordinates: tuple[Expr, ...]
    staging_offset_bytes: Expr
    shifts: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class TmaPlan:
    """TMA copies of one shape, each moving `tile` through `tensor_map`, that cover a view."""

    request: Request
    tensor_map: TensorMap
    tile: Tile
    messages: tuple[TmaMessage, ...]
    requirements: Requirements
    refusals: tuple[Refused, ...] = ()

    @property
    def total_bytes(self) -> int:
        return int(self.request.view.extents.elements) * self.tensor_map.type.bytes

    def __str__(self) -> str:
        view, kind = self.request.view, _IM2COL if self.tensor_map.gather else _TILE
        return (
            f"{self.request.action.value} {view.name} {view.extents}: {len(self.messages)} x {kind}"
            f" ({len(self.tensor_map.sizes)}-D, {self.tensor_map.swizzle_bytes}-byte swizzle)"
        )


def _box_tile(staged: View, limits: dict[str, int], rules: TmaRules) -> Tile:
    """The inner blocks of the staging layout that one copy can fill, innermost first."""
    tile: dict[str, int] = {}
    for block in staged.indexing.layout.normalised().blocks:
        if block.dim in tile:
            break
        size, stride_bytes = int(block.size), int(block.known_stride) * staged.type.bytes
        sides = [n for n in divisors(size) if n <= limits[block.dim]]
        whole = size in sides
        aligned = (n for n in sides if n * stride_bytes % rules.staging_alignment == 0)
        tile[block.dim] = size if whole else max(aligned, default=1)
        if not whole:
            break
    return Tile(tile)


def _tensor_map(
    request: Request, staged: View, axes: list[Axis], offset: Index, prover: Prover, rules: TmaRules
) -> TensorMap:
    """Everything but the box."""
    view, size = request.view, request.view.type.bytes
    if len(axes) > rules.max_rank:
        raise Refused(_TMA, f"at most {rules.max_rank} axes, not {len(axes)}")
    if axes[0].stride != 1 or axes[0].step != 1:
        raise Refused(_TMA, f"{axes[0].dim} to be contiguous")
    if max(axis.step for axis in axes) > rules.max_step:
        raise Refused(_TMA, f"steps of at most {rules.max_step}")
    pointer = view.pointer + arith.as_index(offset * size)
    if pointer.multiple % rules.alignment:
        raise Refused(_TMA, f"an address that is a multiple of {rules.alignment} bytes")
    if not prover.requires_multiple(axes[0].start * size, rules.alignment):
        raise Refused(_TMA, f"each row to start on a multiple of {rules.alignment} bytes")
    # A store clips whole 16-byte pieces only, and would write past the end of a ragged row.
    if request.action is Action.STORE and not prover.requires_multiple(
        axes[0].size * size, rules.alignment
    ):
        raise Refused(_TMA, f"rows that are multiples of {rules.alignment} bytes")
    if request.action is Action.STORE and any(arith.as_index(a.start).low < 0 for a in axes):
        raise Refused(_TMA, "a store to start inside the tensor")
    strides = [rules.alignment if axis.size == 1 else axis.stride * size for axis in axes[1:]]
    for stride in strides:
        in_range = arith.within(stride - 1, rules.max_stride_bytes - 1)
        if not prover.requires_multiple(stride, rules.alignment) or not prover.requires(in_range):
            raise Refused(_TMA, f"positive strides of n x {rules.alignment} bytes, not {stride}")
    if not all(prover.requires(arith.less(axis.size, 2**31)) for axis in axes):
        raise Refused(_TMA, "axes shorter than 2^31")
    sizes = tuple(arith.as_index(axis.size) for axis in axes)
    steps = tuple(axis.step for axis in axes)
    strides_bytes = tuple(map(arith.as_index, strides))
    plain = TensorMap("", view.type, pointer, sizes, strides_bytes, (), steps, staged.swizzle_bytes)
    return replace(plain, rounds_to_tf32=request.rounds_to_tf32)


def _staging_offset(staged: View, at: Coord, rules: TmaRules) -> Expr:
    offset = staged.offset(at) * staged.type.bytes
    if offset.multiple % rules.staging_alignment:
        raise Refused(_TMA, f"each copy to fill a multiple of {rules.staging_alignment} bytes")
    return offset


def _plan_tiled(request: Request, staged: View, rules: TmaRules) -> TmaPlan:
    prover = request.prover()
    surface = find_surface(request, prover, _TILE)
    limits = {dim: rules.max_side // axis.step for dim, axis in surface.moving.items()}
    tile = _box_tile(staged, limits, rules)
    axes = [surface.moving[dim] for dim in dict.fromkeys([*tile, *surface.moving])]
    axes += [axis for axis in surface.fixed if axis.size != 1 or axis.can_fail]
    if len(axes) > rules.max_rank:
        axes = join_contiguous(axes)
    base = _tensor_map(request, staged, axes, surface.offset, prover, rules)
    box = tuple(tile.extent(axis.dim or "") * axis.step for axis in axes)
    if box[0] * base.type.bytes % rules.alignment:
        raise Refused(_TMA, f"rows that are multiples of {rules.alignment} bytes")
    messages = tuple(
        TmaMessage(
            tuple(arith.as_index(axis.start + at[axis.dim or ""] * axis.step) for axis in axes),
            _staging_offset(staged, at, rules),
        )
        for at in request.view.extents.origins(tile)
    )
    return TmaPlan(request, replace(base, box=box), tile, messages, prover.relied_on)


def _walked_axes(view: View, dim: str) -> list[tuple[str, str, int, Expr]]:
    """For each part of `dim`, innermost first: it, its axis, its step, and what else is added."""
    indexing, walked = view.indexing, []
    for part in reversed(list(indexing.parts_of(dim))):
        names = indexing.axes_moved_by(part)
        if not names and indexing.parts_of(dim)[part] == 1:
            continue
        linear = split_linear(indexing.axes[names[0]], index_of(part)) if len(names) == 1 else None
        if linear is None or not isinstance(linear[0], int) or linear[0] < 1:
            raise Refused(_IM2COL, f"{part} to move along one axis by one even step")
        rest = indexing.over_dims(linear[1])
        if any(index_of(d) in rest.free for d, extent in view.extents.items() if extent != 1):
            raise Refused(_IM2COL, f"{part} alone to move along {names[0]}")
        walked.append((part, names[0], linear[0], view.at(rest, Coord())))
    return walked


def _channel_axis(request: Request, prover: Prover, dim: str, walked: set[str]) -> Axis:
    """The axes that are not walked must join into the one contiguous axis."""
    view, indexing = request.view, request.view.indexing
    failing = {mask.name for mask in request.masks(prover)}
    start, parts = view.position(Coord()), indexing.parts_of(dim)
    innermost = ([*parts][-1:] + [part for part in parts if parts[part] != 1])[-1]
    linear = split_linear(indexing.offset, index_of(dim))
    if linear is None or linear[0] != 1:
        raise Refused(_IM2COL, f"{dim} to be contiguous")
    axes = []
    for name in indexing.axes:
        moves = indexing.axes[name] is index_of(innermost)
        if name in walked or (indexing.shape[name] == 1 and start[name] == 0 and not moves):
            continue
        size = indexing.shape[name]
        if moves:  # the view may end before the tensor does, or after it
            size = arith.plain(arith.extreme(Op.MIN, parts[innermost], size))
        stride = axis_stride(view, name, _IM2COL)
        axes.append(
            Axis(start[name], size, stride, bool({name, dim} & failing), dim * moves or None)
        )
    joined = join_contiguous(axes)
    if [axis.dim for axis in joined] != [dim]:
        raise Refused(_IM2COL, f"{dim} to be the one axis that is not walked, in whole tiles")
    return joined[0]


def _upper_corner(tight: Index, step: int, prover: Prover) -> Expr:
    """A corner less than a step beyond the tight one ends the same walk, and may be a constant."""
    corner = arith.as_index(tight)
    if corner.high - corner.low < step:
        return arith.as_index(corner.high)
    for fact in prover.known:
        match fact:
            case Binary(Op.WITHIN, slack, limit) if limit.high <= step:
                if not (corner + slack).free and prover.proves(fact):
                    return corner + slack
    return corner


def _plan_gather(request: Request, staged: View, rules: TmaRules) -> TmaPlan:
    view, indexing, prover = request.view, request.view.indexing, request.prover()
    limits = dict.fromkeys(view.extents, rules.max_side)
    tile = _box_tile(staged, limits, rules)
    if len(tile) != 2 or view.fill is not None or request.action is not Action.LOAD:
        raise Refused(_IM2COL, "a load of two dimensions that pads with zeros")
    if not indexing.masks_only_axes:
        raise Refused(_IM2COL, "every mask to be the bound of an axis")
    channels, rows = tile
    parts, walked = indexing.parts_of(rows), _walked_axes(view, rows)
    axes = [_channel_axis(request, prover, channels, {name for _, name, _, _ in walked})]
    axes += [
        Axis(0, indexing.shape[name], axis_stride(view, name, _IM2COL), True, step=step)
        for _, name, step, _ in walked
    ]
    # The outermost axis only counts whole sweeps of the others, and ends the walk.
    sweeps = (
        bool(walked)
        and walked[-1][2] == 1
        and walked[-1][3] == 0
        and axes[-1].size == parts[walked[-1][0]]
    )
    middle = walked[:-1] if sweeps else walked
    axes += [] if sweeps else [Axis(0, 1, 0, True)]
    if not 1 <= len(middle) <= len(rules.gather):
        raise Refused(_IM2COL, f"1 to {len(rules.gather)} walked axes, not {len(middle)}")
    reach = rules.gather[len(middle) - 1]
    lower = tuple(rest.low for *_, rest in middle)
    upper = [
        _upper_corner(rest.low + step * (parts[part] - 1) - indexing.shape[name] + 1, step, prover)
        for part, name, step, rest in middle
    ]
    corners = [*map(arith.as_index, lower), *upper]
    if any(c.low != c.high or not -reach.corner <= c.low < reach.corner for c in corners):
        raise Refused(_IM2COL, f"a constant padding within {reach.corner}")
    if any(rest.high - rest.low >= reach.shift for *_, rest in middle):
        raise Refused(_IM2COL, f"shifts below {reach.shift}")
    base = _tensor_map(request, staged, axes, indexing.layout.base, prover, rules)
    gather = Im2col(tile.extent(rows), lower, tuple(corner.low for corner in upper))
    messages = []
    for at in view.extents.origins(tile):
        row = view.origin[rows] + at[rows]
        if at[rows] != 0 and rows in {mask.name for mask in request.masks(prover)}:
            raise Refused(_IM2COL, f"every copy to start within {rows}")
        digits = parts.unravel(row)
        positions = [digits[part] * step + rest.low for part, _, step, rest in middle]
        start = [axes[0].start + at[channels], *positions, digits[walked[-1][0]] if sweeps else 0]
        shifts = tuple(rest - rest.low for *_, rest in middle)
        offset = _staging_offset(staged, at, rules)
        messages.append(TmaMessage(tuple(map(arith.as_index, start)), offset, shifts))
    tensor_map = replace(base, box=(tile.extent(channels),), gather=gather)
    return TmaPlan(request, tensor_map, tile, tuple(messages), prover.relied_on)


def plan_tma(request: Request, staged: View, rules: TmaRules) -> TmaPlan:
    if staged.type is not request.view.type:
        raise Refused(_TMA, f"no conversion, but {request.view.type} becomes {staged.type}")
    try:
        return _plan_tiled(request, staged, rules)
    except Refused:
        view = request.view
        fused = [d for d, parts in view.indexing.parts.items() if len(parts) > 1]
        if request.action is Action.STORE or all(view.extents[dim] == 1 for dim in fused):
            raise
    return _plan_gather(request, staged, rules)
