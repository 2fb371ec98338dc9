"""`tw.load`, and the model that it returns."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.api.explain import MODEL_EXPLAINERS
from tilewright.api.limits import check_shape
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError, ArgumentTypeError, TilewrightError
from tilewright.graph.nodes import Input, Node
from tilewright.graph.ops import maps
from tilewright.graph.partition.launches import strides_in
from tilewright.graph.quantizing import checked_format
from tilewright.ir.types import BF16, ELEMENT_TYPES, F16, S8, S32, S64, U8, Type
from tilewright.onnx import memory
from tilewright.onnx.exporting import Recording
from tilewright.onnx.importing import Importer
from tilewright.onnx.memory import Held
from tilewright.onnx.rules import Options
from tilewright.onnx.segments import Choice, Frame, Numbers, Setting, Start
from tilewright.onnx.sizes import Sizes
from tilewright.onnx.source import Source, TensorInfo, quoted
from tilewright.report.cuts import ModelExplanation, TimedGraph
from tilewright.runtime.arguments import READERS, framework_for
from tilewright.runtime.arrays import HOST, Array, ArrayFacts, Device, dense_strides, name_of_dtype
from tilewright.runtime.frameworks.base import Framework
from tilewright.runtime.frameworks.numpy import NUMPY
from tilewright.runtime.graph_runners import ALIGNMENT_BYTES, Given
from tilewright.runtime.launching import Place
from tilewright.runtime.machines import Machine, check_target, machine_for
from tilewright.runtime.tables import remember
from tilewright.targets.cpu.threads import get_num_threads

_NARROW_TYPES = {"bfloat16": BF16, "float16": F16, "float32": None}
_REMEMBERED_SIGNATURES = 1024


def load(
    path: str | os.PathLike[str],
    target: str | None = None,
    dtype: Any = None,
    weights: str | None = None,
    *,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
) -> Model:
    """Read an ONNX file as a `Model`, which compiles when it is first called.

    With no `target`, it runs where its arrays are. `dtype="bfloat16"` or `"float16"` computes a
    float32 model in that type; its inputs and outputs keep theirs. `weights="int8"`, `"int4"` or
    `"float8"` rounds its linear layers' weights. `shapes` fixes inputs' dynamic axes, by the
    inputs' names; an axis that is None there stays dynamic.

    Whatever the file needs that is not supported is listed in one `ArgumentError`.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path must name an ONNX file, not be a {type(path).__name__}")
    check_target(target)
    name = "float32" if dtype is None else name_of_dtype(dtype, "dtype")
    if name not in _NARROW_TYPES:
        raise ArgumentError(f"dtype must be bfloat16, float16 or float32, not {name}")
    weights = None if weights is None else checked_format("weights", weights)
    if importlib.util.find_spec("onnx") is None:
        raise TilewrightError("reading a model needs: pip install 'tilewright[onnx]'")
    with BUILD_LOCK:
        from tilewright.onnx import files
    source = _with_shapes(files.read(Path(path)), shapes or {})
    return Model(source, target, Options(_NARROW_TYPES[name], weights))


def _with_shapes(source: Source, shapes: Mapping[str, Sequence[int | None]]) -> Source:
    inputs = {x.name: x for x in source.inputs}
    if not isinstance(shapes, Mapping) or not shapes.keys() <= inputs.keys():
        names = ", ".join(map(quoted, inputs))
        raise ArgumentError(f"shapes must be a dict whose keys are among the inputs: {names}")
    for name, shape in shapes.items():
        if not isinstance(shape, Sequence) or not all(
            n is None or (type(n) is int and n >= 0) for n in shape
        ):
            raise ArgumentError(f"a shape has sizes, and None for dynamic axes, unlike {shape!r}")
        declared = inputs[name].shape
        if not _fits(declared, shape):
            raise ArgumentError(f"input {quoted(name)} must have shape {declared}, not {shape}")
        own = zip(declared or [None] * len(shape), shape, strict=True)
        inputs[name] = inputs[name]._replace(shape=tuple(x if n is None else n for x, n in own))
    return source._replace(inputs=(*inputs.values(),))


def _fits(declared: Sequence[int | str | None] | None, shape: Sequence[int | None]) -> bool:
    if declared is None:
        return True
    pairs = zip(declared, shape, strict=False)
    return len(declared) == len(shape) and all(
        m in (n, None) for n, m in pairs if isinstance(n, int)
    )


class _Form(NamedTuple):
    """What a graph assumes of an input, beside its sizes: the order of its axes in memory too."""

    type: Type
    order: tuple[int, ...]
    is_aligned: bool


class _Entry(NamedTuple):
    """What the calls with one signature share. Each result takes the `steps` to its caller."""

    choice: Choice
    sizes: Numbers
    steps: Sequence[Callable[[Array], Array]]

    def run(self, frame: Frame) -> list[Array]:
        results = self.choice.run(frame)
        for step in self.steps:
            results = [*map(step, results)]
        return results


class Model:
    """A network from `load`. Call it with its inputs, by position or by name.

    It returns an array, or a tuple of them, of the inputs' kind. `inputs` and `outputs` have the
    `name`, `dtype` and `shape` of each, with names for dynamic axes. Any threads may call it
    at once.
    """

    def __init__(self, source: Source, target: str | None, options: Options) -> None:
        self._source, self._target, self._options = source, target, options
        self._types = [ELEMENT_TYPES[x.dtype.name] for x in source.inputs]
        self._settings: dict[Place, Setting] = {}
        self._choices: dict[Hashable, Choice] = {}
        self._entries: dict[Hashable, _Entry] = {}  # for inputs that are read where they lie
        self._names = [x.name for x in source.inputs]

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._source.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._source.outputs

    def __repr__(self) -> str:
        def listed(tensors: Sequence[TensorInfo]) -> str:
            return ", ".join(
                f"{x.name}: {x.dtype}{'' if x.shape is None else [*x.shape]}" for x in tensors
            )

        return f"<Model {self._source.title}: {listed(self.inputs)} -> {listed(self.outputs)}>"

    def __call__(self, /, *arrays: Array, **named: Array) -> Any:
        given = self._in_order(arrays, named)
        addresses: list[int] = []
        try:
            signatures = [READERS[type(x)](x, addresses, []) for x in given]
            key: Hashable = get_num_threads(), *signatures
            entry = self._entries.get(key)
        except Exception:  # a new kind of array, or a wrong argument, which the checks will name
            key = entry = None
        if entry:
            held = [*map(Held, given, addresses)]
        else:
            entry, held = self._entry(given)
            if key and all(x.array is y for x, y in zip(held, given, strict=True)):
                with BUILD_LOCK:
                    remember(self._entries, key, entry, _REMEMBERED_SIGNATURES)
        results = entry.run(Frame(entry.sizes, held))
        return results[0] if len(results) == 1 else tuple(results)

    def _explain(self, /, *arrays: Array, **named: Array) -> ModelExplanation:
        given, graphs = self._in_order(arrays, named), list[TimedGraph]()
        _, frame = self._run(given, graphs)
        if not graphs:
            raise ArgumentError("this call ran no kernel, as all its outputs are empty")
        export = partial(self._export, given)
        counted = [x for x in frame.on_host if x.startswith("NonZero ")]
        return ModelExplanation(self._source.title, graphs, frame.on_host, export, counted)

    def _pinned(self, shapes: Mapping[str, Sequence[int]]) -> Model:
        """One with the same weights, which takes only these shapes."""
        return Model(_with_shapes(self._source, shapes), self._target, self._options)

    def _export(
        self, arrays: list[Array], path: Path, title: str | None, target: str | None
    ) -> list[Path]:
        """It keeps the dynamic axes, although a first call is compiled for its own sizes."""
        from tilewright.export import models

        is_fixed = all(
            isinstance(n, int) for x in self.inputs for n in x.shape or [None] * (x.shape is None)
        )
        self._run(arrays, None, is_fixed, seen := Recording(target or self._target))
        title = self._source.title if title is None else title
        return models.export(seen.inputs, seen.graphs, path, title, seen.target)

    def _in_order(self, arrays: Sequence[Array], named: Mapping[str, Array]) -> list[Array]:
        rest = self._names[len(arrays) :]
        if len(arrays) > len(self._names) or named.keys() != {*rest}:
            given = ", ".join([f"{len(arrays)} by position", *map(quoted, named)])
            names = ", ".join(map(quoted, self._names)) or "none"
            raise ArgumentTypeError(f"the model's inputs are {names}, but it was given {given}")
        return [*arrays, *map(named.get, rest)]

    def _run(
        self,
        arrays: list[Array],
        graphs: list[TimedGraph] | None,
        pins_first: bool = True,
        recording: Recording | None = None,
    ) -> tuple[list[Array], Frame]:
        entry, held = self._entry(arrays, pins_first, recording)
        frame = Frame(entry.sizes, held, graphs=graphs, recording=recording)
        return entry.run(frame), frame

    def _entry(
        self, arrays: Sequence[Array], pins_first: bool = True, recording: Recording | None = None
    ) -> tuple[_Entry, list[Held]]:
        """Makes every check. Also gives the inputs, or the copies of them that kernels read."""
        framework = self._framework_of(arrays)
        given = [
            self._dense(framework, *each)
            for each in zip(arrays, self.inputs, self._types, strict=True)
        ]
        devices = {facts.device or HOST for _, facts in given} or {HOST}
        if len(devices) > 1:
            raise ArgumentError(f"the inputs are on {' and '.join(sorted(map(str, devices)))}")
        (device,) = devices
        # NumPy has all that a model allocates on the host, and only the results go to another kind.
        place = Place(NUMPY if device == HOST else framework, device)
        held = [Held(array, facts.address) for array, facts in given]
        forms = [_form_of(facts) for _, facts in given]
        steps: list[Callable[[Array], Array]] = []
        if framework is NUMPY and str(self._target).startswith("cuda"):
            place = Place(memory.OWN_DEVICE_MEMORY, Device("cuda"))
            held = [memory.placed(array, place) for array, _ in given]
            forms = [_Form(x.type, (*range(len(x.order)),), True) for x in forms]
            steps.append(lambda x: x.on_host(place))
        elif place.framework is not framework:
            steps.append(partial(memory.given_to, framework))
        steps += filter(None, [framework.deliverer(device)])
        sizes = tuple(n for _, facts in given for n in facts.shape)
        return _Entry(self._choice(place, tuple(forms), pins_first, recording), sizes, steps), held

    def _framework_of(self, arrays: Sequence[Array]) -> Framework:
        named = zip(arrays, self._names, strict=True)
        found = [framework_for(array, f"input {quoted(name)}") for array, name in named]
        if len(names := {x.name for x in found}) > 1:
            raise ArgumentTypeError(f"the inputs mix {' and '.join(sorted(names))} arrays")
        return next(iter(found), NUMPY)

    @staticmethod
    def _dense(
        framework: Framework, array: Array, info: TensorInfo, type_: Type
    ) -> tuple[Array, ArrayFacts]:
        """The array or a copy of it, with no gaps."""
        name = f"input {quoted(info.name)}"
        facts = framework.facts(array, name)
        if facts.device is None or facts.device.kind not in ("cpu", "cuda"):
            raise ArgumentError(f"{name} must be in the memory of the host or of a CUDA device")
        if facts.type is not type_ and (facts.type, type_) != (S32, S64):  # JAX's integers
            raise ArgumentTypeError(f"{name} must be {info.dtype}, not {facts.type.numpy_name}")
        if not _fits(info.shape, facts.shape):
            raise ArgumentError(f"{name} must have shape {info.shape}, not {facts.shape}")
        check_shape(name, facts.shape)
        dense = zip(
            facts.shape, facts.strides, dense_strides(facts.shape, facts.memory_order), strict=True
        )
        if framework.needs_copy(array) or any(n > 1 and a != b for n, a, b in dense):
            array = framework.copy(array)
            facts = framework.facts(array, name)
        return array, facts

    def _choice(
        self, place: Place, forms: tuple[_Form, ...], pins_first: bool, recording: Recording | None
    ) -> Choice:
        """Most programs use one shape, and its kernels are the faster for knowing it.

        With a `recording`, the graphs are those that suit its export.
        """
        target = recording.target if recording else self._target
        key = place, forms, pins_first, target, bool(recording), get_num_threads()
        if key not in self._choices:
            with BUILD_LOCK:
                machine_for(self._target, place.device, to_run=True)
                options = _suited(self._options, machine_for(target, place.device, to_run=False))
                options = options._replace(is_exported=bool(recording))
                setting = self._settings.setdefault(
                    place, Setting(place, self._target, self.outputs)
                )
                start = partial(_start, self._source, options, forms)
                self._choices.setdefault(key, Choice(start, setting, pins_first))
        return self._choices[key]


def _suited(options: Options, machine: Machine) -> Options:
    caps = machine.target.capabilities
    first_bytes = {x.a_type for x in caps.packed_multiplies} & {U8, S8}
    return options._replace(
        trims_epilogues=caps.stages_in_cache, is_unsigned_faster=first_bytes == {U8}
    )


def _form_of(facts: ArrayFacts) -> _Form:
    """An axis of one element lies where it would in row-major order."""
    moving = (axis for axis in facts.memory_order if facts.shape[axis] > 1)
    order = tuple(next(moving) if n > 1 else axis for axis, n in enumerate(facts.shape))
    return _Form(facts.type, order, facts.address % ALIGNMENT_BYTES == 0)


def _start(
    source: Source, options: Options, forms: Sequence[_Form], numbers: Numbers, is_fixed: bool
) -> Start:
    sizes, pending = Sizes(is_fixed), iter(numbers)
    layouts: dict[Node, Given] = {}
    inputs: dict[str, Node] = {}
    for info, form in zip(source.inputs, forms, strict=True):
        shape: list[Any] = [
            sizes.observe(next(pending), not isinstance(x, int), x if isinstance(x, str) else None)
            for x in info.shape or [None] * len(form.order)
        ]
        node = Input((*shape,), form.type, ())
        strides = strides_in(form.order, node.shape)
        layouts[node] = Given(node, strides, is_aligned=form.is_aligned, name=info.name)
        inputs[info.name] = maps.cast(node, ELEMENT_TYPES[info.dtype.name])
    return Start(Importer(source.main, inputs, sizes, options), [*layouts], layouts)


MODEL_EXPLAINERS[Model] = Model._explain
