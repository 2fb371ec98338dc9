"""What the CUDA driver and PTX demand of our kernels, and what we count on beyond their promises.

The halo forms of `tests/schedules/test_hopper_forms.py` test the shifted descriptors.
"""

import re
from dataclasses import replace
from functools import cache

import pytest

import tilewright as tw
from tests.runtime.cards import CARDS
from tests.runtime.mock_driver import CONTEXT, MockDriver
from tests.schedules.cases import dense_matmul
from tests.schedules.forcing import lowered, with_processors
from tests.schedules.running import assert_right, on_gpu
from tests.schedules.test_hopper_forms import FORMS, layer, program_with
from tilewright.errors import ExecutionError
from tilewright.ir.stmt import Barrier, Fence, FenceKind, SetRegisterBudget
from tilewright.ir.types import BF16, F32
from tilewright.ir.walk import map_blocks, statements_of
from tilewright.targets.cuda.driver import call, compile_source, current, open_device
from tilewright.targets.cuda.table import SM80, SM90
from tilewright.targets.cuda.target import CudaTarget
from tilewright.targets.hosting import host_program_of
from tilewright.targets.interpreter.target import InterpreterTarget

pytest.importorskip("cuda.bindings.nvrtc")

SLOW, GPU = pytest.mark.slow, pytest.mark.gpu
ONE_GROUP = with_processors(SM90, 1)
GLOBAL_ACCESS = re.compile(r"\b(ld|st|atom|red|prefetch|cp\.async)[.\w:]*\.global")


@pytest.fixture
def hopper():
    if open_device(0).compute_capability != 90:
        pytest.skip("needs a Hopper GPU")
    return pytest.importorskip("torch")


def assert_follows_ptx(program):
    compiled = CudaTarget(SM90.name).compile(program)
    assert not re.search("Performance Loss|ignored", compiled.log)
    entries = compiled.ptx.split(".entry ")[1:]
    used = dict(re.findall(r"function '(\w+)'.*?Used (\d+) registers", compiled.log, re.DOTALL))
    for kernel, entry in zip(program.kernels, entries, strict=True):
        early, later = entry.split("griddepcontrol.wait")
        assert GLOBAL_ACCESS.search(later)
        assert not GLOBAL_ACCESS.search(early)
        # ptxas may move a read-only load above the wait.
        assert not re.search(r"ld\.global\.nc|launch_dependents", entry)
        inside = statements_of(kernel.body)
        assert all(s.number.high < 16 for s in inside if isinstance(s, Barrier))
        if any(isinstance(s, SetRegisterBudget) for s in inside):
            assert_budgets_fit(kernel, int(used[entry.partition("(")[0]]))


def assert_budgets_fit(kernel, at_launch):
    """A consumer waits for ever for registers that its group was not launched with."""
    roles, consumers = kernel.roles, kernel.subgroups - kernel.roles.producers
    less, more = roles.producer_registers, roles.consumer_registers
    assert 24 <= less <= at_launch <= more <= 256
    assert less % 8 == more % 8 == roles.producers % 4 == consumers % 4 == 0
    assert less * roles.producers + more * consumers <= at_launch * kernel.subgroups


@pytest.mark.parametrize(
    ("words", "case"),
    [
        pytest.param(*form, id=name, marks=() if name in ("flat-1x1", "float8-blocks") else SLOW)
        for name, *form in FORMS
    ],
)
def test_each_form_follows_ptx(words, case):
    assert_follows_ptx(program_with(words, case))


def test_consumers_get_no_more_registers_than_producers_give_up():
    program = lowered(dense_matmul(BF16, 4096, 4096, 4096), SM90)
    assert program.kernels[0].roles.consumer_registers
    assert_follows_ptx(program)


@pytest.mark.parametrize("widths", [(8, 48), pytest.param(range(8, 257), marks=SLOW)], ids=str)
def test_ptxas_takes_each_wgmma_as_it_is_spelled(widths):
    def kernel(number, instruction):
        count, real = instruction.n // 2, instruction.sum_type is F32
        sums = "{" + ", ".join(f"%{i}" for i in range(count)) + "}"
        fields = {"a": f"%{count}", "b": f"%{count}", "adds": 0, "transpose_a": 1, "transpose_b": 1}
        outputs = ", ".join(f'"={"rf"[real]}"(sums[{i}])' for i in range(count))
        code = instruction.spelling.format(accumulator=sums, **fields)
        return (
            f"__global__ void k{number}({'float' if real else 'int'}* sums, long long tile) "
            f'{{ asm volatile("{code}" : {outputs} : "l"(tile)); }}'
        )

    chosen = [i for i in SM90.multiplies if i.asynchronous and i.n in widths]
    source = "\n".join(kernel(*pair) for pair in enumerate(chosen))
    assert compile_source(source, "sm_90a").ptx.count("wgmma.mma_async") == len(chosen) >= 22


@pytest.mark.parametrize(
    ("name", "capability", "is_early"),
    [("cuda", 90, True), ("cuda-sm80", 90, False), ("cuda", 80, False), ("cuda", 120, False)],
)
@pytest.mark.one_in(2)
def test_only_a_kernel_that_waits_is_launched_early(name, capability, is_early):
    target = CudaTarget(name, replace(CARDS[capability], context=CONTEXT))
    program = lowered(dense_matmul(F32, 8, 8, 8), target.capabilities)
    with MockDriver(0).installed() as driver:
        target.load_code(host_program_of(program), b"")([64, 128, 192])
    waits = "griddepcontrol.wait" in target.source(program)
    assert waits == driver.launched[0].is_early == is_early


@GPU
@pytest.mark.parametrize("is_captured", [False, True])
def test_an_early_launch_waits_for_other_libraries_and_for_copies(is_captured, hopper):
    """Small integers, so that every sum is exact. Each step overwrites what the last one read."""
    torch, size = hopper, 1024
    first = torch.randint(-4, 5, (size, size), device="cuda").half()
    shift = torch.eye(size, device="cuda").roll(1, 1).half()
    x, y = torch.empty_like(first), torch.empty_like(first)

    def steps():
        x.copy_(first)
        for _ in range(10):
            tw.matmul(x, shift, out=y)
            tw.matmul(y, shift, out=x)
            torch.mm(x, shift, out=y)
            tw.matmul(y, shift, out=x)
            y.zero_()
            tw.matmul(x, shift, out=y)
            torch.add(y, 1, out=x)

    steps()
    if is_captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            steps()
    for _ in range(20):
        first.random_(-4, 5)
        graph.replay() if is_captured else steps()
        assert x.equal(first.roll(50, 1) + 10)


RESIDUALS = {"pipelined": (128, 64, 1, 1), "halo": (64, 64, 3, 3)}


@cache
def with_residual_in_the_ring(schedule, images=1, table=ONE_GROUP):
    case = layer((images, 64, 32, 32), RESIDUALS[schedule], last=True, skip=True)
    program = lowered(case, table)
    assert any(surface.name.startswith("skip") for surface in program.kernels[-1].tensor_maps)
    return case, program


def without_fences_before_releases(block):
    """The other proxy fences come before a barrier of a whole warpgroup."""
    kept = [
        map_blocks(stmt, without_fences_before_releases)
        for stmt, after in zip(block, [*block[1:], None], strict=False)
        if not (
            isinstance(stmt, Fence)
            and stmt.kind is FenceKind.PROXY
            and isinstance(after, Barrier)
            and after.subgroups == 1
        )
    ]
    return tuple(kept)


@pytest.mark.parametrize("schedule", RESIDUALS)
def test_a_tma_load_cannot_overtake_the_reads_of_its_slot(schedule):
    case, program = with_residual_in_the_ring(schedule)
    assert_right(case, program, InterpreterTarget(ONE_GROUP))
    (kernel,) = program.kernels
    broken = replace(kernel, body=without_fences_before_releases(kernel.body))
    with pytest.raises(ExecutionError, match=r"starts a TMA load .* no proxy fence since a read"):
        assert_right(case, replace(program, kernels=(broken,)), InterpreterTarget(ONE_GROUP))


@GPU
@pytest.mark.parametrize("schedule", RESIDUALS)
def test_a_ring_that_turns_many_times_gives_the_right_residual(schedule, hopper):
    case, program = with_residual_in_the_ring(schedule, 16)
    for _ in range(5):
        assert_right(case, program, CudaTarget(SM90.name, 0, ONE_GROUP), on_gpu)


@GPU
def test_a_producer_may_end_before_its_copies_land(hopper):
    table, case = replace(SM90, tma=None), dense_matmul(BF16, 512, 512, 64, b_order=(1, 0))
    program = lowered(case, table, lambda choices: [c for c in choices if "wgmma" in c.label])
    target = CudaTarget(SM90.name, 0, table)
    assert "cp.async.mbarrier.arrive" in target.source(program)
    assert_right(case, program, target, on_gpu)


@GPU
def test_the_driver_encodes_maps_in_any_order_of_strides(hopper):
    memory, encoded = hopper.empty(1024, device="cuda"), hopper.zeros(16, dtype=hopper.int64)
    wide, narrow = hopper.tensor([8, 4, 4, 64, 16]), hopper.tensor([8, 4, 4, 1, 1, 1]).int()
    arrays = [x.data_ptr() for x in (memory, wide, wide[3:], narrow, narrow[3:])]
    with current(open_device(0)):
        call("cuTensorMapEncodeTiled", encoded.data_ptr(), 1, 3, *arrays, 0, 0, 0, 0)
    assert encoded.any()


def test_the_table_has_the_limits_in_cuda_h():
    box = SM90.tma
    assert (box.max_rank, box.max_side, box.max_step, box.max_gather_rows) == (5, 256, 8, 1024)
    assert (box.alignment, box.staging_alignment, box.max_stride_bytes) == (16, 128, 2**40)
    reaches = [(limits.corner, limits.shift) for limits in box.gather]
    assert reaches == [(32768, 65536), (128, 256), (16, 32)]
    assert SM80.tma is None
