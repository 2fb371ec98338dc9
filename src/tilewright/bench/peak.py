"""A CPU's peak: float32 multiply-adds that touch no memory, on all threads."""

import timeit

import numpy as np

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
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles.lowering.kernel import lower_tiles
from tilewright.tiles.nest import Nest
from tilewright.tiles.products import Distribution
from tilewright.tiles.writer import Writer

_STEPS = 2**15
_GROUPS_PER_THREAD = 8
_ROUNDS = 800  # about a second: a shared machine is slow for tenths of one at a time


def counting_program(caps: Capabilities, steps: int) -> tuple[Program, int]:
    """Each result is `steps` times the product of the two scalars. Also gives their number."""
    # Enough independent accumulators to hide the latency of every FMA unit.
    tile = Tile(n=caps.registers * 3 // 4 * caps.lanes)
    whole = Tile(n=_GROUPS_PER_THREAD * caps.rates.processors * tile["n"])
    out, scalars = pointer_to("out", F32.bytes), (variable("a", F32), variable("b", F32))
    t = Writer()
    sums = t.accumulator("n", F32)
    with t.loop(Nest.over(Tile(step=steps))):
        t.update(sums, values.fma(*scalars, sums))
    t.store(View.of("out", out, Layout.dense(F32, whole), whole), sums)
    home = Distribution(FragmentLayout.of(("n", caps.lanes, LANE)).covering(tile))
    kernel = lower_tiles(t.program("peak", Nest.over(whole, tile), home=home), caps)
    return lower_program(Program((out,), (kernel,), scalars=scalars), caps), int(whole["n"])


def peak_flops_per_second(name: str = "cpu") -> float:
    target = CpuTarget(name)
    program, results = counting_program(target.capabilities, _STEPS)
    run, out = target.load(program), np.empty(results, np.float32)
    times = timeit.repeat(lambda: run([out.ctypes.data], (), (1.0, 1.0)), number=1, repeat=_ROUNDS)
    return 2 * results * _STEPS / min(times)
