"""Lowering a multiply, and the staging of an operand that was computed in registers."""

from __future__ import annotations

from tilewright.builder import access, fragment
from tilewright.builder.fragment import Fragment
from tilewright.builder.kernel import Builder
from tilewright.builder.lane_multiply import multiply_windows
from tilewright.builder.multiply import multiply_all, operand_feed, operand_layout
from tilewright.builder.ring import settle
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Var
from tilewright.ir.rewrite import substitute
from tilewright.ir.stmt import Fence, FenceKind
from tilewright.plan.copy import StagedTile
from tilewright.tensor.fragment import COPIES
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.lowering.registers import Registers
from tilewright.tiles.place import Place
from tilewright.tiles.products import (
    BlockProduct,
    CacheProduct,
    Distribution,
    LaneProduct,
    MatrixProduct,
)
from tilewright.tiles.staging import AsOperand


def is_first_copy(k: Builder, distribution: Distribution, dims: tuple[str, ...]) -> Expr:
    """Warpgroups that differ only along other dimensions hold the same value, and one stores it."""
    start = distribution.start(k.consumer).without(dims)
    return values.all_of(arith.equal(x, 0) for x in start.values())


def stage_value(
    registers: Registers, value: Var, staged: ir.Staged, method: AsOperand, place: Place
) -> View:
    k, product, side = registers.k, method.product, method.side
    plan, (distribution, held, _) = product.plan, registers.values[value][0]
    first = next(digit.dim for digit in held.layout.digits if digit.dim != COPIES)
    turns = plan.instruction.transposes or not plan.instruction.asynchronous
    order = ["k", side] if turns and product.names[first] == side else [side, "k"]
    tile = Tile((product.names[dim], place.extents[dim]) for dim in staged.dims).only(order)
    dense = Layout.dense(plan.instruction.a_type, tile)
    form = StagedTile(dense, tile, 0)
    if k.caps.matrix_moves:
        form = operand_feed(plan, View.of("", value, dense), side).staging
    memory = k.staging("operand", form.size_bytes, form.alignment)
    view = product.from_matrix(form.at("operand", memory))
    if plan.rounds_in_staging:
        held = fragment.rounded_to_tf32(k, held)
    is_private = distribution.product and side == "m" and plan.warpgroups["n"] == 1
    sharers = plan.instruction.subgroups if is_private else k.consumers
    settle(k)  # the last step's multiply may still be reading
    k.barrier(sharers)
    with k.guarded(is_first_copy(k, distribution, staged.dims)):
        access.store(k, registers.own_part(view, distribution, place), held)
    if plan.instruction.asynchronous:
        k.emit(Fence(FenceKind.PROXY))
    k.barrier(sharers)
    return view


def _matrix(
    registers: Registers, x: ir.Operand, product: MatrixProduct, side: str, place: Place
) -> View | Fragment:
    if isinstance(x, View):
        return product.as_matrix(place.tile(x))
    if isinstance(x, ir.Staged):
        cut = registers.cut(x, place)
        extents, origin = (
            {product.names.get(dim, dim): n for dim, n in each.items()}
            for each in (cut.tile, cut.origin)
        )
        return product.as_matrix(registers.staged[x].view).tile(extents, origin)
    assert isinstance(x, Var)
    held = registers.values[x][0].fragment
    renamed = Fragment(held.layout.renamed(product.names), held.slots)
    return fragment.reorder(registers.k, renamed, operand_layout(product.plan, side))


def _multiply_matrices(
    registers: Registers, x: ir.Multiply, product: MatrixProduct, place: Place
) -> None:
    k, plan = registers.k, product.plan
    sums = Fragment(plan.accumulator, registers.values[x.written[0]][0].fragment.slots)
    a, b = (_matrix(registers, each, product, s, place) for s, each in (("m", x.a), ("n", x.b)))
    # Summed dimensions that the instruction lacks, such as a halo's taps, are unrolled.
    others = Tile(
        (dim, n)
        for each in (a, b)
        if isinstance(each, View)
        for dim, n in each.extents.items()
        if dim not in plan.tile and n != 1
    )

    def part(operand: View | Fragment, extents: Tile, at: Coord) -> View | Fragment:
        return operand.tile(extents, at) if isinstance(operand, View) else operand

    chunk, length = plan.tile.only("k"), int(place.extents.only(product.k).elements)
    with k.loop("chunk", length // chunk.extent("k")) as number:
        if length != chunk["k"]:
            a, b = (part(each, chunk, Coord(k=number * chunk["k"])) for each in (a, b))
        pairs = [(part(a, Tile(), at), part(b, Tile(), at)) for at in others.origins()]
        multiply_all(k, plan, sums, pairs, x.starts_from_zero and length == chunk["k"])


def _multiply_in_lanes(
    registers: Registers, x: ir.Multiply, product: LaneProduct, place: Place
) -> None:
    assert not isinstance(x.a, Expr)
    assert not isinstance(x.b, Expr)

    def exists(point: Coord) -> Expr:
        at = place.origin + point
        return substitute(product.exists, {index_of(dim): at[dim] for dim in place.extents})

    views = registers.tile(x.a, place), registers.tile(x.b, place)
    sums, tile = registers.values[x.written[0]][0].fragment, place.extents.only(product.dims)
    has_all = not product.exists.free
    multiply_windows(
        registers.k, sums, views, tile, product.vectors, product.type, None if has_all else exists
    )


def lower_multiply(registers: Registers, x: ir.Multiply, place: Place) -> None:
    match x.product:
        case MatrixProduct():
            _multiply_matrices(registers, x, x.product, place)
        case LaneProduct():
            _multiply_in_lanes(registers, x, x.product, place)
        case BlockProduct():
            rows, panel, sums = (
                registers.staged[each].view
                for each in (x.a, x.b, x.accumulator)
                if isinstance(each, ir.Staged)
            )
            x.product.multiply(registers.k, place, rows, panel.pointer, sums.pointer)
            registers.k.barrier(1)
        case CacheProduct():
            given = (each for each in (x.a, x.b, x.accumulator) if not isinstance(each, Expr))
            x.product.multiply(registers.k, place, *(registers.tile(each, place) for each in given))
        case None:
            raise AssertionError("a multiply must be given its product before it is lowered")
