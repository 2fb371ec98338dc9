"""One graph's plan as an entry point.

A plan takes an address for each weight and for each slot of temporaries. In C the weights are
offsets into one file, and the slots are parts of the workspace.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from tilewright.export.c_code import c_float, c_term
from tilewright.export.graphs import Graph
from tilewright.export.interface import Entry, Part, Pointer
from tilewright.export.packing import fixed_arrays, outline_for
from tilewright.export.sizes import Sizes
from tilewright.export.weights import WeightsFile
from tilewright.graph.partition.launches import Buffer, Role
from tilewright.runtime.arenas import STAGGER_BYTES
from tilewright.runtime.arrays import ALIGNMENT_BYTES
from tilewright.runtime.graph_runners import CutGraph, Given, Wanted
from tilewright.runtime.linking import Address, uses_of
from tilewright.runtime.machines import Machine
from tilewright.runtime.stages import Stage
from tilewright.targets.compiled import Code
from tilewright.targets.host_program import Term, evaluate

IN_RANGE = "indices_in_range"


def weights_parameters(is_gpu: bool) -> list[Pointer | str]:
    """A GPU's were checked as they were uploaded."""
    return [Pointer("weights", False, ALIGNMENT_BYTES), *["size_t weights_bytes"] * (not is_gpu)]


def _slot(number: int, terms: Sequence[Term], sizes: Sizes) -> Part:
    largest: Term = max((x for x in terms if isinstance(x, int)), default=0)
    for term in (x for x in terms if not isinstance(x, int)):
        largest = ["max", largest, term]
    return f"tw_slot{number}", sizes.c(["+", STAGGER_BYTES, largest])


class Planned:
    """A graph that is cut and lowered for a machine. The caller holds the build lock.

    `arrays` are its inputs and results, by their parameters' names. `weights` has the address and
    the bytes of each array that belongs in the weights file.
    """

    def __init__(self, graph: Graph, machine: Machine, is_gpu: bool) -> None:
        self.graph, self.sizes, self._is_gpu = graph, Sizes(graph.sizing), is_gpu
        variables = [*graph.sizing.variables]
        cut = CutGraph(graph.inputs, graph.results, variables, is_gpu, graph.updates, graph.check)
        self._outline = outline = outline_for(cut.launches, cut.arguments, machine)
        self._used = {x for step in outline.steps for x, _ in step.arrays if x}
        self._buffers = [*cut.arguments.buffers, *outline.constants]
        inputs, results = self._buffers[: len(cut.inputs)], self._buffers[len(cut.inputs) :]
        given = [pair for pair in zip(inputs, cut.inputs, strict=True) if not pair[1].is_frozen]
        wanted = zip(results, cut.results[: len(graph.results)], strict=False)
        self.arrays: dict[str, tuple[Buffer, Given | Wanted]] = {
            **{f"input{n}": pair for n, pair in enumerate(given)},
            **{f"output{n}": pair for n, pair in enumerate(wanted)},
        }
        self._updated = {inputs[position] for position in cut.updated}
        self._check = results[len(graph.results)] if cut.has_check else None
        addresses = zip(inputs, graph.addresses, strict=True)
        frozen = {buffer: at for buffer, at in addresses if buffer.role is Role.FROZEN}
        fixed = fixed_arrays(outline, frozen, graph.device)
        self._fixed = {buffer: x for buffer, x in fixed.items() if buffer in self._used}
        self.weights = {
            buffer: (x.address, evaluate(outline.sizes[buffer], {}))
            for buffer, x in self._fixed.items()
        }

    def pointer(self, name: str) -> Pointer:
        buffer, _ = self.arrays[name]
        is_written = buffer.role is Role.RESULT or buffer in self._updated
        return Pointer(name, is_written, buffer.alignment_bytes if buffer in self._used else None)

    def _parameters(self) -> Iterator[Pointer | str]:
        yield from map(self.pointer, self.arrays)
        if self._check and self._is_gpu:
            yield Pointer(IN_RANGE, True, self._check.alignment_bytes)
        yield from (f"int64_t {name}" for name in self.sizes.parameters)
        yield from weights_parameters(self._is_gpu)

    def _rebased(self, x: Address, bases: Mapping[int, int], file: WeightsFile) -> Address:
        """The weights are the first base, and stand in for an array that no kernel reads."""
        if x.base in bases:
            return x._replace(base=bases[x.base])
        stored = self.weights.get(self._buffers[x.base])
        start = file.offsets[stored] if stored else 0
        return x._replace(base=0, offset_bytes=["+", start, x.offset_bytes])

    def entry(self, name: str, file: WeightsFile, code_of: Callable[[Stage], Code]) -> Entry:
        outline, sizes, status = self._outline, self.sizes, "TILEWRIGHT_OK"
        parts = [_slot(n, slot.sizes, sizes) for n, slot in enumerate(outline.slots)]
        names = {self._buffers.index(buffer): own for own, (buffer, _) in self.arrays.items()}
        names |= enumerate((slot for slot, _ in parts), len(self._buffers))
        if self._check:
            names[self._buffers.index(self._check)] = IN_RANGE
        if self._check and not self._is_gpu:
            parts.append((IN_RANGE, "1"))
            status = f"*(char *)(uintptr_t){IN_RANGE} ? {status} : (int)TILEWRIGHT_BAD_INDEX"
        bases = {old: new for new, old in enumerate(names, 1)}
        floats = {x: n for n, x in enumerate(dict.fromkeys(map(c_float, outline.scalars)))}
        calls = [
            call._replace(
                addresses=[self._rebased(x, bases, file) for x in call.addresses],
                scalars=[floats[c_float(outline.scalars[n])] for n in call.scalars],
            )
            for call in outline.calls
        ]
        requirements = [fact for call in calls for fact in call.stage.host["requirements"]]
        return Entry(
            name,
            [*self._parameters()],
            [*sizes.checks(requirements), *([] if self._is_gpu else file.quick_check())],
            uses_of(calls, code_of),
            ["weights", *names.values()],
            {variable: c_term(term) for variable, term in sizes.terms.items()},
            [*floats],
            parts,
            status,
            sizes.parameters,
        )
