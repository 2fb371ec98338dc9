"""Each GPU gets kernels that fit it."""

import pickle
import re
from dataclasses import replace

import pytest

import tilewright as tw
from tests.runtime.cards import CARDS
from tests.schedules.cases import dense_convolution, dense_matmul
from tests.schedules.forcing import cheapest_with, lowered
from tests.schedules.running import assert_right, on_gpu
from tests.schedules.test_hopper_forms import product
from tilewright.ir.types import BF16, E4M3, E5M2, F32, F64
from tilewright.runtime import stored_builds
from tilewright.runtime.arrays import Placeholder
from tilewright.runtime.machines import Machine
from tilewright.targets.cuda.driver import open_device
from tilewright.targets.cuda.target import CudaTarget
from tilewright.targets.interpreter.target import InterpreterTarget

CASES = {
    "square": dense_matmul(BF16, 1024, 1536, 512),
    "double": dense_matmul(F64, 512, 384, 256),
    "stem": dense_convolution(BF16, 16, 3, 96, 32),
    "window": replace(dense_convolution(F32, 8, 64, 28, 128), reduced_precision=True),
}


def target_of(capability, name="cuda"):
    return CudaTarget(name, CARDS[capability])


@pytest.mark.parametrize(("capability", "case"), list(zip((80, 86, 89, 120), CASES, strict=True)))
def test_a_kernel_fits_the_card_that_it_is_compiled_for(capability, case):
    pytest.importorskip("cuda.bindings.nvrtc")
    card, target = CARDS[capability], target_of(capability)
    program = lowered(CASES[case], target.capabilities)
    assert all(kernel.staging_bytes <= card.block_shared_bytes for kernel in program.kernels)
    bounds = re.findall(r"__launch_bounds__\((\d+), (\d+)\)", target.source(program))
    assert all(
        0 < int(threads) * int(blocks) <= card.processor_threads for threads, blocks in bounds
    )
    assert f".target sm_{capability}" in target.compile(program).ptx


@pytest.mark.parametrize("name", ["cuda-sm86", "cuda-sm89", "cuda-sm100", "cuda-sm120"])
def test_each_generations_table_is_right_and_compiles(name):
    pytest.importorskip("cuda.bindings.nvrtc")
    target = CudaTarget(name)
    for case in (dense_matmul(BF16, 70, 48, 96), product(E4M3, E5M2, F32)):
        program = lowered(case, target.capabilities, cheapest_with("mma"))
        assert_right(case, program, InterpreterTarget(target.capabilities))
        ptx = target.compile(program).ptx
    assert f".target sm_{name.removeprefix('cuda-sm')}" in ptx
    assert ("f32.e4m3.e5m2.f32" in ptx) == (name in ("cuda-sm89", "cuda-sm120"))


@pytest.mark.gpu
@pytest.mark.parametrize("terms", [40, 8192])
def test_float8_on_the_synchronous_instructions(terms):
    if open_device(0).compute_capability < 89:
        pytest.skip("this GPU has no float8")
    case, target = product(E4M3, E5M2, F32, terms), CudaTarget("cuda-sm89", 0)
    assert_right(case, lowered(case, target.capabilities, cheapest_with("mma")), target, on_gpu)


def test_a_card_takes_its_generations_table_and_its_old_tuning():
    def clocks(card):
        return CudaTarget(device=card).capabilities.instructions["mma.m16n8k16.bf16"].clocks

    assert [clocks(CARDS[n]) for n in (80, 86, 89)] == [2, 8, 4]
    later = CudaTarget(device=replace(CARDS[120], compute_capability=121))
    assert later.capabilities.name == "cuda-sm120"
    assert Machine(later, None).kind == "cuda-sm80 x 170"
    with pytest.raises(tw.DeviceError, match="cuda-sm89 cannot run on this GPU, which is sm86"):
        target_of(86, "cuda-sm89")


def test_bytes_are_repacked_for_lanes_to_read_them_in_words():
    square = Placeholder((2048, 2048), "int8")
    assert (
        "(1 bytes a lane)"
        not in str(tw.explain(tw.matmul, square, square, target="cuda-sm80")).partition(
            "kernel pipelined_mma"
        )[2]
    )


def test_a_card_with_less_shared_memory_gets_a_kernel_with_less():
    card = replace(CARDS[86], block_shared_bytes=20 * 1024, processor_shared_bytes=21 * 1024)
    small, large = (CudaTarget(device=each).capabilities for each in (card, CARDS[80]))
    used = [
        max(k.staging_bytes for k in lowered(CASES["square"], t).kernels) for t in (small, large)
    ]
    assert used[0] <= card.block_shared_bytes < used[1]
    case = dense_matmul(BF16, 70, 80, 96)
    assert_right(case, lowered(case, small), InterpreterTarget(small))


def test_the_table_has_the_cards_own_figures():
    table = target_of(89).capabilities
    assert (table.staging_bytes, table.processor_subgroups) == (99 * 1024, 48)
    assert (table.rates.processors, table.rates.far_cache_bytes) == (58, 48 * 2**20)
    assert table.rates.memory_bytes_per_clock * table.rates.clock_ghz == pytest.approx(300)
    assert target_of(80).capabilities.staging_bytes == 163 * 1024
    assert target_of(80, "cuda-sm80").capabilities.staging_bytes == 99 * 1024
    assert target_of(90).capabilities == CudaTarget("cuda-sm90").capabilities


def test_a_card_before_ampere_is_refused_by_name():
    with pytest.raises(tw.DeviceError, match=r"the T4 is sm75, and tilewright needs sm80"):
        target_of(75)


def test_cards_that_differ_in_any_limit_share_no_stored_kernel(monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    card, square = CARDS[86], Placeholder((64, 64), "float32")
    recipe = tw.explain(tw.matmul, square, square, target="cuda-sm80")._recipe

    def key(device):
        return stored_builds.key_of(recipe, (), CudaTarget(device=device))

    limits = ("block_shared_bytes", "processor_shared_bytes", "processor_registers")
    limits += ("processor_threads", "processors", "l2_bytes")
    keys = [key(card), *(key(replace(card, **{n: getattr(card, n) // 2})) for n in limits)]
    # As a process that compiles for another receives it.
    assert key(pickle.loads(pickle.dumps(replace(card, context=None)))) == keys[0]
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert len({*keys, key(card)}) == len(limits) + 2


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [80, 86])
@pytest.mark.parametrize("case", CASES)
def test_kernels_for_another_cards_limits_are_right(case, capability):
    table, gpu = target_of(capability).capabilities, open_device(0)
    if table.staging_bytes > gpu.block_shared_bytes:
        pytest.skip("this GPU has less shared memory")
    target = CudaTarget(
        "cuda", replace(gpu, processor_threads=32 * table.processor_subgroups), table
    )
    assert_right(CASES[case], lowered(CASES[case], table), target, on_gpu)


@pytest.mark.gpu
def test_the_driver_and_pytorch_describe_the_same_card():
    import torch

    ours, theirs = open_device(0), torch.cuda.get_device_properties(0)
    assert ours.block_shared_bytes == theirs.shared_memory_per_block_optin
    assert ours.processor_shared_bytes == theirs.shared_memory_per_multiprocessor
    assert ours.processor_threads == theirs.max_threads_per_multi_processor
    assert ours.processor_registers == theirs.regs_per_multiprocessor
    assert ours.l2_bytes == theirs.L2_cache_size
    assert 1e10 < ours.memory_bytes_per_second < 1e14
