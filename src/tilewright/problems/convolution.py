"""Convolution, its transpose and its gradients as contractions.

Activations have axes `(mb, channels, *spatial)`. The forward convolution is the matrix product

    dst[(mb, oh, ow), oc] = sum over (kh, kw, ic) of src[(mb, oh, ow), (kh, kw, ic)] * wei[...]

for each group, where the view of `src` reads `iw = ow*stride + kw*dilation - padding`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from tilewright.ir import arith
from tilewright.ir.expr import TRUE, Const, Index
from tilewright.problems.access import GROUP, Access
from tilewright.problems.contraction import Nest, contract
from tilewright.problems.dimensions import Role, Spatial
from tilewright.problems.factors import Factor
from tilewright.problems.geometry import Geometry, Slide
from tilewright.problems.operations import Map, Problem
from tilewright.problems.phases import PhasedAxis, Run
from tilewright.problems.result import Result
from tilewright.problems.steps import fill
from tilewright.problems.stored import Stored
from tilewright.tensor.tile import Tile, index_of


def forward(
    x: Factor, w: Factor, result: Result, geometry: Geometry, reduced_precision: bool = False
) -> Problem:
    """`w` has axes `(oc of all groups, ic, *taps)`."""
    nest = _forward_nest(x.values, w.values, result.output, geometry)
    return contract([nest], x, w, result, reduced_precision)


def weight_gradient(
    x: Factor, grad_y: Factor, result: Result, geometry: Geometry, reduced_precision: bool = False
) -> Problem:
    """The forward problem's loops and views, summed over positions in place of taps."""
    nest = _forward_nest(x.values, result.output, grad_y.values, geometry)
    transposed = replace(nest, m=nest.k, k=nest.m, b=nest.c, c=nest.b)
    return contract([transposed], x, grad_y, result, reduced_precision)


def transposed(
    x: Factor, w: Factor, result: Result, geometry: Geometry, reduced_precision: bool = False
) -> Problem:
    """Also the data gradient. `w` has axes `(ic of all groups, oc, *taps)`."""
    columns = list(zip(geometry.slides, w.values.shape[2:], result.output.shape[2:], strict=True))
    if all(n == 1 for n in x.values.shape[2:]) and all(_within_filter(*c) for c in columns):
        nest = _one_position_nest(w.values, result.output, geometry)
        return contract([nest], x, w, result, reduced_precision)
    axes = [PhasedAxis(*column) for column in columns]
    nests = [
        _phase_nest(w.values, result.output, geometry, axes, runs)
        for runs in itertools.product(*(axis.runs for axis in axes))
    ]
    fill_gaps = partial(_fill_gaps, axes) if any(axis.has_gaps for axis in axes) else None
    in_step = all(len(axis.runs) == 1 and not axis.runs[0].slope for axis in axes)
    whole = None
    if (fill_gaps or not in_step) and all(slide.dilation == 1 for slide in geometry.slides):
        whole = _all_phases_nest(w.values, result.output, geometry)
    return contract(nests, x, w, result, reduced_precision, fill_gaps, whole)


def _spatial(family: Spatial, sizes: Sequence[Index]) -> Tile:
    return Tile(zip(family.names(len(sizes)), sizes, strict=True))


def _source(rank: int, loops: Tile, positions: Iterable[Index]) -> Access:
    names = Spatial.INPUT.names(rank)
    moves = dict(zip(names, positions, strict=True))
    return Access(Role.SRC, ("mb", "ic", *names), loops, moves, grouped="ic")


def _forward_nest(x: Stored, w: Stored, y: Stored, geometry: Geometry) -> Nest:
    outputs, taps = _spatial(Spatial.OUTPUT, y.shape[2:]), _spatial(Spatial.FILTER, w.shape[2:])
    batch = Tile({GROUP: geometry.groups})
    m = Tile(mb=x.shape[0]) | outputs
    n = Tile(oc=w.shape[0] // geometry.groups)
    k = taps | Tile(ic=w.shape[1])
    positions = (
        slide.source(index_of(output), index_of(tap), size)
        for slide, output, tap, size in zip(
            geometry.slides, outputs, taps, x.shape[2:], strict=True
        )
    )
    src = _source(geometry.rank, batch | m | k, positions)
    wei = Access(Role.WEI, ("oc", "ic", *taps), batch | n | k, grouped="oc")
    dst = Access(Role.DST, ("mb", "oc", *outputs), batch | m | n, grouped="oc")
    return Nest(batch, m, n, k, src, wei, dst)


def _within_filter(slide: Slide, taps: Index, outputs: Index) -> bool:
    return slide.dilation == 1 and (arith.within(slide.before, taps - outputs + 1) is TRUE)


def _one_position_nest(w: Stored, y: Stored, geometry: Geometry) -> Nest:
    """One input reaches each output by one tap; all the others would multiply padding."""
    outputs = _spatial(Spatial.OUTPUT, y.shape[2:])
    batch, m = Tile({GROUP: geometry.groups}), Tile(mb=y.shape[0])
    n, k = Tile(oc=w.shape[1]) | outputs, Tile(ic=w.shape[0] // geometry.groups)
    taps = (index_of(dim) + s.before for dim, s in zip(outputs, geometry.slides, strict=True))
    filter_moves = dict(zip(Spatial.FILTER.names(geometry.rank), taps, strict=True))
    src = _source(geometry.rank, batch | m | k, [0] * geometry.rank)
    wei = Access(Role.WEI, ("ic", "oc", *filter_moves), batch | n | k, filter_moves, "ic")
    dst = Access(Role.DST, ("mb", "oc", *outputs), batch | m | n, grouped="oc")
    return Nest(batch, m, n, k, src, wei, dst)


def _phase_nest(
    w: Stored, y: Stored, geometry: Geometry, axes: Sequence[PhasedAxis], runs: Sequence[Run]
) -> Nest:
    phases = _spatial(Spatial.PHASE, [run.phases for run in runs])
    positions = _spatial(Spatial.PHASE_POSITION, [run.positions for run in runs])
    taps = _spatial(Spatial.PHASE_TAP, [run.taps for run in runs])
    reads, filters, writes = [], [], []
    for axis, run, f, q, t in zip(axes, runs, phases, positions, taps, strict=True):
        phase = index_of(f) if run.phases > 1 else 0
        reads.append(axis.input(run, phase, index_of(q), index_of(t)))
        filters.append(axis.filter(run, phase, index_of(t)))
        writes.append(axis.output(run, phase, index_of(q)))
    batch = Tile({GROUP: geometry.groups}) | {f: size for f, size in phases.items() if size != 1}
    m = Tile(mb=y.shape[0]) | positions
    n = Tile(oc=w.shape[1])
    k = taps | Tile(ic=w.shape[0] // geometry.groups)
    filter_moves = dict(zip(Spatial.FILTER.names(geometry.rank), filters, strict=True))
    output_moves = dict(zip(Spatial.OUTPUT.names(geometry.rank), writes, strict=True))
    src = _source(geometry.rank, batch | m | k, reads)
    wei = Access(Role.WEI, ("ic", "oc", *filter_moves), batch | n | k, filter_moves, "ic")
    dst = Access(Role.DST, ("mb", "oc", *output_moves), batch | m | n, output_moves, "oc")
    return Nest(batch, m, n, k, src, wei, dst)


def _all_phases_nest(w: Stored, y: Stored, geometry: Geometry) -> Nest:
    """Output `stride*q + f` reads the inputs near `q`; each phase `f` has taps for some of them."""
    rank, m, n, k = geometry.rank, Tile(mb=y.shape[0]), Tile(oc=w.shape[1]), Tile()
    families = Spatial.PHASE, Spatial.PHASE_POSITION, Spatial.PHASE_TAP
    reads, filters, writes = [], [], []
    for axis, (f, q, t) in enumerate(
        zip(*(family.names(rank) for family in families), strict=True)
    ):
        stride, before = int(geometry.slides[axis].stride), int(geometry.slides[axis].before)
        first = -((int(w.shape[2 + axis]) - 1 - before) // stride)
        m |= {q: arith.ceil_div(y.shape[2 + axis], stride)}
        n |= {f: stride}
        k |= {t: max(1, (stride - 1 + before) // stride - first + 1)}
        reads.append(index_of(q) + index_of(t) + first)
        filters.append(index_of(f) + before - stride * (index_of(t) + first))
        writes.append(stride * index_of(q) + index_of(f))
    batch, k = Tile({GROUP: geometry.groups}), k | Tile(ic=w.shape[0] // geometry.groups)
    filter_moves = dict(zip(Spatial.FILTER.names(rank), filters, strict=True))
    output_moves = dict(zip(Spatial.OUTPUT.names(rank), writes, strict=True))
    src = _source(rank, batch | m | k, reads)
    wei = Access(Role.WEI, ("ic", "oc", *filter_moves), batch | n | k, filter_moves, "ic")
    dst = Access(Role.DST, ("mb", "oc", *output_moves), batch | m | n, output_moves, "oc")
    return Nest(batch, m, n, k, src, wei, dst)


def _fill_gaps(axes: Sequence[PhasedAxis], result: Result, zero: Const) -> Map:
    """Fills every output, which is fastest, unless that could overwrite an operand in place."""
    access = Access.elementwise(Role.DST, result.output)
    step = fill(result, zero, access)
    if all(operand.shape != result.output.shape for operand in result.operands):
        return step
    pairs = zip(axes, access.axes[2:], strict=True)
    misses = arith.weighted_sum((axis.miss(index_of(dim)), 1) for axis, dim in pairs)
    return replace(step, output=step.output.where("gap", misses - 1, misses.high))
