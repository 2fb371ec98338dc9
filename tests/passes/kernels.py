"""Small kernels built by hand, and a way to run them."""

from dataclasses import replace

import numpy as np

from tilewright.ir import values
from tilewright.ir.arith import as_index
from tilewright.ir.expr import TRUE, Buffer, Slot, variable
from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.stmt import Action, BlockShape, For, Send, Send2D
from tilewright.ir.types import BF16, F32, INDEX, Space, pointer_type
from tilewright.ir.walk import statements_of
from tilewright.targets.cpu.table import AVX512
from tilewright.targets.interpreter.target import InterpreterTarget

LANES = 16
VECTOR = F32.with_lanes(LANES)
SOURCE = variable("source", pointer_type(Space.GLOBAL), multiple=64)
RESULT = variable("result", pointer_type(Space.GLOBAL), multiple=64)
LANE = variable("lane", INDEX.with_lanes(LANES), 0, LANES - 1)
GROUP = variable("group", INDEX, 0, 1)

PLAIN = AVX512
WITH_HEADERS = replace(
    PLAIN,
    linear=replace(PLAIN.linear, header_bytes_per_slot=8),
    zero_page_bytes=0,
)


def kernel_of(*body, sizes=(), subgroups=1, **fields):
    subgroup = variable("subgroup", INDEX, 0, subgroups - 1)
    parameters = (SOURCE, RESULT, *sizes)
    return Kernel("example", parameters, as_index(2), GROUP, subgroup, LANE, body, **fields)


def counter(name, trips):
    return variable(name, INDEX, 0, as_index(trips).high - 1)


def loop(index, *body, start=0, stop=None, step=1):
    stop = index.high + 1 if stop is None else stop
    return For(index, as_index(start), as_index(stop), as_index(step), body)


def register(name, type_=VECTOR):
    return Slot(Buffer(name, type_, 1), 0)


def load(slot, offset, mask=TRUE, fill=None, pointer=SOURCE):
    offset = as_index(offset)
    is_block = slot.type.lanes > offset.type.lanes
    return Send(Action.LOAD, is_block, F32, 1, pointer, offset, (slot,), mask, fill)


def store(slot, offset, mask=TRUE, pointer=RESULT):
    return replace(load(slot, offset, mask, pointer=pointer), action=Action.STORE)


def load_2d(offset, x, y, height=50):
    """A block of 2x32x16 from a bfloat16 surface 100 wide, with a pitch of 104."""
    slots = Buffer("block", BF16.with_lanes(LANES), 64).slots
    fields = map(as_index, (offset, 200, height, 208, x, y))
    return Send2D(Action.LOAD, BlockShape(16, 2, 32, 16), SOURCE, *fields, slots, 1)


def floats(index):
    return values.cast(index, F32)


def find(kind, block):
    return [stmt for stmt in statements_of(block) if isinstance(stmt, kind)]


def run(kernel, capabilities=PLAIN, sizes=None, source=None):
    """What the interpreter leaves in the result, which starts as zeros."""
    sizes = sizes or {}
    if source is None:
        source = np.random.default_rng(0).standard_normal(4096)
    memory = np.zeros(2 * len(source) + 16, np.float32)
    arrays = memory[-memory.ctypes.data % 64 // 4 :][: 2 * len(source)].reshape(2, -1)
    arrays[0] = source
    program = Program((SOURCE, RESULT), (kernel,), tuple(sizes))
    executable = InterpreterTarget(capabilities).load(program, [(0, a.nbytes) for a in arrays])
    executable([a.ctypes.data for a in arrays], list(sizes.values()))
    return arrays[1]
