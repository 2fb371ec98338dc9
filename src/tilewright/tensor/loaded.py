"""Views that are indexed by the elements of other views: gathers and scatters.

    row = confined(index_in(ids), Tile(i=100), 5000)
    rows = embedding.compose(Tile(i=100, d=64), row=row)

A loaded index is an expression of dimensions like any other. So `compose` masks it, and the planner
still finds whole vectors along `d`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Expr, Index, variable
from tilewright.ir.rewrite import loaded_indices, substitute
from tilewright.tensor.tile import Coord, index_of
from tilewright.tensor.view import View


def clamped(x: Index, low: Index, high: Index) -> Expr:
    return values.minimum(values.maximum(x, low), high)


def index_in(view: View) -> Expr:
    """The element of a whole view of integers, over its dimensions or, if fused, their parts.

    Wherever that lies outside the tensor, as in a tile's overhang, it is the nearest one inside.
    """
    indexing = view.indexing
    if indexing.shape.elements == 0:
        return arith.as_index(0)
    inside = Coord((a, clamped(x, 0, indexing.shape[a] - 1)) for a, x in indexing.axes.items())
    return values.loaded_index(view.pointer, indexing.layout.offset_bytes(inside), view.type)


def bounded(x: Index, sizes: Mapping[str, Index]) -> Expr:
    """With variables that know their ranges in place of the dimensions, for its bounds."""
    highest = {dim: max(0, arith.as_index(n).high - 1) for dim, n in sizes.items()}
    return substitute(x, {index_of(d): variable(d, low=0, high=n) for d, n in highest.items()})


def confined(position: Expr, sizes: Mapping[str, Index], bound: Index, exists: Expr = TRUE) -> Expr:
    """A position that has loaded indices, kept so near its axis that no address or TMA coordinate
    wraps. It is the same where it `exists` and is from 0 up to `bound`, and else still outside.

    Only the loaded terms are clamped, so `16 * table[p] + s` still steps evenly along `s`.
    """
    terms, constant = arith.terms_of(position)
    loaded = {atom: terms.pop(atom) for atom in list(terms) if loaded_indices(atom)}
    rest, unit = arith.from_terms(terms, constant), math.gcd(*loaded.values()) or 1
    reach = bounded(rest, sizes)
    before, after = (-1 - reach.high) // unit, arith.ceil_div(bound - reach.low, unit)
    units = arith.from_terms({atom: factor // unit for atom, factor in loaded.items()})
    return unit * values.select(exists, clamped(units, before, after), before) + rest
