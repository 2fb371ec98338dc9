"""Copying an operand into a layout that a faster plan can read."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.types import Type
from tilewright.plan.copy import contiguous_dim
from tilewright.problems.operations import Contraction, Map, Reduction
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.generic.plain import kernel as plain
from tilewright.tensor.algebra import divisors
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View

_PITCH_BYTES = 16
_FEWEST_READS = 2


class RepackCosts(NamedTuple):
    """Of a copying kernel, in passes over its source at the full rate of memory."""

    launch_clocks: float
    passes: float
    sparse_passes: float  # more, if it skips most of the source
    result_share: float  # of those, where it puts a result in order
    byte_slowdown: float  # if its elements are single bytes


@dataclass(frozen=True)
class Repack:
    """`copy` fills a workspace, after which `view` stands for the operand."""

    view: View
    copy: Map

    def add_to(self, assembly: Assembly) -> None:
        plain.add_map(assembly, self.copy)


def is_sparse(view: View) -> bool:
    """Whether the view skips most of its tensor, as a strided 1x1 convolution does."""
    return 2 * typical(view.sizes.elements) <= typical(view.indexing.shape.elements)


def repack_clocks(assembly: Assembly, view: View) -> float:
    if assembly.is_constant(view):
        return 0
    rates, costs = assembly.caps.rates, assembly.caps.costs[RepackCosts]
    passes = costs.passes + costs.sparse_passes * is_sparse(view)
    passes *= costs.byte_slowdown if view.type.bytes == 1 else 1
    return costs.launch_clocks + passes * view.touched_bytes / rates.memory_bytes_per_clock


def with_copies(
    assembly: Assembly, step: Contraction, found: Iterable[Candidate]
) -> list[Candidate]:
    """Those that leave the step's prologues to maps of their own are charged for them."""
    copies = sum(repack_clocks(assembly, view) for view in step.computed)
    return [x if x.has_prologues else replace(x, clocks=x.clocks + copies) for x in found]


def has_aligned_rows(view: View, axis: str) -> bool:
    """Whether the tensor is already as `with_contiguous_axis` would make it."""
    blocks = view.indexing.layout.normalised().blocks
    starts = [view.pointer, *(arith.as_index(b.known_stride * view.type.bytes) for b in blocks[1:])]
    contiguous = bool(blocks) and (blocks[0].dim, blocks[0].stride) == (axis, 1)
    return contiguous and all(start.multiple % _PITCH_BYTES == 0 for start in starts)


def with_contiguous_axis(
    assembly: Assembly,
    view: View,
    axis: str,
    type_: Type,
    beside: Collection[str] = (),
    joins: bool = False,
) -> Repack:
    """The same tensor with `axis` innermost, `beside` next, and rows on multiples of 16 bytes.

    If it `joins` them, rows that go evenly into 16 bytes follow each other along `beside` unpadded.
    """
    indexing = view.indexing
    shape = indexing.shape
    strides = {block.dim: abs(typical(block.known_stride)) for block in indexing.layout.blocks}
    others = sorted(shape.without([axis]), key=lambda a: (a not in beside, strides.get(a, 0)))
    unit = _PITCH_BYTES // type_.bytes
    joins = joins and shape[axis] in divisors(unit)
    blocks, stride, is_padded = [Block(axis, shape[axis], 1)], shape[axis], False
    for name in others:
        if not (is_padded or (joins and name in beside)):
            stride, is_padded = arith.ceil_div(stride, unit) * unit, True
        blocks.append(Block(name, shape[name], stride))
        stride = arith.plain(stride * shape[name])
    layout = Layout(type_, tuple(blocks))
    name = f"packed_{view.name}"
    pointer = assembly.workspace(name, layout)
    source = View.of(view.name, view.pointer, indexing.layout, shape)
    copy = Map(shape, (source,), View.of(name, pointer, layout, shape))
    return Repack(view.stored_as(name, pointer, layout), copy)


def with_source_in_rows(assembly: Assembly, step: Reduction) -> Reduction:
    """A CPU gathers slowly, so a source that is read many times is first laid as the result is."""
    source, dim = step.source, contiguous_dim(step.output)
    is_reread = _FEWEST_READS * source.touched_bytes <= step.output.touched_bytes
    if not (assembly.caps.stages_in_cache and is_reread and dim and dim in source.sizes):
        return step
    if contiguous_dim(source) == dim or not (axis := source.indexing.direct_axis(dim)):
        return step
    repack = with_contiguous_axis(assembly, source, axis, source.type)
    repack.add_to(assembly)
    return replace(step, source=repack.view)


def _copied(assembly: Assembly, view: View, layout: Layout) -> Repack:
    name = f"packed_{view.name}"
    packed = View.of(name, assembly.workspace(name, layout), layout, view.sizes)
    return Repack(packed, Map(view.sizes, (view,), packed))


def into_panels(
    assembly: Assembly, view: View, dim: str, width: int, reduction: Tile, type_: Type
) -> Repack:
    """The view itself, as panels of `width` along `dim`, each holding a whole sum in order."""
    sizes = view.sizes
    outer = sizes.without([dim, *reduction])
    blocks = [
        *outer.items(),
        (dim, arith.ceil_div(sizes[dim], width)),
        *reduction.items(),
        (dim, width),
    ]
    return _copied(assembly, view, Layout.dense(type_, blocks))


def in_order(assembly: Assembly, view: View, order: Tile, type_: Type) -> Repack:
    """The view itself, dense, with its dimensions in this order."""
    return _copied(assembly, view, Layout.dense(type_, order))


def with_repacked_operands(
    assembly: Assembly,
    problem: Contraction,
    axes: Iterable[tuple[int, str]],
    type_: Type | None,
    joins_groups: bool = False,
) -> tuple[Contraction, list[Repack]]:
    """`axes` pairs an operand, 0 or 1, with the axis to make contiguous; with none, the operand is
    copied as a matrix. A gathering copy needs a padded one that `joins_groups` to its channels."""
    operands, repacks = [problem.a, problem.b], []
    for side, axis in axes:
        view = operands[side]
        if axis:
            beside = list(problem.batch) if joins_groups and view.indexing.masks else []
            repacks.append(with_contiguous_axis(assembly, view, axis, type_ or view.type, beside))
        else:
            order = view.sizes.only(problem.batch | (problem.m, problem.n)[side] | problem.k)
            repacks.append(in_order(assembly, view, order, type_ or view.type))
        operands[side] = repacks[-1].view
    return replace(problem, a=operands[0], b=operands[1]), repacks
