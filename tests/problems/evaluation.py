"""Problems on small NumPy arrays, evaluated straight from their views with no compiler."""

import numpy as np

from tilewright.ir import arith
from tilewright.ir.expr import Binary, Const, Op, Product, Sum
from tilewright.ir.types import F32
from tilewright.problems.operations import Contraction
from tilewright.problems.stored import Stored, pointer_to
from tilewright.tensor.tile import index_of

_OPERATORS = {Op.DIV: np.floor_divide, Op.MOD: np.mod, Op.MIN: np.minimum, Op.MAX: np.maximum}


def stored(name, shape):
    """A C-contiguous float32 tensor, whose sizes may be symbols."""
    strides = [arith.product(shape[axis + 1 :]) for axis in range(len(shape))]
    return Stored.strided(name, pointer_to(name, 64), F32, shape, strides)


def value_of(index, known):
    match index:
        case int() | Const():
            return int(index)
        case Sum(terms, constant):
            return sum((weight * value_of(atom, known) for atom, weight in terms), constant)
        case Product((first, *others)):
            return value_of(first, known) * value_of(arith.monomial(others), known)
        case Binary(op, left, right):
            return _OPERATORS[op](value_of(left, known), value_of(right, known))
    return known[index]


def elements(view, loops, symbols):
    """The offset of the view's element at each point of the loops, and whether it exists."""
    shape = [value_of(size, symbols) for size in loops.values()]
    known = symbols | dict(zip(map(index_of, loops), np.indices(shape), strict=True))
    exists = np.ones(shape, bool)
    for mask in view.indexing.masks:
        position = value_of(mask.value, known)
        exists &= (position >= 0) & (position < value_of(mask.bound, known))
    return np.broadcast_to(value_of(view.indexing.offset, known), shape), exists


def evaluate(problem, shape, symbols=None, **arrays):
    """The sums of a problem that writes `out`, and how often each element is written."""
    symbols = symbols or {}
    memory = {pointer_to(name, 64): array.ravel() for name, array in arrays.items()}
    sums, writes = np.full(shape, np.nan).ravel(), np.zeros(shape, int).ravel()
    for step in problem.steps:
        if isinstance(step, Contraction):
            outer, output, product = step.batch | step.m | step.n, step.c, 1
            for view in (step.a, step.b):
                offsets, exists = elements(view, outer | step.k, symbols)
                product = product * exists * memory[view.pointer][np.where(exists, offsets, 0)]
            values = product.sum(tuple(range(len(outer), product.ndim)))
        else:
            outer, output, values = step.sizes, step.output, 0
        offsets, exists = elements(output, outer, symbols)
        sums[offsets[exists]] = np.broadcast_to(values, exists.shape)[exists]
        np.add.at(writes, offsets[exists], 1)
    return sums.reshape(shape), writes.reshape(shape)
