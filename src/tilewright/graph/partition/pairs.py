"""Two narrow matmuls as one launch, so that the second need not read what the first has made.

A convolution of one tap counts as a matmul, if its positions lie one after another.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.graph.partition.launches import Array, Launch, Role
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.types import BF16, F16
from tilewright.problems import convolution
from tilewright.problems.chained import chained_matmuls
from tilewright.problems.factors import Factor
from tilewright.problems.matmul import matmul
from tilewright.problems.result import Result
from tilewright.problems.stored import Stored, pointer_to

_WIDEST = 256  # of the first's input and the second's result, which a tile holds whole
_FEWEST_ROWS = 8192  # each tile reads all the weights, and the tiles must fill a GPU


class _Matmul(NamedTuple):
    """`tensors` are `a`, `b`, the epilogue's operands and the output, as its launch has them."""

    tensors: Sequence[Stored]
    result: Result

    def named(self, prefix: str) -> _Matmul:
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


def _as_matmul(launch: Launch) -> _Matmul | None:
    if launch.make not in (matmul, convolution.forward) or launch.is_constant:
        return None
    a, b, result, *options = launch.arguments
    if not all(x == Factor(x.values) and x.values.type in (BF16, F16) for x in (a, b)):
        return None
    x, w, *others = tensors = a.values, b.values, *result.operands, result.output
    if launch.make is matmul:
        return _Matmul(tensors, result) if x.rank == w.rank == 2 else None
    matrices = [_as_rows(each, x) for each in (x, *others)]
    if not (options[0].is_pointwise(w.shape[2:]) and all(matrices)):
        return None
    first, *rest = filter(None, matrices)
    return _Matmul([first, w.arranged([1, 0]), *rest], result)


def _joined(first: Launch, second: Launch, is_needed: bool) -> Launch | None:
    """The first's result is stored too if it `is_needed`."""
    if not ((before := _as_matmul(first)) and (after := _as_matmul(second))):
        return None
    made, read = before.tensors[-1], after.tensors[0]
    widths = before.tensors[0].shape[1], after.tensors[-1].shape[1]
    if not (
        (made.type, made.axes, first.arrays[-1][1:]) == (read.type, read.axes, second.arrays[0][1:])
        and all(x.buffer not in first.written for x in second.arrays[1:])
        and typical(made.shape[0]) >= _FEWEST_ROWS
        and all(isinstance(n, int) and n <= _WIDEST for n in widths)
        and isinstance(made.shape[1], int)
    ):
        return None
    before = before.named("first")
    arrays = *before.arrays(first)[: None if is_needed else -1], *after.arrays(second)[1:]
    arguments = *before.arguments, *after.arguments[1:], is_needed
    written = second.written + first.written * is_needed
    return Launch(chained_matmuls, arguments, arrays, written, first.nodes + second.nodes)


def paired(launches: Sequence[Launch]) -> list[Launch]:
    """A pair stands where its second did."""
    uses = Counter(x.buffer for launch in launches for x in launch.arrays)
    kept: list[Launch] = []
    for launch in launches:
        hidden = launch.arrays[0].buffer
        places = (n for n in reversed(range(len(kept))) if hidden in kept[n].written)
        if _as_matmul(launch) and (place := next(places, None)) is not None:
            first, *between = kept[place:]
            changed = {buffer for x in between for buffer in x.written}
            can_wait = changed.isdisjoint(x.buffer for x in first.arrays) and not any(
                x.buffer is hidden for each in between for x in each.arrays
            )
            is_needed = hidden.role is not Role.TEMPORARY or uses[hidden] > 2
            if can_wait and (pair := _joined(first, launch, is_needed)):
                kept[place:] = [*between, pair]
                continue
        kept.append(launch)
    return kept
