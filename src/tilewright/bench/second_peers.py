"""Peers that are timed only on request, beside the usual ones."""

import importlib.util
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.bench.arrays import Array
from tilewright.bench.calls import call_for
from tilewright.bench.devices import device_for
from tilewright.bench.outcome import Outcome
from tilewright.bench.peers import Peers, as_tensor, peers_for
from tilewright.bench.timing import Contender
from tilewright.bench.workers import run_in_workers
from tilewright.errors import ArgumentError
from tilewright.problems.tasks import Task
from tilewright.targets.cpu.cores import allowed_processors

_COMPILE_SECONDS = 600
_MOST_COMPILERS = 16  # each holds a context on the GPU


def second_peer_named(name: str, target: str, types: str, packs: bool) -> Peers:
    if name == "torch.compile":
        if target.startswith("xe") or (target.startswith("cpu") and packs):
            raise ArgumentError("--also torch.compile needs a CUDA target, or --unpacked on a CPU")
        _require(name, "torch")
        return _Compiled(target)
    if name == "flex":
        if target.startswith("xe"):
            raise ArgumentError("--also flex needs a CUDA or a CPU target")
        _require(name, "torch")
        return _Flex(target)
    if name == "onnxruntime":
        if not (target.startswith("cpu") and packs and types == "f32"):
            raise ArgumentError("--also onnxruntime runs on a CPU, in f32, and not --unpacked")
        _require(name, "onnx", "onnxruntime")
        return _OnnxRuntime()
    raise ArgumentError(f"unknown peer {name!r}; use torch.compile, flex or onnxruntime")


def _require(peer: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ArgumentError(f"--also {peer} needs: pip install {' '.join(missing)}")


class _Compiled(Peers):
    """PyTorch's plain calls through Inductor, which races its own kernels against the vendor's."""

    description = "torch.compile with max-autotune"

    def __init__(self, target: str) -> None:
        self._target, self._cores = target, len(allowed_processors())

    @property
    def _eager(self) -> Peers:
        return peers_for(device_for(self._target), packs=False)

    def name(self, task: Task) -> str | None:
        return None if task.case.op == "attention" else "torch.compile"

    def prepacks(self, task: Task) -> bool:
        return False

    def prepare(self, tasks: Sequence[Task]) -> None:
        """Workers fill Inductor's cache. Whatever they fail at is tried again, and reported."""
        if self._target.startswith("cuda"):  # on a CPU they would disturb each other's races
            jobs, tasks = min(self._cores, _MOST_COMPILERS), list(filter(self.name, tasks))
            runner = partial(_compile, type(self), self._target)
            for _ in run_in_workers(
                runner, tasks, jobs=jobs, threads=jobs, timeout_seconds=_COMPILE_SECONDS
            ):
                pass

    def contender(self, task: Task, *arrays: Array) -> Contender:
        import torch

        eager = self._eager.contender(task, *arrays)
        torch.compiler.reset()  # or it gives up on a function that meets so many shapes
        # Timing captures a graph of its own, and one cannot hold another.
        mode = "max-autotune-no-cudagraphs"
        function = torch.compile(eager.function, mode=mode, dynamic=False, fullgraph=True)
        return Contender(function, eager.arrays)

    def comparable(self, task: Task, result: Array) -> Array:
        return self._eager.comparable(task, result)


class _Flex(_Compiled):
    description = "FlexAttention, which counts as one of the peer's kernels too"
    joins_the_first = True

    def name(self, task: Task) -> str | None:
        is_taken = task.case.op == "attention" and task.types in ("f32", "bf16", "f16")
        return "FlexAttention" if is_taken else None

    def contenders(self, task: Task, *arrays: Array) -> dict[str, Contender]:
        from tilewright.bench.attention_peers import flex

        return flex(task, *(arrays if self._target.startswith("cuda") else map(as_tensor, arrays)))


def _compile(kind: type[_Compiled], target: str, task: Task) -> Outcome:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the other workers have the other cores
    try:
        device = device_for(target)
        for each in kind(target).contenders(task, *device.random_inputs(call_for(task))).values():
            each()
        device.synchronize()
        device.release_memory()
    except Exception as error:
        return Outcome.from_exception(error)
    return Outcome("ok")


class _OnnxRuntime(Peers):
    """A model of one node. It takes channels first, and its own changes of layout are counted."""

    layouts = ("first",)
    # Its threads go on spinning after a call, on the cores that the next contender needs.
    takes_turns = False

    def __init__(self) -> None:
        import onnxruntime

        self._runtime, self._cores = onnxruntime, sorted(allowed_processors())
        self.description = f"ONNX Runtime {onnxruntime.__version__}, channels first"

    def name(self, task: Task) -> str | None:
        return "ONNX Runtime" if task.direction == "fwd" and task.case.op != "attention" else None

    def prepacks(self, task: Task) -> bool:
        return task.case.op != "matmul" or len(task.case.w_shape) == 2

    def contender(self, task: Task, *arrays: Array) -> Contender:
        import tilewright as tw

        settings = self._runtime.SessionOptions()
        settings.intra_op_num_threads = threads = min(tw.get_num_threads(), len(self._cores))
        if threads > 1 and hasattr(os, "sched_getaffinity"):
            # Otherwise they inherit the one core that this thread is pinned to. It counts from 1.
            places = ";".join(str(core + 1) for core in self._cores[1:threads])
            settings.add_session_config_entry("session.intra_op_thread_affinities", places)
        fed = arrays[:1] if self.prepacks(task) else arrays
        model = _one_node_model(task, arrays, len(fed))
        session = self._runtime.InferenceSession(model, settings, ["CPUExecutionProvider"])
        return Contender(lambda *a: session.run(None, dict(zip("xw", a, strict=False)))[0], fed)


def _one_node_model(task: Task, arrays: Sequence[Array], inputs: int) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    case = task.case
    window: dict[str, Any] = {}
    if case.op != "matmul":
        pads = [size for ends in zip(*case.padding, strict=True) for size in ends]
        window = {"strides": case.stride, "dilations": case.dilation, "group": case.groups}
        window["pads"] = pads
    operation = {"conv": "Conv", "conv_transpose": "ConvTranspose", "matmul": "MatMul"}[case.op]
    named = list(zip("xw", arrays, strict=True))
    graph = helper.make_graph(
        [helper.make_node(operation, ["x", "w"], ["y"], **window)],
        "problem",
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, a.shape) for n, a in named[:inputs]],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, case.y_shape)],
        [numpy_helper.from_array(np.ascontiguousarray(a), n) for n, a in named[inputs:]],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return bytes(model.SerializeToString())
