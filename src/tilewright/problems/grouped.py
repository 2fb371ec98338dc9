"""The grouped product of a mixture of experts."""

from __future__ import annotations

from tilewright.ir import values
from tilewright.ir.rounding import block_terms
from tilewright.problems.access import Access
from tilewright.problems.factors import sum_type
from tilewright.problems.operations import Grouped, Problem
from tilewright.problems.result import Result
from tilewright.problems.steps import Steps, fill
from tilewright.problems.stored import Stored


def grouped_matmul(
    a: Stored, b: Stored, ends: Stored, result: Result, reduced_precision: bool = False
) -> Problem:
    steps, output, total = Steps(), result.output, sum_type(a.type)
    if output.is_empty:
        return steps.problem(result.numbers)
    with steps.unblocked(result) as plain:
        if b.is_empty:
            everywhere = Access.elementwise(output.name, plain.output)
            steps.add(fill(plain, values.constant(0, total), everywhere))
        else:
            finishing = plain.output, plain.inputs, plain.epilogue(total)
            block = block_terms(total, result.narrow or output.type)
            steps.add(Grouped(a, b, ends, *finishing, block, reduced_precision))
    return steps.problem(result.numbers)
