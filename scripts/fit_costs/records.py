"""The file of measurements, in JSON lines: first the machine, then one problem a line.

    {"problem": {...}, "times": [{"labels": ["plain"], "us": 9.1, "chosen_by": ["target"]}]}

`labels` has one for each of the problem's contractions. `chosen_by` names the sets of constants
whose choice that is. A finished file may be compressed with gzip.
"""

import gzip
import json
import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tilewright.api.named_calls import named_call
from tilewright.bench.calls import Call, call_for
from tilewright.errors import ArgumentError
from tilewright.plan.capabilities import Capabilities, Rates
from tilewright.problems.descriptor import Case
from tilewright.problems.tasks import Task
from tilewright.runtime.arrays import Placeholder
from tilewright.runtime.recipes import Recipe
from tilewright.targets.compiled import NativeTarget
from tilewright.targets.cpu.host import processor_name
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.cuda.driver import Device, open_device
from tilewright.targets.cuda.target import CudaTarget

FORMAT, VERSION = "tilewright-costs-measurements", 1
OWN = "target"  # the name of the constants that the target has


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


@dataclass(frozen=True)
class Layer:
    """A problem to measure. `is_frozen` says that its weights are packed beforehand."""

    family: str
    case: Case
    direction: str
    types: str
    layout: str
    is_frozen: bool = False
    tf32: bool = False

    @classmethod
    def read(cls, fields: dict[str, Any]) -> Self:
        case = Case(**{key: _tuples(value) for key, value in fields["case"].items()})
        return cls(**fields | {"case": case})

    @cached_property
    def call(self) -> Call:
        return call_for(Task(self.case, self.direction, self.types, self.layout))

    def recipe(self, target: str) -> Recipe:
        call = self.call
        if call.is_attention:
            asked = call.on_placeholders("cpu" if target.startswith("cpu") else target)
            return named_call("explain", call.operation, *asked, False).recipe
        *arrays, out = (
            Placeholder(x.shape, x.dtype, x.strides) for x in (*call.inputs, call.result)
        )
        keywords = call.keywords("cpu" if target.startswith("cpu") else target, str) | {"out": out}
        keywords["precision"] = "tf32" if self.tf32 else None
        recipe = named_call(
            "explain", call.operation, call.arguments(arrays), keywords, False
        ).recipe
        return replace(recipe, constants=frozenset(recipe.arrays[1:2] * self.is_frozen))


@dataclass(frozen=True)
class Host:
    """The machine that measured: enough to plan as it did, on any other."""

    name: str
    target: str
    facts: dict[str, Any]  # a GPU's description, or a CPU's rates
    suite: str | None

    @classmethod
    def here(cls, target: str, suite: str | None) -> Self:
        if target.startswith("cpu"):
            caps = CpuTarget(target).capabilities
            name = f"{caps.rates.processors} cores of {processor_name()}"
            return cls(name, caps.name, asdict(caps.rates), suite)
        if not target.startswith("cuda"):
            raise ArgumentError(f"only the cpu and cuda targets can be measured, not {target!r}")
        facts = vars(open_device(0)) | {"context": None}
        return cls(facts["name"], target, facts, suite)

    @property
    def is_cpu(self) -> bool:
        return self.target.startswith("cpu")

    def compiler(self) -> NativeTarget:
        if self.is_cpu:
            return CpuTarget(self.target)
        return CudaTarget(self.target, Device(**self.facts))

    def capabilities(self) -> Capabilities:
        caps = self.compiler().capabilities
        return replace(caps, rates=Rates(**self.facts)) if self.is_cpu else caps


def start(file: Path, host: Host) -> None:
    file.write_text(json.dumps({"format": FORMAT, "version": VERSION, **asdict(host)}) + "\n")


def append(file: Path, layer: Layer, times: list[dict[str, Any]]) -> None:
    with file.open("a") as stream:
        stream.write(json.dumps({"problem": asdict(layer), "times": times}) + "\n")


def read(file: Path) -> tuple[Host, dict[Layer, list[dict[str, Any]]]]:
    try:
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        header, *rows = map(json.loads, data.splitlines())
        if (header.pop("format"), header.pop("version")) != (FORMAT, VERSION):
            raise ValueError(f"it is not version {VERSION} of {FORMAT}")
        return Host(**header), {Layer.read(row["problem"]): row["times"] for row in rows}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ArgumentError(f"{file} holds no measurements: {error}") from None


def report(file: Path) -> None:
    """For each set of constants, its choice's time over that of the best candidate."""
    host, measured = read(file)
    ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for layer, times in measured.items():
        types = "tf32" if layer.tf32 else layer.types.partition(":")[0]
        for entry in times:
            for name in entry["chosen_by"]:
                for group in ("all", layer.direction, layer.layout, types, layer.family):
                    ratios[group][name].append(entry["us"] / min(each["us"] for each in times))
    count = sum(map(len, measured.values()))
    print(f"{file}: {host.target} on {host.name}, {count} candidates of {len(measured)} problems")
    for group in sorted(ratios, key=lambda group: (group != "all", group)):
        means = (
            f"{name} {statistics.geometric_mean(each):.3f} (worst {max(each):.2f})"
            for name, each in sorted(ratios[group].items())
        )
        print(f"  {group:12}{max(map(len, ratios[group].values())):5}   {'   '.join(means)}")
