"""The kernel that measures a CPU's peak must do all the multiply-adds that it is credited with."""

import numpy as np

from tilewright.bench.peak import counting_program
from tilewright.targets.cpu.target import CpuTarget


def test_every_sum_is_made_in_an_instruction_of_its_own():
    target = CpuTarget()
    program, results = counting_program(target.capabilities, steps=100)
    out = np.zeros(results, np.float32)
    target.load(program)([out.ctypes.data], (), (2.0, 3.0))
    assert (out == 600).all()

    target = CpuTarget("cpu-avx2")
    assembly = target.assembly(counting_program(target.capabilities, steps=100)[0])
    assert assembly.count("vfmadd") == 12
