"""Zero points taken out of a sum of 8-bit integers, so that the integer instructions can do it.

    sum (a - za) * (b - zb)  =  sum a * b  -  za * sum (b - zb)  -  zb * sum a

Each sum is over the terms at which `a` is not padding. That of `b` is first taken along the
dimensions that no mask has, which a layer does only once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Var
from tilewright.ir.types import S32
from tilewright.problems.access import Access
from tilewright.problems.arithmetic.numbers import convert
from tilewright.problems.factors import Factor, Parameter
from tilewright.problems.operations import Contraction, Elementwise, Reduction, unchanged
from tilewright.problems.steps import Steps
from tilewright.problems.stored import Stored
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles.combine import Combine

_FEWEST = 16  # rows, columns or terms, below which the further sums cost more than they save


class _ZeroPoint:
    """`views` has the one through which an epilogue reads it, unless it is a number."""

    def __init__(self, given: Parameter, access: Access) -> None:
        self._given = given
        self.views = (access.broadcast_view(given),) if isinstance(given, Stored) else ()

    def value(self, loaded: Sequence[Expr]) -> Expr:
        return convert(self._given if isinstance(self._given, Var) else loaded[0], S32)


def can_take_out(factors: Sequence[tuple[Factor, Access]], m: Tile, n: Tile, k: Tile) -> bool:
    def is_plain(x: Factor, access: Access) -> bool:
        views = _ZeroPoint(x.zero_point, access).views
        is_even = all(view.type.bits == 8 and not view.sizes.only(k) for view in views)
        has_masks = any(view.indexing.masks for view in views)
        return x.is_integral and not (x.scale is not None or x.nibble) and is_even and not has_masks

    (a, of_a), (b, of_b) = factors
    is_wanted = a.zero_point is not None or b.zero_point is not None
    is_large = min(typical(n.elements), typical(k.elements)) >= _FEWEST
    if b.zero_point is None and not of_a.view(a.values).indexing.masks:
        is_large |= typical(m.elements) >= _FEWEST  # they all share the one sum of `b`
    is_whole = not of_b.view(b.values).indexing.masks
    return is_wanted and is_large and is_whole and all(is_plain(*pair) for pair in factors)


def _sum(
    steps: Steps,
    source: View,
    terms: Tile,
    operands: tuple[View, ...] = (),
    epilogue: Elementwise = unchanged,
) -> View:
    sizes = source.sizes.without(terms)
    for view in operands:
        sizes = view.sizes.without(sizes) | sizes
    total = steps.scratch("correction", Layout.dense(S32, sizes))
    summed = terms or Tile(term=1)
    source = source.compose(sizes | summed)
    steps.add(Reduction(sizes, summed, source, total, Combine.SUM, S32, operands, epilogue))
    return total


def _of_weights(steps: Steps, step: Contraction, za: _ZeroPoint, zb: _ZeroPoint | None) -> View:
    """`za * sum (b - zb)`, but with no `za` if `a` has no padding."""
    masks = step.a.indexing.masks_over_dims
    used = {leaf for mask in masks for leaf in mask.value.free}
    masked = step.a.sizes.only(dim for dim in step.a.sizes if index_of(dim) in used)
    inner = step.k.without(masked)
    count = values.cast(arith.as_index(inner.elements), S32)
    if zb:
        total = _sum(steps, step.b, inner, zb.views, lambda x, *z: x - zb.value(z) * count)
    else:
        total = _sum(steps, step.b, inner)
    if not masks:
        return total
    taps = total.compose(masked.without(total.sizes) | total.sizes)
    for mask in masks:
        taps = taps.where(mask.name, mask.value, mask.bound)
    return _sum(steps, taps, step.k.only(masked), za.views, lambda x, *z: x * za.value(z))


def corrected(
    steps: Steps, step: Contraction, factors: Sequence[tuple[Factor, Access]]
) -> Contraction:
    """From a step over the factors' bare values. It adds the sums that the epilogue then reads."""
    za, zb = (None if x.zero_point is None else _ZeroPoint(x.zero_point, by) for x, by in factors)
    # Each is a sum, and the zero point that it has yet to be multiplied by.
    terms: list[tuple[View, _ZeroPoint | None]] = []
    if za:
        terms.append((_of_weights(steps, step, za, zb), None if step.a.indexing.masks else za))
    if zb:
        terms.append((_sum(steps, step.a, step.k), zb))
    views = [view for total, z in terms for view in (total, *(z.views if z else ()))]
    epilogue: Callable[..., Expr] = step.epilogue

    def finish(value: Expr, *loaded: Expr) -> Expr:
        for _, z in terms:
            total, loaded = loaded[0], loaded[1:]
            if z:
                total, loaded = total * z.value(loaded), loaded[len(z.views) :]
            value = value - total
        return epilogue(value, *loaded)

    return replace(step, operands=(*views, *step.operands), epilogue=finish)
