"""What `run`, `bench`, `explain` and `emit` do when they are given an ONNX file."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.api.limits import check_host_memory, check_shape
from tilewright.bench import models
from tilewright.bench.devices import is_simulated
from tilewright.bench.engines import Job
from tilewright.cli import output
from tilewright.errors import ArgumentError
from tilewright.export.files import write_all
from tilewright.onnx.source import quoted
from tilewright.report.cuts import ModelExplanation
from tilewright.targets.cpu.host import processor_name

_DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}


@dataclass(frozen=True)
class Request:
    """A file, with the flags that say how it is loaded and what it is given."""

    path: Path
    shapes: Sequence[str] | None
    arrays: Sequence[str] | None
    types: str
    weights: str | None

    def loaded(self, target: str) -> tuple[tw.Model, Job]:
        if self.types not in _DTYPES:
            raise ArgumentError(f"--dt must be one of {', '.join(_DTYPES)} for a model")
        options = target, _DTYPES[self.types], self.weights
        model = tw.load(self.path, *options)
        return model, Job(self.path, self._feeds(model), tw.get_num_threads(), *options)

    def _feeds(self, model: tw.Model) -> dict[str, Any]:
        arrays = {k: _array(Path(x)) for k, x in _by_input(model, "--input", self.arrays).items()}
        given = {k: _shape(x) for k, x in _by_input(model, "--shape", self.shapes).items()}
        shapes = models.shapes_for(model.inputs, given | {k: x.shape for k, x in arrays.items()})
        for seed, info in enumerate(x for x in model.inputs if x.name not in arrays):
            check_shape(f"input {quoted(info.name)}", shape := shapes[info.name])
            check_host_memory(16 * math.prod(shape), 0)
            arrays[info.name] = models.random_input(info, shape, seed)
        return arrays


def _by_input(model: tw.Model, flag: str, texts: Sequence[str] | None) -> dict[str, str]:
    """From `NAME=VALUE`. A model with one input needs no name."""
    names, found = [x.name for x in model.inputs], {}
    for text in texts or ():
        name = max((x for x in names if text.startswith(f"{x}=")), key=len, default=None)
        if name is None and (len(names) != 1 or "=" in text):
            known = ", ".join(map(quoted, names))
            raise ArgumentError(f"{flag} {quoted(text)} names none of the model's inputs: {known}")
        found[name or names[0]] = text.removeprefix(f"{name}=")
    return found


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"([0-9]{1,18}(x[0-9]{1,18})*)?", text):
        raise ArgumentError(f"--shape takes sizes such as NAME=1x3x224x224, not {quoted(text)}")
    return tuple(int(size) for size in text.split("x") if size)


def _array(path: Path) -> Any:
    try:
        return np.array(np.lib.format.open_memmap(path, "r"))
    except (OSError, ValueError, EOFError) as error:
        raise ArgumentError(f"--input needs a .npy file, and cannot read {path}: {error}") from None


def _inputs(job: Job) -> str:
    shapes = (f"{name}={'x'.join(map(str, array.shape))}" for name, array in job.feeds.items())
    return output.one_line(" ".join([job.path.name, *shapes]))


def measure(request: Request, command: str, target: str, is_timed: bool, as_json: bool) -> int:
    """The `command` is run or bench."""
    if command == "bench" and not target.startswith("cpu"):
        raise ArgumentError("a model's peers run on the CPU; for other targets use tilewright run")
    model, job = request.loaded(target)
    peers = models.installed_peers() if command == "bench" else []
    if command == "bench" and not peers:
        output.complain("note: there is no peer to time; pip install onnxruntime openvino")
    found = models.measure(model._source, job, peers, is_timed and not is_simulated(target))
    ours, times = found[0], [x.seconds for x in found[1:] if x.seconds and x.status != "wrong"]
    speedup = min(times) / ours.seconds if times and ours.seconds else None
    if as_json:
        document = {
            "model": str(job.path),
            "shapes": {name: array.shape for name, array in job.feeds.items()},
            "target": target,
            "dtype": job.dtype,
            "threads": job.threads,
            "reference": models.reference_name(),
            "results": [*map(asdict, found)],
            "speedup": speedup,
        }
        output.print_json(f"{command}-model", document)
    else:
        _print(job, found, speedup)
    return output.WRONG_RESULT * (ours.status in ("wrong", "failed"))


def _print(job: Job, found: Sequence[models.Measurement], speedup: float | None) -> None:
    where = f" on {processor_name()}, {job.threads} threads" * job.target.startswith("cpu")
    print(f"{_inputs(job)}\n{job.target}{where}; errors are against {models.reference_name()}")
    table = output.Table(
        [
            output.left_aligned("engine", (x.engine for x in found)),
            ("error", ">7"),
            ("first s", ">7"),
            ("time ms", ">9"),
            ("peak MB", ">7"),
            ("status", ""),
        ]
    )
    for x in found:
        table.add(
            x.engine,
            output.number(x.relative_error, ".1e"),
            output.number(x.first_seconds, ".2f"),
            output.number(x.seconds, ".3f", 1e3),
            output.number(x.peak_bytes, ".0f", 1e-6),
            ": ".join(filter(None, (x.status, x.message))),
        )
    if speedup:
        print(f"speedup over the fastest peer: {speedup:.2f}")


def explain(request: Request, target: str, html: Path | None) -> None:
    model, job = request.loaded(target)
    explanation: ModelExplanation = model._explain(**job.feeds)
    if html is not None:
        write_all({html: explanation.html(_inputs(job)).encode(errors="replace")})
    print(_inputs(job), *map(output.printable, str(explanation).split("\n")), sep="\n")


def emit(request: Request, target: str, path: Path | None, is_dynamic: bool) -> None:
    if path is None:
        raise ArgumentError("a model is exported as three files: give -o PATH")
    model, job = request.loaded("cpu")
    if not is_dynamic:
        model = model._pinned({name: x.shape for name, x in job.feeds.items()})
    print(*model._export(model._in_order((), job.feeds), path, None, target), sep="\n")
