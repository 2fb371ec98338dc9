"""Arguments that are more than one array: blocked tensors and quantised values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from tilewright.errors import ArgumentTypeError
from tilewright.runtime.arrays import Array, Shape


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array in a layout that strides cannot express, as `tw.reorder` makes it.

    Every operation takes one wherever it takes an array, `out` included.

    Attributes:
        buffer: The elements in memory order, as a contiguous array of any framework. Where
            blocking rounds an axis up, the padding holds zeros.
        layout: A tag such as `"nChw16c"` or `"aBcd16b"`.
        shape: The logical shape, without padding.
    """

    buffer: Array
    layout: str
    shape: Shape

    def __post_init__(self) -> None:
        if isinstance(self.shape, list | tuple):
            object.__setattr__(self, "shape", tuple(self.shape))

    @property
    def dtype(self) -> object:
        return self.buffer.dtype

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        """Without this, NumPy would silently wrap the tensor in an array of one object."""
        raise ArgumentTypeError(
            f"a tensor in layout {self.layout!r} has no strides: tw.reorder it to a plain layout"
        )


@dataclass(frozen=True, eq=False)
class Quantized:
    """An input that stands for `(values - zero_point) * scale`. Padding is a real zero.

    The result has the other input's type if that is a float. Otherwise it is float32, or an
    exact int32 where no scale is given.

    Attributes:
        values: int8, uint8, float8, or the int4 and uint4 of ml_dtypes, which take a byte each.
        scale: A number, or an array that broadcasts against `values`; per output channel of a
            convolution's weights, that has shape `(O, 1, 1, 1)`.
        zero_point: Likewise.
        group_size: For the weights `(..., K, N)` of a matmul, how many consecutive k share a row
            of `scale` and `zero_point`, which then have `ceil(K / group_size)` rows.
        packed_axis: For the weights of a matmul, the axis along which each byte of `values` holds
            two 4-bit integers, the low half first: -2 for `(K / 2, N)`, -1 for `(K, N / 2)`. They
            are signed in int8 bytes, and unsigned in uint8. The rest goes by the shape `(K, N)`.
    """

    values: Array
    scale: Array | float | None = None
    zero_point: Array | float = 0
    group_size: int | None = None
    packed_axis: int | None = None


class Several(NamedTuple):
    """A list of arrays, or of floats that are passed at each launch, as one argument."""

    items: Sequence[Any]
    are_numbers: bool = False
