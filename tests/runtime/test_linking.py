"""Many stages as one host program, against NumPy."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.cpu import kernels
from tests.cpu.test_threads import needs_fork, needs_torch_openmp
from tests.runtime.chains import WIDTH, Chain, stage_of
from tilewright.build_lock import BUILD_LOCK
from tilewright.ir.expr import size_symbol, variable
from tilewright.ir.kernel import Program
from tilewright.ir.requirements import Requirements
from tilewright.ir.stmt import Alloc, Set
from tilewright.ir.types import BF16, F32
from tilewright.runtime.arrays import HOST, Device
from tilewright.runtime.linking import Address, Call, link
from tilewright.runtime.machines import machine_for
from tilewright.targets.cpu import threads

SIZES = [(1, 1), (3, 7), (2, 500), (1, 1), (5, 0), (8, 64), (64, 8)]


def placed(values):
    """In float32, on the alignment that a plan may assume."""
    memory = np.empty(values.size + 16, np.float32)
    array = memory[-memory.ctypes.data % 64 // 4 :][: values.size].reshape(values.shape)
    array[...] = values
    return array


def arrays_for(chain, x):
    unwritten = [np.full((count, *x.shape), np.nan) for count in (1, 2)]
    return [placed(array) for array in (x, *unwritten, *chain.weights)]


def check(chain, all_sizes=SIZES, seed=0):
    for sizes in all_sizes:
        x, want = chain.case(sizes[0] * sizes[1], seed)
        arrays = arrays_for(chain, x)
        chain.linked(kernels.addresses(*arrays), sizes, [], 0)
        np.testing.assert_array_equal(arrays[1][0], want)


def cpu_chain():
    return Chain(machine_for("cpu", HOST, True), F32, 20)


def check_from_many_threads(chain):
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda seed: check(chain, seed=seed), range(12)))


def check_in_child(chain):
    if not (child := os.fork()):
        status = 1
        try:
            check(chain)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture(scope="module")
def chain():
    return cpu_chain()


@pytest.fixture
def _restores_count():
    before = threads.get_num_threads()
    yield
    threads.set_num_threads(before)


@pytest.mark.usefixtures("_restores_count")
@pytest.mark.parametrize("count", [1, 2, 3, 17])
def test_a_chain_is_right_for_any_sizes_and_threads(chain, count):
    threads.set_num_threads(count)
    check(chain)


def test_a_target_without_native_code_runs_the_same_calls():
    check(Chain(machine_for("interpreter", HOST, True), F32, 2), [(1, 3), (2, 4)])


@needs_fork
@pytest.mark.parametrize(
    ("first", "environment"),
    [
        ("", {}),
        pytest.param("import torch", {}, marks=needs_torch_openmp),
        pytest.param("import torch", {"OMP_THREAD_LIMIT": "2"}, marks=needs_torch_openmp),
    ],
    ids=["our pool", "OpenMP", "fewer threads than asked for"],
)
def test_many_callers_and_a_forked_child_share_a_program(first, environment):
    script = f"""{first}
from tests.runtime.test_linking import *
threads.set_num_threads(3)
chain = cpu_chain()
for run in (check, check_from_many_threads, check_in_child, check):
    run(chain)
"""
    root, environment = Path(__file__).parents[2], os.environ | environment
    subprocess.run(
        [sys.executable, "-c", script], cwd=root, env=environment, check=True, timeout=300
    )


def test_each_call_is_timed_as_the_program_runs(chain):
    x, want = chain.case(21)
    arrays = arrays_for(chain, x)
    seconds = chain.linked.seconds(kernels.addresses(*arrays), (3, 7), [])
    assert len(seconds) == len(chain.calls)
    assert min(seconds) > 0
    np.testing.assert_array_equal(arrays[1][0], want)


@pytest.fixture(scope="module")
def scaling():
    """Two kernels, of which each multiplies `count` vectors by `factor`: into `b`, then `out`."""
    machine = machine_for("cpu", HOST, True)
    cpu, count, factor = kernels.Machine(machine.target), size_symbol("count"), variable("f", F32)
    vector = cpu.registers("vector", F32)
    at = kernels.GROUP * vector.bytes

    def kernel(source, destination):
        (slot,) = vector.slots
        body = [Alloc(vector), kernels.load([slot], source, at), Set(slot, slot * factor)]
        body.append(kernels.store([slot], destination, at))
        return cpu.kernel(body, count, (factor,), requirements=Requirements([count < 9000]))

    pointers = a, b, out = kernels.A, kernels.B, kernels.OUT
    program = Program(pointers, (kernel(a, b), kernel(b, out)), (count,), (factor,))
    return machine, stage_of(program, machine), vector.bytes


def scalings(scaling, counts):
    """Each works in place on the first vectors of base 1, with the scalar at its own position."""
    machine, stage, _ = scaling
    places = [Address(base, 0, 0) for base in (1, 0, 1)]
    calls = [Call(stage, {"count": count}, places, [n]) for n, count in enumerate(counts)]
    with BUILD_LOCK:
        return link(calls, ["n"], machine)


def test_tiny_empty_and_shared_kernels_keep_their_order_and_their_scalars(scaling):
    counts, factors = [1, "n", 3, 0, 2, ["/", "n", 3], "n", 1], [2, -1, 3, 7, 0.5, 5, -2, 4]
    linked, lanes = scalings(scaling, counts), scaling[2] // 4
    for n in [8000, 0, 5, 8999] * 5:
        x = placed(np.arange(9000 * lanes).reshape(9000, lanes) % 97)
        scratch, want = placed(np.full(x.shape, np.nan)), x.astype(float)
        for count, factor in zip([1, n, 3, 0, 2, n // 3, n, 1], factors, strict=True):
            want[:count] *= factor**2
        linked([*kernels.addresses(scratch, x), 0], [n], [*factors, 9.0], 0)
        np.testing.assert_array_equal(x, want)


def test_sizes_are_refused_by_the_calls_whose_requirements_they_break(scaling):
    linked = scalings(scaling, ["n", 1, ["*", "n", "n", "n"], ["*", 2, "n"], "n"])
    answers = {20: [], 21: [2], 4500: [2, 3], 2**22: [0, 2, 3, 4], 3: []}
    assert {n: linked.refused([n]) for n in answers} == answers


def test_a_program_of_no_calls_does_nothing(scaling):
    linked = scalings(scaling, [])
    linked([64], [1], [], 0)
    assert linked.refused([1]) == linked.seconds([], [1], []) == []


class OnGpu:
    """A chain with its weights on the GPU."""

    def __init__(self, layers):
        self.torch = pytest.importorskip("torch")
        self.chain = Chain(machine_for("cuda", Device("cuda", 0), True), BF16, layers, False)
        self.weights = list(map(self.array, self.chain.weights))

    def array(self, values):
        return self.torch.tensor(values, dtype=self.torch.bfloat16, device="cuda")

    def arena(self):
        return self.array(np.full((2, 1000, WIDTH), np.nan))

    def launch(self, x, result, arena):
        bases = [array.data_ptr() for array in (x, result, arena, *self.weights)]
        self.chain.linked(bases, (1, len(x)), [], self.torch.cuda.current_stream().cuda_stream)

    def check(self, all_rows, seed=0):
        """Nothing waits between the calls, so a graph is updated while its replays are queued."""
        arena = self.arena()
        cases = [self.chain.case(rows, seed + n) for n, rows in enumerate(all_rows)]
        arrays = [(self.array(x), self.array(x * np.nan)) for x, _ in cases]
        for x, result in arrays:
            self.launch(x, result, arena)
        for (_, want), (_, result) in zip(cases, arrays, strict=True):
            np.testing.assert_array_equal(result.double().cpu().numpy(), want)


@pytest.mark.gpu
@pytest.mark.parametrize("layers", [3, 40])
def test_a_gpu_follows_new_sizes_and_addresses(layers):
    OnGpu(layers).check([1000] * 20 + [*range(1, 1000, 83)] * 3 + [0, 0, 0, 5])


@pytest.mark.gpu
def test_threads_share_a_program_on_their_own_streams():
    gpu = OnGpu(40)

    def check_on_stream(seed):
        with gpu.torch.cuda.stream(gpu.torch.cuda.Stream()):
            gpu.check([300, 17] * 10, 100 * seed)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(check_on_stream, range(8)))


@pytest.mark.gpu
def test_the_callers_own_graph_keeps_the_arguments_that_it_captured():
    gpu = OnGpu(40)
    torch, (values, want) = gpu.torch, gpu.chain.case(200)
    x, result, other = (gpu.array(values * 0) for _ in range(3))
    arena, stream, graph = gpu.arena(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            gpu.launch(other, other, arena)
        with torch.cuda.graph(graph, stream=stream):
            gpu.launch(x, result, arena)
        gpu.launch(other, other, arena)
        x.copy_(gpu.array(values))
        graph.replay()
        np.testing.assert_array_equal(result.double().cpu().numpy(), want)


@pytest.mark.gpu
def test_each_call_is_timed_on_a_gpu():
    gpu = OnGpu(3)
    arrays = [gpu.arena() for _ in range(3)]
    seconds = gpu.chain.linked.seconds([x.data_ptr() for x in arrays + gpu.weights], (1, 9), [])
    assert len(seconds) == 3
    assert min(seconds) > 0
