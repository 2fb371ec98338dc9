"""Two products as one launch, so that the second need not read what the first has made.

They are a narrow pointwise convolution and a depthwise one, a product and the gate or shortcut that
its epilogue reads, or two narrow matmuls in a row. A pointwise convolution counts as a matmul, if
its positions lie one after another.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright.graph.partition.launches import Launch, Role
from tilewright.graph.partition.plain_products import PlainProduct, as_matmul, as_product
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.problems import convolution
from tilewright.problems.chained import chained_convolutions, chained_matmuls, joint_products
from tilewright.problems.matmul import matmul
from tilewright.problems.operations import Problem

_WIDEST = 256  # of the first's input and the second's result, which a tile holds whole
_FEWEST_ROWS = 8192  # each tile reads all the weights, and the tiles must fill a GPU
_MOST_EXPANDED, _MOST_TAPS = 192, 25  # a lane holds its channels' weights of both products

Join: TypeAlias = Callable[[Launch, Launch, bool], Launch | None]


def _joined(
    make: Callable[..., Problem],
    launches: tuple[Launch, Launch],
    products: tuple[PlainProduct, PlainProduct],
    is_needed: bool,
    *options: object,
) -> Launch | None:
    """If the second reads the first's result as it was made, and only as its first factor."""
    (first, second), before, after = launches, products[0], products[1].named("next")
    made, read = before.tensors[-1], after.tensors[0]
    output = next(x for x in first.arrays if x.pointer is made.pointer)
    if not (
        made.lies_as(read)
        and output[1:] == second.arrays[0][1:]
        and all(x.buffer not in first.written for x in second.arrays[1:])
        and isinstance(made.shape[1], int)
    ):
        return None
    arrays = *(x for x in first.arrays if is_needed or x is not output), *after.arrays(second)[1:]
    arguments = *before.arguments, *after.arguments[1:], *options
    written = second.written + first.written * is_needed
    return Launch(make, arguments, arrays, written, first.nodes + second.nodes)


def _matmuls(first: Launch, second: Launch, is_needed: bool) -> Launch | None:
    """The first's result is stored too if it `is_needed`."""
    launches, place = [first, second], 0
    if first.make is joint_products:
        make, *halves, place = first.arguments
        launches[:1] = (replace(first, make=make, arguments=x) for x in halves)
    if len(products := [*filter(None, map(as_matmul, launches))]) < len(launches):
        return None
    *sides, before, after = products
    widths = *(x.tensors[0].shape[1] for x in (*sides, before)), after.tensors[-1].shape[1]
    is_narrow = all(isinstance(n, int) and n <= _WIDEST for n in widths)
    if not is_narrow or typical(after.tensors[0].shape[0]) < _FEWEST_ROWS:
        return None
    options = is_needed, *((x.arguments, place) for x in sides)
    return _joined(chained_matmuls, (first, second), (before, after), is_needed, *options)


def _convolutions(first: Launch, second: Launch, is_needed: bool) -> Launch | None:
    if is_needed or not (first.make is second.make is convolution.forward):
        return None
    if not ((before := as_product(first)) and (after := as_product(second))):
        return None
    w, filters, geometry = before.tensors[1], after.tensors[1], second.arguments[3]
    if not (
        first.arguments[3].is_pointwise(w.shape[2:])
        and all(isinstance(n, int) for n in (*w.shape, *filters.shape))
        and geometry.rank == 2
        and filters.shape[:2] == (geometry.groups, 1)
        and geometry.groups != 1
        and w.shape[1] <= _MOST_EXPANDED
        and arith.product(filters.shape[2:]) <= _MOST_TAPS
    ):
        return None
    return _joined(chained_convolutions, (first, second), (before, after), False, geometry)


def _joint(first: Launch, second: Launch, is_needed: bool) -> Launch | None:
    """Two matmuls, or two convolutions of one tap, if the first is an operand of the second."""
    if is_needed or first.make is not second.make:
        return None
    if not ((before := as_product(first)) and (after := as_product(second))):
        return None
    place = [x.buffer for x in second.arrays].index(first.written[0])
    filters, made = (before.tensors[1], after.tensors[1]), before.tensors[-1]
    if not (
        place > 1
        and first.arrays[-1][1:] == second.arrays[place][1:]
        and made.lies_as(after.tensors[place])
        and made.shape == after.tensors[-1].shape
        and all(arith.product(x.shape[2:]) == 1 for x in filters)
        and (first.make is not matmul or made.rank == 2)
    ):
        return None
    shares = first.arrays[0][1:] == second.arrays[0][1:] and first.make is matmul
    shares &= before.tensors[0] == after.tensors[0]
    before = before.named("first")
    arrays = *second.arrays[:place], *second.arrays[place + 1 :], *before.arrays(first)[shares:-1]
    own = (after if shares else before).arguments[0], *before.arguments[1:], *first.arguments[3:]
    arguments = first.make, own, second.arguments, place - 2
    return Launch(joint_products, arguments, arrays, second.written, first.nodes + second.nodes)


def _paired_by(join: Join, launches: Sequence[Launch], reads: slice) -> list[Launch]:
    """The first makes one of those arrays that the second `reads`. A pair stands where that did."""
    uses = Counter(x.buffer for launch in launches for x in launch.arrays)
    kept: list[Launch] = []
    for launch in launches:
        for hidden in (x.buffer for x in launch.arrays[reads] if as_product(launch)):
            places = (n for n in reversed(range(len(kept))) if hidden in kept[n].written)
            if hidden.role.is_fixed or (place := next(places, None)) is None:
                continue
            first, *between = kept[place:]
            is_needed = hidden.role is not Role.TEMPORARY or uses[hidden] > 2
            if (pair := join(first, launch, is_needed)) and all(map(first.commutes_with, between)):
                kept[place:] = [*between, pair]
                break
        else:
            kept.append(launch)
    return kept


def paired(launches: Sequence[Launch]) -> list[Launch]:
    """Those that save the widest tensors come first."""
    factor, operands = slice(1), slice(2, -1)
    launches = _paired_by(_joint, _paired_by(_convolutions, launches, factor), operands)
    return _paired_by(_matmuls, launches, factor)
