"""Builds and lowers the benchmark suites for three machines, and prints what share of each room's
lines that executed, as JSON.

    python tests/design/compile_suites.py [SHARE]

Coverage only grows, so with a share it stops as soon as every room has reached it.
"""

import importlib.util
import itertools
import json
import sys
from pathlib import Path

import coverage

SOURCE = Path(importlib.util.find_spec("tilewright").origin).parent
ROOMS = ("tensor", "plan", "passes")


def compile_problems():
    """Yields after each problem. Imports count, so they are made only once tracing is on."""
    import tilewright as tw
    from tilewright.bench.calls import call_for
    from tilewright.bench.suite import load_suite
    from tilewright.problems.tasks import Task
    from tilewright.runtime.arrays import Placeholder
    from tilewright.targets.cpu.table import AVX512
    from tilewright.targets.cuda.table import SM90
    from tilewright.targets.interpreter.target import InterpreterTarget
    from tilewright.targets.xe.table import PVC

    def varied_first(suite):
        entries = sorted(load_suite(suite), key=lambda entry: entry.family)
        families = [list(group) for _, group in itertools.groupby(entries, lambda e: e.family)]
        return [entry for row in itertools.zip_longest(*families) for entry in row if entry]

    for on_cpu, on_gpu in zip(varied_first("cpu"), varied_first("gpu"), strict=True):
        jobs = ((on_cpu, AVX512, "f32"), (on_gpu, SM90, "bf16"), (on_gpu, PVC, "bf16"))
        for (entry, table, type_name), layout in itertools.product(jobs, ("first", "last")):
            call = call_for(Task(entry.case, "fwd", type_name, layout))
            arrays = [Placeholder(x.shape, x.dtype, x.strides) for x in call.inputs]
            target = InterpreterTarget(table)  # only its table is used
            assert tw.explain(call.operation, *arrays, **call.geometry, target=target)._lowered
        yield


def executed_share(tracer, room):
    files = [tracer.analysis2(str(path)) for path in (SOURCE / room).glob("*.py")]
    return 1 - sum(len(file[3]) for file in files) / sum(len(file[1]) for file in files)


def main(enough=1.0):
    tracer = coverage.Coverage(data_file=None, include=[f"{SOURCE / room}/*" for room in ROOMS])
    tracer.start()
    for _ in compile_problems():
        tracer.stop()
        shares = {room: executed_share(tracer, room) for room in ROOMS}
        if min(shares.values()) >= enough:
            break
        tracer.start()
    print(json.dumps(shares))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
