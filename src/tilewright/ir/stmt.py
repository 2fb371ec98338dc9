"""Statements: the program of one subgroup.

All lanes run every statement together. Conditions and loop bounds are uniform; lanes differ only
by masks and shuffles. `Let` and `Alloc` reach to the end of their block.

An asynchronous statement only starts its work. The work is known to be done after a `Wait` on
its queue, or after an `AwaitMbarrier` on the mbarrier that it completes on.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from tilewright.errors import KernelError
from tilewright.ir.expr import TRUE, Buffer, Expr, Slot, Var
from tilewright.ir.types import Kind, Type


class Action(Enum):
    LOAD = "load"
    STORE = "store"
    PREFETCH = "prefetch"
    ATOMIC_ADD = "atomic_add"
    ATOMIC_FLOAT_ADD = "atomic_fadd"


class Transform(Enum):
    """How a 2D load arranges its block in registers."""

    PLAIN = "plain"
    VNNI = "vnni"
    TRANSPOSE = "transpose"


class Queue(Enum):
    """Asynchronous work that completes in counted groups, oldest first."""

    COPY = "copy"
    TMA_STORE = "tma_store"  # complete once the staging memory has been read
    MULTIPLY = "multiply"


class FenceKind(Enum):
    # Staging memory written by ordinary stores is now visible to TMA and descriptors.
    PROXY = "proxy"
    # Registers written by ordinary statements are now visible to asynchronous multiplies.
    MULTIPLY = "multiply"


@dataclass(frozen=True)
class Stmt:
    @property
    def written(self) -> tuple[Slot, ...]:
        """The register slots that this statement itself writes."""
        return ()


Block: TypeAlias = tuple[Stmt, ...]


def _require_uniform(what: str, value: Expr, kind: Kind) -> None:
    if value.type.kind is not kind or value.type.lanes != 1:
        raise KernelError(f"{what} must be a uniform {kind.value}, but {value} is {value.type}")


def _require_assignable(target: Expr, value: Expr) -> None:
    if value.type is not target.type and value.type is not target.type.scalar:
        raise KernelError(f"cannot assign {value.type} to {target}, which is {target.type}")


@dataclass(frozen=True)
class Let(Stmt):
    var: Var
    value: Expr

    def __post_init__(self) -> None:
        _require_assignable(self.var, self.value)


@dataclass(frozen=True)
class Alloc(Stmt):
    """Declares a buffer until the end of the block. Reading it before it is written is an error."""

    buffer: Buffer


@dataclass(frozen=True)
class Set(Stmt):
    slot: Slot
    value: Expr

    def __post_init__(self) -> None:
        _require_assignable(self.slot, self.value)

    @property
    def written(self) -> tuple[Slot, ...]:
        return (self.slot,)


@dataclass(frozen=True)
class For(Stmt):
    """`for index in range(start, stop, step)` with a positive step, all read once on entry."""

    index: Var
    start: Expr
    stop: Expr
    step: Expr
    body: Block

    def __post_init__(self) -> None:
        for bound in (self.start, self.stop, self.step):
            _require_uniform("a loop bound", bound, Kind.INDEX)


@dataclass(frozen=True)
class While(Stmt):
    condition: Expr
    body: Block

    def __post_init__(self) -> None:
        _require_uniform("a loop condition", self.condition, Kind.BOOL)


@dataclass(frozen=True)
class If(Stmt):
    condition: Expr
    body: Block
    otherwise: Block = ()

    def __post_init__(self) -> None:
        _require_uniform("a branch condition", self.condition, Kind.BOOL)


@dataclass(frozen=True)
class Role(Stmt):
    """Work for the kernel's producer subgroups, written in the midst of the other subgroups' work.

    `passes.split_roles` gives each side its own copy of the loops around it.
    """

    body: Block


@dataclass(frozen=True)
class Send(Stmt):
    """A load, store, prefetch or atomic: each lane whose mask holds moves `count` elements.

    Such an instruction is a *message*, as on Intel's GPUs. In a scattered one, a lane's elements
    are adjacent, at its own `pointer + offset` bytes; a uniform address gives every lane the same
    elements. In a block, the address is uniform and element `j` of lane `l` is number `j * lanes +
    l` from there. A masked load gives `fill`, or zero. With a header, the address is what the
    header holds, and `pointer` only tells its space.
    """

    action: Action
    is_block: bool
    type: Type
    count: int
    pointer: Expr
    offset: Expr
    slots: tuple[Slot, ...]  # none for a prefetch
    mask: Expr = TRUE
    fill: Expr | None = None
    header: Slot | None = None

    @property
    def written(self) -> tuple[Slot, ...]:
        return self.slots if self.action is Action.LOAD else ()


@dataclass(frozen=True)
class BlockShape:
    """`count` adjacent blocks of `height` rows and `width` elements of `bits` bits."""

    bits: int
    count: int
    height: int
    width: int
    transform: Transform = Transform.PLAIN

    @property
    def packed(self) -> int:
        """As a header holds it."""
        return self.width - 1 | self.height - 1 << 8 | self.count - 1 << 16

    def __str__(self) -> str:
        return f"{self.count}x{self.height}x{self.width} d{self.bits} {self.transform.value}"


@dataclass(frozen=True)
class Header2D:
    """The fields of a 2D message. Sizes are stored minus one, as the hardware wants them."""

    address: Slot
    width: Slot
    height: Slot
    pitch: Slot
    x: Slot
    y: Slot
    shape: Slot


@dataclass(frozen=True)
class Send2D(Stmt):
    """A 2D message: the block at `x, y` of the surface at `pointer + offset` bytes.

    What lies outside the surface loads as zero and is not stored. `x` counts elements of
    `shape.bits`. The payload is a register image (see `plan.block2d.payload_layout`) dealt to the
    lanes in turn, `unit` slots at a time. With a header, the header's fields are the ones used.
    """

    action: Action
    shape: BlockShape
    pointer: Expr
    offset: Expr
    width_bytes: Expr
    height: Expr
    pitch_bytes: Expr
    x: Expr
    y: Expr
    slots: tuple[Slot, ...]
    unit: int
    mask: Expr = TRUE  # uniform
    header: Header2D | None = None

    @property
    def written(self) -> tuple[Slot, ...]:
        return self.slots if self.action is Action.LOAD else ()


@dataclass(frozen=True)
class MoveMatrices(Stmt):
    """Loads or stores 1, 2 or 4 matrices of 8 x 8 16-bit elements in staging memory.

    Lane `8*i + r` gives the address of row `r` of matrix `i`. Slots `2*i` and `2*i + 1` of lane
    `l` are columns `2*(l%4)` and the next of row `l/4`; transposed, rows and columns swap.
    """

    action: Action
    pointer: Expr
    offset: Expr
    slots: tuple[Slot, ...]
    transposed: bool

    @property
    def written(self) -> tuple[Slot, ...]:
        return self.slots if self.action is Action.LOAD else ()


@dataclass(frozen=True)
class CopyAsync(Stmt):
    """Each lane starts a copy from global to staging memory, on `Queue.COPY`.

    A lane whose mask fails reads nothing and writes zeros; one that is not `active` does nothing.
    """

    destination: Expr
    pointer: Expr
    offset: Expr
    size_bytes: int
    mask: Expr = TRUE
    active: Expr = TRUE


@dataclass(frozen=True)
class Im2col:
    """Makes a tensor map walk positions, as im2col does, instead of copying a tile.

    A copy takes `rows` positions, from its coordinates on. Along each middle axis, positions run
    from `lower` to `size - 1 + upper` by the axis's step, then carry into the next axis. The
    copy's `shifts` are added to each position before it is read.
    """

    rows: int
    lower: tuple[int, ...]
    upper: tuple[int, ...]


@dataclass(frozen=True)
class TensorMap:
    """A CUDA tensor map: the host's description of an N-D array, through which TMA copies.

    Every tuple is innermost first. `box` is the span of a copy along each axis, of which every
    `steps`-th element moves; with `gather` (im2col mode) it has one entry. The elements lie densely
    in staging memory, swizzled.
    """

    name: str
    type: Type
    pointer: Expr
    sizes: tuple[Expr, ...]
    strides_bytes: tuple[Expr, ...]  # of every axis but the first
    box: tuple[int, ...]
    steps: tuple[int, ...]
    swizzle_bytes: int  # 0, or the row width whose 16-byte pieces are XORed with address bits 7 up
    gather: Im2col | None = None
    rounds_to_tf32: bool = False  # a load rounds each float32 to the nearest


@dataclass(frozen=True)
class TmaCopy(Stmt):
    """Starts, once for the subgroup, a copy between a tensor map and staging memory.

    Elements outside the map load as zero and are not stored. A load adds all its bytes to
    `mbarrier`; a store is on `Queue.TMA_STORE`.
    """

    action: Action
    map_name: str
    coordinates: tuple[Expr, ...]
    staging: Expr
    mbarrier: Expr | None = None
    shifts: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Descriptor:
    """A matrix in staging memory, as the two 32-bit halves that the multiply unit decodes.

    `low`: the address over 16 in bits 0-13, the leading offset over 16 in bits 16-29.
    `high`: the stride offset over 16 in bits 0-13; the swizzle in bits 30-31 (1, 2, 3 for rows of
    128, 64, 32 bytes). `transposed` says that the reduction is not the contiguous axis.
    """

    low: Expr
    high: int
    transposed: bool


@dataclass(frozen=True)
class Multiply(Stmt):
    """`accumulator += a @ b` by the target's instruction of that name, which fixes all the layouts.

    An asynchronous instruction is on `Queue.MULTIPLY`, and every subgroup of its warpgroup issues
    it. Only such an instruction can be `fresh`: it overwrites the accumulator instead of adding.
    """

    instruction: str
    accumulator: tuple[Slot, ...]
    a: tuple[Slot, ...] | Descriptor
    b: tuple[Slot, ...] | Descriptor
    fresh: bool = False

    @property
    def written(self) -> tuple[Slot, ...]:
        return self.accumulator


@dataclass(frozen=True)
class Commit(Stmt):
    """Closes a group of asynchronous work, which a `Wait` can then count.

    The group is all that this subgroup has put on the queue since its last commit.
    """

    queue: Queue


@dataclass(frozen=True)
class Wait(Stmt):
    """Waits until at most `pending` groups are unfinished. `ready` may be used again after it."""

    queue: Queue
    pending: int
    ready: tuple[Slot, ...] = ()

    @property
    def written(self) -> tuple[Slot, ...]:
        return self.ready


@dataclass(frozen=True)
class Fence(Stmt):
    """Makes ordinary writes visible to asynchronous work: see `FenceKind`.

    For `MULTIPLY`, `slots` are the registers that must have been written by now.
    """

    kind: FenceKind
    slots: tuple[Slot, ...] = ()


@dataclass(frozen=True)
class Barrier(Stmt):
    """Waits until `subgroups` subgroups have reached the barrier of this number.

    With one subgroup it only orders that subgroup's own lanes.
    """

    number: Expr
    subgroups: int


@dataclass(frozen=True)
class InitMbarrier(Stmt):
    """Sets up 8 bytes of staging memory as an mbarrier, in phase 0.

    A phase ends when `arrivals` have arrived and all the bytes they announced have landed.
    """

    mbarrier: Expr
    arrivals: int


@dataclass(frozen=True)
class Arrive(Stmt):
    """One arrival for the whole subgroup, announcing `expect_bytes` of TMA loads.

    It publishes the writes of the subgroup's other lanes only after a one-subgroup `Barrier`.
    """

    mbarrier: Expr
    expect_bytes: int = 0


@dataclass(frozen=True)
class ArriveWhenCopied(Stmt):
    """One arrival for each lane, made when that lane's `CopyAsync`s so far have landed."""

    mbarrier: Expr


@dataclass(frozen=True)
class AwaitMbarrier(Stmt):
    """Waits while the parity of the mbarrier's current phase equals `parity`."""

    mbarrier: Expr
    parity: Expr


@dataclass(frozen=True)
class AwaitLastLaunch(Stmt):
    """Waits until the launch before has ended. A kernel that has none waits before it begins."""


@dataclass(frozen=True)
class StartNextLaunch(Stmt):
    """The next launch may begin once a subgroup of each group has come here, or has ended."""


@dataclass(frozen=True)
class SetRegisterBudget(Stmt):
    """Gives registers back to the group, or takes them: the new count for each lane."""

    count: int
    grows: bool
