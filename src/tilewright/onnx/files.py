"""Reading an ONNX file: checked, with its functions inlined, and at an opset that the rules know.

The `onnx` package does those steps. Each of them copies the model, so the large tensors are first
taken out and declared as inputs.
"""

from __future__ import annotations

import graphlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter

from tilewright.api.limits import MAX_RANK
from tilewright.errors import ArgumentError
from tilewright.onnx import weights
from tilewright.onnx.operations import DEFAULT_DOMAINS, UNREGISTERED, Reader
from tilewright.onnx.operators import FUNCTIONS
from tilewright.onnx.parsing import Span, parsed
from tilewright.onnx.source import HostArray, Source, quoted

_LEAST_OPSET = 13  # since which operators have changed only in ways that the rules follow
_LARGE_ELEMENTS = 1024
_MOST_NODES = 10**6
_FAILURES = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
    RuntimeError,
    ValueError,
    IndexError,
)


def read(path: Path) -> Source:
    model, spans = parsed(path)
    reader = Reader(path, model.graph)
    large = _take_large_tensors(model, spans, path)
    _check_expansion(model)
    _set_aside_unregistered(model)
    try:
        model = _normalised(model)
    except _FAILURES as error:
        raise ArgumentError(f"{path} is not a valid model: {_shortened(error)}") from None
    return reader.source(model.graph, large)


def _shortened(error: Exception) -> str:
    return " ".join(str(error).split())[:400]


def _nodes_in(body: Any) -> Iterator[Any]:
    """Of a graph or a function, and of all the graphs inside it."""
    for node in body.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes_in(attribute.g)


def _all_nodes(model: Any) -> Iterator[Any]:
    for body in (model.graph, *model.functions):
        yield from _nodes_in(body)


def _take_large_tensors(model: Any, spans: Mapping[int, Span], path: Path) -> dict[str, HostArray]:
    """The other tensors that have external data get it inline."""
    graph, declared = model.graph, {x.name for x in model.graph.input}
    numbered = enumerate(graph.initializer)
    taken = {
        n: x for n, x in numbered if n in spans or math.prod(x.dims[:MAX_RANK]) > _LARGE_ELEMENTS
    }
    arrays = weights.arrays_of([(x, spans.get(n)) for n, x in taken.items()], path)
    large = {x.name: array for x, array in zip(taken.values(), arrays, strict=True)}
    for number, x in reversed(taken.items()):
        if x.name not in declared:
            graph.input.append(onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims))
        del graph.initializer[number]
    attributes = [x for node in _all_nodes(model) for x in node.attribute]
    inner = [tensor for x in attributes for tensor in (x.t, *x.g.initializer)]
    for tensor in filter(weights.is_external, (*graph.initializer, *inner)):
        tensor.CopyFrom(onnx.numpy_helper.from_array(weights.array_of(tensor, path), tensor.name))
    return large


def _check_expansion(model: Any) -> None:
    """A few functions that each call the next twice would inline to more nodes than fit memory."""
    if not model.functions:
        return
    bodies = {(x.domain, x.name, x.overload): x for x in model.functions} | {None: model.graph}
    calls = {
        key: [(x.domain, x.op_type, x.overload) for x in _nodes_in(body)]
        for key, body in bodies.items()
    }
    counts: dict[Any, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            counts[key] = 1 + sum(counts[callee] for callee in calls.get(key, ()))
    except graphlib.CycleError as cycle:
        raise ArgumentError(f"function {quoted(cycle.args[1][0][1])} calls itself") from None
    if counts[None] > _MOST_NODES:
        raise ArgumentError(f"the model's functions expand to over {_MOST_NODES:,} nodes")


def _opset_of(model: Any) -> int:
    return next((x.version for x in model.opset_import if x.domain in DEFAULT_DOMAINS), 0)


def _set_aside_unregistered(model: Any) -> None:
    """ONNX Runtime writes some operators of its own into ONNX's domain. The checker would stop at
    the first of those, as at any unknown one, where we list them all."""
    opset = _opset_of(model)
    if opset > onnx.defs.onnx_opset_version():
        raise ArgumentError(
            f"the model has opset {opset}, and the installed onnx package knows only "
            f"{onnx.defs.onnx_opset_version()}"
        )
    own = {x.name for x in model.functions if x.domain in DEFAULT_DOMAINS}
    for node in _nodes_in(model.graph):
        if opset > 0 and node.domain in DEFAULT_DOMAINS and node.op_type not in own:
            is_known = isinstance(node.op_type, str) and onnx.defs.has(node.op_type, opset)
            node.domain = "" if is_known else UNREGISTERED
    model.opset_import.append(onnx.helper.make_opsetid(UNREGISTERED, 1))


def _normalised(model: Any) -> Any:
    # Exporters leave out the shapes that they cannot infer, and the checker insists on them.
    tensors = (x.type.tensor_type for x in (*model.graph.input, *model.graph.output))
    shapeless = [x for x in tensors if x.elem_type and not x.HasField("shape")]
    for tensor in shapeless:
        tensor.shape.SetInParent()
    onnx.checker.check_model(model)
    for tensor in shapeless:
        tensor.ClearField("shape")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    if 0 < _opset_of(model) < _LEAST_OPSET:
        model = onnx.version_converter.convert_version(model, _LEAST_OPSET)
    if any(x.op_type in FUNCTIONS and not x.domain for x in _nodes_in(model.graph)):
        model = onnx.inliner.inline_selected_functions(
            onnx.shape_inference.infer_shapes(model),
            [("", name) for name in FUNCTIONS],
            inline_schema_functions=True,
        )
    return model
