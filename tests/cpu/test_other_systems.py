"""Whole problems for systems that CI lacks: Arm under an emulator, and others as object code."""

from dataclasses import replace

import pytest

from tests.cpu import emulating
from tests.schedules.cases import Tensor, convolution_case, dense_convolution, dense_matmul
from tests.schedules.forcing import cheapest_with, lowered, with_processors
from tests.schedules.running import assert_right
from tilewright.ir.types import BF16, F16, F32, S8, S32, U8
from tilewright.targets.cpu import dealing, executing, native, pool
from tilewright.targets.cpu.target import CpuTarget

LAST = (0, 2, 3, 1)


def summed_exactly(case):
    return replace(case, output=replace(case.output, type=S32))


def depthwise(type_):
    x, y = (Tensor(name, type_, (1, 10, 9, 11), LAST) for name in "xy")
    w = Tensor("w", type_, (10, 1, 3, 3))
    return convolution_case("conv", x, w, y, (1, 1), (1, 1), (1, 1), groups=10)


@pytest.mark.skipif(not emulating.IS_INSTALLED, reason="needs qemu-user and AArch64 binutils")
@pytest.mark.parametrize(
    ("name", "processor", "case", "word"),
    [
        ("cpu-neon", "cortex-a53", dense_convolution(F32, 1, 12, 9, 22), "tiled"),
        ("cpu-neon", "cortex-a53", dense_convolution(F32, 1, 16, 9, 20, order=()), "winograd"),
        ("cpu-neon", "cortex-a53", depthwise(F16), "sliding"),
        ("cpu-neon", "cortex-a53", dense_matmul(BF16, 9, 21, 30, (1, 0)), "staged"),
        ("cpu-neon", "cortex-a53", summed_exactly(dense_matmul(S8, 9, 21, 30)), "tiled"),
        ("cpu-neon-dot", "neoverse-n1", summed_exactly(dense_convolution(S8, 1, 10, 7, 9)), "dot"),
        ("cpu-neon-dot", "neoverse-n1", summed_exactly(dense_matmul(U8, 9, 21, 30)), "dot"),
    ],
)
def test_arm_code_is_right_under_an_emulator(name, processor, case, word, tmp_path):
    target = emulating.Emulated(name, processor, tmp_path)
    table = with_processors(target.capabilities, 2)
    assert_right(case, lowered(case, table, cheapest_with(word)), target)


@pytest.mark.parametrize(
    ("name", "triple", "magic"),
    [
        ("cpu-amx", "x86_64-unknown-linux-gnu", b"\x7fELF"),
        ("cpu-avx2-vnni", "x86_64-pc-windows-msvc", b"\x64\x86"),
        ("cpu-neon-dot", "arm64-apple-darwin", b"\xcf\xfa\xed\xfe"),
    ],
)
def test_layers_become_object_code_for_each_system(name, triple, magic):
    target = CpuTarget(name)
    quantised = summed_exactly(dense_convolution(S8, 1, 64, 8, 32))
    for case, word in ((dense_convolution(F32, 1, 16, 8, 16), "winograd"), (quantised, "staged")):
        program = lowered(case, target.capabilities, cheapest_with(word))
        assert target.compile(program, triple).startswith(magic)
    architecture = target.isa.architecture
    for source in (pool._source(architecture), dealing.source(architecture), executing.source()):
        code = native.compile_object(source, target.isa, triple, native.RESIDENT_EFFORT)
        assert code.startswith(magic)
