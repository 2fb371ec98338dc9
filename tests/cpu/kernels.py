"""Small kernels built straight from IR nodes, so that these tests depend on nothing above it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (gives NumPy the narrow floats' names)
import numpy as np

from tilewright.ir import values
from tilewright.ir.arith import as_index
from tilewright.ir.expr import TRUE, ZERO, Buffer, Expr, Index, Slot, Var, variable
from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.stmt import Action, Alloc, Send, Set, Stmt
from tilewright.ir.types import ELEMENT_TYPES, INDEX, Space, Type, pointer_type
from tilewright.targets.cpu.target import CpuTarget

A, B, OUT = (variable(name, pointer_type(Space.GLOBAL)) for name in ("a", "b", "out"))
GROUP = variable("group", INDEX, 0, 2**20)


def move(action: Action, slots: Sequence[Slot], pointer: Expr, offset: Index = 0, **options):
    """A block message unless `is_block=False`."""
    is_block, mask = options.pop("is_block", True), options.pop("mask", TRUE)
    type_ = slots[0].type.scalar
    offset = as_index(offset)
    return Send(action, is_block, type_, len(slots), pointer, offset, (*slots,), mask, **options)


def load(slots: Sequence[Slot], pointer: Expr, offset: Index = 0, **options) -> Send:
    return move(Action.LOAD, slots, pointer, offset, **options)


def store(slots: Sequence[Slot], pointer: Expr, offset: Index = 0, **options) -> Send:
    return move(Action.STORE, slots, pointer, offset, **options)


def addresses(*arrays: np.ndarray) -> list[int]:
    return [array.ctypes.data for array in arrays]


@dataclass
class Machine:
    target: CpuTarget

    @property
    def lanes(self) -> int:
        return self.target.capabilities.lanes

    @property
    def lane(self) -> Var:
        return variable("lane", INDEX.with_lanes(self.lanes), 0, self.lanes - 1)

    def registers(self, name: str, type_: Type, count: int = 1) -> Buffer:
        return Buffer(name, type_.with_lanes(self.lanes), count)

    def kernel(self, body: Sequence[Stmt], groups: Index = 1, extra=(), **fields) -> Kernel:
        subgroup = variable("subgroup", INDEX, 0, 0)
        parameters = (A, B, OUT, *extra)
        return Kernel(
            "test", parameters, as_index(groups), GROUP, subgroup, self.lane, (*body,), **fields
        )

    def program(self, body: Sequence[Stmt], groups: Index = 1, **fields) -> Program:
        return Program((A, B, OUT), (self.kernel(body, groups, **fields),))

    def run(self, body: Sequence[Stmt], a, b, out, groups: int = 1, **fields) -> np.ndarray:
        self.target.load(self.program(body, groups, **fields))(addresses(a, b, out))
        return out

    def emit(self, value: Expr, offset: Index = ZERO) -> list[Stmt]:
        """Stores one element for each lane to `OUT`."""
        result = self.registers("result", value.type.scalar)
        return [Alloc(result), Set(result.slots[0], value), store(result.slots, OUT, offset)]

    def map_body(self, function: Callable[..., Expr], *types: Type) -> tuple[list[Stmt], Type]:
        inputs = [self.registers(f"input{i}", type_) for i, type_ in enumerate(types)]
        body: list[Stmt] = []
        for buffer, pointer in zip(inputs, (A, B), strict=False):
            body += [Alloc(buffer), load(buffer.slots, pointer, GROUP * buffer.bytes)]
        value = values.broadcast(function(*(x.slots[0] for x in inputs)), self.lanes)
        return body + self.emit(value, GROUP * self.lanes * value.type.bytes), value.type

    def map(self, function: Callable[..., Expr], *arrays: np.ndarray) -> np.ndarray:
        """Applies a function of one or two expressions to each element."""
        body, type_ = self.map_body(function, *(ELEMENT_TYPES[x.dtype.name] for x in arrays))
        groups = -(-arrays[0].size // self.lanes)
        padded = [np.resize(x, groups * self.lanes) for x in arrays]
        out = np.zeros(groups * self.lanes, type_.numpy_name)
        return self.run(body, padded[0], padded[-1], out, groups)[: arrays[0].size]
