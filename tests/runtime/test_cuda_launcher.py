"""The CUDA launcher, against a driver that records what it is given."""

import gc
import json
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.runtime.cards import CARDS
from tests.runtime.mock_driver import CONTEXT, MockDriver
from tests.schedules.cases import dense_convolution, dense_matmul
from tests.schedules.forcing import cheapest_with, lowered
from tilewright.errors import DeviceError
from tilewright.ir.expr import size_symbol
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import BF16
from tilewright.runtime.linking import Address, Call, link
from tilewright.runtime.machines import Machine
from tilewright.runtime.stages import NativeStage
from tilewright.targets.cuda.replaying import MOST_GRAPHS
from tilewright.targets.cuda.table import SM90
from tilewright.targets.cuda.target import CudaTarget
from tilewright.targets.hosting import host_program_of

ROWS, STREAM, LAYERS = size_symbol("rows"), 5, 12
CARD = replace(CARDS[90], context=CONTEXT)


@pytest.fixture(scope="module")
def program():
    return lowered(dense_matmul(BF16, ROWS, 128, 64), SM90, cheapest_with("wgmma"))


@pytest.fixture
def driver(program):
    (kernel,) = program.kernels
    with MockDriver(len(kernel.parameters) + len(kernel.tensor_maps)).installed() as installed:
        yield installed


def executable_for(program):
    stored = json.loads(json.dumps(host_program_of(program)))
    return CudaTarget("cuda", CARD).load_code(stored, b"cubin")


def as_the_ir_says(program, addresses, rows, stream=STREAM, is_early=True):
    (kernel,) = program.kernels
    values = {ROWS: rows, **kernel.derive({ROWS: rows})}
    values |= dict(zip(program.arrays, addresses, strict=True))
    words = [values[p] for p in (*kernel.parameters, *(m.pointer for m in kernel.tensor_maps))]
    groups = int(substitute(kernel.groups, {ROWS: rows}))
    return (
        [groups, 1, 1, kernel.subgroups * 32, 1, 1, kernel.staging_bytes],
        words,
        is_early,
        stream,
    )


@pytest.mark.parametrize("rows", [1, 777, 10**6])
def test_a_launch_has_what_the_ir_says(rows, program, driver):
    (kernel,), run = program.kernels, executable_for(program)
    for addresses in ([64, 128, 192], [256, 128, 192], [256, 128, 192]):
        run(addresses, [rows], stream=STREAM)
        assert driver.launched[-1] == as_the_ir_says(program, addresses, rows)
    assert driver.maps == [encoding_of(surface, rows) for surface in kernel.tensor_maps]


def encoding_of(surface, rows=0):
    """The last five are cuda.h's numbers for the type, interleaving, swizzle, L2 and fill."""
    sizes, strides = (
        [int(substitute(term, {ROWS: rows})) for term in terms]
        for terms in (surface.sizes, surface.strides_bytes)
    )
    shape = list(surface.box)
    if gather := surface.gather:
        shape = [list(gather.lower), list(gather.upper), surface.box[0], gather.rows]
    swizzle = (0, 32, 64, 128).index(surface.swizzle_bytes)
    return sizes, strides, list(surface.steps), shape, 1, 0, swizzle, 2, 0


def test_an_im2col_map_has_what_the_ir_says():
    case = dense_convolution(BF16, 4, 64, 7, 256, taps=5)
    program = lowered(case, SM90, lambda found: [x for x in found if "halo" not in x.kind])
    surfaces = [surface for kernel in program.kernels for surface in kernel.tensor_maps]
    assert any(surface.gather and min(surface.gather.lower) < 0 for surface in surfaces)
    with MockDriver(0).installed() as driver:
        executable_for(program)([64] * (len(program.arrays) + len(program.workspaces)))
    assert driver.maps == list(map(encoding_of, surfaces))


def test_only_the_tensor_maps_that_have_changed_are_touched(program, driver):
    run, maps = executable_for(program), program.kernels[0].tensor_maps
    run([64, 128, 192], [8])
    driver.counts.clear()
    run([256, 128, 192], [8])
    run([256, 128, 192], [9])
    assert driver.counts["TensorMapReplaceAddress"] == 1
    assert driver.counts["TensorMapEncodeTiled"] == sum(ROWS in m.sizes for m in maps) < len(maps)


def test_floats_are_narrowed_and_grids_are_checked():
    launch = {"name": "k", "groups": "n", "threads": 32, "staging_bytes": 0, "derived": {}}
    launch |= {"parameters": {"single": "f32", "double": "f64"}, "tensor_maps": []}
    host = {"arrays": [], "workspaces": [], "sizes": ["n"], "scalars": ["double", "single"]}
    with MockDriver(2).installed() as driver:
        run = CudaTarget("cuda", CARD).load_code(host | {"launches": [launch]}, b"")
        for groups in (0, 2**31 - 1):
            run([], [groups], [0.1, -0.3])
        with pytest.raises(DeviceError, match="more blocks than"):
            run([], [2**31], [0.1, -0.3])
    (launched,) = driver.launched
    assert launched.words == list(struct.unpack("<IQ", struct.pack("<fd", -0.3, 0.1)))


def test_another_context_is_put_back_even_after_a_failure(program, driver):
    run, driver.contexts = executable_for(program), [0]
    driver.failing.add("TensorMapEncodeTiled")
    with pytest.raises(DeviceError, match="CUDA failed with CUDA_ERROR_OUT_OF_MEMORY"):
        run([64, 128, 192], [8])
    driver.failing.clear()
    run([64, 128, 192], [8], stream=STREAM)
    assert driver.launched == [as_the_ir_says(program, [64, 128, 192], 8)]
    assert driver.contexts == [0]


class Network:
    """A chain through an arena, in which one layer has `few` rows and the others `rows`."""

    def __init__(self, program, driver, card=CARD):
        self._program, self._driver, target = program, driver, CudaTarget("cuda", card)
        self._is_early = card.driver_version >= 12_030
        stage = NativeStage(host_program_of(program), "", b"", target)
        inner = [Address(2, ["*", 256 * n, "rows"], 0) for n in range(1, LAYERS)]
        places = [Address(0, 0, 0), *inner, Address(1, 0, 0)]
        calls = [
            Call(
                stage,
                {"rows": "few" if n == 5 else "rows"},
                [places[n], weights, places[n + 1]],
                [],
            )
            for n, weights in enumerate(Address(3 + n, 0, 0) for n in range(LAYERS))
        ]
        self._linked = link(calls, ["rows", "few"], Machine(target, "mock", target))

    def check(self, x=64, result=128, arena=2**40, rows=300, few=7, stream=STREAM):
        """Gives the number of launches, of replays, and of nodes that were set."""
        driver, weights = self._driver, [2**30 + 64 * n for n in range(LAYERS)]
        driver.counts.clear()
        before = len(driver.launched)
        self._linked([x, result, arena, *weights], [rows, few], [], stream)
        places = [x, *(arena + 256 * n * rows for n in range(1, LAYERS)), result]
        is_early = self._is_early or not driver.counts["GraphLaunch"]
        assert [x for x in driver.launched[before:] if x.stream == stream] == [
            as_the_ir_says(
                self._program, [places[n], weights[n], places[n + 1]], m, stream, is_early
            )
            for n in range(LAYERS)
            if (m := few if n == 5 else rows)
        ]
        names = "LaunchKernelEx", "GraphLaunch", "GraphExecKernelNodeSetParams"
        return tuple(driver.counts[name] for name in names)


ONE_BY_ONE, ALL_SET = (LAYERS, 0, 0), (0, 1, LAYERS)


@pytest.mark.parametrize("version", [12_000, 13_000])
def test_a_repeated_call_is_a_graph_in_which_only_what_changed_is_set(program, driver, version):
    network = Network(program, driver, replace(CARD, driver_version=version))
    assert [network.check() for _ in range(3)] == [ONE_BY_ONE, ALL_SET, (0, 1, 0)]
    assert network.check(x=1024, result=2048) == (0, 1, 2)
    assert network.check(x=1024, result=2048, few=900) == (0, 1, 1)
    assert network.check(few=0) == (LAYERS - 1, 0, 0)
    assert network.check() == (0, 1, 3)
    assert len(driver.executables) == 1


def test_what_many_nodes_depend_on_has_graphs_of_its_own(program, driver):
    network, ways = Network(program, driver), [{}, {"rows": 9}, {"arena": 2**41}, {"stream": 0}]
    for counts in (ONE_BY_ONE, ALL_SET, (0, 1, 0)):
        assert [network.check(**way) for way in ways] == [counts] * len(ways)


def test_graphs_are_few_and_go_with_their_program(program, driver):
    network = Network(program, driver)
    for rows in [*range(1, 3 * MOST_GRAPHS)] * 3:
        network.check(rows=rows)
    assert len(driver.executables) == MOST_GRAPHS
    del network
    gc.collect()
    assert driver.executables == driver.graphs == {}


def test_a_capturing_stream_gets_the_kernels_themselves(program, driver):
    network = Network(program, driver)
    for counts in (ALL_SET, (0, 1, 0)):
        driver.capturing.add(STREAM)
        assert [network.check(x=512) for _ in range(3)] == [ONE_BY_ONE] * 3
        driver.capturing.clear()
        assert network.check() == counts


def test_kernels_still_run_if_there_is_no_memory_for_a_graph(program, driver):
    network = Network(program, driver)
    driver.failing.add("GraphInstantiateWithFlags")
    assert [network.check() for _ in range(3)] == [ONE_BY_ONE] * 3
    assert not driver.counts["GraphCreate"]


def test_threads_never_see_each_others_arguments(program, driver):
    network = Network(program, driver)

    def calls(stream):
        for turn in range(6):
            network.check(x=1024 * stream + 64 * turn, rows=stream + turn % 2, stream=stream)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(calls, range(1, 13)))
    assert len(driver.launched) == 12 * 6 * LAYERS
