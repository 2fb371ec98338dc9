"""The statements that order work: queues, fences, barriers and mbarriers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from tilewright.ir import stmt as s
from tilewright.ir.expr import Expr
from tilewright.ir.types import Space
from tilewright.targets.interpreter.clocks import FINISHED, MAX_MBARRIERS, Work
from tilewright.targets.interpreter.context import Context, require_space
from tilewright.targets.interpreter.fault import Fault, require
from tilewright.targets.interpreter.mbarriers import Mbarrier
from tilewright.targets.interpreter.state import Meeting, Pause, Step, Subgroup
from tilewright.targets.interpreter.values import require_aligned

_MBARRIER_BYTES = 8


def compile_commit(commit: s.Commit, context: Context) -> Step:
    work = Work[commit.queue.name]
    return lambda subgroup: subgroup.queues[work].committed.append(subgroup.knowledge.issued[work])


def compile_wait(wait: s.Wait, context: Context) -> Step:
    work = Work[wait.queue.name]

    def run(subgroup: Subgroup) -> None:
        queue = subgroup.queues[work]
        while len(queue.committed) > wait.pending:
            ticket = queue.committed.popleft()
            queue.land_through(ticket)
            subgroup.knowledge.finish(work, ticket)

    return run


def compile_fence(fence: s.Fence, context: Context) -> Step:
    if fence.kind is s.FenceKind.PROXY:
        return lambda subgroup: subgroup.knowledge.fence()
    return lambda subgroup: subgroup.registers.unfenced.clear()


def compile_barrier(barrier: s.Barrier, context: Context) -> Step:
    if barrier.subgroups == 1:
        return lambda subgroup: subgroup.knowledge.join_lanes()
    number_of = context.uniform(barrier.number)

    def run(subgroup: Subgroup) -> Iterator[Pause]:
        meetings, number = subgroup.group.meetings, number_of(subgroup)
        meeting = meetings.setdefault(number, Meeting(number, barrier.subgroups))
        if meeting.expected != barrier.subgroups:
            raise Fault(f"disagrees on the count of {meeting}")
        subgroup.knowledge.join_lanes()
        meeting.arrived.append(subgroup.knowledge)
        if len(meeting.arrived) == meeting.expected:
            del meetings[number]
            joined = np.max([member.clock for member in meeting.arrived], axis=0)
            for member in meeting.arrived:
                member.learn(joined)
        yield Pause(lambda: len(meeting.arrived) == meeting.expected, meeting)

    return run


def _mbarrier_address(pointer: Expr, context: Context) -> Callable[[Subgroup], int]:
    context.require_supported(context.capabilities.mbarriers, "mbarriers")
    require_space(pointer, Space.STAGING)
    return context.uniform(pointer)


def mbarrier_finder(pointer: Expr, context: Context) -> Callable[[Subgroup], Mbarrier]:
    address_of = _mbarrier_address(pointer, context)

    def find(subgroup: Subgroup) -> Mbarrier:
        group, address = subgroup.group, address_of(subgroup)
        mbarrier = group.mbarriers.get(address)
        if mbarrier is None or not subgroup.knowledge.knows(*mbarrier.stamp):
            raise Fault("uses an mbarrier that is not known to have been set up")
        require(group.staging.last_write(address) == mbarrier.stamp, "the mbarrier was overwritten")
        return mbarrier

    return find


def compile_init_mbarrier(init: s.InitMbarrier, context: Context) -> Step:
    address_of, reach = (
        _mbarrier_address(init.mbarrier, context),
        context.placement.reach(init.mbarrier),
    )
    require(init.arrivals > 0, "an mbarrier needs at least one arrival")

    def run(subgroup: Subgroup) -> None:
        group, who, address = subgroup.group, subgroup.knowledge, address_of(subgroup)
        require_aligned(address, _MBARRIER_BYTES, "the mbarrier")
        stamp = who.agent(Work.WRITE), who.issue(Work.WRITE)
        group.staging.note_write(who, stamp, address + np.arange(_MBARRIER_BYTES), reach)
        if address not in group.mbarriers:
            require(
                len(group.mbarriers) < MAX_MBARRIERS, f"has more than {MAX_MBARRIERS} mbarriers"
            )
            agent = group.agents.first_mbarrier + len(group.mbarriers)
            group.mbarriers[address] = Mbarrier(agent, group.agents.new_clock())
        group.mbarriers[address].set_up(init.arrivals, stamp)

    return run


def compile_arrive(arrive: s.Arrive, context: Context) -> Step:
    find = mbarrier_finder(arrive.mbarrier, context)

    def run(subgroup: Subgroup) -> Iterator[Pause]:
        find(subgroup).arrive(1, subgroup.knowledge.clock, arrive.expect_bytes)
        yield Pause()

    return run


def compile_arrive_when_copied(arrive: s.ArriveWhenCopied, context: Context) -> Step:
    find = mbarrier_finder(arrive.mbarrier, context)

    def run(subgroup: Subgroup) -> Iterator[Pause]:
        who, queue = subgroup.knowledge, subgroup.queues[Work.COPY]
        clock, ticket = who.clock.copy(), who.issued[Work.COPY]
        clock[FINISHED, who.agent(Work.COPY)] = ticket
        find(subgroup).arrive(context.lanes, clock, landing=lambda: queue.land_through(ticket))
        yield Pause()

    return run


def compile_await_mbarrier(wait: s.AwaitMbarrier, context: Context) -> Step:
    find, parity_of = mbarrier_finder(wait.mbarrier, context), context.uniform(wait.parity)

    def run(subgroup: Subgroup) -> Iterator[Pause]:
        mbarrier, parity = find(subgroup), parity_of(subgroup)
        require(parity in (0, 1), f"the parity is {parity}, not 0 or 1")
        yield Pause(lambda: mbarrier.can_pass(parity), mbarrier)
        mbarrier.pass_phase(parity)
        subgroup.knowledge.learn(mbarrier.released)

    return run


def compile_overlap(_: s.AwaitLastLaunch | s.StartNextLaunch, context: Context) -> Step:
    """The interpreter runs one launch at a time."""
    context.require_supported(context.capabilities.overlaps_launches, "launches that overlap")
    return lambda subgroup: None


def compile_register_budget(budget: s.SetRegisterBudget, context: Context) -> Step:
    capabilities = context.capabilities
    supported = capabilities.register_budgets and 0 < budget.count <= capabilities.registers
    context.require_supported(supported, f"a budget of {budget.count} registers")
    return lambda subgroup: None
