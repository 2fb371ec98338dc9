"""The entry point of a model whose graphs follow one another, since sizes depend on its data.

Each graph is an entry point of its own. This one calls them in order, reads the sizes between them,
and keeps the tensors that they pass on in its workspace. For each size that it reads, the caller
gives a *capacity*: the value for which the outputs and the workspace have room.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.errors import ArgumentError
from tilewright.export.c_code import c_float, function
from tilewright.export.graphs import Reading
from tilewright.export.interface import Entry, Part, Pointer, workspace_function
from tilewright.export.plans import IN_RANGE, Planned, weights_parameters
from tilewright.graph.nodes import Node
from tilewright.graph.partition.launches import stored_type
from tilewright.ir.types import BOOL, F32, F64, Type
from tilewright.runtime.graph_runners import ALIGNMENT_BYTES, Given, Wanted

_TOO_SMALL = "return TILEWRIGHT_TOO_SMALL;"


def _c_type(type_: Type) -> str:
    own = stored_type(type_)
    if not (own.is_integer or own in (F32, F64)):
        raise ArgumentError(f"the model cannot be exported: it reads a size from a {own} tensor")
    return {F32: "float", F64: "double"}.get(own, f"{own.numpy_name}_t")


class GraphSequence:
    """`plans` are by the names of their entry points."""

    def __init__(
        self, name: str, inputs: Sequence[Given], plans: Sequence[Planned], is_gpu: bool
    ) -> None:
        self.plans = {f"{name}_graph{n}": plan for n, plan in enumerate(plans)}
        self._name, self._is_gpu, self._last = name, is_gpu, plans[-1]
        self._inputs, self._sizes = len(inputs), plans[-1].sizes
        read = (x.value for plan in plans for x in plan.graph.readings if isinstance(x.value, str))
        self._capacities = {(size := self._sizes.names[x]): f"{size}_capacity" for x in read}
        # Where each tensor is that a graph or a reading takes, and where each graph's results go.
        self._places: dict[Node, str] = {x.node: f"input{n}" for n, x in enumerate(inputs)}
        self._results: dict[str, list[str]] = {}
        for n, (entry, plan) in enumerate(self.plans.items()):
            prefix = "output" if plan is self._last else f"tw_stored{n}_"
            self._results[entry] = [f"{prefix}{m}" for m in range(len(plan.graph.results))]
            self._places |= zip(plan.graph.stored, self._results[entry], strict=False)

    def _called(self, function_name: str, plan: Planned, at_capacity: bool, *more: str) -> str:
        sizes = (self._capacities.get(x, x) if at_capacity else x for x in plan.sizes.parameters)
        return f"{function_name}({', '.join([*sizes, *more])})"

    def _result_bytes(self, entry: str, at_capacity: bool) -> list[str]:
        plan, numbers = self.plans[entry], range(len(self._results[entry]))
        return [self._called(f"{entry}_output{n}_bytes", plan, at_capacity) for n in numbers]

    def _workspace_bytes(self, entry: str, at_capacity: bool) -> str:
        threads = ["threads"] * (not self._is_gpu)
        return self._called(f"{entry}_workspace_bytes", self.plans[entry], at_capacity, *threads)

    def _shared_bytes(self, at_capacity: bool) -> str:
        """Of the part of the workspace that the graphs take turns in."""
        largest = "0"
        for entry in self.plans:
            largest = f"tilewright_max({largest}, {self._workspace_bytes(entry, at_capacity)})"
        return f"(size_t){largest}"

    def _parts(self, at_capacity: bool) -> Iterator[Part]:
        for entry in [*self.plans][:-1]:
            yield from zip(
                self._results[entry], self._result_bytes(entry, at_capacity), strict=True
            )
        if self._is_gpu and any(plan.graph.check for plan in self.plans.values()):
            yield IN_RANGE, "1"
        yield "tw_shared", self._shared_bytes(at_capacity)

    def _load(self, variable: str, type_: Type, place: str, position: int) -> Iterator[str]:
        yield f"{_c_type(type_)} {variable};"
        copied = f"&{variable}, (const char *)(uintptr_t){place} + {position} * sizeof {variable}"
        if self._is_gpu:
            yield f"if (cudaMemcpyAsync({copied},"
            yield f"        sizeof {variable}, cudaMemcpyDeviceToHost, stream) ||"
            yield "    cudaStreamSynchronize(stream)) return TILEWRIGHT_LAUNCH_FAILED;"
        else:
            yield f"memcpy({copied}, sizeof {variable});"

    def _read(self, number: int, readings: Sequence[Reading]) -> Iterator[str]:
        """All the sizes are returned before any is refused."""
        refusals = []
        for n, (tensor, position, value) in enumerate(readings):
            variable = f"tw_read{number}_{n}"
            yield from self._load(variable, tensor.type, self._places[tensor], position)
            if isinstance(value, str):
                size = self._sizes.names[value]
                yield f"const int64_t {size} = *{size}_found = (int64_t){variable};"
                refusals += [f"if ({size} > {self._capacities[size]}) {_TOO_SMALL}"]
                refusals += [self._sizes.bounds_check(size)]
            else:
                refusals += [
                    f"if ((double){variable} != {c_float(value)}) return TILEWRIGHT_BAD_SIZE;"
                ]
        yield from refusals

    def _run(self, number: int, entry: str) -> Iterator[str]:
        plan = self.plans[entry]
        yield from self._read(number, plan.graph.readings)
        if self._capacities.keys() & plan.sizes.parameters:  # a tensor may shrink as a size grows
            needed = [*self._result_bytes(entry, False), self._workspace_bytes(entry, False)]
            room = [*self._result_bytes(entry, True), self._shared_bytes(True)]
            yield from (f"if ({a} > {b}) {_TOO_SMALL}" for a, b in zip(needed, room, strict=True))
        given = (self._places[x.node] for _, x in plan.arrays.values() if isinstance(x, Given))
        has_flag = self._is_gpu and plan.graph.check is not None
        pointers = [*given, *self._results[entry], *[IN_RANGE] * has_flag]
        arguments = [*(f"(void *)(uintptr_t){x}" for x in pointers), *plan.sizes.parameters]
        arguments += ["weights", *["weights_bytes"] * (not self._is_gpu)]
        arguments += ["(void *)(uintptr_t)tw_shared", "stream" if self._is_gpu else "threads"]
        yield f"if ((tw_status = {entry}({', '.join(arguments)}))) return tw_status;"
        if has_flag:
            yield from self._load(f"tw_in_range{number}", BOOL, IN_RANGE, 0)
            yield f"if (!tw_in_range{number}) return TILEWRIGHT_BAD_INDEX;"

    def _entry(self) -> Entry:
        outputs = (key for key, (_, x) in self._last.arrays.items() if isinstance(x, Wanted))
        parameters: list[Pointer | str] = [
            *(Pointer(f"input{n}", False, ALIGNMENT_BYTES) for n in range(self._inputs)),
            *map(self._last.pointer, outputs),
        ]
        checks = []
        for size in self._sizes.parameters:
            checks.append(self._sizes.bounds_check(size, self._capacities.get(size, size)))
            parameters.append(f"int64_t {self._capacities.get(size, size)}")
            if size in self._capacities:
                parameters.append(f"int64_t *{size}_found")
                checks.append(f"if (!{size}_found) return TILEWRIGHT_BAD_POINTER;")
        parameters += weights_parameters(self._is_gpu)
        return Entry(self._name, parameters, checks, [], [], parts=[*self._parts(True)])

    def definitions(self) -> Iterator[str]:
        """For the header, after the graphs' own."""
        for entry, plan in self.plans.items():
            results = ((key, x) for key, (_, x) in plan.arrays.items() if isinstance(x, Wanted))
            yield from (plan.sizes.counter(f"{entry}_{key}_bytes", x) for key, x in results)
        threads = ["int threads"] * (not self._is_gpu)
        yield workspace_function(
            self._name, self._sizes.parameters, [*self._parts(False)], *threads
        )
        whole = self._entry()
        body = [*whole.opening("tilewright_aligned((uintptr_t)workspace)"), "int tw_status;"]
        body += (line for n, entry in enumerate(self.plans) for line in self._run(n, entry))
        declared = whole.declaration(*threads or ["cudaStream_t stream"])
        yield function(f"static inline {declared}", [*body, "return TILEWRIGHT_OK;"])
