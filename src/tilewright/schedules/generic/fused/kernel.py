"""A tile program with its tiling filled in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial

from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.rewrite import loaded_indices
from tilewright.passes.assign_staging import assign_staging
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.multiply import MultiplyPlan
from tilewright.problems.operations import Fused
from tilewright.schedules.analysis.order import distance
from tilewright.schedules.assembly import Assembly, Kind
from tilewright.schedules.generic.fused.counting import chain_order
from tilewright.schedules.generic.fused.products import Product, find_products
from tilewright.schedules.rewrites.repack import into_panels
from tilewright.tensor.algebra import divisors
from tilewright.tensor.flat import flattened
from tilewright.tensor.fragment import FragmentLayout
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.lines import blaming
from tilewright.tiles.nest import BAND, Nest, origin_of, tile_counts
from tilewright.tiles.passes.split_reductions import Finishing, split_reductions
from tilewright.tiles.products import Distribution, MatrixProduct

_WIDEST_BAND = 16
_FEWEST_PACKED_USES = 4
_CROWDING_BYTES = 1024  # rows that are multiples of this apart compete for a few cache sets


class Fetch(Enum):
    """How a chain's operands reach staging memory."""

    USUAL = ""
    COPIED = ", copied"  # by the producers' lanes, since TMA is slow on rows that split a sector
    HELD = ", held"  # see `can_be_held`


@dataclass(frozen=True)
class Tiling:
    """A program with no `plans`, one for each multiply, gives each subgroup a tile of `layout`.

    `stages` are those of the innermost pipelines. Reductions along the `cut` dimensions are
    finished by another kernel.
    """

    extents: Tile
    subgroups: int
    plans: tuple[MultiplyPlan, ...] = ()
    layout: FragmentLayout = field(default_factory=FragmentLayout)
    stages: int = 2
    tile_stages: int = 1
    output_buffers: int = 1
    cut: tuple[str, ...] = ()
    resident_groups: int = 1
    fetching: Fetch = Fetch.USUAL
    overlaps: bool = False  # see `ir.Loop`

    @property
    def kind(self) -> Kind:
        """A chain's speed depends most on how many subgroups a processor has, in how many
        groups."""
        sharing = f"{self.resident_groups}x{self.subgroups} warps"
        return str(self).split()[0], *[sharing] * (len(self.plans) > 1)

    def __str__(self) -> str:
        if not self.plans:
            return f"lanes {self.extents}, {self.subgroups} warps"
        family, warpgroups = self.plans[0].instruction.family, self.plans[0].warpgroups
        more = f", {self.resident_groups} resident" * (self.resident_groups > 1)
        more += self.fetching.value
        return f"{family} {self.extents} by warpgroups {warpgroups}, {self.stages} stages{more}"


def _tiles(tiles: Nest, products: list[Product], caps: Capabilities) -> Nest:
    """Neighbouring groups take a band of rows, and so share their operands in the cache."""
    m, n = (products[-1].roles[side] for side in "mn")
    rows = tiles.counts[m]
    if len(products[0].loops) > 1 or any(product.computed for product in products):
        stepping = [loop for x in products for loop in x.loops if loop.nest.counts.elements != 1]
        return chain_order(tiles, products, stepping, caps)
    band = max(x for x in divisors(rows) if x <= _WIDEST_BAND) if isinstance(rows, int) else 1
    return (tiles.banded(m, band) if m in tiles.counts else tiles).ordered([BAND, n, m])


def _packed(
    assembly: Assembly, view: View, product: Product, plan: MultiplyPlan, uses: int
) -> View:
    """A thread reads `b` as vectors, again for each tile of rows, so it pays to copy it to
    panels."""
    n, k, type_ = product.roles["n"], product.roles["k"], plan.instruction.b_type
    whole = flattened(view)
    is_crowded = distance(whole, k) * type_.bytes % _CROWDING_BYTES == 0
    is_ready = distance(whole, n) == 1 and view.type is type_ and not is_crowded
    overlaps = typical(view.sizes.elements) > 2 * typical(view.indexing.shape.elements)
    is_cut = any(loaded_indices(arith.as_index(mask.bound)) for mask in view.indexing.masks)
    moves_with_rows = origin_of(product.roles["m"]) in whole.indexing.offset.free
    if is_ready or overlaps or is_cut or moves_with_rows or uses < _FEWEST_PACKED_USES:
        return view
    packed = into_panels(assembly, whole, n, plan.tile.extent("n"), view.sizes.only([k]), type_)
    packed.add_to(assembly)
    return packed.view


def _with_products(
    assembly: Assembly, step: Fused, program: ir.TileProgram, tiling: Tiling
) -> ir.TileProgram:
    products = find_products(program, step.pins, assembly.caps)
    plans = {x.multiply: (x, plan) for x, plan in zip(products, tiling.plans, strict=True)}

    def planned(x: ir.Multiply) -> ir.Multiply:
        product, plan = plans[x]
        roles = {role: Tile({dim: plan.tile[role]}) for role, dim in product.roles.items()}
        a, b = product.operands["m"], product.operands["n"]
        if assembly.caps.stages_in_cache and isinstance(b, View) and not step.demands:
            uses = typical(program.tiles.counts[product.roles["m"]])
            b = _packed(assembly, b, product, plan, uses)
        return replace(x, a=a, b=b, product=MatrixProduct.of(plan, **roles))

    def filled_in(x: ir.Statement) -> ir.Statement:
        match x:
            case ir.Multiply():
                return planned(x)
            case ir.Loop(depth=0):
                inner = (loop.nest.counts.elements for loop in ir.find(x.body, ir.Loop))
                depth = tiling.stages if all(n == 1 for n in inner) else 2
                return replace(x, depth=depth, overlap=tiling.overlaps)
            case ir.Store(method=None):
                return replace(
                    x, method=ir.InPieces(tiling.output_buffers, pads_rows=len(products) > 1)
                )
        return x

    names = {
        f"{role} is {dim}" for x in products[:1] for role, dim in x.roles.items() if role != dim
    }
    stages = f", {tiling.stages} stages" * (not assembly.caps.stages_in_cache)
    return replace(
        program,
        body=ir.rewrite_each(program.body, filled_in),
        tiles=program.tiles
        if program.is_uneven
        else _tiles(program.tiles, products, assembly.caps),
        tile_depth=tiling.tile_stages,
        holds_operands=tiling.fetching is Fetch.HELD,
        producers=ir.Producers(use_tma=tiling.fetching is not Fetch.COPIED),
        resident_groups=tiling.resident_groups,
        notes=(f"{program.tiles.counts.elements} tiles{stages}", *sorted(names)),
    )


def _with_several_tiles(program: ir.TileProgram) -> list[str]:
    counts = tile_counts(program.tiles.sizes, program.tiles.extents)
    return [dim for dim, count in counts.items() if count != 1]


def _check_in_place(program: ir.TileProgram, products: list[Product], tiling: Tiling) -> None:
    """A store must not overwrite what another tile, warpgroup or step is still to read."""
    others = (x for x in ir.walk(program.body) if not isinstance(x, ir.Store))
    read = {view.name for x in others for view in vars(x).values() if isinstance(view, View)}
    shared = _with_several_tiles(program)
    for x, plan in zip(products, tiling.plans, strict=True):
        shared += (x.roles[side] for side in "mn" if plan.warpgroups[side] != 1)
    for store in _own_stores(program, tiling.cut):
        name, dims = store.target.name, ir.dims_of(store.target)
        around = (x for x in products if store in ir.walk(x.loops))
        with blaming(store.line):
            if any(view.name == name for x in around for view in x.sources):
                raise KernelError(f"{name} cannot be stored in a pipeline that multiplies it")
            if name in read and (lacking := [dim for dim in shared if dim not in dims]):
                raise KernelError(
                    f"every tile along {lacking[0]} would read and store the same part of {name}"
                )


def _own_stores(program: ir.TileProgram, cut: tuple[str, ...]) -> list[ir.Store]:
    """Those that are not left to the kernels which finish its reductions."""
    later = [x.value for x in ir.find(program.body, ir.Reduce) if {*x.dims} & {*cut}]
    return [x for x in ir.find(program.body, ir.Store) if not any(ir.reads(x, v) for v in later)]


def _stored_once(program: ir.TileProgram, cut: tuple[str, ...]) -> ir.TileProgram:
    """What is the same in several tiles, as attention's row totals are, is stored by the first."""
    stores = _own_stores(program, cut)

    def once(x: ir.Statement) -> ir.Statement:
        if not (isinstance(x, ir.Store) and x in stores and isinstance(target := x.target, View)):
            return x
        for dim in (dim for dim in _with_several_tiles(program) if dim not in target.sizes):
            target = target.where(dim, origin_of(dim), 1)
        return replace(x, target=target)

    return replace(program, body=ir.rewrite_each(program.body, once))


def add_kernels(assembly: Assembly, step: Fused, tiling: Tiling) -> Iterator[Fused]:
    """Yields the steps that must follow, to finish its reductions."""
    program, later = step.program(tiling.extents), list[Finishing]()
    _check_in_place(program, find_products(program, step.pins, assembly.caps), tiling)
    program = _stored_once(program, tiling.cut)
    if tiling.cut:
        program, later = split_reductions(
            program, tiling.cut, partial(assembly.workspace, "partial")
        )
    if tiling.plans:
        program = _with_products(assembly, step, program, tiling)
    else:
        home, owner = Distribution(tiling.layout), ir.Owner.SUBGROUP
        program = replace(program, home=home, owner=owner, notes=(str(tiling),))
    assembly.add(replace(program, subgroups=tiling.subgroups))
    loops = (x.line for x in ir.find(program.body, ir.Loop) if ir.find(x.body, ir.Multiply))
    with blaming(next(loops, program.line)):
        assign_staging(assembly.kernels[-1], assembly.caps)  # so that too much has a line to blame
    step.check(assembly.kernels[-1], assembly.caps)
    return map(Fused, later)
