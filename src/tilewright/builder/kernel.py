"""The builder: scopes, named values and buffers of one kernel.

k = Builder("count", caps, groups=1)
total = k.mutable("total", 0)
with k.loop("i", 10) as i:
    k.assign(total, total + i)
kernel = k.finish()
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Protocol

from tilewright.errors import KernelError
from tilewright.ir import arith, values
from tilewright.ir.expr import (
    TRUE,
    UNBOUNDED,
    Address,
    Buffer,
    Expr,
    Index,
    Operand,
    Slot,
    Var,
    variable,
)
from tilewright.ir.kernel import Kernel, Roles
from tilewright.ir.requirements import Requirements
from tilewright.ir.stmt import (
    Alloc,
    Barrier,
    Block,
    For,
    If,
    Let,
    Role,
    Set,
    Stmt,
    TensorMap,
    While,
)
from tilewright.ir.types import INDEX, U8, Space, Type
from tilewright.ir.walk import expressions_of, statements_of
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import Feed
from tilewright.tensor.view import View


class Stages(Protocol):
    """What others need of a `ring.Ring`, to send tiles of their own through it."""

    def can_also_take(self, feeds: Sequence[Feed]) -> bool: ...
    def take(self, feeds: Sequence[Feed]) -> list[View]: ...
    def advance(self) -> None: ...


class Builder:
    """A group has `producers` subgroups that run what is written `as_producer`, then its
    `consumers`.

    `known` are facts about sizes that plans may rely on; those they do become requirements.
    """

    def __init__(
        self,
        name: str,
        caps: Capabilities,
        groups: Index,
        consumers: int = 1,
        producers: int = 0,
        known: Requirements | None = None,
    ) -> None:
        if consumers + producers > caps.subgroups:
            raise KernelError(f"{caps.name} has at most {caps.subgroups} subgroups in a group")
        self.name, self.caps, self.known = name, caps, known or Requirements()
        self.consumers, self.producers = consumers, producers
        self.groups = arith.as_index(groups)
        self.group = variable("group", low=0, high=self.groups.high - 1)
        self.subgroup = variable("subgroup", low=0, high=consumers + producers - 1)
        self.lane = variable("lane", INDEX.with_lanes(caps.lanes), 0, caps.lanes - 1)
        self.consumer = values.maximum(self.subgroup - producers, 0)
        self.roles = Roles(producers, active_producers=1) if producers else None
        self.resident_groups = 1
        self.loads_by_tma = bool(producers)  # a box completes on an mbarrier, which only they keep
        self.tma_producers = 0  # producers that issue boxes, and take no part in other copies
        self.copies_in_flight = 2  # through one producer's registers
        self.rings: list[Stages] = []
        self.requirements = Requirements()
        self.body: list[Stmt] = []
        self.prologue: list[Stmt] = []
        self.ending: list[Stmt] = []
        # Run once the multiplies issued so far are known to have read their operands.
        self.releases: list[Callable[[], None]] = []
        self.in_flight: dict[Slot, str] = {}
        self._notes: dict[str, object] = {name: name}
        self._tensor_maps: dict[TensorMap, str] = {}
        self._buffers: dict[str, Buffer] = {}
        self._shared: dict[Hashable, Expr] = {}
        self._names: Counter[str] = Counter()

    def unique(self, name: str) -> str:
        stem = re.sub(r"\W", "_", name, flags=re.ASCII)
        self._names[stem] += 1
        return f"{stem}_{self._names[stem]}"

    def emit(self, stmt: Stmt) -> None:
        self.body.append(stmt)

    def note(self, *lines: object) -> None:
        for line in lines:
            self._notes.setdefault(str(line), line)

    @contextmanager
    def unnoted(self) -> Iterator[None]:
        """For the parts of a plan that has its own note."""
        notes = dict(self._notes)
        yield
        self._notes = notes

    @contextmanager
    def writing_to(self, statements: list[Stmt]) -> Iterator[None]:
        outer, self.body = self.body, statements
        try:
            yield
        finally:
            self.body = outer

    @contextmanager
    def _scope(self, wrap: Callable[[Block], Stmt]) -> Iterator[None]:
        inner: list[Stmt] = []
        with self.writing_to(inner):
            yield
        self.emit(wrap(tuple(inner)))

    @contextmanager
    def loop(self, name: str, stop: Index, start: Index = 0, step: Index = 1) -> Iterator[Expr]:
        first, last, stride = map(arith.as_index, (start, stop, step))
        if first == 0 and last.low == last.high == 1:
            yield first
            return
        multiple = (first + stride * variable("count")).multiple
        index = variable(self.unique(name), INDEX, first.low, last.high - 1, multiple)
        with self._scope(lambda body: For(index, first, last, stride, body)):
            yield index

    def while_(self, condition: Expr) -> AbstractContextManager[None]:
        return self._scope(lambda body: While(condition, body))

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        return self._scope(lambda body: If(condition, body))

    def otherwise(self) -> AbstractContextManager[None]:
        """Follows a `when`."""
        branch = self.body.pop() if self.body else None
        if not isinstance(branch, If) or branch.otherwise:
            raise KernelError("otherwise must come straight after a when")
        return self._scope(lambda body: replace(branch, otherwise=body))

    def guarded(self, condition: Expr) -> AbstractContextManager[None]:
        """A `when` that opens no scope if it always holds."""
        return self.writing_to(self.body) if condition is TRUE else self.when(condition)

    def as_producer(self) -> AbstractContextManager[None]:
        return self._scope(Role)

    def let(self, name: str, value: Expr) -> Var:
        var = variable(self.unique(name), value.type, value.low, value.high, value.multiple)
        self.emit(Let(var, value))
        return var

    def named(self, name: str, value: Index) -> Index:
        """`let`, unless the value is a plain number or variable already."""
        return self.let(name, value) if isinstance(value, Expr) and value.operands else value

    def mutable(
        self, name: str, value: Operand, low: int = -UNBOUNDED, high: int = UNBOUNDED
    ) -> Slot:
        """A scalar of the value's type. An index must stay within `low` and `high`."""
        first = value if isinstance(value, Expr) else arith.as_index(int(value))
        buffer = Buffer(self.unique(name), first.type, 1, low=low, high=high)
        self.emit(Alloc(buffer))
        self.assign(buffer.slots[0], first)
        return buffer.slots[0]

    def assign(self, slot: Slot, value: Operand) -> None:
        self.emit(
            Set(slot, value if isinstance(value, Expr) else values.constant(value, slot.type))
        )

    def registers(self, name: str, type_: Type, slots: int) -> Buffer:
        """Per-lane slots, rounded up to whole registers."""
        per_register = max(1, self.caps.register_bytes * 8 // (self.caps.lanes * type_.bits))
        count = arith.round_up(slots, per_register)
        buffer = Buffer(self.unique(name), type_.with_lanes(self.caps.lanes), count)
        self.emit(Alloc(buffer))
        return buffer

    def staging(self, name: str, size_bytes: int, alignment: int) -> Expr:
        """A pointer to new staging memory."""
        buffer = Buffer(self.unique(name), U8, size_bytes, Space.STAGING, alignment)
        self.prologue.insert(0, Alloc(buffer))
        return Address(buffer)

    def shared_staging(self, name: str, size_bytes: int, alignment: int, key: Hashable) -> Expr:
        """The same memory for all who ask with these arguments."""
        if (whole := (name, size_bytes, alignment, key)) not in self._shared:
            self._shared[whole] = self.staging(name, size_bytes, alignment)
        return self._shared[whole]

    def named_buffer(self, name: str, make: Callable[[], Buffer]) -> Buffer:
        """The buffer kept under this name, made for the whole kernel when first asked for."""
        if name not in self._buffers:
            with self.writing_to(self.prologue):
                self._buffers[name] = make()
        return self._buffers[name]

    def tensor_map(self, name: str, unnamed: TensorMap) -> str:
        if unnamed not in self._tensor_maps:
            self._tensor_maps[unnamed] = self.unique(f"{name}_map")
        return self._tensor_maps[unnamed]

    def barrier(self, warpgroup_size: int | None = None) -> None:
        """For all the consumers, or for each warpgroup of so many neighbouring ones."""
        size = warpgroup_size or self.consumers
        everyone = size == self.consumers + self.producers
        # Barrier 0 counts the producers too, 1 is the consumers', and each warpgroup has its own
        # after.
        number = 0 if everyone or size == 1 else 1 if size == self.consumers else None
        self.emit(
            Barrier(arith.as_index(2 + self.consumer // size if number is None else number), size)
        )

    def finish(self) -> Kernel:
        """The parameters are the variables that the kernel uses and does not define."""
        opening = [Barrier(arith.as_index(0), self.consumers + self.producers)] * bool(
            self.producers
        )
        body = (*self.prologue, *opening, *self.body, *self.ending)
        maps = tuple(replace(m, name=name) for m, name in self._tensor_maps.items())
        mentioned = {
            self.groups,
            *(x for m in maps for x in (m.pointer, *m.sizes, *m.strides_bytes)),
        }
        defined = {self.group, self.subgroup, self.lane}
        for stmt in statements_of(body):
            mentioned.update(expressions_of(stmt))
            if isinstance(stmt, Let | For):
                defined.add(stmt.var if isinstance(stmt, Let) else stmt.index)
        used = {leaf for x in mentioned for leaf in x.free if isinstance(leaf, Var)}
        return Kernel(
            re.sub(r"\W", "_", self.name, flags=re.ASCII),
            tuple(sorted(used - defined, key=lambda var: var.name)),
            self.groups,
            self.group,
            self.subgroup,
            self.lane,
            body,
            maps,
            roles=self.roles,
            resident_groups=self.resident_groups,
            requirements=self.requirements.reduced(),
            notes=tuple(self._notes),
            noted=tuple(self._notes.values()),
        )
