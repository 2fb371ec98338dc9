"""A CPU's peak: float32 multiply-adds that touch no memory, on all threads."""

import timeit

import numpy as np

from tilewright.builder.access import store
from tilewright.builder.fragment import zeros
from tilewright.builder.kernel import Builder
from tilewright.ir import values
from tilewright.ir.expr import variable
from tilewright.ir.kernel import Program
from tilewright.ir.types import F32
from tilewright.passes.pipeline import lower_program
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.stored import pointer_to
from tilewright.targets.cpu.target import CpuTarget
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View

_STEPS = 2**15
_GROUPS_PER_THREAD = 8
_ROUNDS = 800  # about a second: a shared machine is slow for tenths of one at a time


def counting_program(caps: Capabilities, steps: int) -> tuple[Program, int]:
    """Each result is `steps` times the product of the two scalars. Also gives their number."""
    # Enough independent accumulators to hide the latency of every FMA unit.
    tile = Tile(n=caps.registers * 3 // 4 * caps.lanes)
    k = Builder("peak", caps, _GROUPS_PER_THREAD * caps.rates.processors)
    out, scalars = pointer_to("out", F32.bytes), (variable("a", F32), variable("b", F32))
    accumulator = zeros(
        k, "accumulator", FragmentLayout.of(("n", caps.lanes, LANE)).covering(tile), F32
    )
    with k.loop("step", steps):
        for total in accumulator.slots.values():
            k.assign(total, values.fma(*scalars, total))
    whole = Tile(n=k.groups * tile["n"])
    view = View.of("out", out, Layout.dense(F32, whole), whole)
    store(k, view.tile(tile, Coord(n=k.group * tile["n"])), accumulator)
    return lower_program(Program((out,), (k.finish(),), scalars=scalars), caps), int(whole["n"])


def peak_flops_per_second(name: str = "cpu") -> float:
    target = CpuTarget(name)
    program, results = counting_program(target.capabilities, _STEPS)
    run, out = target.load(program), np.empty(results, np.float32)
    times = timeit.repeat(lambda: run([out.ctypes.data], (), (1.0, 1.0)), number=1, repeat=_ROUNDS)
    return 2 * results * _STEPS / min(times)
