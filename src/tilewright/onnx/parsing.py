"""Parsing an ONNX file, all but the bytes of its large initializers.

Protobuf would hold a copy of the whole file, beside the file's own bytes and then the arrays. So
the three outer messages are walked here, and protobuf is given every field except those.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from tilewright.errors import ArgumentError
from tilewright.runtime.mapped_files import LEAST_BYTES

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # fields of a model, of a graph and of a tensor
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # by protobuf's wire types
_MOST_FIELDS = 10**6  # of one message


class Span(NamedTuple):
    """Some bytes of a file."""

    path: Path
    offset: int
    length: int


def parsed(path: Path) -> tuple[Any, dict[int, Span]]:
    """The `ModelProto`, and where its initializers that lack their data have it, by position."""
    model, spans = onnx.ModelProto(), {}
    try:
        if not path.is_file():
            raise ArgumentError(f"cannot read {path}: there is no such file")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for graph in _merged_except(_GRAPH, model, data, range(len(data))):
                for tensor in _merged_except(_INITIALIZER, model.graph, data, graph):
                    own = model.graph.initializer.add()
                    if len(tensor) < LEAST_BYTES:
                        own.MergeFromString(data[tensor.start : tensor.stop])
                        continue
                    for raw in _merged_except(_RAW_DATA, own, data, tensor):
                        spans[len(model.graph.initializer) - 1] = Span(path, raw.start, len(raw))
    except ArgumentError:
        raise
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (DecodeError, IndexError, KeyError, ValueError):
        raise ArgumentError(f"{path} is not an ONNX file, or is damaged or cut short") from None
    if not model.graph.output:
        raise ArgumentError(f"{path} is not an ONNX model: it has no graph with outputs")
    return model, spans


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    """And where it ends."""
    value = 0
    for count in range(10):
        value |= (data[at + count] & 127) << 7 * count
        if data[at + count] < 128:
            return value, at + count + 1
    raise DecodeError


def _merged_except(number: int, message: Any, data: mmap.mmap, extent: range) -> Iterator[range]:
    """Yields the contents of each field with that number, and merges the others into `message`."""
    pending = at = extent.start
    for _ in range(_MOST_FIELDS):
        if at == extent.stop:
            message.MergeFromString(data[pending:at])
            return
        key, start = _varint(data, at)
        if key & 7 in (_VARINT, _DELIMITED):
            value, start = _varint(data, start)
            end = start + value * (key & 7 == _DELIMITED)
        else:
            end = start + _FIXED_BYTES[key & 7]
        if end > extent.stop:
            break
        if key == number << 3 | _DELIMITED:
            message.MergeFromString(data[pending:at])
            yield range(start, pending := end)
        at = end
    raise DecodeError
