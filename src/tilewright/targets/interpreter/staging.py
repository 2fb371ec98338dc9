"""One group's staging memory, with the race detector that `clocks` describes.

Each byte remembers its last write, and each agent's last read. Methods take the address of each
byte, and the buffers that the statement can mean.
"""

from __future__ import annotations

import numpy as np

from tilewright.targets.interpreter.clocks import FENCED, FINISHED, Agents, Knowledge, Work
from tilewright.targets.interpreter.fault import Fault
from tilewright.targets.interpreter.placement import Place, Placement
from tilewright.targets.interpreter.values import Array, Value

EVERY_LANE = -1
_NO_LANE = -2
_UNWRITTEN, _SOME_BUFFER = 0, -1


def swizzle(addresses: Array, row_bytes: int) -> Array:
    """XORs the number of a row's 16-byte piece with the number of its 128-byte line."""
    return addresses ^ ((addresses >> 7) % (row_bytes // 16) << 4) if row_bytes else addresses


def _name_byte(address: int, reach: tuple[Place, ...]) -> str:
    near = min(reach, key=lambda place: max(place.start - address, address - place.stop + 1))
    return f"byte {address - near.start} of {near.name}"


def _buffer_number(at: Array, reach: tuple[Place, ...]) -> int:
    low, high = at.min(), at.max()
    holders = [place for place in reach if place.start <= low and high < place.stop]
    if holders:
        return holders[0].number if len(holders) == 1 else _SOME_BUFFER
    stray = np.ones(at.shape, bool)
    for place in reach:
        stray &= (at < place.start) | (at >= place.stop)
    if stray.any():
        where = _name_byte(at[stray][0], reach) if reach else "there is no staging memory"
        raise Fault(f"out of bounds: {where}")
    return _SOME_BUFFER


class Staging:
    def __init__(self, placement: Placement, agents: Agents) -> None:
        size = placement.size_bytes
        self.data = np.zeros(size, np.uint8)
        self._agents = agents
        self._buffer = np.full(size, _UNWRITTEN, np.int16)
        self._writer = np.zeros(size, np.int16)
        self._writing_lane = np.zeros(size, np.int8)
        self._write_ticket = np.zeros(size, np.int32)
        self._read_tickets: dict[int, Array] = {}
        self._last_read: dict[int, int] = {}

    def forget(self, place: Place) -> None:
        self._buffer[place.start : place.stop] = _UNWRITTEN

    def last_write(self, address: int) -> tuple[int, int]:
        return int(self._writer[address]), int(self._write_ticket[address])

    def _race(self, verb: str, address: int, reach: tuple[Place, ...], agent: int) -> Fault:
        other = self._agents.describe(agent)
        where = _name_byte(address, reach)
        return Fault(f"race: {verb} {where}, but {other} of it is not known to have finished")

    def note_read(
        self, who: Knowledge, work: Work, at: Array, reach: tuple[Place, ...], lanes: Value = None
    ) -> None:
        """`lanes` says which lane reads each byte; without it, TMA or a descriptor does."""
        if not at.size:
            return
        number, held = _buffer_number(at, reach), self._buffer.take(at)
        if (held != number).any():
            known = (held != _SOME_BUFFER) & (held != number)
            missing = held == _UNWRITTEN if number == _SOME_BUFFER else known
            if missing.any():
                where = _name_byte(at[missing][0], reach)
                raise Fault(f"reads {where}, which was never written, or not yet (a race)")
        writers, tickets = self._writer.take(at), self._write_ticket.take(at)
        unordered = tickets > who.clock[FINISHED].take(writers)
        if unordered.any():
            foreign = unordered & (tickets > who.lane_clock[writers])
            if foreign.any():
                raise self._race("reads", at[foreign][0], reach, writers[foreign][0])
            wrote = self._writing_lane[at]
            exchanged = unordered & (wrote != EVERY_LANE)
            exchanged &= wrote != (_NO_LANE if lanes is None else lanes)
            if exchanged.any():
                where = _name_byte(at[exchanged][0], reach)
                raise Fault(f"race: reads {where} with no barrier since another lane wrote it")
        if lanes is None and writers.min() < self._agents.first_mbarrier:
            unfenced = writers < self._agents.first_mbarrier
            unfenced &= tickets > who.clock[FENCED].take(writers)
            if unfenced.any():
                where = _name_byte(at[unfenced][0], reach)
                writer = self._agents.describe(writers[unfenced][0])
                raise Fault(f"reads {where} with no proxy fence since {writer}")
        agent = who.agent(work)
        if agent not in self._read_tickets:
            self._read_tickets[agent] = np.zeros(len(self.data), np.int32)
        self._read_tickets[agent][at] = self._last_read[agent] = who.issue(work)

    def _require_fenced(self, who: Knowledge, at: Array, reach: tuple[Place, ...]) -> None:
        """A TMA load can overtake the lanes' accesses, whatever mbarrier lies between them."""
        fenced, writers = who.clock[FENCED], self._writer.take(at)
        by_lanes = writers < self._agents.first_mbarrier
        late = writers[by_lanes & (self._write_ticket.take(at) > fenced.take(writers))].tolist()
        late += [
            agent
            for agent, tickets in self._read_tickets.items()
            if agent % len(Work) == Work.READ and tickets.take(at).max() > fenced[agent]
        ]
        if late:
            where, access = _name_byte(at.min(), reach), self._agents.describe(late[0])
            raise Fault(f"starts a TMA load at {where} with no proxy fence since {access}")

    def note_write(
        self,
        who: Knowledge,
        stamp: tuple[int, int],
        at: Array,
        reach: tuple[Place, ...],
        lanes: Value = EVERY_LANE,
    ) -> None:
        """`stamp` is the agent and the ticket of the write."""
        if not at.size:
            return
        number = _buffer_number(at, reach)
        known = np.maximum(who.clock[FINISHED], who.lane_clock)
        writers = self._writer.take(at)
        unordered = self._write_ticket.take(at) > known.take(writers)
        if unordered.any():
            raise self._race("writes", at[unordered][0], reach, writers[unordered][0])
        for agent, last in self._last_read.items():
            if last > known[agent]:
                unordered = self._read_tickets[agent].take(at) > known[agent]
                if unordered.any():
                    raise self._race("writes", at[unordered][0], reach, agent)
        if stamp[0] >= self._agents.first_mbarrier:
            self._require_fenced(who, at, reach)
        self._buffer[at] = number
        self._writer[at], self._write_ticket[at] = stamp
        self._writing_lane[at] = lanes
