"""A file's tensors as NumPy arrays, with external data only from the model's own folder."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tilewright.api.limits import check_shape
from tilewright.errors import ArgumentError
from tilewright.onnx.source import HostArray, quoted


def is_external(tensor: Any) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def array_of(tensor: Any, model: Path) -> HostArray:
    """`model` is the path of the file that holds the `TensorProto`."""
    name, shape = f"tensor {quoted(tensor.name)}", tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise ArgumentError(f"{name} has shape {shape}")
    check_shape(name, shape)
    try:
        if is_external(tensor):
            tensor = _with_its_data(tensor, name, model)
        array: HostArray = onnx.numpy_helper.to_array(tensor)
    except ArgumentError:
        raise
    except (ValueError, TypeError, KeyError, IndexError, OSError) as error:
        raise ArgumentError(f"{name} of shape {shape} cannot be read: {error}") from None
    return array


def _with_its_data(tensor: Any, name: str, model: Path) -> Any:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    path, offset = _beside(model, fields["location"], name), int(fields.get("offset", 0))
    element_bytes = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).itemsize
    most, held = math.prod(tensor.dims) * element_bytes, path.stat().st_size
    length = int(fields.get("length", min(most, held - offset)))
    if not (offset >= 0 and 0 <= length <= min(most, held - offset)):
        raise ArgumentError(
            f"{name} asks for {length} bytes at offset {offset} of {quoted(path.name)}, which has "
            f"{held}; its shape needs at most {most}"
        )
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(length)
    return onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)


def _beside(model: Path, location: str, name: str) -> Path:
    """A download cache makes both files links into another folder, which then counts as well."""
    path = (model.parent / location).resolve()
    folders = model.parent.resolve(), model.resolve().parent
    is_relative = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not (is_relative and any(map(path.is_relative_to, folders))):
        raise ArgumentError(
            f"{name} has its data in {quoted(location)}, outside the model's folder"
        )
    if not path.is_file():
        raise ArgumentError(f"{name} has its data in {quoted(location)}, which is missing")
    return path
