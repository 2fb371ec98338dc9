"""Where a kernel's staging buffers lie, and which of them an address may point into."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.arith import round_up
from tilewright.ir.expr import Address, Buffer, Expr, Var
from tilewright.ir.kernel import Kernel
from tilewright.ir.rewrite import nodes_of
from tilewright.ir.stmt import Let, Set, Stmt
from tilewright.ir.types import Kind, Space
from tilewright.ir.walk import expressions_of, statements_of
from tilewright.targets.interpreter.fault import require

_LEAST_ALIGNMENT = 16


@dataclass(frozen=True)
class Place:
    number: int  # from 1
    name: str
    start: int
    stop: int


def is_staged(leaf: Var | Buffer) -> bool:
    return isinstance(leaf, Buffer) and leaf.space is Space.STAGING


class Placement:
    """The address of each staging buffer.

    A buffer that no pass has placed gets space of its own, after the others.
    """

    def __init__(self, kernel: Kernel) -> None:
        statements = list(statements_of(kernel.body))
        used = {leaf for s in statements for e in expressions_of(s) for leaf in e.free}
        buffers = [leaf for leaf in used if isinstance(leaf, Buffer) and is_staged(leaf)]
        self.size_bytes = kernel.staging_bytes
        self.places: dict[Buffer, Place] = {}
        for number, buffer in enumerate(sorted(buffers, key=lambda b: b.name), 1):
            free = round_up(self.size_bytes, max(buffer.alignment, _LEAST_ALIGNMENT))
            start = kernel.staging_offsets.get(buffer, free)
            require(start % buffer.alignment == 0, f"{buffer.name} is misaligned at {start}")
            self.places[buffer] = Place(number, buffer.name, start, start + buffer.bytes)
            self.size_bytes = max(self.size_bytes, start + buffer.bytes)
        self._origins: dict[Expr, set[Place]] = {Address(b): {p} for b, p in self.places.items()}
        self._follow_addresses(statements)

    def _follow_addresses(self, statements: list[Stmt]) -> None:
        """Passes move addresses into variables and slots, so trace them through those."""
        flows: list[tuple[Expr, Expr]] = []
        flows += [(s.var, s.value) for s in statements if isinstance(s, Let)]
        flows += [(s.slot, s.value) for s in statements if isinstance(s, Set)]
        flows = [flow for flow in flows if flow[0].type.kind is not Kind.FLOAT]
        changed = bool(self.places)
        while changed:
            changed = False
            for name, value in flows:
                new = self._origins_of(value) - self._origins_of(name)
                if new:
                    self._origins.setdefault(name, set()).update(new)
                    changed = True

    def _origins_of(self, value: Expr) -> set[Place]:
        return {place for node in nodes_of([value]) for place in self._origins.get(node, ())}

    def reach(self, *parts: Expr) -> tuple[Place, ...]:
        """The buffers that an address made of these parts may point into."""
        places = {place for part in parts for place in self._origins_of(part)}
        return tuple(sorted(places or self.places.values(), key=lambda place: place.number))
