"""From ONNX's graphs to `Operation`s, with one error for everything that has no rule.

Operations that repeat an earlier one are dropped, as exporters write each use of a size anew.
"""

from __future__ import annotations

import re
from collections import ChainMap, defaultdict
from collections.abc import Hashable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tilewright.api.limits import check_shape
from tilewright.errors import ArgumentError
from tilewright.onnx import weights
from tilewright.onnx.operators import RULES
from tilewright.onnx.source import (
    TYPES,
    Block,
    HostArray,
    Initializer,
    Operation,
    Source,
    TensorInfo,
    quoted,
)
from tilewright.runtime.frameworks.numpy import numpy_dtype

DEFAULT_DOMAINS, UNREGISTERED = ("", "ai.onnx"), "unregistered"

_DTYPES = {numpy_dtype(type_) for type_ in TYPES.values()}
_NIBBLES = {"int4": np.int8, "uint4": np.uint8}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_SHARED_BYTES = 512  # equal weights up to this size become one
_LISTED_NODES = 5  # for each problem


@cache
def _snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])([A-Z])", r"_\1", name).lower()


def _type_name(number: int) -> str:
    kinds = onnx.TensorProto.DataType
    return str(kinds.Name(number)).lower() if number in kinds.values() else str(number)


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


class Reader:
    """Make it from the file's own graph, before the large tensors are declared as inputs."""

    def __init__(self, path: Path, graph: Any) -> None:
        self._path, self._problems = path, defaultdict[str, list[str]](list)
        stored = {x.name for x in graph.initializer}
        self._inputs = tuple(self._info(x) for x in graph.input if x.name not in stored)
        self._outputs = tuple(map(self._info, graph.output))
        self._nibbles: set[str] = set()

    def source(self, graph: Any, large: Mapping[str, HostArray]) -> Source:
        main = self._block(graph, large, ChainMap(), ChainMap())
        if self._problems:
            lines = (
                f"  {what}: {_listed(nodes)}" for what, nodes in sorted(self._problems.items())
            )
            raise ArgumentError("\n".join([f"{self._path} needs what is not supported:", *lines]))
        return Source(self._path.name, self._inputs, self._outputs, main)

    def _info(self, value: Any) -> TensorInfo:
        name, tensor = _text(value.name), value.type.tensor_type
        if not value.type.HasField("tensor_type"):
            self._problems["an input or an output that is not a tensor"].append(name)
        elif tensor.elem_type not in TYPES:
            self._problems[f"type {_type_name(tensor.elem_type)}"].append(name)
        shape = tuple(
            x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
            for x in tensor.shape.dim
        )
        check_shape(quoted(name), tuple(n if isinstance(n, int) else 1 for n in shape))
        dtype = numpy_dtype(TYPES.get(tensor.elem_type, TYPES[1]))
        return TensorInfo(name, dtype, shape if tensor.HasField("shape") else None)

    def _block(
        self,
        graph: Any,
        large: Mapping[str, HostArray],
        renamed: ChainMap[str, str],
        seen: ChainMap[Hashable, tuple[str, ...]],
    ) -> Block:
        """`renamed` has the earlier name of each value that repeats one, and `seen` finds those."""
        operations, own = [], {}

        def add_weight(given: str, array: HostArray) -> None:
            name = given
            if (depth := len(renamed.maps)) > 1:  # a branch's weight may hide an outer name
                name = renamed[given] = f"{given}\0{depth}"
            if array.dtype.name in _NIBBLES:
                self._nibbles.add(name)
                own[name] = Initializer.of(array.astype(_NIBBLES[array.dtype.name]))
            elif array.dtype not in _DTYPES:
                self._problems[f"type {array.dtype.name}"].append(given)
            elif array.nbytes > _SHARED_BYTES:
                own[name] = Initializer.of(array)
            elif (key := (array.dtype, array.shape, array.tobytes())) in seen:
                renamed[given] = seen[key][0]
            else:
                seen[key], own[name] = (name,), Initializer.of(array)

        for name, array in large.items():
            add_weight(_text(name), array)
        for tensor in graph.initializer:
            add_weight(_text(tensor.name), weights.array_of(tensor, self._path))
        for sparse in graph.sparse_initializer:
            self._problems["a sparse tensor"].append(_text(sparse.values.name))
        for node in graph.node:
            operation = self._operation(node, renamed, seen)
            inputs, outputs = operation.inputs, operation.outputs
            if operation.operator == "Constant" and (value := _constant(operation)) is not None:
                add_weight(outputs[0], value)
            elif operation.operator == "Identity":
                renamed[outputs[0]] = inputs[0]
            elif self._is_supported(operation):
                attributes = (x.SerializeToString() for x in node.attribute)
                identity = operation.operator, inputs, *map(bool, outputs), *attributes
                if identity in seen and not (RULES[operation.operator].draws or operation.blocks):
                    renamed.update(x for x in zip(outputs, seen[identity], strict=True) if x[0])
                else:
                    seen[identity] = outputs
                    operations.append(operation)
        names = (_text(x.name) for x in graph.output)
        return Block(operations, own, [renamed.get(name, name) for name in names])

    def _operation(
        self, node: Any, renamed: ChainMap[str, str], seen: ChainMap[Hashable, tuple[str, ...]]
    ) -> Operation:
        attributes = {}
        value: Any
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                value = self._block(attribute.g, {}, renamed.new_child(), seen.new_child())
            elif attribute.type == attribute.TENSOR:
                value = weights.array_of(attribute.t, self._path)
            elif attribute.ref_attr_name:
                raise ArgumentError(f"node {quoted(_text(node.name))} reads a function's attribute")
            else:
                value = onnx.helper.get_attribute_value(attribute)
            name = _snake_case(_text(attribute.name))
            attributes[name] = _text(value) if isinstance(value, bytes) else value
        is_own = node.domain in (*DEFAULT_DOMAINS, UNREGISTERED)
        operator = _text(node.op_type) if is_own else f"{_text(node.domain)}.{_text(node.op_type)}"
        inputs = tuple(renamed.get(name, name) for name in map(_text, node.input))
        outputs = tuple(map(_text, node.output))
        if node.domain == UNREGISTERED and operator in ("Constant", "Identity"):
            raise ArgumentError(f"{self._path} has {operator} in a domain that lacks it")
        name = _text(node.name) or next(filter(None, outputs), "")
        return Operation(operator, name, inputs, outputs, attributes)

    def _is_supported(self, operation: Operation) -> bool:
        operator, attributes = operation.operator, operation.attributes
        if operator not in RULES:
            self._problems[quoted(operator)[1:-1]].append(operation.name)
            return False
        found = [*RULES[operator].refusals(operation)]
        numbers = (attributes.get(name) for name in _TYPE_ATTRIBUTES)
        found += [
            f"type {_type_name(x)}" for x in numbers if isinstance(x, int) and x not in (0, *TYPES)
        ]
        arrays = (x for x in attributes.values() if isinstance(x, np.ndarray))
        found += [f"type {x.dtype.name}" for x in arrays if x.dtype not in _DTYPES]
        if not operator.endswith("DequantizeLinear") and self._nibbles & {*operation.inputs}:
            found.append("4-bit integers")
        for what in found:
            self._problems[f"{operator} with {what}"].append(operation.name)
        return not found


def _constant(operation: Operation) -> HostArray | None:
    """None if it is sparse or holds strings."""
    for name, value in operation.attributes.items():
        if name == "value" or name.startswith(("value_int", "value_float")):
            dtype = None if name == "value" else np.int64 if "int" in name else np.float32
            return np.asarray(value, dtype)
    return None


def _listed(nodes: list[str]) -> str:
    rest = len(nodes) - _LISTED_NODES
    return ", ".join(map(quoted, nodes[:_LISTED_NODES])) + f" and {rest} more" * (rest > 0)
