"""Tiles of matrices to plan accesses for, on the machine of the spec's worked examples."""

from dataclasses import replace

from tilewright.ir.expr import size_symbol, variable
from tilewright.ir.requirements import Requirements
from tilewright.ir.rewrite import substitute
from tilewright.ir.stmt import Action
from tilewright.ir.types import INDEX, Space, pointer_type
from tilewright.ir.values import equal
from tilewright.plan.access import plan_access
from tilewright.plan.request import MessageKind, Request
from tilewright.targets.xe.table import PVC, hardware_2d
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View

XE = replace(PVC, block_2d=hardware_2d())
XE_1D = replace(PVC, block_2d=None)
M, K = size_symbol("m"), size_symbol("k")
LANE = variable("lane", INDEX.with_lanes(XE.lanes), 0, XE.lanes - 1)


def multiple(size, divisor):
    return Requirements([equal(size % divisor, 0)])


def tensor(type_, alignment=64, space=Space.GLOBAL, **sizes):
    pointer = variable("data", pointer_type(space), multiple=alignment)
    return View.of("data", pointer, Layout.dense(type_, Tile(sizes)))


def place(dim, count=2**20):
    """Which tile it is along a dimension."""
    return variable(f"{dim}_tile", low=0, high=count - 1)


def any_tile(view, **extents):
    """Its origin is a multiple of its extents, and inside the view."""
    tile, origin = Tile(dict.fromkeys(view.sizes, 1)) | extents, {}
    for dim, size in view.sizes.items():
        count = -(-size // tile[dim]) if isinstance(size, int) else 2**20
        origin[dim] = place(dim, count) * tile[dim] if count > 1 else 0
    return view.tile(tile, origin)


def matrix_tile(type_, m, k):
    """Of a row-major matrix whose sizes are the symbols `M` and `K`."""
    return any_tile(tensor(type_, m=M, k=K), m=m, k=k)


def plan(view, kind="open", action=Action.LOAD, caps=XE_1D, **request):
    return plan_access(Request(action, view, LANE, kind=MessageKind(kind), **request), caps)


def at(value, **named):
    """With these variables bound, and all others 0."""
    return substitute(value, {var: named.get(var.name, 0) for var in value.free})


def covered(plan):
    """The element that each slot of each lane of each message holds."""
    layout, lanes = plan.layout, [plan.layout.place(lane, 0) for lane in range(XE.lanes)]
    return [
        Coord((layout.slot_coords[slot] + start).only(layout.tile))
        for message in plan.messages
        for slot in message.slots
        for start, holds in lanes
        if holds and slot in layout.slot_coords
    ]
