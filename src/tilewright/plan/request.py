"""The access planner's input (`Request`), its output (`AccessPlan`), and `Refused`."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.expr import Expr, Index, Var
from tilewright.ir.requirements import Prover, Requirements
from tilewright.ir.stmt import Action, BlockShape
from tilewright.tensor.fragment import FragmentLayout
from tilewright.tensor.layout import Layout
from tilewright.tensor.mask import Mask
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View


class MessageKind(Enum):
    OPEN = "open"
    BLOCK = "block"
    SCATTERED = "scattered"
    BLOCK_2D = "2d"
    COMPRESSED_PREFETCH = "compressed_prefetch"
    MATRICES = "matrices"


class Refused(KernelError):
    """Raised when a kind of plan cannot be used. It names what the plan would have needed."""

    def __init__(self, plan: str, need: str) -> None:
        super().__init__(plan, need)
        self.plan, self.need = plan, need

    def __str__(self) -> str:
        return f"no {self.plan}: needs {self.need}"


@dataclass(frozen=True)
class Request:
    """A tile to load, store or prefetch, with what the planner may assume about it.

    If a `kind` of message is demanded, the planner may add requirements on symbolic sizes to get
    it. The masks named in `omit` are left to the caller. Past the end of a `loose` dimension, any
    value inside the tensor will do. `reduction` names the dimension that a multiply will sum over.
    """

    action: Action
    view: View
    lane: Var
    subgroup: Index = 0
    layout: FragmentLayout | None = None
    kind: MessageKind = MessageKind.OPEN
    known: Requirements = field(default_factory=Requirements)
    omit: frozenset[str] = frozenset()
    loose: frozenset[str] = frozenset()
    reduction: str | None = None
    payload_bytes: int | None = None
    rounds_to_tf32: bool = False  # for a copy to staging memory, unless it is `asynchronous`

    @cached_property
    def size_symbols(self) -> frozenset[Var]:
        indexing = self.view.indexing
        sizes = [*indexing.sizes.values(), *indexing.shape.values()]
        sizes += [block.known_stride for block in indexing.layout.blocks]
        return frozenset(v for x in sizes for v in arith.as_index(x).free if isinstance(v, Var))

    def prover(self) -> Prover:
        demanded = self.kind is not MessageKind.OPEN
        return Prover(self.known, self.size_symbols if demanded else frozenset())

    def masks(self, prover: Prover) -> list[Mask]:
        """Only a store must keep out of a layout's zero padding."""
        exact = self.action not in (Action.LOAD, Action.PREFETCH) or self.view.fill is not None
        masks = self.view.masks(exact, prover.known)
        if prover.known:
            for proved in set(self.view.masks(exact)) - set(masks):
                prover.rely_on(arith.as_index(proved.bound))
        return [mask for mask in masks if mask.name not in self.omit]


@dataclass(frozen=True)
class Message:
    """One load or store instruction of a plan.

    `coord` is where it starts in the tile; `slots` are the fragment's, in memory order.
    """

    coord: Coord
    offset_bytes: Expr
    mask: Expr
    slots: tuple[int, ...]
    x: Index = 0
    y: Index = 0


@dataclass(frozen=True)
class Plane:
    """The surface that a plan's 2D messages share."""

    shape: BlockShape
    unit: int
    width_bytes: Expr
    height: Expr
    pitch_bytes: Expr


@dataclass(frozen=True)
class AccessPlan:
    """Messages of one shape, each moving `tile`, that together cover the view exactly once.

    A scattered message with more addresses than lanes is listed as `rounds` entries. `image` is
    how the payload lies in the register file, where the planner chose the layout.
    """

    request: Request
    kind: MessageKind
    tile: Tile
    layout: FragmentLayout
    messages: tuple[Message, ...]
    requirements: Requirements
    rounds: int = 1
    transposed: bool = False
    plane: Plane | None = None
    image: Layout | None = None
    payload_bytes: int = 0
    header_bytes: int = 0
    refusals: tuple[Refused, ...] = ()

    @property
    def message_count(self) -> int:
        return len(self.messages) // self.rounds

    @property
    def lane_bytes(self) -> int:
        """What one lane moves in one round."""
        return len(self.messages[0].slots) * self.request.view.type.bytes

    @property
    def register_cost_bytes(self) -> int:
        return self.payload_bytes + self.header_bytes

    def __str__(self) -> str:
        view = self.request.view
        shape = f"{self.plane.shape}" if self.plane else f"{self.lane_bytes} bytes a lane"
        masked = ", masked" if any(m.mask.free for m in self.messages) else ""
        return (
            f"{self.request.action.value} {view.name} {view.extents}: "
            f"{self.message_count} x {self.kind.value} ({shape}){masked}"
        )

    def dump(self) -> str:
        base = self.messages[0].offset_bytes
        lines = [str(self), f"  registers: {self.layout}", f"  base: {base}"]
        lines += [
            f"  {m.coord}: base + {m.offset_bytes - base} if {m.mask} -> slot {m.slots[0]}"
            for m in self.messages
        ]
        lines += [f"  requires {fact}" for fact in self.requirements]
        return "\n".join(lines + [f"  {refusal}" for refusal in self.refusals])
