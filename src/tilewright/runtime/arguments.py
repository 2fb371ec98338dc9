"""Walking a call's arguments, each of which is None, an array or a composite of arrays.

A repeated call only reads them: `READERS[type(value)]` appends the addresses and numbers that
change from call to call, and returns the signature, which decides the program. `leaves` lists
those same arrays and numbers, in the same order and with their names.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.errors import ArgumentTypeError
from tilewright.runtime.arrays import HOST, Array
from tilewright.runtime.composites import Quantized, Several, Tensor
from tilewright.runtime.frameworks import dlpack, framework_of
from tilewright.runtime.frameworks.base import Framework, Reader
from tilewright.runtime.graphs import keep_for_graph
from tilewright.runtime.launching import Place

NUMBERS = (int, float, np.integer, np.floating)


def is_whole_zero_point(number: Any) -> bool:
    return isinstance(number, int | np.integer) and -128 <= int(number) <= 255


def _read_parameter(value: Any, addresses: list[int], numbers: list[float]) -> Hashable:
    if not isinstance(value, NUMBERS):
        return READERS[type(value)](value, addresses, numbers)
    numbers.append(float(value))
    return float


def _read_quantized(value: Quantized, addresses: list[int], numbers: list[float]) -> Hashable:
    zero_point = value.zero_point
    # A small integer keeps the products exact, and 0 needs no arithmetic at all.
    kind = bool(zero_point) if is_whole_zero_point(zero_point) else None
    return (
        READERS[type(value.values)](value.values, addresses, numbers),
        _read_parameter(value.scale, addresses, numbers),
        _read_parameter(zero_point, addresses, numbers),
        kind,
        value.group_size,
        value.packed_axis,
    )


def _read_tensor(value: Tensor, addresses: list[int], numbers: list[float]) -> Hashable:
    return READERS[type(value.buffer)](value.buffer, addresses, numbers), value.layout, value.shape


def _read_several(value: Several, addresses: list[int], numbers: list[float]) -> Hashable:
    if value.are_numbers:
        numbers += value.items
        return len(value.items)
    return tuple(READERS[type(x)](x, addresses, numbers) for x in value.items)


# Array types join as they are met. One that is missing sends a call down the slow path.
READERS: dict[type, Reader] = {
    type(None): lambda value, addresses, numbers: None,
    Quantized: _read_quantized,
    Tensor: _read_tensor,
    Several: _read_several,
}


def framework_for(array: object, argument: str) -> Framework:
    framework = framework_of(array)
    if framework is None:
        raise ArgumentTypeError(
            f"{argument} must be a NumPy, PyTorch, CuPy, JAX or DLPack array, "
            f"not {type(array).__name__}"
        )
    READERS.setdefault(type(array), framework.read)
    return framework


def leaves(name: str, value: Any) -> Iterator[tuple[str, Array | float]]:
    if isinstance(value, Quantized):
        for field in ("values", "scale", "zero_point"):
            yield from leaves(
                name if field == "values" else f"{name}.{field}", getattr(value, field)
            )
    elif isinstance(value, Tensor):
        yield name, value.buffer
    elif isinstance(value, Several):
        for position, item in enumerate(value.items):
            yield from leaves(f"{name}[{position}]", item)
    elif value is not None:
        yield name, value


def map_arrays(name: str, value: Any, change: Callable[[str, Array], Array]) -> Any:
    """The argument with each of its arrays changed, given that array's name."""
    if isinstance(value, Quantized):
        parameters = {
            field: map_arrays(f"{name}.{field}", part, change)
            for field in ("scale", "zero_point")
            if not isinstance(part := getattr(value, field), NUMBERS)
        }
        return replace(value, values=map_arrays(name, value.values, change), **parameters)
    if isinstance(value, Tensor):
        return replace(value, buffer=change(name, value.buffer))
    if isinstance(value, Several):
        changed = (map_arrays(f"{name}[{n}]", x, change) for n, x in enumerate(value.items))
        return value if value.are_numbers else Several(tuple(changed))
    return None if value is None else change(name, value)


def is_foreign(array: object) -> bool:
    return framework_of(array) is None and hasattr(array, "__dlpack__")


def adopted(name: str, array: Array, beside: Iterable[object] = ()) -> Array:
    """The array, or a view of it in a known framework. Raises if there can be none."""
    if isinstance(array, np.generic):
        array = np.asarray(array)
    elif is_foreign(array):
        array = dlpack.adopt(array, name, beside)
    framework_for(array, name).facts(array, name)
    return array


def copied(name: str, array: Array) -> Array:
    """A dense copy, which a graph that captures the copying keeps alive."""
    framework = framework_for(array, name)
    copy = framework.copy(array)
    Place(framework, framework.facts(copy, name).device or HOST).keep_for_graph(copy)
    return copy


def readable(name: str, array: Array, beside: Iterable[object] = ()) -> Array:
    """The array as a kernel can read it, which is rarely a copy."""
    array = adopted(name, array, beside)
    return copied(name, array) if framework_for(array, name).needs_copy(array) else array


def settle_foreign(given: Iterable[tuple[str, Any]], usable: Iterable[Any]) -> None:
    """Waits for a launch on adopted arrays, as DLPack cannot make their owner's stream do so.

    A capture cannot be waited for. Its graph keeps the arrays, which their owner may have copied.
    """
    for (name, value), adoption in zip(given, usable, strict=True):
        for (_, own), (_, array) in zip(leaves(name, value), leaves(name, adoption), strict=True):
            if is_foreign(own):
                framework = framework_for(array, name)
                device = framework.facts(array, name).device or HOST
                if not framework.is_capturing(device):
                    framework.settle(device)
                    return
                keep_for_graph(Place(framework, device).stream(), array)
