"""Kernels, and the host program that launches them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tilewright.errors import KernelError
from tilewright.ir import magic
from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.requirements import Requirements
from tilewright.ir.rewrite import substitute
from tilewright.ir.stmt import Block, TensorMap
from tilewright.ir.types import Kind, Type


@dataclass(frozen=True)
class Derived:
    """An argument that the host computes from the sizes: a value, or its magic for division."""

    var: Var
    value: Expr
    is_magic: bool = False


@dataclass(frozen=True)
class Roles:
    """Warp specialisation: how a kernel's subgroups divide into producers and consumers.

    The first `producers` subgroups run the kernel's `Role` statements, and the others the rest.

    Only the first `active_producers` have work. Register budgets are per lane; 0 leaves them be.
    """

    producers: int
    active_producers: int
    producer_registers: int = 0
    consumer_registers: int = 0


@dataclass(frozen=True)
class Kernel:
    """One launch: `groups` independent groups of `subgroups` subgroups, each running `body`.

    In CUDA's words, a group is a thread block and a subgroup is a warp. `parameters` are pointers,
    sizes, floats and derived values, by their names in the program.
    """

    name: str
    parameters: tuple[Var, ...]
    groups: Expr
    group: Var
    subgroup: Var
    lane: Var
    body: Block
    tensor_maps: tuple[TensorMap, ...] = ()
    derived: tuple[Derived, ...] = ()
    roles: Roles | None = None
    resident_groups: int = 1  # how many should fit on one processor together
    # Unless None, it overlaps its neighbours, and may read these arrays before the last has ended.
    settled: frozenset[Var] | None = None
    # The groups, in order, go so many times through a layer's weights, in so many equal panels.
    weight_sweeps: tuple[int, int] = (1, 256)
    staging_offsets: Mapping[Buffer, int] = field(default_factory=dict)  # set by a pass
    requirements: Requirements = field(default_factory=Requirements)
    notes: tuple[str, ...] = ()  # the schedule and its plans, for people
    noted: tuple[object, ...] = field(default=(), compare=False, repr=False)  # what each note shows
    # Printers of the tile program that it was lowered from, by the name of each pass over that.
    listings: tuple[tuple[str, Callable[[], str]], ...] = field(
        default=(), compare=False, repr=False
    )

    @property
    def lanes(self) -> int:
        return self.lane.type.lanes

    @property
    def subgroups(self) -> int:
        return self.subgroup.high + 1

    @property
    def staging_bytes(self) -> int:
        return max((at + buffer.bytes for buffer, at in self.staging_offsets.items()), default=0)

    @property
    def pointers(self) -> tuple[Var, ...]:
        return tuple(p for p in self.parameters if p.type.kind is Kind.POINTER)

    def find_parameter(self, name: str, type_: Type) -> Var | None:
        found = next((p for p in self.parameters if p.name == name), None)
        if found is not None and found.type is not type_:
            raise KernelError(f"parameter {name} of {self.name} is {found.type}, not {type_}")
        return found

    def parameter(self, name: str, type_: Type) -> Var:
        found = self.find_parameter(name, type_)
        if found is None:
            known = ", ".join(p.name for p in self.parameters)
            raise KernelError(f"{self.name} has no parameter {name}; it has {known}")
        return found

    def derive(self, sizes: Mapping[Var, int]) -> dict[Var, int]:
        """The values of the derived parameters."""
        plain = {d: int(substitute(d.value, sizes)) for d in self.derived}
        return {d.var: magic.encode(value) if d.is_magic else value for d, value in plain.items()}


@dataclass(frozen=True)
class Workspace:
    """Global memory that lives for one call, starts unwritten, and is aligned as `pointer` says."""

    pointer: Var
    size_bytes: Expr


@dataclass(frozen=True)
class Program:
    """What one call does: check the requirements, get workspaces, launch the kernels in order.

    The caller gives the `arrays`' addresses, the values of the `sizes` and the float `scalars`.
    """

    arrays: tuple[Var, ...]
    kernels: tuple[Kernel, ...]
    sizes: tuple[Var, ...] = ()
    scalars: tuple[Var, ...] = ()
    workspaces: tuple[Workspace, ...] = ()

    @property
    def requirements(self) -> Requirements:
        return Requirements(fact for k in self.kernels for fact in k.requirements)
