"""From loop nests and the arrays that they index to a problem.

Every convolution and matrix product says only how its loops index three tensors. Types,
quantisation, the epilogue, blocked results and empty arrays are dealt with once, here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import arith, values
from tilewright.ir.expr import Const, Expr, Var
from tilewright.ir.rounding import block_terms
from tilewright.ir.types import E4M3, E5M2, F32, F64, S8, S32, S64, Type
from tilewright.problems import zero_points
from tilewright.problems.access import Access
from tilewright.problems.arithmetic.numbers import convert
from tilewright.problems.dequantising import prologue, ready_to_multiply
from tilewright.problems.factors import Factor, product_type, sum_type
from tilewright.problems.integer_sums import add_in_parts
from tilewright.problems.operations import Contraction, Elementwise, Map, Problem, Whole
from tilewright.problems.result import Result
from tilewright.problems.steps import Steps, fill
from tilewright.problems.stored import Stored
from tilewright.tensor.tile import Tile


@dataclass(frozen=True)
class Nest:
    """The loops of one contraction, and how they index its tensors."""

    batch: Tile
    m: Tile
    n: Tile
    k: Tile
    a: Access
    b: Access
    c: Access


def contract(
    nests: Sequence[Nest],
    a: Factor,
    b: Factor,
    result: Result,
    reduced_precision: bool = False,
    fill_gaps: Callable[[Result, Const], Map] | None = None,
    whole: Nest | None = None,
    is_matmul: bool = False,
) -> Problem:
    """`fill_gaps` gives the step for the outputs that no nest writes, from the sum's zero.

    `whole` is another way to all of the result.
    """
    steps = Steps()
    scalars = (*(p for f in (a, b) for p in f.parameters if isinstance(p, Var)), *result.numbers)
    if result.output.is_empty:
        return steps.problem(scalars)
    if a.values.is_empty or b.values.is_empty:
        nests = ()
    is_exact = all(factor.is_integral and factor.scale is None for factor in (a, b))
    a, a_scale = _split_scale(a, [(nest.a, nest.k) for nest in nests])
    b, b_scale = _split_scale(b, [(nest.b, nest.k) for nest in nests])
    product = product_type(a, b, result.narrow or result.output.type, is_exact)
    total = sum_type(product)
    terms = max((arith.as_index(nest.k.elements).high for nest in nests), default=0)
    largest = a.largest * b.largest * terms if total is S32 else None
    may_wrap = largest is not None and largest > S32.limits[1]
    seen = S64 if may_wrap or (is_exact and total is F64) else total  # by the epilogue
    zero = values.constant(0, seen)
    if not nests:
        steps.add(fill(result, zero, Access.elementwise(result.output.name, result.output)))
        return steps.problem(scalars)
    given = (a, nests[0].a), (b, nests[0].b)
    is_plain = len(nests) == 1 and total is S32 and not (whole or may_wrap)
    if corrects := is_plain and zero_points.can_take_out(given, nests[0].m, nests[0].n, nests[0].k):
        a, b = replace(a, zero_point=None), replace(b, zero_point=None)
        product = product_type(a, b, result.output.type, is_exact)
    left, right = ready_to_multiply(a, product, steps), ready_to_multiply(b, product, steps)
    are_float8 = {a.values.type, b.values.type} <= {E4M3, E5M2}
    with steps.unblocked(result) as plain:
        if fill_gaps:
            steps.add(fill_gaps(plain, zero))
        late_scales = [scale for scale in (a_scale, b_scale) if scale is not None]
        epilogue = _scaled_epilogue(plain, seen, largest, late_scales)
        if total is F64 and seen is S64:
            epilogue = _of_integers(epilogue)

        def contraction(nest: Nest) -> Contraction:
            scales = ((nest.a, a_scale), (nest.b, b_scale))
            scale_views = (by.broadcast_view(s) for by, s in scales if isinstance(s, Stored))
            return Contraction(
                batch=nest.batch,
                m=nest.m,
                n=nest.n,
                k=nest.k,
                a=nest.a.view(left),
                b=nest.b.view(right),
                c=nest.c.view(plain.output),
                product_type=product,
                sum_type=total,
                operands=(*plain.input_views(nest.c), *scale_views),
                epilogue=epilogue,
                block_terms=block_terms(total, result.narrow or result.output.type, are_float8),
                reduced_precision=reduced_precision and product is F32,
                largest_b=b.largest_value if right is b.values and right.type is S8 else None,
            )

        first, *later = map(contraction, nests)
        if corrects:
            first = zero_points.corrected(steps, first, given)
        if len(nests) == 1 and not (whole or fill_gaps or product.is_integer):
            first = replace(
                first,
                prologues=(
                    None if left is a.values else prologue(a, product, nests[0].a),
                    None if right is b.values else prologue(b, product, nests[0].b),
                ),
            )
            if is_matmul and first.prologues[1] and b.is_narrow_matrix and total is F32:
                first = replace(first, narrow=b.arranged([-2, -1]))
        if whole and not may_wrap:
            first = replace(first, whole=Whole(contraction(whole), tuple(later), bool(fill_gaps)))
        for step in (first, *later):
            if may_wrap:
                add_in_parts(steps, step, S32.limits[1] // (a.largest * b.largest))
            else:
                steps.add(step)
    return steps.problem(scalars)


def _of_integers(epilogue: Elementwise) -> Elementwise:
    return lambda value, *loaded: epilogue(values.cast(value, S64), *loaded)


def _split_scale(
    factor: Factor, uses: Sequence[tuple[Access, Tile]]
) -> tuple[Factor, Stored | Var | None]:
    """The factor without its scale, and that scale, if it can wait until after the sum."""
    scale = factor.scale
    if isinstance(scale, Stored) and any(
        dim in k for access, k in uses for dim in access.broadcast_view(scale).sizes
    ):
        return factor, None
    return replace(factor, scale=None), scale


def _scaled_epilogue(
    result: Result, total: Type, largest: int | None, scales: Sequence[Stored | Var]
) -> Elementwise:
    """The result's epilogue, taking the scales that are tensors after its own inputs."""
    if not scales:
        return result.epilogue(total, largest)
    epilogue, real, count = result.epilogue(total), result.real_type(total), len(result.inputs)

    def finish(value: Expr, *loaded: Expr) -> Expr:
        pending = iter(loaded[count:])
        value = convert(value, real)
        for scale in scales:
            value = value * convert(next(pending) if isinstance(scale, Stored) else scale, real)
        return epilogue(value, *loaded[:count])

    return finish
