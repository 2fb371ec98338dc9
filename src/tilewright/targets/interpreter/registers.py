"""The variables and register slots of one subgroup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tilewright.ir.expr import Expr, Slot
from tilewright.targets.interpreter.fault import Fault
from tilewright.targets.interpreter.values import Array, Value, dtype_of, is_exact


class Registers:
    """A subgroup's values, with checks for reads of unwritten or busy registers.

    A slot that may not be read is missing from `values`, so that a good read costs nothing.
    """

    def __init__(self, lanes: int, values: dict[Expr, Value]) -> None:
        self.lanes = lanes
        self.values = values
        self.complaints: dict[Slot, str] = {}  # slots set to what their buffer rules out
        self.unfenced: set[Slot] = set()  # written since the last multiply fence
        # The ticket of the last unfinished multiply that uses each slot.
        self.busy: dict[Slot, int] = {}
        # For the accumulators among those: the instruction, and the value that its wait will show.
        self.accumulating: dict[Slot, tuple[str, Array]] = {}

    def unreadable(self, slot: Slot) -> Fault:
        if slot in self.accumulating:
            return Fault(f"reads {slot} before the wait for the multiply that writes it")
        return Fault(self.complaints.get(slot, f"reads {slot}, which was never written"))

    def read(self, slot: Slot) -> Value:
        try:
            return self.values[slot]
        except KeyError:
            raise self.unreadable(slot) from None

    def write(self, slot: Slot, value: Value) -> None:
        if slot in self.busy:
            raise Fault(f"writes {slot} before the wait for the multiply that uses it")
        self.values[slot] = value
        self.unfenced.add(slot)

    def poison(self, slot: Slot, complaint: str) -> None:
        """A wrong value does no harm until it is read: a loop may step once past its end."""
        del self.values[slot]
        self.complaints[slot] = complaint

    def forget(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self.values.pop(slot, None)
            self.complaints.pop(slot, None)
            self.accumulating.pop(slot, None)

    def read_rows(self, slots: Sequence[Slot]) -> Array:
        """One row of lanes for each slot."""
        rows = np.empty((len(slots), self.lanes), dtype_of(slots[0].type))
        for position, slot in enumerate(slots):
            rows[position] = self.read(slot)
        return rows

    def write_rows(self, slots: Sequence[Slot], rows: Array) -> None:
        for slot, row in zip(slots, rows, strict=True):
            if slot.type.lanes > 1:
                self.write(slot, row)
            else:
                self.write(slot, int(row[0]) if is_exact(slot.type) else row[0])

    def read_bytes(self, slots: Sequence[Slot]) -> Array:
        """For each lane, the bytes of its slots."""
        return np.ascontiguousarray(self.read_rows(slots).T).view(np.uint8)

    def write_bytes(self, slots: Sequence[Slot], data: Array) -> None:
        self.write_rows(slots, np.ascontiguousarray(data).view(dtype_of(slots[0].type)).T.copy())
