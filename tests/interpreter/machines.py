"""Small capability tables written from the hardware's manuals, and a way to run a bare body."""

from dataclasses import replace

import numpy as np
import pytest

from tilewright.errors import ExecutionError
from tilewright.ir.expr import Address, Buffer, Const, variable
from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.stmt import Action, Alloc, BlockShape, Send, Set, Transform
from tilewright.ir.types import BF16, F32, INDEX, Space, pointer_type
from tilewright.ir.values import constant
from tilewright.plan.capabilities import (
    Block2DRules,
    Capabilities,
    Im2colLimits,
    LinearRules,
    MultiplyInstruction,
    Rates,
    TmaRules,
)
from tilewright.plan.costs import Costs
from tilewright.targets.interpreter.target import InterpreterTarget
from tilewright.tensor.fragment import COPIES, LANE, SLOT, SUBGROUP, FragmentLayout

_QUADS = ("m", 8, LANE), ("m", 2, SLOT)
_SUMS = FragmentLayout.of(
    ("n", 2, SLOT), ("n", 4, LANE), *_QUADS, ("n", 4, SLOT), ("m", 4, SUBGROUP)
)
_A = FragmentLayout.of(("k", 2, SLOT), ("k", 4, LANE), *_QUADS, ("k", 2, SLOT), ("m", 4, SUBGROUP))
WGMMA = MultiplyInstruction("wgmma", BF16, BF16, F32, 16, _SUMS, None, None, 1, "w", False, True)
FMA = MultiplyInstruction(
    "fma",
    *(F32, F32, F32, 1),
    FragmentLayout.of(("n", 32, LANE)),
    FragmentLayout.of((COPIES, 32, LANE)),
    FragmentLayout.of(("n", 32, LANE)),
    clocks=1,
)
HOPPER = Capabilities(
    name="hopper",
    lanes=32,
    register_bytes=128,
    registers=255,
    processor_registers=2048,
    subgroups=32,
    staging_bytes=2**16,
    cache_line_bytes=128,
    linear=LinearRules(slot_bytes=16, slots=32),
    multiplies=(
        WGMMA,
        replace(WGMMA, name="wgmma.registers", a=_A, transposes=False),
        FMA,
        replace(FMA, name="tf32", reduced_precision=True),
    ),
    rates=Rates(1, 1, 1, 1, 1, 1),
    costs=Costs({}),
    tma=TmaRules(gather=(Im2colLimits(2**15, 2**16), Im2colLimits(128, 256))),
    async_copy_bytes=(4, 8, 16),
    matrix_moves=frozenset({Action.LOAD, Action.STORE}),
    mbarriers=True,
    register_budgets=True,
)

PLAIN = BlockShape(16, 1, 8, 16)
VNNI = BlockShape(16, 1, 16, 16, Transform.VNNI)
TRANSPOSED = BlockShape(32, 1, 16, 8, Transform.TRANSPOSE)
TALL = BlockShape(32, 1, 32, 8, Transform.TRANSPOSE)
NARROW = BlockShape(32, 2, 4, 8)
WIDE = BlockShape(8, 1, 2, 32)
STORED = BlockShape(32, 1, 8, 16)
DPAS = MultiplyInstruction(
    "dpas",
    *(BF16, BF16, F32, 16),
    FragmentLayout.of(("n", 16, LANE), ("m", 8, SLOT)),
    FragmentLayout.of(("k", 16, LANE), ("m", 8, SLOT)),
    FragmentLayout.of(("n", 16, LANE), ("k", 16, SLOT)),
    clocks=1,
)
XE = Capabilities(
    name="xe",
    lanes=16,
    register_bytes=64,
    registers=128,
    processor_registers=1024,
    subgroups=8,
    staging_bytes=2**16,
    cache_line_bytes=64,
    linear=LinearRules(8, 32, block_bytes=512, block_load_alignment=4, block_store_alignment=16),
    multiplies=(DPAS,),
    rates=HOPPER.rates,
    costs=HOPPER.costs,
    block_2d=Block2DRules(
        (
            *((Action.LOAD, shape) for shape in (PLAIN, VNNI, TRANSPOSED, TALL, NARROW, WIDE)),
            (Action.STORE, STORED),
            (Action.PREFETCH, PLAIN),
        )
    ),
)

X, Y, Z = (variable(name, pointer_type(Space.GLOBAL)) for name in "xyz")
GROUP = variable("group", low=0, high=1023)


def index(value):
    return Const(value, INDEX) if isinstance(value, int) else value


def aligned(values, dtype=None):
    """A copy that starts on a multiple of 64 bytes."""
    values = np.asarray(values, dtype)
    raw = np.zeros(values.nbytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    array = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def staged(name, size_bytes, alignment=1024):
    return Address(Buffer(name, F32, size_bytes // 4, Space.STAGING, alignment))


def send(action, slots, pointer, offset=0, block=False, **more):
    slots = tuple(slots)
    type_ = slots[0].type.scalar
    return Send(action, block, type_, len(slots), pointer, index(offset), slots, **more)


def load(*fields, **more):
    return send(Action.LOAD, *fields, **more)


def store(*fields, **more):
    return send(Action.STORE, *fields, **more)


def zeroed(slots):
    return [Set(slot, constant(0, slot.type)) for slot in slots]


def rejected(cause):
    return pytest.raises(ExecutionError, match=cause)


class Machine:
    """Makes the variables of one kernel, and runs it on the arrays `X`, `Y` and `Z`."""

    def __init__(self, capabilities=HOPPER, subgroups=1, seed=0):
        self.target = InterpreterTarget(capabilities, seed)
        lanes = capabilities.lanes
        self.lane = variable("lane", INDEX.with_lanes(lanes), 0, lanes - 1)
        self.subgroup = variable("subgroup", low=0, high=subgroups - 1)
        self.buffers = []

    def registers(self, type_, count=1, uniform=False, **bounds):
        lanes = 1 if uniform else self.lane.type.lanes
        buffer = Buffer(f"r{len(self.buffers)}", type_.with_lanes(lanes), count, **bounds)
        self.buffers.append(buffer)
        return buffer.slots

    def kernel(self, body, parameters, groups=1, **fields):
        body = (*map(Alloc, self.buffers), *body)
        ids = GROUP, self.subgroup, self.lane
        return Kernel("test", parameters, index(groups), *ids, body, **fields)

    def run(self, body, *arrays, **fields):
        pointers = (X, Y, Z)[: len(arrays)]
        program = Program(pointers, (self.kernel(body, pointers, **fields),))
        executable = self.target.load(program, [(0, array.nbytes) for array in arrays])
        executable([array.ctypes.data for array in arrays])
        return executable.counts
