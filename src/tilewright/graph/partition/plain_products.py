"""A product's launch as a list of tensors, from which a larger launch can be made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.graph.partition.launches import Array, Launch
from tilewright.ir import arith
from tilewright.ir.types import BF16, F16
from tilewright.problems import convolution
from tilewright.problems.factors import Factor
from tilewright.problems.matmul import matmul
from tilewright.problems.result import Result
from tilewright.problems.stored import Stored, pointer_to


class PlainProduct(NamedTuple):
    """`tensors` are `a`, `b`, the epilogue's operands and the output, as its launch has them."""

    tensors: Sequence[Stored]
    result: Result

    def named(self, prefix: str) -> PlainProduct:
        names = (f"{prefix}_{x.name}" for x in self.tensors)
        pairs = zip(self.tensors, names, strict=True)
        own = [replace(x, name=n, pointer=pointer_to(n, x.pointer.multiple)) for x, n in pairs]
        return self._replace(tensors=own)

    @property
    def arguments(self) -> tuple[Factor, Factor, Result]:
        a, b, *operands, output = self.tensors
        return Factor(a), Factor(b), replace(self.result, output=output, operands=(*operands,))

    def arrays(self, launch: Launch) -> list[Array]:
        pairs = zip(launch.arrays, self.tensors, strict=True)
        return [array._replace(pointer=x.pointer) for array, x in pairs]


def _as_rows(x: Stored, like: Stored) -> Stored | None:
    """An image's positions as rows, and its channels as columns. It may broadcast to the other."""
    batch, channels, *spatial = x.axes
    rows = [axis.blocks[0] for axis in (batch, *spatial) if axis.size != 1]
    count, step = arith.product(size for size, _ in rows), rows[-1][1] if rows else 0
    for number, (_, stride) in enumerate(rows):
        if stride != arith.plain(step * arith.product(size for size, _ in rows[number + 1 :])):
            return None
    if count not in (1, arith.product([like.shape[0], *like.shape[2:]])):
        return None
    shape, strides = (count, channels.size), (step, channels.blocks[0][1])
    return Stored.strided(x.name, x.pointer, x.type, shape, strides)


def as_product(launch: Launch) -> PlainProduct | None:
    """If its factors are plain 16-bit tensors."""
    if launch.make not in (matmul, convolution.forward) or launch.is_constant:
        return None
    a, b, result, *_ = launch.arguments
    if not all(x == Factor(x.values) and x.values.type in (BF16, F16) for x in (a, b)):
        return None
    return PlainProduct((a.values, b.values, *result.operands, result.output), result)


def as_matmul(launch: Launch) -> PlainProduct | None:
    if not (product := as_product(launch)):
        return None
    x, w, *others = product.tensors
    if launch.make is matmul:
        return product if x.rank == w.rank == 2 else None
    matrices = [_as_rows(each, x) for each in (x, *others)]
    if not (launch.arguments[3].is_pointwise(w.shape[2:]) and all(matrices)):
        return None
    first, *rest = filter(None, matrices)
    return product._replace(tensors=[first, w.arranged([1, 0]), *rest])
