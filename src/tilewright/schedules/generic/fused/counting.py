"""What a tile program does, counted from its draft: steps, arithmetic and staged bytes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from statistics import fmean

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Binary, Expr, Function, Index, Op, Unary
from tilewright.ir.rewrite import loaded_indices, nodes_of, substituter
from tilewright.ir.types import Kind
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import contiguous_dim
from tilewright.schedules.assembly import SECTOR_BYTES
from tilewright.schedules.generic.fused.products import Product
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import SWIZZLE_LINE_BYTES, View
from tilewright.tiles import ir
from tilewright.tiles.dimensions import Dimensions
from tilewright.tiles.nest import Nest, origin_of
from tilewright.tiles.passes.stage_operands import resident_period

_SAMPLES = 8
_BOX_BYTES = 16
_LONG_FUNCTION_INSTRUCTIONS = 10
# Of each function: all its instructions, and how many go to the unit for special functions.
_INSTRUCTIONS = {
    **dict.fromkeys((Function.NOT, Function.NEG, Function.ABS, Function.ROUND), (1, 0)),
    **dict.fromkeys((Function.EXP2, Function.RECIPROCAL), (1, 1)),
    Function.EXP: (3, 1),  # on its way to a 16-bit multiply
}

Level = ir.Loop | None  # None stands for the loop over tiles


def tile_count(sizes: Tile, extents: Tile) -> int:
    return math.prod(-(-typical(size) // extents.extent(dim)) for dim, size in sizes.items())


def _sure_multiple(x: Index) -> int:
    return arith.as_index(x).multiple


def _row_alignment(view: View, multiple: Callable[[Index], int]) -> int:
    indexing = view.indexing
    strides = (indexing.stride_of(part) for dim in view.sizes for part in indexing.parts_of(dim))
    multiples = [multiple(x) * view.type.bytes for x in strides if x not in (0, 1)]
    return math.gcd(*multiples)


def requests(view: View, extents: Tile) -> int:
    """A box is read a row at a time, and a row in parts as wide as its swizzle."""
    row = contiguous_dim(view) or ""
    row_bytes, rows = extents.extent(row) * view.type.bytes, int(extents.without([row]).elements)
    return rows * row_bytes // math.gcd(row_bytes, SWIZZLE_LINE_BYTES)


def splits_sectors(view: View) -> bool:
    """Whether some rows start inside one, if the array starts where an allocator would put it."""
    return _row_alignment(view, typical) % SECTOR_BYTES != 0


def copied_bytes(view: View) -> int:
    """How many each lane would copy at once, or 0 if the view can probably come in boxes."""
    aligned = math.gcd(_BOX_BYTES, view.pointer.multiple, _row_alignment(view, _sure_multiple))
    if contiguous_dim(view) is None:
        return view.type.bytes
    return 0 if aligned == _BOX_BYTES and view.indexing.masks_only_axes else aligned


def chain_order(
    tiles: Nest, products: Sequence[Product], stepping: Collection[ir.Loop], caps: Capabilities
) -> Nest:
    """Neighbouring groups take neighbouring rows, and so share their other operands in the cache,
    unless each could keep those for all its tiles. `stepping` are the loops of several steps."""
    m, n = (products[-1].roles[side] for side in "mn")
    across = tiles.ordered(tiles.counts.without([m]))
    others = [view for x in products for view in x.sources if m not in view.sizes]
    can_keep = caps.mbarriers and len(products) > 1
    if can_keep and not stepping and all(resident_period(x, across, caps) for x in others):
        return across
    return tiles.ordered([m, n])


def _instructions(node: Expr) -> tuple[int, int]:
    if isinstance(node, Unary):
        return _INSTRUCTIONS.get(node.function, (_LONG_FUNCTION_INSTRUCTIONS, 1))
    match node:
        case Binary(Op.DIV, _, Binary(Op.ADD, _, Unary(Function.EXP))):  # `shorten_activations`
            return 1, 1
        case Binary(Op.DIV):
            return _LONG_FUNCTION_INSTRUCTIONS, 1
    return 1, 0


def _within(block: ir.Block, *loops: ir.Loop) -> Iterator[tuple[ir.Statement, tuple[ir.Loop, ...]]]:
    """With the loops around each. What runs only under a condition is taken to be rare."""
    for x in block:
        if isinstance(x, ir.Loop):
            yield from _within(x.body, *loops, x)
        else:
            yield x, loops


class Counts:
    """`draft` has tiles of one element."""

    def __init__(self, draft: ir.TileProgram, products: Sequence[Product]) -> None:
        self.draft, self.products, self.dimensions = draft, products, Dimensions(draft)
        self.statements = list(_within(draft.body))
        self._lengths = {loop: self._mean_lengths(loop) for loop in ir.find(draft.body, ir.Loop)}

    def _mean_lengths(self, loop: ir.Loop) -> dict[str, tuple[float, list[str]]]:
        """How much of each dimension a tile's loop takes, and the dimensions that this changes
        with. A length that is loaded is taken to be the longest."""
        sizes, found = self.draft.tiles.sizes, {}
        for dim, size in loop.nest.sizes.items():
            count = arith.as_index(loop.nest.counts[dim])
            longest: dict[Expr, int] = {x: int(x.high) for x in loaded_indices(count)}
            moving = [d for d in sizes if origin_of(d) in count.free]
            samples = [
                typical(
                    substituter(
                        longest
                        | {
                            origin_of(d): typical(sizes[d]) * (2 * n + 1) // (2 * _SAMPLES)
                            for d in moving
                        }
                    )(count)
                )
                for n in range(_SAMPLES if moving else 1)
            ]
            is_skipping = max(samples) - min(samples) > len(moving) or len(moving) > 1
            found[dim] = max(1, min(fmean(samples), typical(size))), moving * is_skipping
        return found

    def steps(self, loop: ir.Loop, extents: Tile) -> float:
        """On average. A range that moves with the tile is longer by the tile, and by its own
        ends."""
        total = 1.0
        for dim, (length, moving) in self._lengths[loop].items():
            extent, whole = extents.extent(dim), tile_count(loop.nest.sizes.only([dim]), extents)
            more = max((extents.extent(d) + extent) / 2 for d in moving) if moving else 0
            total *= min(whole, max(1, (length + more) / extent) if more else -(-length // extent))
        return total

    def stepping(self, loops: Sequence[ir.Loop], extents: Tile) -> list[ir.Loop]:
        """Those that are not inlined."""
        is_lone = len(self.products) == 1
        return [x for x in loops if is_lone or tile_count(x.nest.sizes, extents) > 1]

    @cached_property
    def arithmetic(self) -> Counter[tuple[tuple[ir.Loop, ...], frozenset[str], bool]]:
        """Instructions for each element, by their loops and dimensions, and by whether they go to
        the unit for special functions."""
        counts = Counter[tuple[tuple[ir.Loop, ...], frozenset[str], bool]]()
        done: set[Expr] = set()  # since the last update: a term that is repeated is computed once
        for x, loops in self.statements:
            for node in (node for node in nodes_of(x.terms) if node not in done):
                if node.operands and node.type.kind is not Kind.INDEX:
                    plain, special = _instructions(node)
                    counts[loops, self.dimensions.of(node), False] += plain
                    counts[loops, self.dimensions.of(node), True] += special
                done.add(node)
            done -= {node for node in done if not node.free.isdisjoint(x.written)}
            if isinstance(x, ir.Reduce):
                counts[loops, self.dimensions.of(x.term), False] += 1
        return counts

    @cached_property
    def fetched_loads(self) -> list[tuple[View, tuple[ir.Loop, ...]]]:
        """The loads that come with a pipeline's operands."""
        loads = ((x, loops) for x, loops in self.statements if isinstance(x, ir.Load) and x.ahead)
        return [(x.source, loops) for x, loops in loads if isinstance(x.source, View)]

    @cached_property
    def has_copies(self) -> bool:
        """Whether producers must copy some tile lane by lane."""
        sources = (view for product in self.products for view in product.sources)
        return any(map(copied_bytes, (*sources, *(view for view, _ in self.fetched_loads))))

    @cached_property
    def keeps_last_operand(self) -> bool:
        """Whether the last product's first operand is an accumulator, with registers of its own."""
        return any(
            x.value is self.products[-1].operands["m"] for x in ir.find(self.draft.body, ir.Start)
        )

    @cached_property
    def memory_bytes(self) -> int:
        return sum({view.pointer: view.touched_bytes for view in self.draft.views}.values())
