"""Running a descriptor, or a kernel made with the builder, on any target."""

import numpy as np

from tilewright.bench.runner import run_task
from tilewright.ir.expr import variable
from tilewright.ir.kernel import Program
from tilewright.ir.types import Space, pointer_type
from tilewright.passes.pipeline import lower_program
from tilewright.problems.tasks import Options

SOURCE = variable("source", pointer_type(Space.GLOBAL), multiple=64)
RESULT = variable("result", pointer_type(Space.GLOBAL), multiple=64)


def task_of(descriptor, deconv=False, **options):
    chosen = Options(transposed=deconv)
    for name, text in options.items():
        chosen = chosen.updated(name, text)
    (task,) = chosen.tasks(descriptor)
    return task


def assert_right(task, target):
    """Returns the name of the schedule."""
    outcome = run_task(task, target, timed=False)
    assert outcome.status == "ok", f"{task}: {outcome.message}"
    return outcome.schedule


def aligned(values, shift_bytes=0):
    """A dense copy that starts so far past a multiple of 64 bytes."""
    memory = np.zeros(values.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + shift_bytes
    copy = np.ndarray(values.shape, values.dtype, memory, start)
    copy[...] = values
    return copy


def loaded(target, kernel, source, result, sizes=()):
    """A function of the sizes' values that runs the kernel from `source` into `result`."""
    program = lower_program(Program((SOURCE, RESULT), (kernel,), sizes), target.capabilities)
    executable = target.load(program, [(0, source.nbytes), (0, result.nbytes)])
    return lambda *values: executable([source.ctypes.data, result.ctypes.data], values)
