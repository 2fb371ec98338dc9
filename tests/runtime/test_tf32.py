"""Every path to a TF32 multiply rounds its operands to the nearest, and rounds nothing else.

Truncation makes every product too small, which adds up over the layers of a network.
"""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.lang.support import TARGETS, aligned
from tests.schedules.cases import Tensor, convolution_case, dense_matmul
from tests.schedules.forcing import TABLES, lowered, with_processors
from tests.schedules.running import assert_right, on_gpu, on_host
from tests.schedules.test_hopper_forms import BACK, layer
from tilewright import lang
from tilewright.ir.types import F32
from tilewright.runtime.arrays import Placeholder
from tilewright.targets.cuda.driver import open_device
from tilewright.targets.cuda.target import CudaTarget
from tilewright.targets.interpreter.target import InterpreterTarget


def off_ties(x):
    """Paths may break a tie either way."""
    return (np.asarray(x, np.float32).view(np.uint32) | 1).view(np.float32)


def nearest(x):
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11)


def single(*arguments, **keywords):
    return layer(*arguments, types=(F32,) * 3, **keywords)


PRODUCT, WIDE = dense_matmul(F32, 70, 24, 40, (1, 0)), ((1, 32, 8, 8), (32, 32, 3, 3))
PATCHES = convolution_case(
    "conv",
    *(
        Tensor(name, F32, shape)
        for name, shape in zip("xwy", ((2, 3, 32, 32), (24, 3, 16, 16), (2, 24, 2, 2)), strict=True)
    ),
    (16, 16),
    (0, 0),
    (1, 1),
)
# The table, the words of the schedule's label, a part of the plan, and the problem.
PATHS = {
    "tma": ("sm90", "wgmma", "x TMA tile", PRODUCT),
    "im2col": ("sm90", "wgmma splits", "TMA im2col", single(*WIDE, 2, last=True)),
    "cp.async": ("sm90-no-tma", "wgmma", "where it lies", PRODUCT),
    "cp.async-warpgroups": (
        "sm90-no-tma",
        "wgmma 3x1",
        "where it lies",
        dense_matmul(F32, 400, 24, 72, (1, 0)),
    ),
    "cp.async-beside-tma": (
        "sm90",
        "wgmma",
        "where it lies",
        PATCHES,
    ),
    "halo": ("sm90", "halo", "x TMA tile", single(*WIDE, last=True, skip=True)),
    "transposed": ("sm90", "flat transposed", "transposed", single((2, 16, 6, 10), (16, 16, 3, 3))),
    "repacked": ("sm90", "wgmma repack b", "x TMA tile", dense_matmul(F32, 70, 24, 40)),
    "phases": ("sm90", "wgmma", "TMA tile", single(*WIDE, 2, 1, True, BACK)),
    "residual": (
        *("sm90", "wgmma splits", "load skip"),
        single((1, 32, 12, 12), (96, 32, 1, 1), last=True, skip=True),
    ),
    "thin": ("sm90", "thin", "mma.m16", single((1, 3, 8, 16), (32, 3, 3, 3), 2)),
    "mma": ("sm80", "mma", "asynchronous copies", PRODUCT),
    "dpas": ("pvc", "dpas", "dpas.8x16", PRODUCT),
}


def assert_rounds(path, target_of, launch):
    table, words, planned, case = PATHS[path]
    table = with_processors(TABLES[table], 2)

    def shortlist(choices):
        return [c for c in choices if all(word in c.label for word in words.split())][:1]

    program = lowered(replace(case, reduced_precision=True), table, shortlist)
    notes = "\n".join(note for kernel in program.kernels for note in kernel.notes)
    assert planned in notes
    assert "tf32" in notes

    def launch_off_ties(executable, memories, sizes):
        factors = [(memory.bytes, memory.bytes.copy()) for memory in memories[:2]]
        for memory, _ in factors:
            memory[::4] |= 1
        launch(executable, memories, sizes)
        for memory, before in factors:
            memory[:] = before

    def meaning(*factors):
        return case.meaning(*(nearest(off_ties(x)) for x in factors))

    # Held to float32's bound, which a rounded residual or a truncated factor is far outside.
    assert_right(replace(case, meaning=meaning), program, target_of(table), launch_off_ties)


@pytest.mark.parametrize("path", PATHS)
def test_a_schedule_multiplies_the_nearest_tf32_numbers(path):
    assert_rounds(path, InterpreterTarget, on_host)


@pytest.mark.gpu
@pytest.mark.parametrize("path", [name for name in PATHS if name != "dpas"])
def test_a_schedule_multiplies_the_nearest_tf32_numbers_on_the_gpu(path):
    if PATHS[path][0] != "sm80" and open_device(0).compute_capability != 90:
        pytest.skip("needs a Hopper GPU")
    assert_rounds(path, lambda table: CudaTarget(table.name, 0, table), on_gpu)


@lang.kernel
def matmul(a, b, c, tma=False):
    m, n, k = lang.dims(m=c.shape[0], n=c.shape[1], k=a.shape[1])
    right = b[n, k].demand("tma") if tma else b[n, k]
    for tile in lang.tiles(c[m, n], n=64):  # pinned, so that no kernel without TF32 is taken
        sums = lang.Accumulator(tile)
        for parts in lang.pipeline(a[m, k][tile], right[tile]):
            lang.multiply(sums, *parts, precision="tf32")
        lang.store(c[m, n][tile], sums)


@lang.kernel
def two_products(a, b, c, tma=False):
    """`a @ b + (a - 1) @ b`, where `a` is both multiplied as it is and computed with."""
    m, n, k = lang.dims(m=c.shape[0], n=c.shape[1], k=a.shape[1])
    right = b[n, k].demand("tma") if tma else b[n, k]
    for tile in lang.tiles(c[m, n]):
        sums = lang.Accumulator(tile)
        for a_part, b_part in lang.pipeline(a[m, k][tile], right[tile]):
            lang.multiply(sums, a_part, b_part, precision="tf32")
            lang.multiply(sums, (lang.load(a_part) - 1) * 1024, b_part, precision="tf32")
        lang.store(c[m, n][tile], sums)


ON_GPU = [pytest.param(x, marks=pytest.mark.gpu) for x in ("cuda", "cuda by tma", "cuda-sm80")]
EVERY_TARGET = pytest.mark.parametrize("target", ["sm90", "sm90 by tma", "sm80", "xe", *ON_GPU])


def run(kernel, target, *arrays):
    """Gives the last array, which the kernel writes."""
    target, _, tma = target.partition(" by ")
    if target in TARGETS:
        kernel(*(arrays := list(map(aligned, arrays))), bool(tma), target=TARGETS[target])
        return arrays[-1]
    import torch

    if tma and open_device(0).compute_capability != 90:
        pytest.skip("needs a Hopper GPU")
    kernel(*(arrays := [torch.tensor(x).cuda() for x in arrays]), bool(tma), target=target)
    return arrays[-1].cpu().numpy()


@EVERY_TARGET
def test_a_kernel_rounds_what_it_multiplies_but_not_what_it_loads(target):
    chance, terms = np.random.default_rng(5), 36
    a = (1 + (2 * chance.integers(2**10, size=(64, terms)) + 1) * 2.0**-21).astype(np.float32)
    b = off_ties(chance.random((32, terms)))
    got = run(two_products, target, a, b, np.zeros((64, 32), np.float32))
    np.testing.assert_allclose(got, (nearest(a) + (a - 1.0) * 1024) @ nearest(b).T, rtol=1e-5)


LARGEST = np.float32((2 - 2**-10) * 2**127)
EDGES = {
    "just below a step": (np.nextafter(np.float32(3), 0), 3),
    "just above a step": (np.nextafter(np.float32(-3), -4), -3),
    "up to the largest": (np.nextafter(LARGEST, 0), LARGEST),
    "down to the largest": (np.uint32(0xFF7FEFFF).view(np.float32), -LARGEST),
    "infinity": (np.inf, np.inf),
    "minus infinity": (-np.inf, -np.inf),
    "a NaN with every bit set": (np.uint32(0xFFFFFFFF).view(np.float32), np.nan),
    "a GPU's NaN": (np.uint32(0x7FFFFFFF).view(np.float32), np.nan),
    "a NaN with only a low bit": (np.uint32(0x7F800001).view(np.float32), np.nan),
}


def assert_edges_survive(multiply):
    a, b = np.zeros((128, 64), np.float32), np.full((64, 64), 0.5, np.float32)
    given, wanted = (np.array(column, np.float32) for column in zip(*EDGES.values(), strict=True))
    a[: len(EDGES), 5] = given
    got = multiply(a, b, np.zeros((128, 64), np.float32))
    np.testing.assert_array_equal(got[: len(EDGES), 7], wanted / 2)
    assert not got[len(EDGES) :].any()


@EVERY_TARGET
def test_numbers_at_the_edges_survive(target):
    assert_edges_survive(lambda *arrays: run(matmul, target, *arrays))


@pytest.mark.gpu
def test_what_lies_beyond_the_largest_tf32_number_is_what_pytorch_makes_it(monkeypatch):
    import torch

    if open_device(0).compute_capability != 90:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    a, b = torch.zeros(2048, 1024, device="cuda"), torch.ones(1024, 1024, device="cuda").T
    a[3, 9] = torch.finfo().min
    assert tw.matmul(a, b, precision="tf32").equal(a @ b)


@pytest.mark.gpu
@pytest.mark.parametrize("is_last", [False, True])
def test_a_deep_stack_of_layers_does_not_shrink(is_last):
    import torch

    torch.manual_seed(3)
    order = torch.channels_last if is_last else torch.contiguous_format
    got = torch.rand(4, 96, 24, 24, device="cuda").contiguous(memory_format=order)
    want = got.double()
    for _ in range(24):
        w = torch.randn(96, 96, 3, 3, device="cuda") * (2 / 864) ** 0.5
        got = tw.conv(got, w, padding=1, epilogue=tw.relu, precision="tf32")
        want = torch.conv2d(want, w.double(), padding=1).relu()
    assert 1e-5 < (got - want).norm() / want.norm() < 3e-3


def test_an_export_asks_the_driver_to_round(tmp_path):
    a = Placeholder((2048, 2048), "float32")
    tw.explain(tw.matmul, a, a, precision="tf32", target="cuda-sm90").export(tmp_path / "product")
    assert (tmp_path / "product.cu").read_text().count("DATA_TYPE_TFLOAT32") == 2


def test_nvidias_variable_turns_tf32_off_for_calls_and_kernels():
    script = """
import tilewright as tw
from tests.runtime.test_tf32 import Placeholder, two_products
a = Placeholder((2048, 2048), "float32")
for target in ("cuda", "cuda-sm80", "cuda-sm90"):
    print("tf32" in tw.explain(tw.matmul, a, a, precision="tf32", target=target).source)
    print("tf32" in tw.explain(two_products, a, a, a, target=target).source)
"""
    environment = {**os.environ, "NVIDIA_TF32_OVERRIDE": "0"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["False"] * 6
