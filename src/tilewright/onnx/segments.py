"""A model as compiled graphs, each of which ends where the host has to read a tensor.

Most models are one `Segment`. After one that ends early comes a `Choice` among segments, by what
the host has read. So they form a tree, which grows when a call finds no segment whose guards hold.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewright.api.explain_graphs import timed_graph
from tilewright.api.limits import check_host_memory
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import KernelError, LoadedIndexError
from tilewright.export.graphs import refusal
from tilewright.graph.nodes import Input, Node, in_order
from tilewright.graph.ops import lookups
from tilewright.graph.partition.launches import strides_in
from tilewright.ir.types import BOOL, ELEMENT_TYPES
from tilewright.onnx import memory
from tilewright.onnx.exporting import Recording
from tilewright.onnx.importing import Importer, Stop
from tilewright.onnx.memory import Held
from tilewright.onnx.rules import Seed, in_type, is_empty
from tilewright.onnx.source import HostArray, Initializer, TensorInfo, quoted
from tilewright.report.cuts import TimedGraph
from tilewright.runtime.arrays import HOST, Array, Shape, dense_strides
from tilewright.runtime.frameworks.numpy import numpy_dtype
from tilewright.runtime.graph_runners import Given, GraphRunner, Sized, Wanted, compile_runners
from tilewright.runtime.graphs import keep_for_graph
from tilewright.runtime.launching import Place
from tilewright.runtime.tables import remember
from tilewright.targets.cpu.threads import get_num_threads
from tilewright.targets.host_program import evaluate
from tilewright.targets.hosting import index_term

_LOG = logging.getLogger("tilewright")
_REMEMBERED_SIZES, _MOST_SEGMENTS = 1024, 32  # of one choice
_NAMED_NODES = 3

Numbers: TypeAlias = tuple[float, ...]


@dataclass
class Setting:
    """What all the segments for one framework and device share."""

    place: Place
    target: str | None
    outputs: Sequence[TensorInfo]
    weights: dict[Node, Held] = field(default_factory=dict)

    def weight(self, node: Initializer) -> Held:
        if node not in self.weights:
            self.weights[node] = memory.placed(node.array, self.place)
        return self.weights[node]


@dataclass
class Frame:
    """One call's state: the numbers that it has observed, and the tensors that it holds.

    `arriving` are those that the next segment has inputs for. With `graphs`, kernels are timed.
    With a `recording`, the segments are noted for an export.
    """

    numbers: Numbers
    arriving: Sequence[Held]
    held: dict[Node, Held] = field(default_factory=dict)
    graphs: list[TimedGraph] | None = None
    on_host: list[str] = field(default_factory=list)
    recording: Recording | None = None


class Start(NamedTuple):
    """An importer that has observed a call's numbers, and its inputs for the `arriving` tensors.

    `layouts` has how each input lies that is not a weight or a seed.
    """

    importer: Importer
    arriving: Sequence[Node]
    layouts: dict[Node, Given]


class _Sized(NamedTuple):
    sizes: tuple[int, ...]
    graph: Sized | None


def row_major(x: Node, name: str = "") -> Given:
    return Given(x, strides_in(range(x.rank), x.shape), name=name)


class Choice:
    """`start` takes a call's numbers, and whether to pin those that are new."""

    def __init__(
        self, start: Callable[[Numbers, bool], Start], setting: Setting, pins_first: bool = False
    ) -> None:
        self._start, self._setting, self._pins_first = start, setting, pins_first
        self._segments: list[Segment] = []
        self._chosen: dict[Hashable, tuple[Segment, _Sized]] = {}

    def run(self, frame: Frame) -> list[Array]:
        """The model's outputs, as the place's allocator made them."""
        choice: Choice | None = self
        while choice:
            segment, sized = choice._chosen.get(frame.numbers) or choice._choose(frame.numbers)
            results, choice = segment.run(frame, sized), segment.next
        return results

    def _choose(self, numbers: Numbers) -> tuple[Segment, _Sized]:
        with BUILD_LOCK:
            for segment in self._segments:
                if sized := segment.sized(numbers):
                    break
            else:
                segment, sized = self._new_segment(numbers)
                if len(self._segments) == _MOST_SEGMENTS:
                    del self._segments[0]
                    self._chosen.clear()
                self._segments.append(segment)
            return remember(self._chosen, numbers, (segment, sized), _REMEMBERED_SIZES)

    def _new_segment(self, numbers: Numbers) -> tuple[Segment, _Sized]:
        """For a range of sizes if it can be, or else for these."""
        if self._segments or not self._pins_first:
            try:
                segment = Segment(self._start(numbers, False), self._setting)
                if sized := segment.sized(numbers):
                    return segment, sized
            except KernelError:
                _LOG.debug("a graph did not compile for a range of sizes", exc_info=True)
        segment = Segment(self._start(numbers, True), self._setting)
        if sized := segment.sized(numbers):
            return segment, sized
        raise KernelError("a kernel of the model does not take these sizes")


class Segment:
    """The caller of the constructor holds the build lock."""

    def __init__(self, start: Start, setting: Setting) -> None:
        self._importer, self._arriving, self._layouts = start
        self._setting, self._stop = setting, self._importer.run()
        self._runner: GraphRunner | None = None
        self._made: list[Node] = []  # the inputs that stand for the graph's results later
        self.next: Choice | None = None
        if self._stop is None:
            pairs = zip(self._importer.outputs(), setting.outputs, strict=True)
            self._ends = [in_type(x, ELEMENT_TYPES[info.dtype.name]) for x, info in pairs]
            self._empty_ends = [(n, x) for n, x in enumerate(self._ends) if is_empty(x)]
            named = zip(self._ends, setting.outputs, strict=True)
            self._compile([Wanted(x, row_major(x).strides, y.name) for x, y in named])
        else:
            self._end_early(self._stop)
            self.next = Choice(self._continued, setting)

    def _end_early(self, stop: Stop) -> None:
        self._ends = [*stop.tensors]
        if all(self._is_readable(x) for x in self._ends):
            return
        wanted = {x: Wanted(x) for x in self._importer.to_keep()}
        wanted |= {x: Wanted(x, row_major(x).strides) for x in self._ends if not is_empty(x)}
        self._compile([*wanted.values()])
        assert self._runner
        inputs = {x: Input(x.shape, x.type, ()) for x in wanted}
        self._made, self._ends = [*inputs.values()], [inputs.get(x, x) for x in self._ends]
        for x, result in zip(self._made, self._runner.results, strict=False):
            self._layouts[x] = Given(x, result.strides or ())
        self._importer.stored(inputs)

    def _is_readable(self, x: Node) -> bool:
        """Whether the host can have it with no kernel."""
        is_stored = x in self._layouts and self._layouts[x].strides == row_major(x).strides
        return is_stored or isinstance(x, Initializer) or is_empty(x)

    def _compile(self, wanted: Sequence[Wanted]) -> None:
        importer, setting = self._importer, self._setting
        wanted, check = (
            [x for x in wanted if not is_empty(x.node)],
            lookups.none_of([*importer.faults]),
        )
        if not (roots := [*(x.node for x in wanted), *filter(None, [check])]):
            return
        self._checked, self._origins = [*dict.fromkeys(importer.faults.values())], importer.origins
        read = (x for x in in_order(roots, lambda _: False) if isinstance(x, Input))
        inputs = [
            self._layouts.get(x) or row_major(x)._replace(is_frozen=isinstance(x, Initializer))
            for x in dict.fromkeys([*(x for x in self._arriving if not is_empty(x)), *read])
        ]
        sizes, place = [*importer.sizes.variables], setting.place
        self._runner = GraphRunner(inputs, wanted, sizes, place, check=check, target=setting.target)
        compile_runners([self._runner], get_num_threads())
        nodes = [x.node for x in inputs]
        self._addresses = [
            setting.weight(x).address if isinstance(x, Initializer) else 0 for x in nodes
        ]
        self._varying = [(n, x) for n, x in enumerate(nodes) if not isinstance(x, Initializer)]
        keys = [x if isinstance(x, Initializer) else None for x in nodes]
        self._constants = self._runner.plan.constants(self._addresses, keys)
        self._constant_addresses = [x.address for x in self._constants]
        place.framework.settle(place.device)  # the next call may be on another stream

    def _continued(self, numbers: Numbers, is_fixed: bool) -> Start:
        importer, stop = self._importer.forked(), self._stop
        assert stop
        importer.sizes.is_fixed = is_fixed
        new = iter(numbers[importer.sizes.observed_count :])
        arriving: list[Input] = []
        if stop.on_host:
            arriving = [importer.observed_input(*x, new) for x in stop.on_host.results]
            importer.observe_results(stop, arriving)
        else:
            for x in self._ends:
                importer.observe_values(x, new)
        return Start(importer, arriving, self._layouts | {x: row_major(x) for x in arriving})

    def sized(self, numbers: Numbers) -> _Sized | None:
        """None if it does not serve a call that has observed these."""
        sizes = self._importer.sizes.values_for(numbers)
        if sizes is None or not self._runner:
            return None if sizes is None else _Sized(sizes, None)
        if not (graph := self._runner.sized(sizes)):
            return None
        if self._setting.place.device == HOST:
            results = (x.node for x in self._runner.results)
            result_bytes = sum(math.prod(self._shape(x, sizes)) * x.type.bytes for x in results)
            check_host_memory(result_bytes, self._runner.plan.temporary_bytes(sizes))
        return _Sized(sizes, graph)

    def _shape(self, x: Node, sizes: Sequence[int]) -> Shape:
        named = {v.name: n for v, n in zip(self._importer.sizes.variables, sizes, strict=True)}
        return tuple(evaluate(index_term(n), named) for n in x.shape)

    def run(self, frame: Frame, sized: _Sized) -> list[Array]:
        """Returns the model's outputs if it is the last, and else leaves the frame for the next."""
        frame.held.update(zip(self._arriving, frame.arriving, strict=True))
        if frame.recording:
            self._record(frame.recording, len(frame.numbers), sized.sizes)
        results = self._launch(frame, sized.graph) if sized.graph else []
        if self._stop:
            frame.held.update(zip(self._made, results, strict=True))
            self._read(frame, self._stop, sized.sizes)
            return []
        outputs = [held.array for held in results]
        for number, x in self._empty_ends:
            outputs.insert(number, self._empty(x, sized.sizes))
        return outputs

    def _record(self, recording: Recording, observed: int, sizes: Sequence[int]) -> None:
        """The call has `observed` so many numbers."""
        if self._stop and (self._stop.on_host or self._stop.operation.operator == "If"):
            operation = self._stop.operation
            raise refusal(f"its {operation.operator} node {quoted(operation.name)} needs the host")
        if any(map(is_empty, [*self._arriving, *([] if self._stop else self._ends)])):
            raise refusal("an input or an output is empty")
        recording.inputs += (self._layouts[x] for x in self._arriving)
        if self._runner:
            recording.add(self._runner, self._importer.sizes, self._addresses, self._made, self)
        for x in self._ends if self._stop else ():
            if isinstance(x, Initializer):
                raise refusal("a large weight gives it sizes")
            for position in range(math.prod(self._shape(x, sizes))):
                recording.unread.append((x, position, observed))
                observed += 1

    def _empty(self, x: Node, sizes: Sequence[int]) -> Array:
        shape, place = self._shape(x, sizes), self._setting.place
        return place.framework.allocator(shape, dense_strides(shape), x.type, place.device)()[0]

    def _launch(self, frame: Frame, sized: Sized) -> list[Held]:
        runner, place, addresses = self._runner, self._setting.place, [*self._addresses]
        assert runner
        for number, x in self._varying:
            if isinstance(x, Seed) and x not in frame.held:
                words = x.generator.integers(2**31, size=[*map(int, x.shape)], dtype=np.int32)
                frame.held[x] = memory.placed(words, place)
            addresses[number] = frame.held[x].address
        if frame.graphs is not None:
            known = self._constant_addresses, self._origins
            frame.graphs.append(timed_graph(runner, sized, addresses, *known))
        if place.device != HOST:
            keep_for_graph(place.stream(), self)
        count = len(addresses)
        arrays = runner.run(sized, addresses, self._constant_addresses)
        results = [*map(Held, arrays, addresses[count:])]
        if runner.has_check:
            self._check(results.pop())
        return results

    def _check(self, is_clear: Held) -> None:
        place = self._setting.place
        if place.framework.is_capturing(place.device) or memory.on_host(is_clear, (), BOOL, place):
            return
        names = ", ".join(map(quoted, self._checked[:_NAMED_NODES]))
        rest = " or a later one" * (len(self._checked) > _NAMED_NODES)
        raise LoadedIndexError(f"an index is out of range, or a divisor is zero, in {names}{rest}")

    def _arrays(self, frame: Frame, sizes: Sequence[int]) -> Iterator[HostArray]:
        for x in self._ends:
            if isinstance(x, Initializer):
                yield x.array
            elif is_empty(x):
                yield np.empty(self._shape(x, sizes), numpy_dtype(x.type))
            else:
                yield memory.on_host(
                    frame.held[x], self._shape(x, sizes), x.type, self._setting.place
                )

    def _read(self, frame: Frame, stop: Stop, sizes: Sequence[int]) -> None:
        arrays = self._arrays(frame, sizes)
        if not stop.on_host:
            numbers = (x for array in arrays for x in array.ravel().tolist())
            frame.numbers += tuple(x if x == x else math.nan for x in numbers)  # one NaN, as a key
            frame.arriving = ()
            return
        results = stop.on_host.function(*arrays)
        for array, (_, shape) in zip(results, stop.on_host.results, strict=True):
            frame.numbers += tuple(n for n, m in zip(array.shape, shape, strict=True) if m is None)
        frame.arriving = [memory.placed(array, self._setting.place) for array in results]
        frame.on_host.append(f"{stop.operation.operator} in {stop.operation.name}: NumPy runs it")
