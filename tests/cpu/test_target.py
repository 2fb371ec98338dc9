"""The machine code of every instruction set, which needs no such processor."""

import gc
import re
import weakref

import numpy as np
import pytest

from tests.cpu.kernels import GROUP, OUT, A, B, Machine, addresses, load, store
from tilewright.errors import ArgumentError, DeviceError, KernelError
from tilewright.ir import values
from tilewright.ir.arith import as_index
from tilewright.ir.expr import ZERO, variable
from tilewright.ir.stmt import Alloc, For, Set
from tilewright.ir.types import BF16, E4M3, E5M2, F16, F32, F64, S64, U8
from tilewright.targets.cpu import host
from tilewright.targets.cpu.isa import INSTRUCTION_SETS
from tilewright.targets.cpu.target import CpuTarget

ROWS, DEPTH = 6, 50


def product_with_relu(machine: Machine):
    """Six rows by two vectors: on AVX2 it needs fifteen of the sixteen registers."""
    sums, a, b = (machine.registers(n, F32, c) for n, c in (("sums", 2 * ROWS), ("a", 1), ("b", 2)))
    k = variable("k", low=0, high=DEPTH - 1)
    step = [Alloc(a), Alloc(b), load(b.slots, B, k * b.bytes)]
    for row in range(ROWS):
        step.append(load(a.slots, A, (row * DEPTH + k) * 4, is_block=False))
        pairs = zip(sums.slots[2 * row :], b.slots, strict=False)
        step += [Set(total, values.fma(a.slots[0], x, total)) for total, x in pairs]
    body = [
        Alloc(sums),
        *(Set(total, values.constant(0, F32)) for total in sums.slots),
        For(k, ZERO, as_index(DEPTH), as_index(1), tuple(step)),
        *(Set(total, values.maximum(total, 0.0)) for total in sums.slots),
        store(sums.slots, OUT),
    ]
    return machine.program(body)


def test_an_object_file_loads_later_and_goes_with_its_executable(machine):
    program = product_with_relu(machine)
    run = machine.target.load_object(program, machine.target.compile(program))
    rng = np.random.default_rng(0)
    a = rng.standard_normal((ROWS, DEPTH), np.float32)
    b = rng.standard_normal((DEPTH, 2 * machine.lanes), np.float32)
    out = np.zeros((ROWS, 2 * machine.lanes), np.float32)
    run(addresses(a, b, out))
    np.testing.assert_allclose(out, np.maximum(a @ b, 0), atol=1e-5)

    library = weakref.ref(run.code.owner)
    del run
    gc.collect()
    assert library() is None


@pytest.mark.parametrize(
    ("name", "multiply", "relu", "stack"),
    [
        ("cpu-avx2", r"vfmadd\d+ps\s.*%ymm", "vmaxps", r"%ymm.*\(%r[sb]p\)"),
        ("cpu-avx512", r"vfmadd\d+ps\s.*%zmm", "vmaxps", r"%zmm.*\(%r[sb]p\)"),
        ("cpu-neon", r"fmla", "fmax", r"\bq\d+, \[sp"),
    ],
)
def test_a_register_tile_uses_whole_vectors_and_never_spills(name, multiply, relu, stack):
    machine = Machine(CpuTarget(name))
    assembly = machine.target.assembly(product_with_relu(machine))
    assert len(re.findall(multiply, assembly)) == 2 * ROWS
    assert assembly.count(relu) == 2 * ROWS
    assert not re.search(stack, assembly)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_casts_and_masks_need_no_support_library(name):
    machine = Machine(CpuTarget(name))
    body = []
    for number, narrow in enumerate((F16, BF16, E4M3, E5M2)):
        held, mask = machine.registers("held", narrow), machine.lane < GROUP
        body += [Alloc(held), load(held.slots, A, mask=mask), store(held.slots, B, mask=mask)]
        for wide in (F64, S64, U8):
            there = values.cast(held.slots[0], wide)
            body += machine.emit(values.cast(there, narrow), number * 4096 + wide.bits * 16)
    assembly = machine.target.assembly(machine.program(body))
    assert not re.findall(r"__(?:extend|trunc|gnu_|float|fix)\w+", assembly)


@pytest.mark.parametrize(
    ("name", "triple", "magic"),
    [
        ("cpu-avx512", "x86_64-unknown-linux-gnu", b"\x7fELF"),
        ("cpu-avx2", "x86_64-pc-windows-msvc-elf", b"\x7fELF"),
        ("cpu-neon", "aarch64-unknown-linux-gnu", b"\x7fELF"),
        ("cpu-neon", "arm64-apple-darwin", b"\xcf\xfa\xed\xfe"),
    ],
)
def test_objects_are_generated_for_other_systems(name, triple, magic):
    machine = Machine(CpuTarget(name))
    assert machine.target.compile(product_with_relu(machine), triple).startswith(magic)


@pytest.mark.parametrize("name", [n for n, i in INSTRUCTION_SETS.items() if host.why_cannot_run(i)])
def test_code_for_another_processor_has_a_source_but_does_not_load(name):
    machine = Machine(CpuTarget(name))
    program = product_with_relu(machine)
    assert f"<{machine.lanes} x float>" in machine.target.source(program)
    with pytest.raises(DeviceError, match=f"cannot run {name} code"):
        machine.target.load(program)


def test_an_old_x86_gets_the_generic_table(monkeypatch):
    monkeypatch.setattr(host, "architecture", lambda: "x86_64")
    monkeypatch.setattr(host, "features", lambda: frozenset({"sse2", "avx"}))
    assert CpuTarget().capabilities.name == "cpu-generic"


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ArgumentError, match="cpu-avx2"):
        CpuTarget("cpu-sve")


def test_a_kernel_of_another_width_is_refused():
    program = product_with_relu(Machine(CpuTarget("cpu-avx512")))
    with pytest.raises(KernelError, match="one subgroup of 8 lanes"):
        CpuTarget("cpu-avx2").source(program)
