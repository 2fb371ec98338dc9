"""A model as a header, code and a weights file.

Its plan takes an address for each weight and for each slot of temporaries. In C the weights are
offsets into one file, and the slots are parts of the workspace.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError
from tilewright.export import files
from tilewright.export.c_code import c_term, fact_check, size_check
from tilewright.export.graphs import Graph, Sizing
from tilewright.export.interface import Entry, Interface, Part, Pointer, name_for, size_function
from tilewright.export.packing import fixed_arrays, outline_for
from tilewright.export.weights import WeightsFile
from tilewright.graph.partition.launches import Buffer, Role
from tilewright.ir.expr import Index
from tilewright.ir.kernel import Kernel
from tilewright.runtime.arenas import STAGGER_BYTES
from tilewright.runtime.arrays import ALIGNMENT_BYTES
from tilewright.runtime.graph_runners import CutGraph, Given, Wanted
from tilewright.runtime.linking import Address, uses_of
from tilewright.runtime.machines import machine_for
from tilewright.runtime.plans import Outline
from tilewright.runtime.stages import ProgramStage, Stage
from tilewright.targets.compiled import Code
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.cuda.target import CudaTarget
from tilewright.targets.host_program import Term, evaluate, renamed
from tilewright.targets.hosting import index_term

_IN_RANGE = "indices_in_range"


class _Sizes:
    """A `Sizing` in terms of the C `parameters`, since an axis may have any text for a name."""

    def __init__(self, sizing: Sizing) -> None:
        self._sizing = sizing
        self._names = {axis: f"size{n}" for n, axis in enumerate(sizing.axes)}
        self.parameters = [*self._names.values()]
        self.terms = {x.name: renamed(term, self._names) for x, term in sizing.variables.items()}
        self._bounds = {self._names[x]: (axis.low, axis.high) for x, axis in sizing.axes.items()}
        for x in sizing.variables:
            if isinstance(name := self.terms[x.name], str):
                low, high = self._bounds[name]
                self._bounds[name] = max(low, x.low), min(high, x.high)

    def c(self, term: Term) -> str:
        """Of a term of the variables."""
        return c_term(renamed(term, self.terms))

    def checks(self, requirements: Sequence[Term]) -> list[str]:
        """Bounds come first, so that the later terms cannot overflow."""
        facts: list[Term] = [
            ["within", ["+", -x.low, self.terms[x.name]], x.high - x.low + 1]
            for x in self._sizing.variables
            if not isinstance(self.terms[x.name], str)
        ]
        facts += (renamed(fact, self._names) for fact in self._sizing.facts)
        facts += (renamed(fact, self.terms) for fact in requirements)
        bounds = (size_check(name, *bounds) for name, bounds in self._bounds.items())
        return [*bounds, *dict.fromkeys(map(fact_check, facts))]

    def shown(self, sizes: Sequence[Index]) -> str:
        def own(word: re.Match[str]) -> str:
            return re.sub(r"LL|tilewright_", "", c_term(self.terms.get(word[0], word[0])))

        return "[" + re.sub(r"\w+", own, ", ".join(map(str, sizes))) + "]"

    def description(self) -> Iterator[str]:
        for axis, name in self._names.items():
            (low, high), example = self._bounds[name], self._sizing.axes[axis].example
            yield f"{name}: {axis}, from {low} to {high}, planned for {example}"


def _c_float(number: float) -> str:
    if math.isfinite(number):
        return float(number).hex()
    return "NAN" if math.isnan(number) else "-" * (number < 0) + "INFINITY"


def _slot(number: int, terms: Sequence[Term], sizes: _Sizes) -> Part:
    largest: Term = max((x for x in terms if isinstance(x, int)), default=0)
    for term in (x for x in terms if not isinstance(x, int)):
        largest = ["max", largest, term]
    return f"tw_slot{number}", sizes.c(["+", STAGGER_BYTES, largest])


class _Model:
    def __init__(self, graph: Graph, cut: CutGraph, outline: Outline, is_gpu: bool) -> None:
        self._outline, self._is_gpu, self._sizes = outline, is_gpu, _Sizes(graph.sizing)
        self._read = {x for step in outline.steps for x, _ in step.arrays if x}
        self._buffers = [*cut.arguments.buffers, *outline.constants]
        inputs, results = self._buffers[: len(cut.inputs)], self._buffers[len(cut.inputs) :]
        pairs = zip(inputs, cut.inputs, strict=True)
        given = [(buffer, x) for buffer, x in pairs if not x.is_frozen]
        wanted = zip(results, cut.results[: len(graph.results)], strict=False)
        self._arrays: dict[Buffer, tuple[str, Given | Wanted]] = {
            **{buffer: (f"input{n}", x) for n, (buffer, x) in enumerate(given)},
            **{buffer: (f"output{n}", x) for n, (buffer, x) in enumerate(wanted)},
        }
        self._updated = {inputs[position] for position in cut.updated}
        self._check = results[len(graph.results)] if cut.has_check else None
        addresses = zip(inputs, graph.addresses, strict=True)
        frozen = {buffer: at for buffer, at in addresses if buffer.role is Role.FROZEN}
        self._fixed = fixed_arrays(outline, frozen, graph.device)
        self._stored = {
            buffer: (x.address, evaluate(outline.sizes[buffer], {}))
            for buffer, x in self._fixed.items()
            if buffer in self._read
        }
        self.weights = WeightsFile([*self._stored.values()])
        self._kernels: list[Kernel] = []
        self._codes: dict[Stage, Code] = {}

    def _code_of(self, stage: Stage) -> Code:
        assert isinstance(stage, ProgramStage)
        if stage not in self._codes:
            first = len(self._kernels)
            self._kernels += stage.program.kernels
            self._codes[stage] = Code(stage.host, range(first, len(self._kernels)))
        return self._codes[stage]

    def _rebased(self, x: Address, bases: Mapping[int, int]) -> Address:
        """The weights are the first base, and stand in for an array that no kernel reads."""
        if x.base in bases:
            return x._replace(base=bases[x.base])
        stored = self._stored.get(self._buffers[x.base])
        start = self.weights.offsets[stored] if stored else 0
        return x._replace(base=0, offset_bytes=["+", start, x.offset_bytes])

    def _parameters(self) -> Iterator[Pointer | str]:
        for buffer, (name, _) in self._arrays.items():
            is_written = buffer.role is Role.RESULT or buffer in self._updated
            yield Pointer(
                name, is_written, buffer.alignment_bytes if buffer in self._read else None
            )
        if self._check and self._is_gpu:
            yield Pointer(_IN_RANGE, True, self._check.alignment_bytes)
        yield from (f"int64_t {name}" for name in self._sizes.parameters)
        yield Pointer("weights", False, ALIGNMENT_BYTES)
        if not self._is_gpu:
            yield "size_t weights_bytes"

    def _entry(self, name: str) -> Entry:
        outline, sizes, status = self._outline, self._sizes, "TILEWRIGHT_OK"
        parts = [_slot(n, terms, sizes) for n, terms in enumerate(outline.slot_sizes)]
        names = {self._buffers.index(buffer): own for buffer, (own, _) in self._arrays.items()}
        names |= enumerate((slot for slot, _ in parts), len(self._buffers))
        if self._check:
            names[self._buffers.index(self._check)] = _IN_RANGE
        if self._check and not self._is_gpu:
            parts.append((_IN_RANGE, "1"))
            status = f"*(char *)(uintptr_t){_IN_RANGE} ? {status} : (int)TILEWRIGHT_BAD_INDEX"
        bases = {old: new for new, old in enumerate(names, 1)}
        floats = {x: n for n, x in enumerate(dict.fromkeys(map(_c_float, outline.scalars)))}
        calls = [
            call._replace(
                addresses=[self._rebased(x, bases) for x in call.addresses],
                scalars=[floats[_c_float(outline.scalars[n])] for n in call.scalars],
            )
            for call in outline.calls
        ]
        requirements = [fact for call in calls for fact in call.stage.host["requirements"]]
        return Entry(
            name,
            [*self._parameters()],
            [*sizes.checks(requirements), *([] if self._is_gpu else self.weights.quick_check())],
            uses_of(calls, self._code_of),
            ["weights", *names.values()],
            {variable: c_term(term) for variable, term in sizes.terms.items()},
            [*floats],
            parts,
            status,
        )

    def interface(self, stem: str, title: str) -> Interface:
        name, sizes, description = name_for(stem), self._sizes, [title]
        definitions = [*self.weights.definitions(name, self._is_gpu)]
        for buffer, (own, x) in self._arrays.items():
            layout = f"{sizes.shown(x.node.shape)} strides {sizes.shown(x.strides or ())}"
            description.append(f"{own}: {x.name} {x.node.type}{layout}")
            size_bytes = sizes.c(index_term(buffer.size_bytes))
            definitions.append(size_function(f"{name}_{own}_bytes", sizes.parameters, size_bytes))
        entries = [self._entry(name)]
        description += sizes.description()
        return Interface(stem, description, self._kernels, sizes.parameters, entries, definitions)


def export(graph: Graph, path: Path, title: str, target: str | None) -> list[Path]:
    """Plans the graph anew for the target, which by default is that of the graph's device."""
    stem = files.stem_of(path)
    if not path.parent.is_dir():  # before the work, which takes a while
        raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")
    with BUILD_LOCK:
        machine = machine_for(target, graph.device, to_run=False)
        if not isinstance(machine.target, CpuTarget | CudaTarget):
            raise ArgumentError(f"a model exports for a cpu or cuda target, and not for {target!r}")
        is_gpu, sizes = isinstance(machine.target, CudaTarget), [*graph.sizing.variables]
        cut = CutGraph(graph.inputs, graph.results, sizes, is_gpu, graph.updates, graph.check)
        model = _Model(graph, cut, outline_for(cut.launches, cut.arguments, machine), is_gpu)
        return files.export(
            model.interface(stem, title), machine.target, path.parent, model.weights
        )
