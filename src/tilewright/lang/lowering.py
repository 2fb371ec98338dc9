"""From a recorded loop over tiles, and one tiling of it, to a kernel, by the schedules' builder.

No layout is asked of the user. Every value lies as the tile does, less the dimensions that it
lacks. The exception is a value that will be multiplied: all the consumers share that out, and write
it to staging memory.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tilewright.builder import access, fragment
from tilewright.builder.fragment import Fragment
from tilewright.builder.kernel import Builder
from tilewright.builder.multiply import multiply, multiplying_kernel, operand_feed, warpgroup_region
from tilewright.builder.nest import nest
from tilewright.builder.output import OutputStaging, choose_piece, store_in_pieces
from tilewright.builder.pipeline import Feed, pipeline
from tilewright.builder.ring import settle
from tilewright.errors import KernelError
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr
from tilewright.ir.kernel import Kernel
from tilewright.ir.stmt import Fence, FenceKind
from tilewright.ir.types import S32
from tilewright.lang import record
from tilewright.lang.carrying import Carrying, terms_in
from tilewright.lang.elements import Elements, Setting
from tilewright.lang.gathers import COUNTING, counted
from tilewright.lang.held import Held, fragments_of, in_form, mapped, overwrite, settled
from tilewright.lang.products import Product
from tilewright.lang.record import Loop, Term, Window
from tilewright.lang.summing import Summing, running_sums
from tilewright.lang.tilings import Tiling, all_sizes, dealt, run_length
from tilewright.lang.uses import TILE, is_only_stored, uses_of
from tilewright.passes.assign_staging import assign_staging
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import StagedTile, contiguous_dim
from tilewright.problems.arithmetic.numbers import Number
from tilewright.problems.stored import pointer_to
from tilewright.schedules.gpu.pipelined.kernel import each_tile, share_registers
from tilewright.tensor.algebra import divisors
from tilewright.tensor.fragment import FragmentLayout
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View

_WIDEST_BAND = 16
_REDUCTIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "sum": operator.add,
    "max": values.maximum,
    "min": values.minimum,
}


class _Lowering:
    """Inside, a product's dimensions go by the builder's names: m, n and k."""

    def __init__(
        self,
        launch: Loop,
        product: Product | None,
        tiling: Tiling,
        setting: Setting,
        caps: Capabilities,
    ) -> None:
        self._launch, self._product, self._tiling = launch, product, tiling
        self._setting, self._caps = setting, caps
        self._names = {role: f"{role}_" for role in "mnk"} if product else {}
        self._names |= {dim: role for role, dim in product.roles.items()} if product else {}
        self._sizes, self._extents = map(self._renamed, (all_sizes(launch)[0], tiling.extents))
        self._origin = Coord()
        self._elements = Elements(launch, setting)
        self._carried = Carrying(launch, self._elements, tiling.extents, product).forms
        self._values: dict[tuple[int, str], Held] = {}
        self._sums: dict[int, Fragment] = {}
        self._staged: dict[Window, View] = {}
        self._deferred: dict[int, record.Load] = {}
        self._k: Builder

    def _renamed(self, tile: Tile) -> Tile:
        return Tile((self._names.get(dim, dim), n) for dim, n in tile.items())

    def _counts(self, loop: Loop) -> Tile:
        sizes = self._renamed(loop.sizes)
        return Tile((dim, arith.ceil_div(n, self._extents[dim])) for dim, n in sizes.items())

    def _start_of(self, place: Coord) -> Coord:
        return Coord((dim, position * self._extents[dim]) for dim, position in place.items())

    def kernel(self) -> Kernel:
        counts, tiling, name = self._counts(self._launch), self._tiling, self._setting.name
        if tiling.plan is None:
            groups = arith.ceil_div(counts.elements, tiling.consumers)
            k = self._k = Builder(name, self._caps, groups, tiling.consumers)
            k.note(tiling)
            number = k.group * k.consumers + k.consumer
            with k.guarded(number < counts.elements):
                last = counts.elements - 1
                self._origin = self._start_of(counts.unravel(values.minimum(number, last)))
                self._block(self._launch)
            return k.finish()
        groups = counts.elements
        if tiling.plan.instruction.asynchronous:  # the next tile loads while this one is stored
            groups = values.minimum(groups, self._caps.rates.processors)
        k = self._k = multiplying_kernel(name, self._caps, tiling.plan, groups)
        k.note(
            f"{counts.elements} tiles" + f", {tiling.stages} stages" * (self._caps.subgroups > 1)
        )
        k.note(
            *(f"{new} is {old}" for old, new in self._names.items() if old != new and len(new) == 1)
        )
        # Neighbouring groups take a band of rows, and so share their operands in the cache.
        rows = counts["m"]
        band = max(n for n in divisors(rows) if n <= _WIDEST_BAND) if isinstance(rows, int) else 1
        band = 1 if self._product and self._product.computed else band
        order = counts.without("mn") | {"band_": rows // band, "n": counts["n"], "m": band}
        with each_tile(k, counts.elements) as number:
            place = order.unravel(number)
            place += Coord(m=place["band_"] * band)
            self._origin = self._start_of(place.without(["band_"]))
            self._block(self._launch)
        share_registers(k, tiling.plan)
        return k.finish()

    def _block(self, loop: Loop) -> None:
        for position, statement in enumerate(loop.body):
            with statement.line.to_blame():
                self._statement(statement, loop.body[position + 1 :])

    def _statement(self, statement: record.Statement, after: Sequence[record.Statement]) -> None:
        launch = self._launch
        match statement:
            case Loop():
                self._loop(statement)
            case record.Load(number) if self._product and is_only_stored(statement, after, launch):
                # It is loaded piece by piece as the store goes, and never fills the registers.
                self._deferred[number] = statement
            case record.Load(number):
                for use in uses_of(number, launch, self._product):
                    self._values[number, use] = self._load(statement, use)
            case record.Start(number, term) | record.Update(number, term):
                assigned = partial(self._elements.assigned, number)
                self._values[number, TILE] = self._assigned(statement, term, assigned)
            case record.Read(number, accumulator):
                self._values[number, TILE] = self._values[accumulator, TILE]
            case record.Reduce(number):
                self._values[number, TILE] = self._reduce(statement)
            case record.Multiply():
                self._multiply(statement)
            case record.Store():
                self._store(statement)

    def _part(self, view: View, use: str) -> View:
        """What a subgroup's values cover, together with those of the others that share them."""
        tile, plan = view.sub(Region(self._extents, self._origin)), self._tiling.plan
        if plan is None or use != TILE:
            return tile
        warpgroup = warpgroup_region(self._k, plan)
        return tile.tile(warpgroup.tile, warpgroup.origin)

    def _row_dim(self, side: str) -> str:
        """Along which a computed operand is read, and then staged."""
        assert self._product
        assert self._tiling.plan
        instruction = self._tiling.plan.instruction
        sources = (window for window, own in self._product.fed.items() if own == side)
        along = {contiguous_dim(self._whole(window)) for window in sources}
        turns = instruction.transposes or not instruction.asynchronous
        return side if turns and side in along else "k"

    def _layout(self, dims: Sequence[str], use: str) -> FragmentLayout:
        """`dims` are by the user's names."""
        own, layout = [self._names.get(dim, dim) for dim in dims], self._tiling.layout
        if self._product and use != TILE:
            tile = self._extents.only([self._row_dim(use), use, "k"])
            run = run_length(self._caps, self._product.type)
            layout = dealt(tile, run, self._caps.lanes, self._tiling.consumers)
        elif self._product and "k" in own:
            raise KernelError(
                f"a value that varies along {self._product.roles['k']} can only be multiplied here"
            )
        return layout.projected(own)

    def _whole(self, window: Window) -> View:
        return window.view.rename(self._names)

    def _load(self, load: record.Load, use: str, piece: Region | None = None) -> Held:
        k, window = self._k, load.window
        layout, view = self._layout(list(window.sizes), use), self._part(self._whole(window), use)
        if piece:
            layout = self._tiling.layout.inner(piece.tile).projected(layout.tile)
            view = view.sub(piece)
        if window.array is COUNTING:
            return Held(partial(self._elements.loaded, load), (counted(k, view, layout),))
        product, plan = self._product, self._tiling.plan
        is_rounded = product and plan and plan.rounds_in_staging and product.reads_in_place(window)
        loaded = access.load(k, view if is_rounded else self._staged.get(window, view), layout)
        read = partial(self._elements.loaded, load)
        if not window.fill:
            return Held(read, (loaded,))
        padded = Held(read, (loaded, fragment.tests(k, view, loaded.layout)))
        return mapped(k, loaded.layout, lambda x: x, [padded])

    def _where_inside(self, view: View, inside: Fragment, outside: Expr) -> Fragment:
        def choose(x: Expr, exists: Expr) -> Expr:
            return values.select(exists, x, outside)

        tests = fragment.tests(self._k, view, inside.layout)
        return fragment.map_elements(self._k, choose, inside, tests)

    def _bounds(self, dims: Sequence[str], use: str) -> View:
        """A view that is never read, whose masks say which elements lie past these ends."""
        layout = Layout.dense(self._setting.real, self._sizes.only(dims))
        return self._part(View.of("bounds", pointer_to("bounds", 1), layout), use)

    def _term(
        self, statement: record.Statement, term: Term, get: Callable[[int], Held]
    ) -> tuple[Callable[..., Number], list[Held]]:
        """The term as a function of one element of each of its inputs, and those inputs."""
        varying = [number for number in term.inputs if number not in self._setting.scalars]

        def value(*inputs: Number) -> Number:
            known = dict(zip(varying, inputs, strict=True))
            return self._elements.term(statement, term, known.__getitem__)

        return value, list(map(get, varying))

    def _held(self, use: str, number: int) -> Held:
        if (number, use) not in self._values:
            raise KernelError("an operand of a multiply can be computed only from loads")
        return self._values[number, use]

    def _assigned(
        self, statement: record.Statement, term: Term, convert: Callable[[Number], Number]
    ) -> Held:
        """An accumulator's new value. It has registers only along the dimensions that it needs."""
        value, inputs = self._term(statement, term, partial(self._held, TILE))
        layout = self._layout(list(self._launch.sizes.only(term.dims)), TILE)
        return mapped(self._k, layout, lambda *x: convert(value(*x)), inputs)

    def _reduce(self, statement: record.Reduce) -> Held:
        k, elements = self._k, self._elements
        layout = self._layout(sorted(statement.term.dims), TILE)
        value, inputs = self._term(statement, statement.term, partial(self._held, TILE))
        form, terms = value(*(x.at(0) for x in inputs)), terms_in(statement, self._tiling.extents)

        def addends(*x: Number) -> list[Expr]:
            return [part for part, _ in elements.addends(statement, value(*x), terms)]

        dims = [self._names.get(dim, dim) for dim in statement.dims]
        bounds, combine = self._bounds(dims, TILE), _REDUCTIONS[statement.op]
        sources = fragments_of(k, layout, addends, inputs)
        parts = (
            fragment.reduce(k, self._where_inside(bounds, source, neutral), dims, combine)
            for source, (_, neutral) in zip(
                sources, elements.addends(statement, form, terms), strict=True
            )
        )
        return Held(partial(elements.reduced, statement, form, terms), tuple(parts))

    def _store(self, store: record.Store) -> None:
        k, counts, window = self._k, self._counts(self._launch), store.window
        for dim in self._launch.sizes.without(window.sizes):
            if counts[self._names.get(dim, dim)] != 1:
                raise KernelError(f"every tile along {dim} would store the same part of {window}")
        layout = self._layout(list(window.sizes), TILE)
        view = self._part(self._whole(window), TILE)
        by_pieces = self._product is not None and "m" in view.sizes and "n" in view.sizes

        def operand(piece: Region | None, number: int) -> Held:
            if number in self._deferred:
                with self._deferred[number].line.to_blame():
                    return self._load(self._deferred[number], TILE, piece)
            whole = self._held(TILE, number).laid_out(k, layout)
            return whole.part(piece) if piece else whole

        def produce(piece: Region | None) -> Fragment:
            own = layout.inner(piece.tile) if piece else layout
            value, inputs = self._term(store, store.term, partial(operand, piece))
            if len(store.term.formula) == 1 and inputs and self._is_plain(store, inputs[0]):
                return fragment.reorder(k, inputs[0].fragments[0], own)
            return fragments_of(
                k, own, lambda *x: [self._elements.stored(store, value(*x))], inputs
            )[0]

        if by_pieces:
            staging = OutputStaging(choose_piece(layout, view.type), self._tiling.output_buffers)
            store_in_pieces(k, view, layout, produce, staging)
        else:
            access.store(k, view, produce(None))

    def _is_plain(self, store: record.Store, held: Held) -> bool:
        """Whether its registers can be stored as they are."""
        if len(held.fragments) != 1:
            return False
        stored, slot = self._elements.stored(store, held.at(0)), held.fragments[0].slots[0]
        return stored is slot or (slot.type.is_integer and stored is values.cast(slot, S32))

    def _loop(self, loop: Loop) -> None:
        k, outside = self._k, self._origin
        layout = self._layout(list(self._launch.sizes), TILE)
        carried = {
            (number, TILE): in_form(k, layout, form, self._values[number, TILE])
            for number, form in self._carried[loop].items()
        }
        self._values |= carried
        end_turn = running_sums(k, carried.values(), loop)
        with self._turns(loop, layout) as step:
            self._origin = outside | self._start_of(step)
            self._block(loop)
            for key, held in carried.items():
                overwrite(k, held, self._values[key])
            end_turn()
        self._values |= {key: settled(held) for key, held in carried.items()}
        self._origin, self._staged = outside, {}

    @contextmanager
    def _turns(self, loop: Loop, layout: FragmentLayout) -> Iterator[Coord]:
        k, counts, product, plan = self._k, self._counts(loop), self._product, self._tiling.plan
        if product is None or loop is not product.loop:
            with nest(k, counts) as step:
                yield step
            return
        assert plan
        counts = counts.without("k") | counts.only("k")
        feeds = partial(self._feeds, product, self._origin)
        starts = {number: self._values[number, TILE] for number in product.accumulators}
        with Summing(k, product, self._elements, layout, starts, counts.elements, plan) as summing:
            self._sums = summing.sums
            with pipeline(k, counts, feeds, self._tiling.stages) as (step, parts):
                self._staged = dict(zip(product.fed, parts, strict=True))
                yield step
                summing.end_turn()
        self._values |= {(number, TILE): held for number, held in summing.results.items()}

    def _feeds(self, product: Product, outside: Coord, step: Coord) -> list[Feed]:
        plan, region = self._tiling.plan, Region(self._extents, outside | self._start_of(step))
        assert plan
        return [
            operand_feed(plan, self._whole(window).sub(region), side)
            if product.reads_in_place(window)
            else Feed(self._whole(window).sub(region), loose=frozenset(side))
            for window, side in product.fed.items()
        ]

    def _staged_operand(self, statement: record.Multiply, term: Term, side: str) -> View:
        k, plan, product = self._k, self._tiling.plan, self._product
        assert plan
        assert product
        row_dim = self._row_dim(side)
        tile = self._extents.only([side, "k"]).without([row_dim]) | self._extents.only([row_dim])
        dense = Layout.dense(plan.instruction.a_type, tile)
        staged = StagedTile(dense, tile, 0)
        if self._caps.matrix_moves:
            staged = operand_feed(plan, View.of("", pointer_to("", 1), dense), side).staging
        view = staged.at("operand", k.staging("operand", staged.size_bytes, staged.alignment))
        layout = self._layout([product.roles[side], product.roles["k"]], side)
        function, inputs = self._term(statement, term, partial(self._held, side))
        (value,) = fragments_of(k, layout, lambda *x: [self._elements.factor(function(*x))], inputs)
        # Past the end of the sum, the other operand's zero would not cancel an infinity.
        value = self._where_inside(self._bounds("k", side), value, values.constant(0, value.type))
        value = fragment.convert(k, value, product.type)
        if plan.rounds_in_staging:
            value = fragment.rounded_to_tf32(k, value)
        if self._caps.subgroups > 1:
            k.barrier()
        access.store(k, view, value)
        if plan.instruction.asynchronous:
            k.emit(Fence(FenceKind.PROXY))
        if self._caps.subgroups > 1:
            k.barrier()
        return view

    def _multiply(self, statement: record.Multiply) -> None:
        assert self._product
        assert self._tiling.plan
        factors = self._product.factors[statement]
        a, b = (
            self._staged_operand(statement, x, side) if isinstance(x, Term) else self._staged[x]
            for side, x in factors.items()
        )
        multiply(self._k, self._tiling.plan, self._sums[statement.accumulator], a, b)
        if self._product.computed:  # the next turn overwrites the operand
            settle(self._k)


def lower_launch(
    launch: Loop, product: Product | None, tiling: Tiling, setting: Setting, caps: Capabilities
) -> Kernel:
    with launch.line.to_blame():
        kernel = _Lowering(launch, product, tiling, setting, caps).kernel()
    with (product.loop if product else launch).line.to_blame():
        assign_staging(kernel, caps)  # only so that too much is reported at a line
    return kernel
