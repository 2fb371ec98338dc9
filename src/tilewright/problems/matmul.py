"""Matrix products with NumPy's batches, as one contraction.

A batch axis along which only `a` changes is just more rows, and one along which only `b` changes
is more columns: a stack of activations times one weight matrix is a single tall product.
"""

from __future__ import annotations

from tilewright.problems.access import Access
from tilewright.problems.contraction import Nest, contract
from tilewright.problems.dimensions import Role
from tilewright.problems.factors import Factor
from tilewright.problems.operations import Problem
from tilewright.problems.result import Result
from tilewright.tensor.tile import Tile


def matmul(a: Factor, b: Factor, result: Result, reduced_precision: bool = False) -> Problem:
    """Either input may be a vector, whose axis the result then lacks."""
    a, b, result = _as_stacks(a, b, result)
    *stack, rows, columns = result.output.shape
    names = ["b"] if len(stack) == 1 else [f"b{axis}" for axis in range(len(stack))]
    sizes = Tile(zip(names, stack, strict=True))
    in_a, in_b = (
        {dim for axis, dim in enumerate(names) if any(t.axes[axis].varies for t in factor.tensors)}
        for factor in (a, b)
    )
    m = sizes.only(dim for dim in names if dim in in_a - in_b) | {"m": rows}
    n = sizes.only(dim for dim in names if dim in in_b - in_a) | {"n": columns}
    k = Tile(k=a.values.shape[-1])
    batch = sizes.without([*m, *n]) or Tile(batch=1)
    shared = batch.without(dim for dim in batch if batch[dim] != 1 and dim not in in_a)
    left = Access(Role.A, (*names, "m", "k"), shared | m | k)
    right = Access(Role.B, (*names, "k", "n"), shared | n | k)
    product = Access(Role.C, (*names, "m", "n"), batch | m | n)
    nest = Nest(batch, m, n, k, left, right, product)
    return contract([nest], a, b, result, reduced_precision, is_matmul=True)


def _as_stacks(a: Factor, b: Factor, result: Result) -> tuple[Factor, Factor, Result]:
    """All three with the same number of batch axes, and then two more."""
    order: list[int | None] = list(range(result.output.rank))
    if b.values.rank == 1:
        b = b.arranged([0, None])
        order.append(None)
    if a.values.rank == 1:
        order.insert(len(order) - 1, None)
    a, b = (factor.mapped(lambda tensor: tensor.with_rank(len(order))) for factor in (a, b))
    return a, b, result.arranged(order)
