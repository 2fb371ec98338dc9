"""Recognising a tile program that is one plain contraction, which any of our kernels can then take.

That gives it all that `tw.matmul` and `tw.conv` have: packing, split-K, AMX, halos and Winograd.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir import arith
from tilewright.ir.expr import Expr, Var
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import F16, S8, S32
from tilewright.problems.operations import Contraction, unchanged
from tilewright.schedules.analysis.order import distance
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir


def _over_parts(view: View) -> View:
    indexing = view.indexing
    sizes = Tile(item for dim in view.sizes for item in indexing.parts_of(dim).items())
    return replace(view, indexing=replace(indexing, sizes=sizes, parts={}), extents=sizes)


def _axis_dims(view: View) -> list[list[str]] | None:
    """The dimensions that move each axis; None unless each moves one, forwards and evenly."""
    names = {index_of(dim): dim for dim in view.sizes}
    steps = [arith.terms_of(x)[0] for x in view.indexing.axes.values()]
    atoms = [atom for each in steps for atom, step in each.items() if step > 0]
    if (
        len(atoms) != sum(map(len, steps))
        or len(set(atoms)) != len(atoms)
        or not names.keys() >= {*atoms}
    ):
        return None
    return [[names[atom] for atom in each if isinstance(atom, Var)] for each in steps]


def _is_plain(view: View) -> bool:
    """Whether it is a tensor's own axes, in some order."""
    own = {index_of(dim) for dim in view.sizes}
    is_direct = all(x in own or not x.free for x in view.indexing.axes.values())
    return is_direct and _axis_dims(view) is not None and not view.indexing.masks


def _inlined(
    program: ir.TileProgram,
) -> tuple[ir.Start, ir.Multiply, list[ir.Load], ir.Store] | None:
    """For a body that is one sum, loads and maps, and one store, whose term is then of those."""
    loops, stores = ir.find(program.body, ir.Loop), ir.find(program.body, ir.Store)
    starts = ir.find(program.body, ir.Start)
    if (len(loops), len(stores), len(starts)) != (1, 1, 1) or len(loops[0].body) != 1:
        return None
    (multiply,), (start,), (store,) = loops[0].body, starts, stores
    if not isinstance(multiply, ir.Multiply) or ir.find(program.body, ir.Reduce) or loops[0].depth:
        return None
    term = store.term
    for x in reversed(program.body):
        if isinstance(x, ir.Map):
            term = substitute(term, {x.value: x.term})
        elif x is start and start.term != 0:
            term = substitute(term, {start.value: start.value + start.term})
    loads = [x for x in ir.find(program.body, ir.Load) if x.value in term.free]
    return start, multiply, loads, replace(store, term=term)


def as_contraction(program: ir.TileProgram) -> Contraction | None:
    """Only where the views are those of a matrix product or of a convolution."""
    if (found := _inlined(program)) is None:
        return None
    start, multiply, loads, store = found
    given = (multiply.a, multiply.b, store.target, *(load.source for load in loads))
    views = [_over_parts(view) for view in given if isinstance(view, View)]
    (loop,) = ir.find(program.body, ir.Loop)
    has_index = any(index_of(dim) in store.term.free for dim in program.tiles.sizes)
    if len(views) < len(given) or has_index or not all(map(_is_plain, views[2:])):
        return None
    a, b, c, *operands = views if _is_plain(views[1]) else [views[1], views[0], *views[2:]]
    moved, whole = _axis_dims(a), store.target
    assert isinstance(whole, View)
    if moved is None or not _is_plain(b) or a.fill or set(whole.sizes) != set(program.tiles.sizes):
        return None
    k = a.sizes.only(b.sizes).without(c.sizes)
    m, n = c.sizes.only(a.sizes).without(b.sizes), c.sizes.only(b.sizes).without(a.sizes)
    batch = c.sizes.only(a.sizes).only(b.sizes)
    windows = [dims for dims in moved if len(dims) > 1]
    is_whole = k.elements == loop.nest.sizes.elements and len(batch | m | n) == len(c.sizes)
    is_whole &= {*a.sizes, *b.sizes} == {*batch, *m, *n, *k} and {d for x in moved for d in x} == {
        *a.sizes
    }
    slides = all(len(dims) == 2 and m.only(dims) and k.only(dims) for dims in windows)
    sliding = {dim for dims in windows for dim in dims}
    is_fixed = isinstance((n | k).elements, int)
    if not (is_whole and slides and is_fixed and m and n and k.without(sliding)):
        return None
    names: dict[str, str] = {}

    def role(letter: str, dims: Tile, view: View, first: bool = False) -> Tile:
        """Outermost first, under names that no schedule has taken."""
        order = sorted(dims, key=lambda d: (first and d not in sliding, -distance(view, d)))
        names.update((dim, f"{letter}{number}_") for number, dim in enumerate(order))
        return Tile((names[dim], dims[dim]) for dim in order) or Tile({letter: 1})

    def epilogue(total: Expr, *elements: Expr) -> Expr:
        inputs = zip((start.value, *(x.value for x in loads)), (total, *elements), strict=True)
        return substitute(store.term, dict(inputs))

    groups = role("g", batch, c), role("m", m, c), role("n", n, c), role("k", k, a, first=True)
    a, b, c, *operands = (view.rename(names) for view in (a, b, c, *operands))
    narrow = (S8 if a.type is S8 else S32) if a.type.is_integer else F16
    return Contraction(
        *groups,
        *(a, b, c),
        product_type=narrow if a.type.bits == 8 else a.type,
        sum_type=start.value.type,
        operands=tuple(operands),
        epilogue=unchanged if store.term is start.value else epilogue,
        block_terms=start.block_terms,
        reduced_precision=multiply.reduced_precision,
        is_literal=True,
    )
