"""What a running group and its subgroups hold."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from tilewright.ir.expr import Expr
from tilewright.ir.stmt import Stmt
from tilewright.targets.interpreter.clocks import Agents, Knowledge, Work
from tilewright.targets.interpreter.global_memory import GlobalMemory
from tilewright.targets.interpreter.mbarriers import Mbarrier
from tilewright.targets.interpreter.registers import Registers
from tilewright.targets.interpreter.staging import Staging
from tilewright.targets.interpreter.values import Value


@dataclass(frozen=True)
class Pause:
    """What a subgroup yields to let the others run, until it is `ready` to go on."""

    ready: Callable[[], bool] = lambda: True
    awaited: object = None  # printed in a deadlock


@dataclass
class Meeting:
    """One use of a barrier, by the subgroups that arrive at it."""

    number: int
    expected: int
    arrived: list[Knowledge] = field(default_factory=list)

    def __str__(self) -> str:
        return f"barrier {self.number}, which has {len(self.arrived)} of {self.expected} subgroups"


class WorkQueue:
    """The effects of asynchronous work that have yet to land, by ticket."""

    def __init__(self) -> None:
        self.landings: deque[tuple[int, Callable[[], None]]] = deque()
        self.committed: deque[int] = deque()  # each unfinished group's last ticket

    def land_through(self, ticket: int) -> None:
        while self.landings and self.landings[0][0] <= ticket:
            self.landings.popleft()[1]()


@dataclass
class Group:
    number: int
    memory: GlobalMemory
    staging: Staging
    agents: Agents
    counts: Counter[str]
    meetings: dict[int, Meeting] = field(default_factory=dict)
    mbarriers: dict[int, Mbarrier] = field(default_factory=dict)


class Subgroup:
    def __init__(
        self, group: Group, number: int, registers: Registers, invariants: dict[Expr, Value]
    ) -> None:
        self.group = group
        self.number = number
        self.registers = registers
        self.values = registers.values
        self.knowledge = Knowledge(group.agents, number)
        self.queues = {work: WorkQueue() for work in (Work.COPY, Work.TMA_STORE, Work.MULTIPLY)}
        self.statement: Stmt | None = None
        self.invariants = invariants  # values that are the same in every group
        self.shared: dict[Expr, Value] = {}  # values that the current statement uses again

    def defer(self, work: Work, landing: Callable[[], None]) -> None:
        """Leaves the effect of the work that was just issued to the wait that covers it."""
        self.queues[work].landings.append((self.knowledge.issued[work], landing))


Evaluate: TypeAlias = Callable[[Subgroup], Value]
# A compiled statement. One that can wait returns a coroutine.
Step: TypeAlias = Callable[[Subgroup], Iterator[Pause] | None]
