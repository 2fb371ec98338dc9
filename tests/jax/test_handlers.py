"""The native side: XLA's threads, several devices, other processes, and a stand-in for a GPU."""

import ctypes
import gc
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, c_uint64

import numpy as np
import pytest

import tilewright as tw
from tests.jax.support import drawn, jax, twj
from tests.schedules.cases import dense_matmul
from tests.schedules.forcing import cheapest_with, lowered
from tilewright.build_lock import BUILD_LOCK
from tilewright.ir.types import BF16
from tilewright.jax import handlers, interface, lowering
from tilewright.jax.programs import Compiled, program_for
from tilewright.runtime import compiling
from tilewright.runtime.arrays import Device
from tilewright.runtime.machines import Machine
from tilewright.runtime.stages import NativeStage
from tilewright.targets.cuda.table import SM90
from tilewright.targets.cuda.target import CudaTarget
from tilewright.targets.hosting import host_program_of


def assert_close(got, want):
    assert np.linalg.norm(got - want) <= 1e-5 * np.linalg.norm(want)


def test_calls_from_many_threads_and_within_one_program_do_not_meet(device):
    a, b = drawn((8, 150, 200), (200, 170))
    several = jax.jit(lambda a, b: [twj.matmul(a * n, b) for n in (1, 2, 3)])
    want = a.astype(np.float64) @ b

    def work(number):
        inputs = jax.device_put((a[number], b), device)
        return [several(*inputs) for _ in range(20)]

    with ThreadPoolExecutor(len(a)) as pool:
        for number, rounds in enumerate(pool.map(work, range(len(a)))):
            for n, got in enumerate(rounds[0], 1):
                assert_close(got, n * want[number])
            assert all(np.array_equal(each, rounds[0]) for each in rounds)


def test_an_executable_needs_no_python_and_outlives_every_cache(device, monkeypatch):
    monkeypatch.setattr(compiling, "_BUILDS", {})
    a, b = jax.device_put(drawn((5, 33), (33, 7)), device)
    executable = jax.jit(twj.matmul).lower(a, b).compile()
    executable(a, b).block_until_ready()
    compiling._BUILDS.clear()
    gc.collect()
    frames = []
    sys.setprofile(lambda frame, *_: frames.append(frame.f_code.co_filename))
    try:
        result = executable(a, b).block_until_ready()
    finally:
        sys.setprofile(None)
    assert not [name for name in frames if name.startswith(tw.__path__[0])]
    assert_close(result, np.asarray(a, np.float64) @ np.asarray(b))


def test_a_key_that_this_process_lacks_is_an_error(device):
    twj.matmul(x := np.ones((2, 2), np.float32), x)
    call = jax.ffi.ffi_call(handlers.TARGET, jax.ShapeDtypeStruct((2,), np.uint8))
    with pytest.raises(jax.errors.JaxRuntimeError, match="this process has not compiled"):
        call(x, words=np.int64([1, 2])).block_until_ready()


def run_script(source, *arguments, **environment):
    command = [sys.executable, "-c", source, *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


_CACHED = """
import sys, jax, numpy as np, tilewright as tw, tilewright.jax as twj
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
x = np.float32([[-2.0]])
for name in sys.argv[1:]:
    print(jax.jit(lambda x: twj.matmul(x, -x, epilogue=getattr(tw, name)))(x).item())
print(sum(hits))
"""


@pytest.mark.slow
def test_the_persistent_cache_gives_each_call_its_own_kernel(tmp_path):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert run_script(_CACHED, "relu", "abs", **cache) == ["0.0", "4.0", "0"]
    assert run_script(_CACHED, "round", "abs", "relu", **cache) == ["-4.0", "4.0", "0.0", "2"]


_SHARDED = """
import jax, numpy as np, tilewright as tw, tilewright.jax as twj
from jax import P
from tests.jax.support import JAXS, OURS, drawn

def loss(f, weights, x):
    y = f.conv(x, *weights[:2], epilogue=f.gelu)
    return (f.attention(y[:, None], weights[2], y[:, None]) ** 2).sum()

*weights, x = drawn((6, 3, 3), (6,), (1, 6, 7), (4, 3, 9))
with jax.enable_x64():
    want = jax.grad(lambda w: loss(JAXS, w, x.astype(float)))([w.astype(float) for w in weights])

def report(gradient, x):
    pairs = zip(jax.jit(gradient)(weights, x), map(np.asarray, want))
    print(max(np.linalg.norm(np.asarray(a) - b) / np.linalg.norm(b) for a, b in pairs))

mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
whole = jax.grad(lambda w, x: loss(OURS, w, x))
report(whole, jax.device_put(x, jax.NamedSharding(mesh, P("data"))))
with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
    x = jax.device_put(x, P("data"))
    parts = lambda w, x: jax.lax.psum(loss(OURS, w, x), "data")
    report(jax.grad(jax.shard_map(parts, in_specs=(P(), P("data")), out_specs=P())), x)
    try:
        whole(weights, x)
    except tw.ArgumentError as error:
        print(str(error).split()[-1])
"""


@pytest.mark.slow
def test_a_batch_that_two_devices_share():
    *errors, advice = run_script(_SHARDED, JAX_NUM_CPU_DEVICES="2")
    assert [float(error) < 2e-5 for error in errors] == [True, True]
    assert advice == "jax.shard_map"


class StandIn:
    """XLA as a GPU's handler sees it, in the words of its structures."""

    def __init__(self, device, stream):
        self._kept, self.messages = [], []
        functions = [0] * (interface.GET_DEVICE + 1)
        functions[interface.CREATE_ERROR] = self._function(self._create_error)
        functions[interface.GET_DEVICE] = self._function(lambda words: words.__setitem__(3, device))
        functions[interface.GET_STREAM] = self._function(lambda words: words.__setitem__(3, stream))
        self._api = self._words(*[0] * 6, *functions)

    def _words(self, *numbers):
        self._kept.append((c_uint64 * len(numbers))(*numbers))
        return addressof(self._kept[-1])

    def _function(self, body):
        self._kept.append(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(c_uint64))(body))
        return ctypes.cast(self._kept[-1], ctypes.c_void_p).value

    def _create_error(self, words):
        self.messages.append(ctypes.string_at(words[2]).decode())
        return 1

    def _buffers(self, addresses):
        return 0, 0, len(addresses), 0, self._words(*(self._words(0, 0, 0, x) for x in addresses))

    def call(self, attribute, arguments, results):
        """Whether the handler succeeded."""
        words = np.frombuffer(attribute, np.uint64).tolist()
        attributes = 0, 0, 1, 0, 0, self._words(self._words(0, len(words), self._words(*words)))
        buffers = *self._buffers(arguments), *self._buffers(results)
        frame = self._words(0, 0, self._api, 0, 3, *buffers, *attributes)
        with BUILD_LOCK:
            handler = ctypes.CFUNCTYPE(c_uint64, c_uint64)(handlers.handler_address("cuda"))
        return not handler(frame)


def test_on_a_gpu_the_kernels_go_to_xlas_stream_as_the_launcher_would_send_them():
    from tests.runtime.mock_driver import MockDriver  # these skip without cuda-bindings
    from tests.runtime.test_cuda_launcher import CARD

    lowered_program = lowered(dense_matmul(BF16, 200, 128, 64), SM90, cheapest_with("wgmma"))
    (kernel,) = lowered_program.kernels
    with MockDriver(len(kernel.parameters) + len(kernel.tensor_maps)).installed() as driver:
        target = CudaTarget("cuda", CARD)
        stage = NativeStage(host_program_of(lowered_program), "", os.urandom(8), target)
        with BUILD_LOCK:
            attribute = program_for({1: Compiled(stage, target)}, [1, 0, 2], 0).attribute([])
        xla, buffers = StandIn(device=1, stream=5), ([1024, 2048], [3072, 4096])
        assert xla.call(attribute, *buffers)
        stage.executable([2048, 1024, 3072], stream=5)
        assert driver.launched == [driver.launched[1]] * 2
        assert driver.maps == driver.maps[: len(kernel.tensor_maps)] * 2

        driver.failing.add("LaunchKernelEx")
        assert not xla.call(attribute, *buffers)
        assert "could not be launched: status 2" in xla.messages[0]
        other = StandIn(device=0, stream=5)
        assert not other.call(attribute, *buffers)
        assert "has not compiled" in other.messages[0]


@pytest.mark.slow
def test_a_training_step_lowers_for_a_gpu_and_each_call_launches(monkeypatch):
    from tests.runtime.mock_driver import MockDriver
    from tests.runtime.test_cuda_launcher import CARD

    def loss(x, w):
        y = twj.conv(x, w, padding=1, channels_last=True, epilogue=lambda y: tw.gelu(y * 0.5))
        return twj.attention(y, y, y, causal=True).astype("float32").sum()

    target = CudaTarget("cuda", CARD)
    monkeypatch.setattr(lowering, "_devices", lambda _: {0: Device("cuda", 0)})
    monkeypatch.setattr(lowering, "machine_for", lambda *_, **__: Machine(target, target, target))
    monkeypatch.setattr(CudaTarget, "toolchain", "a stand-in")
    monkeypatch.setattr(CudaTarget, "code_of", lambda _, source: source.encode())
    arrays = drawn((2, 16, 16, 64), (64, 64, 3, 3), dtype="bfloat16")
    with MockDriver(1).installed() as driver:
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(*arrays)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        calls = re.findall(r"@tilewright\((.*?)\) .*words = dense<\[(.*?)\]>.* -> \((.*)\)", text)
        assert len(calls) == 7
        for arguments, words, results in calls:
            before, attribute = len(driver.launched), np.int64(words.split(",")).tobytes()
            buffers = ([2**20] * len(each.split(",")) for each in (arguments, results))
            assert StandIn(device=0, stream=5).call(attribute, *buffers)
            assert {launch.stream for launch in driver.launched[before:]} == {5}
