"""What a program asks of its machine: registers, shared memory, arithmetic and bandwidth."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilewright.ir.estimate import typical
from tilewright.ir.kernel import Program
from tilewright.plan.capabilities import Capabilities
from tilewright.report.advice import multiplies_of
from tilewright.report.page import Resources, Work
from tilewright.targets.cuda.driver import entry_name
from tilewright.tensor.view import View


def resources_of(program: Program, ptxas_log: str) -> list[Resources]:
    """The log is empty for any target but CUDA."""
    found = []
    for position, kernel in enumerate(program.kernels):
        own = ptxas_log.partition(f"function '{entry_name(kernel.name, position)}'")[2]
        counts = re.search(r"(\d+) bytes spill stores.*?Used (\d+) registers", own, re.DOTALL)
        registers, spilled = (int(counts[2]), int(counts[1])) if counts else (None, None)
        found.append(Resources(kernel.name, registers, spilled, kernel.staging_bytes))
    return found


def work_of(flops: int, views: Sequence[View], program: Program, caps: Capabilities) -> Work:
    """Each array counts once, at the rate of the best instruction for the type that is used."""
    arrays = dict.fromkeys(program.arrays, 0)
    touched = dict.fromkeys(arrays, 0)
    for view in views:
        for pointer in arrays.keys() & view.pointer.free:
            arrays[pointer] = typical(view.indexing.shape.elements) * view.type.bytes
            touched[pointer] += typical(view.sizes.elements) * view.type.bytes
    instructions = (x.instruction for kernel in program.kernels for x in multiplies_of(kernel))
    used = {(i.a_type, bool(i.spelling)) for i in instructions}
    alike = [i for i in caps.instructions.values() if (i.a_type, bool(i.spelling)) in used]
    plain = [i for i in caps.multiplies if not i.spelling]
    best = max(i.m * i.n * i.k / i.clocks for i in alike or plain)
    hertz = caps.rates.clock_ghz * 1e9
    return Work(
        flops,
        sum(map(min, arrays.values(), touched.values())),
        2 * best * caps.rates.processors * hertz,
        caps.rates.memory_bytes_per_clock * hertz,
    )
