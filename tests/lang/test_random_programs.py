"""Random kernels with nested pipelines, chains and reductions, against a NumPy model."""

import random

import numpy as np
import pytest

from tests.lang.programs import Program
from tests.lang.support import steered
from tests.schedules.forcing import TABLES, with_processors
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.interpreter.target import InterpreterTarget

MACHINES = ("cpu", "sm90", "sm80", "pvc")


def check(program, machine, seed):
    """With one of the cheaper candidates, and so few processors that groups take several tiles."""
    chance = random.Random(seed)

    def shortlist(candidates):
        return [candidates[int(len(candidates) * chance.random() ** 4)], *candidates]

    is_cpu = machine == "cpu"
    target = CpuTarget() if is_cpu else InterpreterTarget(with_processors(TABLES[machine], 1))
    expected = program.expected()
    program.kernel()(**program.arrays, target=steered(target, shortlist))
    for name, want in expected.items():
        got = program.arrays[name]
        bound = 1e-2 if got.itemsize == 2 else 1e-6
        np.testing.assert_allclose(got.astype(float), want, bound, err_msg=program.source)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_is_right(seed):
    check(Program(seed, largest=40, pins=0), MACHINES[seed % len(MACHINES)], seed)
