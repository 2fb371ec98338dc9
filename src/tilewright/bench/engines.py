"""What runs an ONNX model: tilewright or a peer, each in a process of its own.

Apart, no engine's idle threads spin on another's cores, and each one's peak memory is its own.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tilewright.errors import TilewrightError

Feeds: TypeAlias = Mapping[str, Any]
Run: TypeAlias = Callable[[], Sequence[Any]]

OURS, RUNTIME, OPENVINO, REFERENCE = "tilewright", "ONNX Runtime", "OpenVINO", "ONNX's reference"
PEER_PACKAGES = {RUNTIME: "onnxruntime", OPENVINO: "openvino"}

_TURN_SECONDS, _FEWEST_CALLS = 0.2, 3


class Job(NamedTuple):
    path: Path
    feeds: Feeds
    threads: int
    target: str = "cpu"
    dtype: str = "float32"
    weights: str | None = None


class First(NamedTuple):
    """`seconds` include importing the engine and loading the model."""

    results: Sequence[Any]
    seconds: float


def _ours(job: Job) -> Run:
    import tilewright as tw

    tw.set_num_threads(job.threads)
    model = tw.load(job.path, job.target, job.dtype, job.weights)
    return lambda: found if isinstance(found := model(**job.feeds), tuple) else [found]


def in_onnx_runtime(model: Path | bytes, feeds: Feeds, threads: int, is_alone: bool = True) -> Run:
    """Unless it `is_alone` in its process, its threads stop spinning when a call ends."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "0" if is_alone else "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def in_openvino(model: Any, arrays: Feeds | Sequence[Any], threads: int, dtype: str) -> Run:
    """`model` is an ONNX file, whose `arrays` have names, or a PyTorch module and its tensors."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so that it sends nothing
    openvino: Any = __import__("openvino")
    core = openvino.Core()
    if isinstance(arrays, Mapping):
        model = core.read_model(model)
        model.reshape({name: [*array.shape] for name, array in arrays.items()})
        given: Any = dict(arrays)
    else:
        shapes, given = [x.shape for x in arrays], [x.numpy() for x in arrays]
        model = openvino.convert_model(model, example_input=(*arrays,), input=shapes)
    # Left to itself it picks bfloat16 on processors that have that.
    precision = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}[dtype]
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    options["PERFORMANCE_HINT"] = "LATENCY"
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda: [*request.infer(given, share_inputs=True, share_outputs=True).values()]


def _reference(job: Job) -> Run:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(str(job.path))
    return lambda: evaluator.run(None, job.feeds)


_ENGINES: dict[str, Callable[[Job], Run]] = {
    OURS: _ours,
    RUNTIME: lambda job: in_onnx_runtime(job.path, job.feeds, job.threads),
    OPENVINO: lambda job: in_openvino(job.path, job.feeds, job.threads, job.dtype),
    REFERENCE: _reference,
}


def _turn(run: Run) -> float:
    times, start = list[float](), time.perf_counter()
    while len(times) < _FEWEST_CALLS or time.perf_counter() < start + _TURN_SECONDS:
        before = time.perf_counter()
        run()
        times.append(time.perf_counter() - before)
    return statistics.median(times)


def _peak_bytes() -> int | None:
    """Only Linux tells it for this program alone, without the one that started it."""
    with contextlib.suppress(OSError):
        found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(found[1]) * 1024 if found else None
    return None


def _answers() -> Iterator[object]:
    name, job = pickle.load(sys.stdin.buffer)
    start = time.perf_counter()
    run = _ENGINES[name](job)
    yield First(run(), time.perf_counter() - start)
    while sys.stdin.buffer.read(1):
        yield _turn(run), _peak_bytes()


def serve() -> None:
    """Answers an `Engine`. Whatever a library prints goes to standard error."""
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)
        try:
            for answer in _answers():
                pickle.dump(answer, pipe)
                pipe.flush()
        except Exception as error:
            class_ = type(error) if isinstance(error, TilewrightError) else EngineFailure
            pickle.dump(class_(str(error) or repr(error)), pipe)


class EngineFailure(TilewrightError):
    """An engine cannot run the model, or has crashed."""


class Engine(contextlib.AbstractContextManager["Engine"]):
    """Its process lasts until the `with` block ends."""

    def __init__(self, name: str, job: Job) -> None:
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.name, self._job = name, job

    def first(self) -> First:
        return First(*self._ask(pickle.dumps((self.name, self._job))))

    def turn(self) -> tuple[float, int | None]:
        """The median time of some calls, and the process's peak memory so far, in bytes."""
        seconds, peak_bytes = self._ask(b".")
        return seconds, peak_bytes

    def _ask(self, message: bytes) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        try:
            self._process.stdin.write(message)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise EngineFailure(f"its process ended with status {self._process.wait()}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.communicate()
