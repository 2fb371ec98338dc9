"""Sums, means and extremes over some axes of a tensor."""

from __future__ import annotations

import math

from tilewright.ir import arith, values
from tilewright.ir.expr import UNBOUNDED, Expr, Index
from tilewright.ir.rounding import block_terms
from tilewright.ir.types import F32, F64, S32, S64, U32, Kind, Type
from tilewright.problems.access import Access
from tilewright.problems.arithmetic.numbers import convert
from tilewright.problems.dimensions import Role, anonymous
from tilewright.problems.operations import Elementwise, Problem, Reduction
from tilewright.problems.result import Result
from tilewright.problems.steps import Steps, fill
from tilewright.problems.stored import Stored
from tilewright.tensor.tile import Tile
from tilewright.tiles.combine import Combine


def reduce(
    x: Stored, axes: tuple[int, ...], combine: Combine, averages: bool, result: Result
) -> Problem:
    """The result has the other axes of `x`, in their order."""
    steps = Steps()
    if result.output.is_empty:
        return steps.problem(result.numbers)
    names = anonymous(x.rank)
    kept = tuple(dim for axis, dim in enumerate(names) if axis not in axes)
    loops = Tile((names[axis], x.shape[axis]) for axis in x.memory_order)
    sizes, k = loops.without(names[axis] for axis in axes), loops.without(kept)
    sizes, k = sizes or Tile(kept=1), k or Tile(reduced=1)
    largest = _largest(x.type, k.elements if combine is Combine.SUM else 1)
    total = _sum_type(x.type, largest)
    if x.type.is_integer and x.type.bits == 64 and combine is Combine.SUM:
        # Their sum can pass 2^63, which a mean or a float result can still hold.
        total = total if result.output.type.is_integer and not averages else F64
    if x.is_empty:
        real = result.real_type(total)
        nothing = values.constant(math.nan, real) if averages else values.constant(0, total)
        steps.add(fill(result, nothing, Access.elementwise(Role.DST, result.output)))
        return steps.problem(result.numbers)
    source, dst = Access(Role.SRC, names, sizes | k).view(x), Access(Role.DST, kept, sizes)
    with steps.unblocked(result) as plain:
        epilogue = _mean(plain, total, k.elements) if averages else plain.epilogue(total, largest)
        output, operands = dst.view(plain.output), plain.input_views(dst)
        block = block_terms(total, output.type) if combine is Combine.SUM else UNBOUNDED
        steps.add(Reduction(sizes, k, source, output, combine, total, operands, epilogue, block))
    return steps.problem(result.numbers)


def _largest(element: Type, terms: Index) -> int | None:
    """The greatest size of a sum of so many integers; None for floats."""
    if element.kind is Kind.FLOAT:
        return None
    return max(map(abs, element.limits)) * arith.as_index(terms).high


def _sum_type(element: Type, largest: int | None) -> Type:
    if largest is None:
        return F64 if element is F64 else F32
    return S64 if element is U32 or largest > -S32.limits[0] else S32


def _mean(result: Result, total: Type, terms: Index) -> Elementwise:
    epilogue, real = result.epilogue(total), result.real_type(total)

    def finish(value: Expr, *loaded: Expr) -> Expr:
        return epilogue(convert(value, real) / convert(arith.as_index(terms), real), *loaded)

    return finish
