"""One network in one or more modes, prepared and timed in a process of its own."""

import copy
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from networks import NETWORKS
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import tilewright.torch
from tilewright.bench import engines
from tilewright.runtime import side_by_side
from tilewright.torch.backend import backend

SAMPLE = 4096  # elements of a result, to compare between processes
ROUNDS, ROUND_SECONDS, PAUSE_SECONDS = 5, 0.05, 0.02
CORES = len(os.sched_getaffinity(0))
CPU_TRAINING_BATCH = 8

Step = Callable[[], Tensor | list[Tensor]]


class Trial(NamedTuple):
    network: str
    task: str
    modes: tuple[str, ...]
    device: str
    is_narrow: bool  # in bfloat16


def channels_last(model: nn.Module, inputs: list[Tensor]) -> tuple[nn.Module, list[Tensor]]:
    layout = torch.channels_last
    inputs = [x.contiguous(memory_format=layout) if x.ndim == 4 else x for x in inputs]
    return model.to(memory_format=layout), inputs


def compiled(model: nn.Module, by: Any = "inductor", mode: str = "default") -> nn.Module:
    """In inference both sides freeze their weights."""
    options = {**torch._inductor.list_mode_options(mode), "freezing": not model.training}
    return torch.compile(model, backend=by, options=options)


def as_onnx(model: nn.Module, inputs: list[Tensor], names: list[str], folder: str) -> Path:
    class FirstOutput(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *given: Tensor) -> Tensor:
            return tree_leaves(self.model(*given))[0]

    path = Path(folder, "model.onnx")
    torch.onnx.export(FirstOutput().eval(), (*inputs,), path, input_names=names, dynamo=False)
    return path


def by_runtime(model: nn.Module, inputs: list[Tensor], mode: str, is_narrow: bool) -> Step:
    """ONNX Runtime or OpenVINO, set up for latency on all the cores."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        if mode == "onnxruntime":
            feeds = {f"input{number}": x.numpy() for number, x in enumerate(inputs)}
            path = as_onnx(model, inputs, [*feeds], folder)
            run = engines.in_onnx_runtime(path, feeds, CORES, is_alone=False)
        else:
            dtype = "bfloat16" if is_narrow else "float32"
            run = engines.in_openvino(model, inputs, CORES, dtype)
    return lambda: torch.from_numpy(run()[0])


RUNTIMES = ("onnxruntime", "openvino")
PEERS = ("peer", "autotuned")  # with channels-last tensors and `cudnn.benchmark`
MODES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "eager": lambda model: model,
    "peer": compiled,
    "autotuned": lambda model: compiled(model, mode="max-autotune-no-cudagraphs"),
    "compile": lambda model: compiled(model, backend),
    "optimize": tilewright.torch.optimize,
    "frozen": lambda model: tilewright.torch.optimize(model, freeze=True),
    "int8": lambda model: tilewright.torch.optimize(model, freeze=True, weights="int8"),
    "int4": lambda model: tilewright.torch.optimize(model, freeze=True, weights="int4"),
}


def make_step(
    trial: Trial, model: nn.Module, inputs: list[Tensor], mode: str, is_exact: bool
) -> Step:
    """It returns the output, or in training two matrices' gradients, as one may be zero."""
    is_narrow = trial.is_narrow and not is_exact
    model = copy.deepcopy(model).train(trial.task == "training")
    if mode in RUNTIMES:
        return by_runtime(model, inputs, mode, is_narrow)
    torch.backends.cudnn.benchmark = mode in PEERS
    if mode in PEERS:
        model, inputs = channels_last(model, inputs)
    if trial.task == "inference":
        dtype = torch.bfloat16 if is_narrow else torch.float32
        run = MODES[mode](model.to(dtype))
        inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        return torch.no_grad()(lambda: tree_leaves(run(*inputs))[0])
    run, weights = MODES[mode](model), [x for x in model.parameters() if x.ndim > 1]

    def step() -> list[Tensor]:
        model.zero_grad()
        with torch.autocast(trial.device, torch.bfloat16, is_narrow, cache_enabled=False):
            y = tree_leaves(run(*inputs))[0]
        # A constant target would give no gradient through a last norm.
        (y.float() - torch.linspace(-1, 2, y.shape[-1], device=y.device)).square().mean().backward()
        return [torch.zeros_like(x) if x.grad is None else x.grad for x in weights[-2:]]

    return step


def sample(result: Tensor | list[Tensor]) -> list[float]:
    flat = torch.cat([x.flatten() for x in tree_leaves(result)])
    return flat[:: max(1, len(flat) // SAMPLE)].tolist()


def captured(step: Step) -> tuple[Callable[[], None], Tensor | list[Tensor]]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        result = step()
    return graph.replay, result


def seconds_each(
    calls: dict[Any, Callable[[], Any]],
    wait: Callable[[], None],
    pause: float,
    round_seconds: float = ROUND_SECONDS,
) -> dict[Any, float]:
    """The calls take turns, and each keeps the median of its rounds."""

    def timed(call: Callable[[], Any], count: int) -> float:
        time.sleep(pause)  # until the last one's threads have stopped spinning
        call()
        wait()
        if pause:  # on a CPU, where a few calls can each lose a whole time slice
            return statistics.median(timeit.repeat(call, number=1, repeat=count))
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    counts = {key: max(1, round(round_seconds / timed(call, 1))) for key, call in calls.items()}
    rounds = [{key: timed(calls[key], counts[key]) for key in calls} for _ in range(ROUNDS)]
    return {key: statistics.median(each[key] for each in rounds) for key in calls}


def serve(trial: Trial, threads: int, caches: Path, parent: Connection) -> None:
    """Says when it is ready, is told when to time, and sends a record for each mode."""
    os.setpgid(0, 0)
    is_gpu = trial.device == "cuda"
    torch.set_num_threads(threads)
    side_by_side.MAX_PROCESSES = threads
    if is_gpu:
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    torch._inductor.config.compile_threads = threads
    torch._inductor.config.worker_start_method = "fork"
    torch.manual_seed(0)
    network = NETWORKS[trial.network]
    shape = network.gpu if is_gpu else network.cpu
    if trial.task == "training" and not is_gpu:
        shape = (CPU_TRAINING_BATCH, *shape[1:])
    with torch.device(trial.device):
        model, inputs = network.make(), network.inputs(*shape)
    wait = torch.cuda.synchronize if is_gpu else lambda: None
    calls, records = {}, {}
    unused_bytes = torch.cuda.memory_allocated() if is_gpu else 0  # each mode copies the model
    for mode in trial.modes:
        for variable in ("TILEWRIGHT", "TORCHINDUCTOR", "TRITON"):
            os.environ[f"{variable}_CACHE_DIR"] = str(caches / mode / variable)
        records[mode] = record = {}
        # Spinning threads would stall the other trials, but our kernels are made for their count.
        if not is_gpu:
            torch.set_num_threads(threads if mode in ("eager", *RUNTIMES) else CORES)
        if mode == "eager":
            torch.backends.cudnn.allow_tf32 = False
            record["truth"] = sample(make_step(trial, model, inputs, mode, is_exact=True)())
            torch.cuda.empty_cache()
        step = calls[mode, "seconds"] = make_step(trial, model, inputs, mode, is_exact=False)
        record["started"] = time.monotonic()
        record["sample"] = sample(step())
        record["finished"] = time.monotonic()
        if is_gpu:
            torch.cuda.reset_peak_memory_stats()
        step()
        if is_gpu:
            record["peak_bytes"] = torch.cuda.max_memory_allocated() - unused_bytes
            calls[mode, "graph_seconds"], result = captured(step)
            calls[mode, "graph_seconds"]()
            if trial.task == "inference":
                record["sample"] = sample(result)
    wait()
    parent.send(torch.cuda.get_device_name() if is_gpu else f"{CORES} threads")
    parent.recv()
    torch.set_num_threads(threads if is_gpu else CORES)
    for (mode, field), seconds in seconds_each(calls, wait, 0 if is_gpu else PAUSE_SECONDS).items():
        records[mode][field] = seconds
    parent.send(records)
