"""Lowering a store, with the loads that were fused into it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from tilewright.builder import access
from tilewright.builder.block_copy import copy_block
from tilewright.builder.fragment import Fragment, allocate, convert, pieces
from tilewright.builder.kernel import Builder
from tilewright.builder.output import OutputStaging, is_large, store_in_pieces
from tilewright.builder.ring import settle
from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Expr, Var
from tilewright.ir.rewrite import substitute
from tilewright.ir.stmt import Action
from tilewright.ir.types import F32
from tilewright.plan.copy import Feed, contiguous_dim, stage_tile
from tilewright.plan.rows import plan_rows
from tilewright.tensor.flat import block_of, moved
from tilewright.tensor.tile import Region, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.lines import blaming
from tilewright.tiles.lowering.multiplies import is_first_copy
from tilewright.tiles.lowering.registers import Registers, layout_at
from tilewright.tiles.place import Place
from tilewright.tiles.products import MatrixProduct


class _RingOperands:
    """A store's large operands follow the multiply's through its ring, if that can take them.

    The producers run ahead, so these are there before the last multiply ends. A step of the ring
    holds as many pieces as fit, each for all the warpgroups.
    """

    def __init__(
        self, k: Builder, product: MatrixProduct, tiles: Mapping[Var, View], regions: list[Region]
    ) -> None:
        self._k, self._tiles = k, tiles
        self._warpgroup = k.consumer // product.plan.instruction.subgroups
        count = int(product.plan.warpgroups.elements)
        self._starts = [product.start_of(arith.as_index(number)) for number in range(count)]
        self._staged: list[View] = []
        usable = tiles if k.rings and not k.releases else ()
        self._taken = [x for x in usable if self._fits([(regions[0], x)])]
        self._coming = [(region, value) for region in regions for value in self._taken]
        self.count = len(self._taken)

    def _fits(self, pieces: Sequence[tuple[Region, Var]]) -> bool:
        return self._k.rings[-1].can_also_take(self._feeds(pieces))

    def _feeds(self, pieces: Sequence[tuple[Region, Var]]) -> list[Feed]:
        feeds = []
        for region, value in pieces:
            for start in self._starts:
                tile = self._tiles[value].sub(Region(region.tile, start + region.origin))
                row_dim = contiguous_dim(tile) or next(iter(region.tile))
                staged = stage_tile(tile.extents, tile.type, row_dim)
                feeds.append(Feed(tile, staged, frozenset(tile.sizes)))
        return feeds

    @contextmanager
    def piece(self, value: Var) -> Iterator[View | None]:
        """This warpgroup's next, to be read inside. Ask for each region's operands in turn."""
        if value not in self._taken:
            yield None
            return
        if not self._staged:
            count = 1
            while count < len(self._coming) and self._fits(self._coming[: count + 1]):
                count += 1
            self._staged = self._k.rings[-1].take(self._feeds(self._coming[:count]))
            del self._coming[:count]
        views, self._staged = self._staged[: len(self._starts)], self._staged[len(self._starts) :]
        first, second = (values.cast(v.pointer, self._warpgroup.type) for v in (views * 2)[:2])
        yield replace(views[0], pointer=views[0].pointer + self._warpgroup * (second - first))
        if not self._staged:
            settle(self._k)  # or the slot would be held for a release that never comes
            self._k.rings[-1].advance()


class _Storing:
    def __init__(self, registers: Registers, store: ir.Store, place: Place) -> None:
        assert store.distribution
        self._registers, self._store, self._place = registers, store, place
        self._k, self._distribution = registers.k, store.distribution
        self._tiles = {load.value: self._tile(load.source) for load in store.loads}
        self._whole = self._tile(store.target)
        self._target = registers.own_part(self._whole, self._distribution, place)
        for value in store.written:
            kept = allocate(self._k, "kept", self._distribution.layout, value.type)
            registers.define(value, self._distribution, kept, place)

    def _tile(self, source: ir.Source) -> View:
        view = self._registers.tile(source, self._place)
        if mask := self._store.mask:
            return view.where(mask.name, self._place.bind(mask.value), mask.bound)
        return view

    def _produce(
        self, place: Place, omit: Collection[str] = (), ring: _RingOperands | None = None
    ) -> Fragment:
        registers, distribution = self._registers, self._distribution
        for load in self._store.loads:
            tile = self._tiles[load.value]
            with blaming(load.line), ring.piece(load.value) if ring else nullcontext() as staged:
                view = staged or registers.own_part(tile, distribution, place)
                loaded = access.load(self._k, view, layout_at(distribution, place), omit)
            registers.define(load.value, distribution, loaded, place)
        for value, term in self._store.kept:
            registers.assign(value, term, place)
        return registers.read(self._store.term, distribution, place)

    def directly(self, ragged: str) -> None:
        k, place = self._k, self._place
        end = place.origin[ragged] + place.extents[ragged] - 1
        is_whole = arith.less(end, self._whole.sizes[ragged]) if ragged else TRUE
        with k.guarded(is_whole):
            access.store(k, self._target, self._produce(place, [ragged]), [ragged])
        if is_whole is not TRUE:
            with k.otherwise():
                access.store(k, self._target, self._produce(place))

    def in_words(self, word: Tile) -> None:
        k, target = self._k, self._target
        made = convert(k, self._produce(self._place), target.type)
        asked = access.request(k, Action.STORE, target, made.layout)
        access.store_planned(k, plan_rows(asked, word), made)

    def in_pieces(self, method: ir.InPieces, product: MatrixProduct) -> None:
        layout = self._distribution.layout
        large = {
            value: view
            for value, view in self._tiles.items()
            if is_large(view, self._whole) and all(dim in view.sizes for dim in layout.tile)
        }
        # Smaller pieces if only those fit the ring: lanes' loads of lines that a box has just
        # stored to are very slow, and a result may lie over its residual.
        sizes = product.piece(self._target.type), product.piece(F32)
        ways = ((x, _RingOperands(self._k, product, large, pieces(layout.tile, x))) for x in sizes)
        piece, operands = max(ways, key=lambda way: way[1].count)

        def produce(region: Region) -> Fragment:
            return self._produce(replace(self._place, piece=region), (), operands)

        staging = OutputStaging(piece, method.buffers, method.least_direct_bytes, method.pads_rows)
        store_in_pieces(self._k, self._target, layout, produce, staging)


def _copy(registers: Registers, store: ir.Store, block: Tile, place: Place) -> None:
    """The store's first load is the copy's source."""
    k, at, whole, (first, *others) = registers.k, place.origin, store.target, store.loads
    assert isinstance(whole, View)
    highest = {dim: arith.as_index(size).high for dim, size in whole.sizes.items()}
    extents = Tile((dim, min(int(n), highest.get(dim, 1))) for dim, n in block.items())
    views = (whole, *(load.source for load in others))
    target, *operands = (block_of(x, extents, at) for x in views if isinstance(x, View))
    if isinstance(first.source, View):
        source = block_of(first.source, extents, at)
    else:
        staged, outer = registers.staged[first.source]
        inside = {dim: at[dim] - outer.origin[dim] + index_of(dim) for dim in target.sizes}
        source = moved(staged, target.sizes, inside)
        for dim in target.sizes:  # what lies past the end may never have been written
            if arith.less(at[dim] + extents[dim] - 1, whole.sizes[dim]) is not TRUE:
                source = source.where(dim, at[dim] + index_of(dim), whole.sizes[dim])

    def function(*elements: Expr) -> Expr:
        loaded = (load.value for load in store.loads)
        return substitute(store.term, dict(zip(loaded, elements, strict=True)))

    k.barrier(1)
    needed = Tile((d, n - at[d]) for d, n in whole.sizes.items() if not isinstance(n, int))
    copy_block(k, source, target, None if store.term is first.value else function, operands, needed)
    k.barrier(1)


def lower_store(registers: Registers, store: ir.Store, place: Place) -> None:
    if isinstance(store.method, ir.AsCopy):
        _copy(registers, store, store.method.block, place)
        return
    assert store.distribution
    k, storing, method = registers.k, _Storing(registers, store, place), store.method
    product = store.distribution.product
    is_result = product and store.distribution.layout.tile == product.distribution.layout.tile
    is_staged = isinstance(store.target, ir.Staged)  # so other lanes may read it, before or after
    if is_staged:
        k.barrier(1)
    is_first = is_first_copy(k, store.distribution, ir.dims_of(store.target))
    with k.guarded(TRUE if isinstance(method, ir.AsShares) else is_first):
        if isinstance(method, ir.InWords):
            storing.in_words(method.word)
        elif product and is_result and not isinstance(method, ir.Directly | ir.AsShares):
            storing.in_pieces(method or ir.InPieces(), product)
        else:
            storing.directly(method.ragged if isinstance(method, ir.Directly) else "")
    if is_staged:
        k.barrier(1)
