"""A file's tensors as NumPy arrays, with external data only from the model's own folder."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tilewright.api.limits import check_host_memory, check_shape
from tilewright.errors import ArgumentError
from tilewright.onnx.parsing import Span
from tilewright.onnx.source import TYPES, HostArray, quoted
from tilewright.runtime import mapped_files
from tilewright.runtime.frameworks.numpy import numpy_dtype

_PIECE_BYTES = 2**20


def is_external(tensor: Any) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


@contextlib.contextmanager
def _reading(tensor: Any) -> Iterator[None]:
    name, shape = f"tensor {quoted(tensor.name)}", tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise ArgumentError(f"{name} has shape {shape}")
    check_shape(name, shape)
    try:
        yield
    except (ValueError, TypeError, KeyError, IndexError, OSError, RuntimeError) as error:
        raise ArgumentError(f"{name} of shape {shape} cannot be read: {error}") from None


def array_of(tensor: Any, model: Path, span: Span | None = None) -> HostArray:
    """`model` is the file with the `TensorProto`, and `span` its data if that was left there."""
    with _reading(tensor):
        if span := _external(tensor, model) or span:
            data = b"".join(_pieces(span))
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        array: HostArray = onnx.numpy_helper.to_array(tensor)
    return array


def arrays_of(tensors: Sequence[tuple[Any, Span | None]], model: Path) -> list[HostArray]:
    """The large ones are copied to a mapped file, if one can be written.

    A later change to the model's own files then does no harm, and each array is aligned.
    """
    plain: dict[int, Span] = {}
    for number, (tensor, span) in enumerate(tensors):
        with _reading(tensor):
            span, type_ = _external(tensor, model) or span, TYPES.get(tensor.data_type)
        size_bytes = math.prod(tensor.dims) * (type_.bytes if type_ else 0)
        if span and span.length == size_bytes >= mapped_files.LEAST_BYTES:
            plain[number] = span
    check_host_memory(sum(span.length for span in plain.values()), 0)
    mapped: dict[int, HostArray] = {}
    with contextlib.suppress(OSError):
        memory, starts = mapped_files.written(map(_pieces, plain.values())) if plain else (None, [])
        for number, start in zip(plain, starts, strict=True):
            tensor = tensors[number][0]
            mapped[number] = np.ndarray(
                tensor.dims, numpy_dtype(TYPES[tensor.data_type]), memory, start
            )
    return [
        mapped[n] if n in mapped else array_of(x, model, span)
        for n, (x, span) in enumerate(tensors)
    ]


def _pieces(span: Span) -> Iterator[bytes]:
    with span.path.open("rb") as file:
        file.seek(span.offset)
        for start in range(0, span.length, _PIECE_BYTES):
            size = min(_PIECE_BYTES, span.length - start)
            if len(piece := file.read(size)) < size:
                raise OSError(f"{span.path.name} has become shorter")
            yield piece


def _external(tensor: Any, model: Path) -> Span | None:
    if not is_external(tensor):
        return None
    fields = {entry.key: entry.value for entry in tensor.external_data}
    path, offset = _beside(model, fields.get("location", "")), int(fields.get("offset", 0))
    element_bytes = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).itemsize
    most, held = math.prod(tensor.dims) * element_bytes, path.stat().st_size
    length = int(fields.get("length", min(most, held - offset)))
    if not (offset >= 0 and 0 <= length <= min(most, held - offset)):
        raise ArgumentError(
            f"it asks for {length} bytes at offset {offset} of {quoted(path.name)}, which has "
            f"{held}, and its shape needs {most}"
        )
    return Span(path, offset, length)


def _beside(model: Path, location: str) -> Path:
    """A download cache makes both files links into another folder, which then counts as well."""
    path = (model.parent / location).resolve()
    folders = model.parent.resolve(), model.resolve().parent
    is_relative = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not (is_relative and any(map(path.is_relative_to, folders))):
        raise ArgumentError(f"its data is in {quoted(location)}, outside the model's folder")
    if not path.is_file():
        raise ArgumentError(f"its data is in {quoted(location)}, which is missing")
    return path
