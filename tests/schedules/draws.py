"""Random problems. Half are aligned, as real layers are, because only those get the fast plans."""

import math
from dataclasses import replace

import numpy as np

from tests.schedules import cases
from tests.schedules.cases import Tensor
from tilewright.ir.types import F32, S8, S32

_OPERATIONS = {
    "layer": 4,
    "conv": 6,
    "conv_transpose": 2,
    "conv_backward_data": 2,
    "conv_backward_weights": 3,
    "matmul": 6,
    "reduce": 2,
    "reorder": 2,
}


class _Drawer:
    """`scale` stretches the sizes; `products` comes out as the number of multiplications."""

    def __init__(self, chance, type_, scale):
        self.chance, self.type, self.scale = chance, type_, scale
        self.aligned = chance.random() < 0.6
        self.unstrided = chance.random() < 0.4  # overlapping windows have schedules of their own
        self.result_type = S32 if type_ is S8 else chance.choice([type_] * 4 + [F32])
        self.products = 0

    def size(self, most):
        chance, most = self.chance, most * self.scale
        if chance.random() < (0.92 if self.aligned else 0.2):
            unit = chance.choice([unit for unit in (8, 16, 32, 64, 64) if unit <= most])
            return unit * chance.randint(1, most // unit)
        return chance.randint(1, chance.choice([4, most, most]))

    def tensor(self, name, type_, shape, order=()):
        tensor, roll = Tensor(name, type_, tuple(shape), tuple(order)), self.chance.random()
        if roll < 0.08:
            return replace(tensor, gap=8 if self.aligned else self.chance.randint(1, 8))
        return replace(tensor, alignment=type_.bytes) if roll > 0.96 else tensor

    def shuffled(self, name, type_, shape):
        return self.tensor(name, type_, shape, self.chance.sample(range(len(shape)), len(shape)))

    def finished(self, case, bias_shape):
        output, chance = case.output, self.chance
        bias = self.tensor("bias", output.type, bias_shape) if chance.random() < 0.4 else None
        skip = self.tensor("skip", output.type, output.shape, output.order)
        return replace(case, bias=bias, skip=skip if chance.random() < 0.3 else None)

    def matmul(self):
        chance = self.chance
        m, n, k = self.size(200), self.size(200), self.size(chance.choice([64, 400]))
        stacks = chance.choice([((), ())] * 5 + [((3,), (3,)), ((2,), ()), ((2, 1), (3,))])
        stack = np.broadcast_shapes(*stacks)
        self.products = math.prod((*stack, m, n, k))

        def matrix(name, type_, shape, turned):
            *outer, rows, columns = range(len(shape))
            order = (*outer, columns, rows) if chance.random() < turned else ()
            return self.tensor(name, type_, shape, order)

        a = matrix("a", self.type, (*stacks[0], m, k), 0.3)
        b = matrix("b", self.type, (*stacks[1], k, n), 0.5)
        c = matrix("c", self.result_type, (*stack, m, n), 0.15)
        return self.finished(cases.matmul_case(a, b, c), (n,))

    def _slide(self, rank):
        """Inputs, outputs, taps, stride, padding and dilation of one axis."""
        chance = self.chance
        most = round((70, 16, 7)[rank - 1] * self.scale ** (1 / rank))
        taps, stride = chance.choice([1, 1, 2, 3, 3, 3, 3, 5]), chance.choice([1, 1, 1, 1, 2, 2, 3])
        stride = 1 if self.unstrided else stride
        dilation = chance.choice([1] * 5 + [2, 3])
        reach = (taps - 1) * dilation + 1
        padding = chance.choice([0, reach // 2, reach // 2, chance.randint(0, reach)])
        inputs = chance.choice([chance.randint(1, most)] * 2 + [8, 16])
        inputs = max(inputs, reach - 2 * padding)
        return inputs, (inputs + 2 * padding - reach) // stride + 1, taps, stride, padding, dilation

    def convolution(self, function):
        chance = self.chance
        rank, batch = chance.choice([1, 2, 2, 2, 2, 3]), chance.randint(1, 2 + self.scale)
        slides = [self._slide(rank) for _ in range(rank)]
        slides = slides[:1] * rank if chance.random() < 0.4 else slides
        inputs, outputs, taps, stride, padding, dilation = zip(*slides, strict=True)
        groups, ic, oc = chance.choice([1] * 5 + [2, 3]), self.size(80), self.size(80)
        if chance.random() < 0.12:
            groups, ic, oc = self.size(40), *[chance.choice([1, 1, 4])] * 2
        if function == "conv_transpose":  # no input is left over at the end
            columns = zip(outputs, taps, stride, padding, dilation, strict=True)
            inputs = [(o - 1) * s + (t - 1) * d + 1 - 2 * p for o, t, s, p, d in columns]
        self.products = math.prod((batch, groups, ic, oc, *outputs, *taps)) * (min(inputs) > 0)
        orders = [cases.channels_last(rank + 2)] * 2 + [()]
        usual = chance.choice(orders)
        shapes = {
            "x": (batch, groups * ic, *inputs),
            "w": (groups * oc, ic, *taps),
            "y": (batch, groups * oc, *outputs),
        }
        names = {"conv": "xwy", "conv_backward_weights": "yxw"}.get(function, "ywx")
        tensors = [
            self.tensor(name, type_, shapes[name], chance.choice([usual] * 12 + orders))
            for name, type_ in zip(names, (self.type, self.type, self.result_type), strict=True)
        ]
        case = cases.convolution_case(function, *tensors, stride, padding, dilation, groups)
        return self.finished(case, (case.output.shape[1], *[1] * rank))

    def layer(self):
        """What networks are mostly made of, and what has the most schedules."""
        chance, rank = self.chance, self.chance.choice([1, 2, 2, 2, 3])
        most = round((150, 20, 8)[rank - 1] * self.scale ** (1 / rank))
        batch, ic, oc = chance.randint(1, 3), *(8 * chance.randint(1, 8 * self.scale) for _ in "io")
        sizes = [chance.randint(2, most) for _ in range(rank)]
        taps, ones = [chance.choice([3, 3, 3, 5])] * rank, [1] * rank
        self.products = math.prod((batch, ic, oc, *sizes, *taps))
        order = cases.channels_last(rank + 2)
        x = Tensor("x", self.type, (batch, ic, *sizes), order)
        w = Tensor("w", self.type, (oc, ic, *taps), order)
        y = Tensor("y", self.result_type, (batch, oc, *sizes), order)
        case = cases.convolution_case("conv", x, w, y, ones, [n // 2 for n in taps], ones)
        return self.finished(case, (oc, *ones))

    def _shape(self):
        rank = self.chance.randint(1, 4)
        shape = [self.size((3000, 150, 40, 16)[rank - 1]) for _ in range(rank)]
        self.products = 64 * math.prod(shape)  # no instruction does many of these at once
        return shape

    def reduce(self):
        shape, chance = self._shape(), self.chance
        axes = tuple(sorted(chance.sample(range(len(shape)), chance.randint(1, len(shape)))))
        kept = [size for axis, size in enumerate(shape) if axis not in axes]
        x, y = self.shuffled("x", self.type, shape), self.shuffled("y", self.result_type, kept)
        case = cases.reduce_case(x, y, axes, chance.choice(["sum", "sum", "max", "min"]))
        return self.finished(case, kept[-1:])

    def reorder(self):
        shape = self._shape()
        x, y = self.shuffled("x", self.type, shape), self.shuffled("y", self.result_type, shape)
        return self.finished(cases.reorder_case(x, y), shape[-1:])


def draw_case(chance, type_, most_products, scale=1):
    (operation,) = chance.choices(list(_OPERATIONS), list(_OPERATIONS.values()))
    while True:
        drawer = _Drawer(chance, type_, scale)
        convolves = operation.startswith("conv")
        case = drawer.convolution(operation) if convolves else getattr(drawer, operation)()
        if 0 < drawer.products <= most_products:
            return replace(case, reduced_precision=type_ is F32 and chance.random() < 0.3)
