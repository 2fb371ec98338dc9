"""Problems with their arrays' layouts and their float64 meaning. Sizes may be symbols."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.bench import reference
from tilewright.ir import arith
from tilewright.ir.expr import Index
from tilewright.ir.types import Type
from tilewright.problems import convolution, matmul, reduction, reorder
from tilewright.problems.factors import Factor
from tilewright.problems.geometry import Geometry, Slide
from tilewright.problems.operations import Problem
from tilewright.problems.result import Result
from tilewright.problems.stored import Stored, pointer_to
from tilewright.tiles.combine import Combine

# relu(y + skip)
RESIDUAL = (("input", 0), ("input", 1), ("add", 0, 1), ("relu", 2))


@dataclass(frozen=True)
class Tensor:
    """`order` lists the axes from outermost to innermost; each row is followed by a `gap`."""

    name: str
    type: Type
    shape: tuple[Index, ...]
    order: tuple[int, ...] = ()
    gap: int = 0
    alignment: int = 64

    @property
    def strides(self):
        strides, step, gap = {}, 1, self.gap
        for axis in reversed(self.order or range(len(self.shape))):
            strides[axis], step, gap = step, arith.plain(step * self.shape[axis] + gap), 0
        return [strides[axis] for axis in range(len(self.shape))]

    @property
    def stored(self):
        pointer = pointer_to(self.name, self.alignment)
        return Stored.strided(self.name, pointer, self.type, self.shape, self.strides)


def channels_last(rank):
    return (0, *range(2, rank), 1)


@dataclass(frozen=True)
class Case:
    """`make` takes the inputs and a `Result`; `meaning` takes the inputs' values."""

    name: str
    inputs: tuple[Tensor, ...]
    output: Tensor
    make: Callable[..., Problem] = field(repr=False)
    meaning: Callable[..., np.ndarray] = field(repr=False)
    bias: Tensor | None = None
    skip: Tensor | None = None
    reduced_precision: bool = False

    @property
    def tensors(self):
        return [t for t in (*self.inputs, self.bias, self.skip, self.output) if t]

    @property
    def problem(self):
        result = Result(self.output.stored, self.bias and self.bias.stored)
        if self.skip:
            result = replace(result, operands=(self.skip.stored,), formula=RESIDUAL)
        problem = self.make(*(tensor.stored for tensor in self.inputs), result)
        steps = problem.steps
        if self.reduced_precision:
            steps = tuple(
                replace(s, reduced_precision=True) if hasattr(s, "reduced_precision") else s
                for s in steps
            )
        return replace(problem, steps=steps, arrays=tuple(t.stored.pointer for t in self.tensors))

    def expected(self, values):
        y = self.meaning(*(values[tensor.name] for tensor in self.inputs))
        y = y + values[self.bias.name] if self.bias else y
        return np.maximum(y + values[self.skip.name], 0) if self.skip else y


def matmul_case(a, b, c):
    def make(a, b, result):
        return matmul.matmul(Factor(a), Factor(b), result)

    return Case("matmul", (a, b), c, make, reference.matmul)


def convolution_case(function, first, second, output, stride, padding, dilation, groups=1):
    """`function` is the reference's name, and the tensors are in its order."""
    geometry = Geometry(tuple(map(Slide, stride, dilation, padding)), groups)
    keywords = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}

    def make(a, b, result):
        if function == "conv_backward_weights":
            return convolution.weight_gradient(Factor(b), Factor(a), result, geometry)
        state = convolution.forward if function == "conv" else convolution.transposed
        return state(Factor(a), Factor(b), result, geometry)

    def meaning(a, b):
        shape = [output.shape] * function.startswith("conv_backward")
        return getattr(reference, function)(a, b, *shape, **keywords)

    return Case(f"{function} {keywords}", (first, second), output, make, meaning)


def reduce_case(x, output, axes, combine):
    def make(x, result):
        return reduction.reduce(x, axes, Combine(combine), False, result)

    return Case(f"{combine} {axes}", (x,), output, make, lambda x: getattr(np, combine)(x, axes))


def reorder_case(x, output):
    return Case("reorder", (x,), output, reorder.reorder, lambda x: x)


def dense_matmul(type_, m, n, k, b_order=(0, 1)):
    a, b = Tensor("a", type_, (m, k)), Tensor("b", type_, (k, n), b_order)
    return matmul_case(a, b, Tensor("c", type_, (m, n)))


def dense_convolution(type_, batch, channels, size, filters, taps=3, order=(0, 2, 3, 1)):
    """Square, and padded to keep its size."""
    x = Tensor("x", type_, (batch, channels, size, size), order)
    w = Tensor("w", type_, (filters, channels, taps, taps), order)
    y = Tensor("y", type_, (batch, filters, size, size), order)
    return convolution_case("conv", x, w, y, (1, 1), (taps // 2,) * 2, (1, 1))
