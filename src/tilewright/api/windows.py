"""Checks of a convolution's stride, padding and dilation, and the sizes that follow from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilewright.api import options
from tilewright.errors import ArgumentError
from tilewright.problems.geometry import PaddingMode, Slide
from tilewright.runtime.arrays import Shape


@dataclass(frozen=True)
class Window:
    """One spatial axis. `padding` is None for `"same"`, which depends on the input's size."""

    axis: int
    taps: int
    stride: int
    dilation: int
    padding: tuple[int, int] | None

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def forward(self, size: int, mode: PaddingMode = PaddingMode.ZEROS) -> tuple[Slide, int]:
        """The slide over an input of this size, and the size of the output."""
        if self.padding is None:
            outputs = -(-size // self.stride)
            before, after = _halves(max((outputs - 1) * self.stride + self.span - size, 0))
        else:
            before, after = self.padding
            if size + before + after < self.span:
                raise ArgumentError(
                    f"the kernel spans {self.span} along spatial axis {self.axis}, but the input "
                    f"has only {size + before + after} there ({size}, with padding {self.padding})"
                )
            outputs = (size + before + after - self.span) // self.stride + 1
        widest = max(before, after)
        if widest <= 0 or not outputs:
            mode = PaddingMode.ZEROS
        elif (mode is PaddingMode.REFLECT and widest >= size) or (mode != "zeros" and not size):
            raise ArgumentError(
                f"padding of {widest} in padding_mode {mode.value!r} needs a longer input "
                f"than {size} along spatial axis {self.axis}"
            )
        return Slide(self.stride, self.dilation, before, mode), outputs

    @property
    def input_offset(self) -> int:
        """The shortest input that gives `n` outputs has `stride * n` elements, and this many."""
        reach = 1 if self.padding is None else self.span - sum(self.padding)
        return reach - self.stride

    def transposed(self, size: int, extra: int) -> tuple[Slide, int]:
        """Likewise, with `extra` of output padding."""
        if self.padding is None:
            before, _ = _halves(max(self.span - self.stride, 0))
            return Slide(self.stride, self.dilation, before), size * self.stride + extra
        outputs = (size - 1) * self.stride + self.span - sum(self.padding) + extra
        if size and outputs < 1:
            raise ArgumentError(
                f"padding {self.padding} crops away the whole output along spatial axis {self.axis}"
            )
        return Slide(self.stride, self.dilation, self.padding[0]), max(outputs, 0)


def _halves(total: int) -> tuple[int, int]:
    return total // 2, total - total // 2


def windows(name: str, w_shape: Shape, stride: Any, padding: Any, dilation: Any) -> list[Window]:
    """For the weights, or their shape, given as the argument `name`."""
    taps = w_shape[2:]
    if not 1 <= len(taps) <= 3:
        raise ArgumentError(f"{name} must have 3, 4 or 5 axes, but its shape is {w_shape}")
    if 0 in taps:
        raise ArgumentError(f"{name} has an empty kernel: its shape is {w_shape}")
    strides = options.integers_per_axis("stride", stride, len(taps), 1)
    dilations = options.integers_per_axis("dilation", dilation, len(taps), 1)
    columns = zip(taps, strides, dilations, _paddings(padding, len(taps)), strict=True)
    return [Window(axis, *column) for axis, column in enumerate(columns)]


def _paddings(padding: Any, rank: int) -> list[tuple[int, int] | None]:
    if isinstance(padding, str):
        same = options.choice("padding", padding, ("valid", "same")) == "same"
        return [None if same else (0, 0)] * rank
    return list(map(_pair, options.one_per_axis("padding", padding, rank)))


def _pair(entry: Any) -> tuple[int, int]:
    ends = entry if isinstance(entry, tuple) else (entry, entry)
    if len(ends) != 2:
        raise ArgumentError(f"padding must have (before, after) for an axis, not {entry}")
    return options.integer("padding", ends[0]), options.integer("padding", ends[1])


def output_paddings(value: Any, axes: list[Window]) -> Shape:
    extras = options.integers_per_axis("output_padding", value, len(axes), 0)
    for window, extra in zip(axes, extras, strict=True):
        if extra >= max(window.stride, window.dilation):
            raise ArgumentError(
                f"output_padding must be less than the stride or the dilation, but along spatial "
                f"axis {window.axis} it is {extra}, and they are {window.stride} and "
                f"{window.dilation}"
            )
    return extras
