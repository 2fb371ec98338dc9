"""The tile program of a `Rows` step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import UNBOUNDED, Expr, Var
from tilewright.ir.rewrite import loaded_indices, rebuild, substitute
from tilewright.ir.rounding import block_terms
from tilewright.ir.types import Kind
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import contiguous_dim
from tilewright.problems.operations import Map, unchanged
from tilewright.problems.rows import Elements, Rows, Sweep
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.generic.plain.kernel import add_map
from tilewright.schedules.generic.rows.candidates import INNER, Tiling, inner_dim, tiling_of
from tilewright.tensor.fragment import SLOT
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine
from tilewright.tiles.nest import Nest, origin_of
from tilewright.tiles.passes.coarsen import coarsened
from tilewright.tiles.products import Distribution
from tilewright.tiles.writer import Writer

NAME = "rows"
_SUBGROUPS = 4
_BLOCK, _FEWEST_BLOCKS = "block", 4


class _Writing:
    def __init__(self, step: Rows, tiling: Tiling, caps: Capabilities) -> None:
        self._lanes, self._votes = caps.lanes, bool(caps.async_copy_bytes)
        self._step, self._tiling, self._t = step, tiling, Writer()
        self._loads = dict(step.loads)
        self._made: dict[Expr, Expr] = {}  # what is in registers for all of a row's sweeps
        inner = {index_of(dim) for dim in step.sizes.without(step.outer)}
        self._varying = inner | {
            value
            for value, x in step.loads
            if not all(dim in step.outer for dim in x.view(step.sizes).sizes)
        }

    def _view(self, x: Elements, sweep: Sweep) -> View:
        view, dim = x.view(self._step.sizes), inner_dim(sweep)
        return view.rename({dim: INNER}) if dim else view

    def _hoist(self, term: Expr) -> None:
        """Computes the largest parts that are the same all along a row."""
        if term in self._made or not term.free:
            return
        if not self._varying.isdisjoint(term.free) or term.type.kind is not Kind.FLOAT:
            for x in term.operands:
                self._hoist(x)
        elif any(leaf in self._loads or leaf in self._made for leaf in term.free):
            self._made[term] = self._t.map(self._term(term, Sweep(()), self._made))

    def _term(self, x: Expr, sweep: Sweep, made: dict[Expr, Expr]) -> Expr:
        if x not in made:
            dim = inner_dim(sweep)
            if isinstance(x, Var) and x in self._loads:
                made[x] = self._t.load(self._view(self._loads[x], sweep))
            elif dim and x is index_of(dim):
                return index_of(INNER)
            else:
                made[x] = rebuild(x, [self._term(each, sweep, made) for each in x.operands])
        return made[x]

    @contextmanager
    def _looping(self, sweep: Sweep) -> Iterator[dict[Expr, Expr]]:
        if not sweep.dims or self._tiling.holds_rows:
            yield self._made
            return
        *others, last = sweep.dims
        sizes = self._step.sizes.only(others) | {INNER: self._step.sizes[last]}
        if (is_busy := self._busy_block(sweep)) is None:
            with self._t.loop(Nest.over(sizes, self._tiling.extents)):
                yield dict(self._made)
            return
        t, length, first = self._t, sizes[INNER], origin_of(_BLOCK) * self._lanes
        blocks = sizes.without([INNER]) | {_BLOCK: arith.ceil_div(length, self._lanes)}
        turns = Nest.over(sizes.only([INNER]))
        turns = turns.narrowed(INNER, first, values.minimum(length - first, self._lanes))
        with t.loop(Nest.over(blocks)), t.when(t.any(is_busy)), t.loop(turns):
            yield dict(self._made)

    def _busy_block(self, sweep: Sweep) -> Expr | None:
        """A scatter's row skips most turns, so its lanes first try one index each, of a block."""
        step, (place, _), turn = self._step, self._step.stores[0], sweep.dims[-1]
        along, extent = next(iter(self._tiling.extents.items()))
        inside = values.all_of(arith.within(*bound) for bound in place.bounds)
        turns = typical(step.sizes.only(sweep.dims).elements)
        is_long = step.is_ordered and turns > _FEWEST_BLOCKS * self._lanes
        is_long &= typical(step.sizes[turn]) >= _FEWEST_BLOCKS
        if not (self._votes and is_long and loaded_indices(inside)):
            return None
        if index_of(along) in inside.free or extent % self._lanes != 0:
            return None
        run = (
            self._tiling.layout.digits[0].size if self._tiling.layout.digits[0].level is SLOT else 1
        )
        own = origin_of(_BLOCK) * self._lanes + index_of(along) // run % self._lanes
        return substitute(inside, {index_of(turn): values.minimum(own, step.sizes[turn] - 1)})

    def _sweep(self, sweep: Sweep) -> None:
        t, extent, dim = self._t, self._tiling.extents.extent(INNER), inner_dim(sweep)
        for term in sweep.terms if dim else ():
            self._hoist(term)
        totals = {}
        for value, _, combine in () if self._tiling.holds_rows else sweep.sums:
            block = block_terms(value.type, value.type) if combine is Combine.SUM else UNBOUNDED
            dims = (*self._step.outer, INNER)
            totals[value] = t.accumulator(dims, combine.neutral(value.type), block)
        parts: dict[Var, Expr] = dict(totals)
        with self._looping(sweep) as made:
            for value, term, combine in sweep.sums:
                own, size = self._term(term, sweep, made), self._step.sizes[dim or ""]
                is_constant = self._varying.isdisjoint(term.free)
                if size % extent != 0 or is_constant:
                    own = values.select(index_of(INNER) < size, own, combine.neutral(value.type))
                if value in totals:
                    t.update(totals[value], combine(totals[value], own))
                else:
                    parts[value] = own
            for place, term in sweep.stores:
                t.store(self._view(place, sweep), self._term(term, sweep, made))
        for value, _, combine in sweep.sums:
            is_spread = extent > 1
            self._made[value] = (
                t.reduce(parts[value], [INNER], combine) if is_spread else parts[value]
            )

    def program(self, subgroups: int) -> ir.TileProgram:
        step, tiling = self._step, self._tiling
        for sweep in step.sweeps if tiling.loads_first else ():
            read = {leaf for term in sweep.terms for leaf in term.free}
            for value in filter(read.__contains__, self._loads):
                self._term(value, sweep, self._made)
        for sweep in step.sweeps:
            self._sweep(sweep)
        sizes = step.outer
        if tiling.holds_rows:
            sizes |= {INNER: next(step.sizes[x.dims[-1]] for x in step.sweeps if x.dims)}
        return self._t.program(
            NAME,
            Nest.over(sizes, tiling.extents),
            subgroups=tiling.sharers if tiling.sharers > 1 else subgroups,
            owner=ir.Owner.GROUP if tiling.sharers > 1 else ir.Owner.SUBGROUP,
            home=Distribution(tiling.layout),
            notes=(str(tiling.extents),),
        )


def _as_transposing_map(step: Rows) -> Map | None:
    """The plain schedule can turn a tile in registers or in staging memory."""
    if len(step.stores) > 1 or step.outer != step.sizes or not step.loads or step.is_ordered:
        return None
    ((target, term),) = step.stores
    loads = sorted(step.loads, key=lambda x: -typical(x[1].view(step.sizes).sizes.elements))
    output, *inputs = (x.view(step.sizes) for x in (target, *(x for _, x in loads)))
    has_positions = any(index_of(dim) in term.free for dim in step.sizes)
    is_turned = contiguous_dim(inputs[0]) not in (None, contiguous_dim(output))
    if has_positions or not is_turned or any(loaded_indices(x.offset) for _, x in loads):
        return None

    def function(*elements: Expr) -> Expr:
        return substitute(term, dict(zip((value for value, _ in loads), elements, strict=True)))

    return Map(Tile(step.sizes), tuple(inputs), output, function)


def _turned_later(assembly: Assembly, step: Rows) -> tuple[Rows, Map] | None:
    """A CPU's gathers and scatters are slow. So a norm whose result lies across its input stores
    that as it reads, and a map then turns it in registers."""
    caps, (*earlier, last) = assembly.caps, step.sweeps
    is_norm = earlier and last.dims and len(last.stores) == len(step.stores) == 1
    if not (caps.stages_in_cache and is_norm) or step.is_ordered:
        return None
    ((target, term),), (*sources, output) = step.stores, step.views
    read = contiguous_dim(max(sources, key=lambda x: typical(x.sizes.elements), default=output))
    read = read if read in step.outer or not read else last.dims[-1]
    long = [dim for dim, size in output.sizes.items() if typical(size) >= caps.lanes]
    is_across = read in long and contiguous_dim(output) in {*long} - {read}
    if not (read and is_across) or target.bounds or loaded_indices(target.offset):
        return None
    layout = Layout.dense(target.type, output.sizes.without([read]) | output.sizes.only([read]))
    offset = layout.offset(Coord((dim, index_of(dim)) for dim in output.sizes))
    own = Elements(assembly.workspace("unturned", layout), target.type, arith.as_index(offset))
    rows = replace(step, sweeps=(*earlier, last._replace(stores=((own, term),))))
    return rows, Map(Tile(output.sizes), (own.view(step.sizes),), output, unchanged)


def add_rows(assembly: Assembly, step: Rows) -> None:
    if plain := _as_transposing_map(step):
        add_map(assembly, plain)
    elif both := _turned_later(assembly, step):
        add_rows(assembly, both[0])
        add_map(assembly, both[1])
    else:
        writing = _Writing(step, tiling_of(step, assembly.caps), assembly.caps)
        program = writing.program(min(assembly.caps.subgroups, _SUBGROUPS))
        assembly.add(coarsened(program, assembly.caps))
