"""Vector clocks: what a subgroup knows to have finished.

An *agent* does its work in order and numbers it with tickets. A subgroup is five agents: its
ordinary reads, its ordinary writes, and its three queues. An mbarrier is the agent of the TMA loads
that complete on it, with a ticket for each phase. A clock has each agent's last finished ticket.

Asynchronous work takes its ticket when it is issued, but enters a clock only at its wait. So
touching its memory in between is a race like any other, whichever subgroup happens to run first.
"""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from tilewright.targets.interpreter.values import Array

MAX_MBARRIERS = 256
# A clock's rows: the work that is finished, and the work that a proxy fence came after.
FINISHED, FENCED = 0, 1


class Work(IntEnum):
    READ = 0
    WRITE = 1
    COPY = 2
    TMA_STORE = 3
    MULTIPLY = 4


_DESCRIPTIONS = {
    Work.READ: "a read",
    Work.WRITE: "a write",
    Work.COPY: "an asynchronous copy",
    Work.TMA_STORE: "a TMA store",
    Work.MULTIPLY: "an asynchronous multiply",
}


class Agents:
    """The numbering of one group's agents: the subgroups' first, then the mbarriers'."""

    def __init__(self, subgroups: int) -> None:
        self.first_mbarrier = subgroups * len(Work)

    @staticmethod
    def of(subgroup: int, work: Work) -> int:
        return subgroup * len(Work) + work

    def new_clock(self) -> Array:
        return np.zeros((2, self.first_mbarrier + MAX_MBARRIERS), np.int32)

    def describe(self, agent: int) -> str:
        if agent >= self.first_mbarrier:
            return "a TMA load"
        subgroup, work = divmod(agent, len(Work))
        return f"{_DESCRIPTIONS[Work(work)]} by subgroup {subgroup}"


class Knowledge:
    """One subgroup's clock.

    A lane knows of its own writes and awaited copies at once, by `lane_clock`; the rest of the
    subgroup learns of them at a barrier.
    """

    def __init__(self, agents: Agents, subgroup: int) -> None:
        self.subgroup = subgroup
        self.clock = agents.new_clock()
        self.lane_clock = agents.new_clock()[FINISHED]
        self.issued = [0] * len(Work)

    def agent(self, work: Work) -> int:
        return Agents.of(self.subgroup, work)

    def issue(self, work: Work) -> int:
        self.issued[work] += 1
        if work <= Work.WRITE:
            self.finish(work, self.issued[work])
        return self.issued[work]

    def finish(self, work: Work, ticket: int) -> None:
        own = self.lane_clock if work in (Work.WRITE, Work.COPY) else self.clock[FINISHED]
        own[self.agent(work)] = ticket

    def knows(self, agent: int, ticket: int) -> bool:
        return bool(ticket <= max(self.clock[FINISHED, agent], self.lane_clock[agent]))

    def learn(self, clock: Array) -> None:
        np.maximum(self.clock, clock, out=self.clock)

    def join_lanes(self) -> None:
        self.clock[FINISHED] = np.maximum(self.clock[FINISHED], self.lane_clock)

    def fence(self) -> None:
        self.clock[FENCED] = np.maximum(self.clock.max(axis=0), self.lane_clock)
