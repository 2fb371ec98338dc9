"""The four convolutions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.api import factors, options
from tilewright.api.binding import Binding, shape_of
from tilewright.api.windows import Window, output_paddings, windows
from tilewright.errors import ArgumentError
from tilewright.ir.types import Type
from tilewright.problems import convolution
from tilewright.problems.factors import Factor
from tilewright.problems.geometry import Geometry, PaddingMode, Slide
from tilewright.problems.operations import Problem
from tilewright.problems.result import Result
from tilewright.problems.stored import Stored, distance
from tilewright.runtime.arrays import Shape
from tilewright.runtime.recipes import FIRST, RESULT, SECOND, Recipe, Stretch


class _Activations:
    """Translates between the caller's order of axes and `(N, C, *spatial)`."""

    def __init__(self, binding: Binding, rank: int, channels_last: object) -> None:
        self._binding, self._rank = binding, rank
        self._is_last = options.flag("channels_last", channels_last)
        spatial = range(2, rank + 2)
        self._last_order = (0, *spatial, 1)
        self._to_logical = (0, rank + 1, *range(1, rank + 1)) if self._is_last else (0, 1, *spatial)

    def logical_shape(self, name: str, shape: Shape) -> Shape:
        if len(shape) != self._rank + 2:
            order = "(N, *spatial, C)" if self._is_last else "(N, C, *spatial)"
            raise ArgumentError(
                f"{name} must have {self._rank + 2} axes, {order}, to go with {self._rank}-D "
                f"weights, but its shape is {shape}"
            )
        return tuple(shape[axis] for axis in self._to_logical)

    def callers_shape(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self._last_order) if self._is_last else shape

    def logical(self, name: str, factor: Factor) -> Factor:
        self.logical_shape(name, shape_of(factor.values))
        return factor.arranged(self._to_logical)

    def result(self, shape: Shape, type_: Type, like: Stored) -> Result:
        bias = self._binding.optional_tensor("bias")
        if bias is not None and not self._is_last:
            bias = bias.arranged([0, *[None] * self._rank])
        order = self._last_order if not self._is_last and _is_channels_last(like) else None
        result = self._binding.result(self.callers_shape(shape), type_, bias, order)
        return result.arranged(self._to_logical)

    def stretches(
        self, rules: Sequence[tuple[int, int]], transposed: bool, outputs: int = RESULT
    ) -> list[Stretch]:
        """The batch, and the spatial axes, of which `rules` has each one's stride and offset."""

        def along(axis: int) -> Stretch:
            return Stretch(axis, ((FIRST, axis),), ((outputs, axis),), self._to_logical[axis])

        spatial = (
            along(axis)._replace(
                stride=stride, offset=offset, transposed=transposed, is_spatial=True
            )
            for axis, (stride, offset) in enumerate(rules, 2)
        )
        return [along(0), *spatial]

    def transposed_stretches(self, x: Factor, result: Result, geometry: Geometry) -> list[Stretch]:
        strides = (int(slide.stride) for slide in geometry.slides)
        columns = zip(strides, shape_of(x.values)[2:], shape_of(result.output)[2:], strict=True)
        rules = [(stride, outputs - stride * inputs) for stride, inputs, outputs in columns]
        return self.stretches(rules, transposed=True)


def _is_channels_last(x: Stored) -> bool:
    channels, *spatial = x.axes[1:]
    others = [distance(axis.blocks[0][1]) for axis in spatial if axis.varies]
    if x.is_blocked or x.is_empty or not channels.varies or not others:
        return False
    return distance(channels.blocks[0][1]) < min(others)


def _groups(groups: Any, name: str, w_shape: Shape) -> int:
    count = options.integer("groups", groups, 1)
    if w_shape[0] % count:
        raise ArgumentError(f"groups={count} does not divide the first axis of {name}, {w_shape}")
    return count


def _check_channels(name: str, channels: int, wanted: int, weights: str, groups: int) -> None:
    if channels != wanted:
        raise ArgumentError(
            f"{name} has {channels} channels, but {weights} with groups={groups} takes {wanted}"
        )


def _geometry(axes: Sequence[tuple[Slide, int]], groups: int) -> tuple[Geometry, Shape]:
    return Geometry(tuple(slide for slide, _ in axes), groups), tuple(size for _, size in axes)


@dataclass(frozen=True)
class _Weights:
    """What can be checked of a convolution before its input is known."""

    w: Factor
    axes: list[Window]
    groups: int
    inputs: int  # channels, over all groups
    outputs: int
    activations: _Activations

    def source(self, binding: Binding) -> Factor:
        x = self.activations.logical("x", factors.factor(binding, "x"))
        weights = f"w of shape {self.w.values.shape}"
        _check_channels("x", int(x.values.shape[1]), self.inputs, weights, self.groups)
        return x

    def recipe(
        self,
        binding: Binding,
        make: Callable[..., Problem],
        x: Factor,
        moves: Sequence[tuple[Slide, int]],
    ) -> Recipe:
        geometry, sizes = _geometry(moves, self.groups)
        shape = (int(x.values.shape[0]), self.outputs, *sizes)
        type_ = factors.result_type(binding, x=x, w=self.w)
        result = self.activations.result(shape, type_, x.values)
        if make is convolution.transposed:
            stretches = self.activations.transposed_stretches(x, result, geometry)
        else:
            rules = [(axis.stride, axis.input_offset) for axis in self.axes]
            stretches = self.activations.stretches(rules, transposed=False)
        arguments = x, self.w, result, geometry, binding.common.reduced_precision
        return binding.recipe(make, *arguments, stretches=stretches)


def _weights(binding: Binding, transposed: bool, *window_options: Any) -> _Weights:
    stride, padding, dilation, groups, channels_last = window_options
    w = factors.factor(binding, "w")
    shape = shape_of(w.values)
    axes = windows("w", shape, stride, padding, dilation)
    groups = _groups(groups, "w", shape)
    channels = (shape[0], shape[1] * groups)
    inputs, outputs = channels if transposed else channels[::-1]
    bias = binding.optional_tensor("bias")
    if bias is not None and bias.shape != (outputs,):
        raise ArgumentError(
            f"bias must have shape {(outputs,)}, one for each output channel, not {bias.shape}"
        )
    activations = _Activations(binding, len(axes), channels_last)
    return _Weights(w, axes, groups, inputs, outputs, activations)


def conv_weights(binding: Binding, *given: Any) -> tuple[_Weights, PaddingMode]:
    stride, padding, dilation, groups, padding_mode, channels_last = given
    weights = _weights(binding, False, stride, padding, dilation, groups, channels_last)
    return weights, PaddingMode(options.choice("padding_mode", padding_mode, list(PaddingMode)))


def conv(binding: Binding, *given: Any) -> Recipe:
    weights, mode = conv_weights(binding, *given)
    x = weights.source(binding)
    columns = zip(weights.axes, shape_of(x.values)[2:], strict=True)
    moves = [axis.forward(size, mode) for axis, size in columns]
    return weights.recipe(binding, convolution.forward, x, moves)


def conv_transpose_weights(binding: Binding, *given: Any) -> tuple[_Weights, Shape]:
    stride, padding, output_padding, dilation, groups, channels_last = given
    weights = _weights(binding, True, stride, padding, dilation, groups, channels_last)
    return weights, output_paddings(output_padding, weights.axes)


def conv_transpose(binding: Binding, *given: Any) -> Recipe:
    weights, extras = conv_transpose_weights(binding, *given)
    x = weights.source(binding)
    columns = zip(weights.axes, shape_of(x.values)[2:], extras, strict=True)
    moves = [axis.transposed(size, extra) for axis, size, extra in columns]
    return weights.recipe(binding, convolution.transposed, x, moves)


def _forward_of_gradient(
    binding: Binding, names: tuple[str, str], x_shape: Shape, w_shape: Shape, *window_options: Any
) -> tuple[Factor, Geometry, _Activations]:
    """Checks `grad_y` against the forward convolution of these shapes, given as `names`."""
    stride, padding, dilation, groups, channels_last = window_options
    x_name, w_name = names
    axes = windows(w_name, w_shape, stride, padding, dilation)
    groups = _groups(groups, w_name, w_shape)
    activations = _Activations(binding, len(axes), channels_last)
    batch, channels, *sizes = activations.logical_shape(x_name, x_shape)
    _check_channels(x_name, channels, w_shape[1] * groups, f"{w_name} {w_shape}", groups)
    moves = [axis.forward(size) for axis, size in zip(axes, sizes, strict=True)]
    geometry, outputs = _geometry(moves, groups)
    grad_y = factors.plain_factor(binding, "grad_y")
    wanted = activations.callers_shape((batch, w_shape[0], *outputs))
    if grad_y.values.shape != wanted:
        raise ArgumentError(
            f"grad_y has shape {grad_y.values.shape}, but the convolution of {x_name} {x_shape} "
            f"and {w_name} {w_shape} gives {wanted}"
        )
    return activations.logical("grad_y", grad_y), geometry, activations


def conv_backward_data(binding: Binding, x_shape: Any, *window_options: Any) -> Recipe:
    x_shape, w = options.shape("x_shape", x_shape), factors.plain_factor(binding, "w")
    grad_y, geometry, activations = _forward_of_gradient(
        binding, ("x_shape", "w"), x_shape, shape_of(w.values), *window_options
    )
    type_ = factors.result_type(binding, grad_y=grad_y, w=w)
    result = activations.result(activations.logical_shape("x_shape", x_shape), type_, grad_y.values)
    arguments = grad_y, w, result, geometry, binding.common.reduced_precision
    stretches = activations.transposed_stretches(grad_y, result, geometry)
    return binding.recipe(convolution.transposed, *arguments, stretches=stretches)


def conv_backward_weights(binding: Binding, w_shape: Any, *window_options: Any) -> Recipe:
    w_shape, x = options.shape("w_shape", w_shape), factors.plain_factor(binding, "x")
    grad_y, geometry, activations = _forward_of_gradient(
        binding, ("x", "w_shape"), shape_of(x.values), w_shape, *window_options
    )
    result = binding.result(w_shape, factors.result_type(binding, grad_y=grad_y, x=x))
    x, reduced = activations.logical("x", x), binding.common.reduced_precision
    axes = windows("w_shape", w_shape, *window_options[:3])
    stretches = activations.stretches([(a.stride, a.input_offset) for a in axes], False, SECOND)
    arguments = x, grad_y, result, geometry, reduced
    return binding.recipe(convolution.weight_gradient, *arguments, stretches=stretches)
