"""Arrays whose `dynamic` axes are symbols, so that one kernel serves many sizes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from tilewright.ir import arith
from tilewright.ir.expr import MAX_SIZE, Index, Var
from tilewright.ir.types import INDEX
from tilewright.problems.stored import Axis, Stored

_SMALL = 2**15  # products of two such sizes still fit 32 bits
_ROW_BYTES = 16


def with_symbols(
    arrays: Mapping[str, Stored], axes: Mapping[str, Collection[int]], examples: bool
) -> tuple[dict[str, Stored], dict[Var, int]]:
    """The arrays, and the symbols' values. Axes of equal size share a symbol.

    A symbol says whether it is small and, if strides depend on it, whether it keeps rows aligned.
    """
    multiples: dict[int, int] = {}
    for name, dynamic in axes.items():
        array = arrays[name]
        for axis in dynamic:
            size, row = int(array.shape[axis]), max(1, _ROW_BYTES // array.type.bytes)
            aligned = axis == array.memory_order[-1] and size % row == 0
            multiples[size] = max(multiples.get(size, 1), row if aligned else 1)
    symbols = {
        size: Var(
            f"size{number}",
            INDEX,
            (1, _SMALL if size <= _SMALL else MAX_SIZE, multiple),
            1 << (size - 1).bit_length() if examples else None,
        )
        for number, (size, multiple) in enumerate(multiples.items())
    }
    general = {name: _general(array, axes.get(name, ()), symbols) for name, array in arrays.items()}
    return general, {symbol: size for size, symbol in symbols.items()}


def _general(array: Stored, dynamic: Collection[int], symbols: Mapping[int, Var]) -> Stored:
    """A stride that spans the axes inside it follows their sizes. Any other stays a number."""
    if not dynamic:
        return array
    axes, span = list(array.axes), 1
    general_span: Index = 1
    inner_first = array.memory_order[::-1]
    # An axis of one element has no stride of its own, and is taken to be the outermost.
    for position in sorted(inner_first, key=lambda axis: array.shape[axis] == 1):
        ((size, stride),) = axes[position].blocks
        general_size = symbols[int(size)] if position in dynamic else size
        general_stride = general_span if stride == span else stride
        axes[position] = Axis(general_size, ((general_size, general_stride),))
        span, general_span = int(stride * size), arith.plain(general_stride * general_size)
    return replace(array, axes=tuple(axes))
