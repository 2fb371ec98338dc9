"""Random graphs. Each step has a seed of its own, so that leaving one out changes few others."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from random import Random
from typing import TypeVar

from tilewright.fuzz.graphs.trial import GraphTrial
from tilewright.graph import nodes
from tilewright.graph.nodes import Input, Node, computed, position
from tilewright.graph.ops import maps, norms, pooling, reductions, views
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Function, Index, Var
from tilewright.ir.types import BF16, BOOL, F16, F32, F64, INDEX, S16, S32, S64, U8, Type
from tilewright.problems import convolution
from tilewright.problems.geometry import Geometry, PaddingMode, Slide
from tilewright.problems.scores import Band
from tilewright.tiles.combine import Combine

Item = TypeVar("Item")

_SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 15, 16, 16, 17, 24, 32, 33, 48, 64, 65, 128, 200)
_LONG_SIZES = (520, 1024, 2049, 17000)
_MOST_ELEMENTS, _MOST_AXES = 40_000, 5
_UNARY: tuple[Callable[[Expr], Expr], ...] = (
    lambda x: values.maximum(x, 0),
    lambda x: x * 0.75 + 0.5,
    lambda x: values.unary(Function.TANH, x),
    lambda x: x / (1 + values.unary(Function.EXP, -x)),
    lambda x: values.unary(Function.SQRT, x * x + 1),
)
_BINARY: tuple[Callable[[Expr, Expr], Expr], ...] = (
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * values.unary(Function.TANH, b),
    values.maximum,
)


class Drawn:
    """A trial's graph. `sizes` are those that vary, and `story` names the steps that were taken."""

    def __init__(self, trial: GraphTrial) -> None:
        self._chance = Random(f"graph {trial.graph}")
        self._type = self._one(F32, F32, F32, BF16, BF16, F16, F64)
        self.sizes = [
            Var(f"size{n}", INDEX, (self._one(1, 2), 1024, 1), self._one(2, 3, 7, 16, 20))
            for n in range(self._one(0, 0, 1, 2))
        ]
        self.story: list[str] = []
        made, wanted = [self._input(self._shape())], list[Node]()
        for step in range(max(trial.steps) + 1):
            self._chance = Random(f"graph {trial.graph} {step}")
            x = made[-1] if self._odds(0.75) else self._one(*made)
            is_result, self._made = self._odds(0.2), made
            made.append(self._step(x) if step in trial.steps else x)
            wanted += made[-1:] * is_result
        read = {x for node in nodes.in_order(made, lambda _: False) for x in node.inputs}
        self.results = [*wanted, made[-1], *(x for x in dict.fromkeys(made) if x not in read)][:6]
        self.results = [*dict.fromkeys(self.results)]
        self.inputs: list[Node] = [
            x for x in nodes.in_order(self.results, lambda _: False) if isinstance(x, Input)
        ]

    def _odds(self, share: float) -> bool:
        return self._chance.random() < share

    def _one(self, *items: Item) -> Item:
        return self._chance.choice(items)

    def _size(self) -> Index:
        if self.sizes and self._odds(0.3):
            return self._chance.choice(self.sizes)
        return int(self._one(*(_LONG_SIZES if self._odds(0.06) else _SIZES)))

    def _shape(self) -> tuple[Index, ...]:
        rank = self._one(1, 2, 2, 3, 3, 4, 4, 4)
        while True:
            shape = tuple(self._size() for _ in range(rank))
            if typical(arith.product(shape)) <= _MOST_ELEMENTS // 2:
                return shape

    def _input(self, shape: Sequence[Index], type_: Type | None = None) -> Node:
        return Input(tuple(map(arith.plain, shape)), type_ or self._type, ())

    def _axis(self, x: Node) -> int:
        return self._one(x.rank - 1, *range(x.rank))

    def _axes(self, x: Node) -> list[int]:
        return sorted({self._axis(x) for _ in range(self._one(1, 1, 2, 3))})

    def _beside(self, x: Node, type_: Type | None = None) -> Node:
        """A tensor that broadcasts against it."""
        fitting = [
            other
            for other in self._made
            if other.rank <= x.rank and not type_ and other is not x
            if all(a in (1, b) for a, b in zip(other.shape[::-1], x.shape[::-1], strict=False))
        ]
        if fitting and self._odds(0.7):
            return self._one(*fitting)
        share = self._one(0, 0.5, 0.7)
        return self._input([1 if self._odds(share) else n for n in x.shape], type_)

    def _step(self, x: Node) -> Node:
        kinds = [getattr(self, name) for name in _KINDS]
        for _ in range(20):
            kind = self._one(*kinds)
            made: Node | None = kind(x if x.rank else views.reshape(x, [1]))
            if made and made.typical_elements <= _MOST_ELEMENTS and made.rank <= _MOST_AXES:
                self.story.append(kind.__name__.strip("_"))
                is_wide = made.type is computed(self._type) and self._odds(0.1)
                return made if is_wide else maps.retyped(made, self._type)
        return x

    def _unary(self, x: Node) -> Node:
        return maps.mapped(self._one(*_UNARY), x)

    def _binary(self, x: Node) -> Node:
        return maps.mapped(self._one(*_BINARY), x, self._beside(x))

    def _positional(self, x: Node) -> Node:
        a, b = position(self._axis(x)), position(self._axis(x))
        if self._odds(0.5):
            return maps.mapped(lambda v: values.select(a <= b + 1, v, -1), x)
        return maps.mapped(lambda v: v + maps.number(a % 5, v.type), x)

    def _masked(self, x: Node) -> Node:
        given = self._beside(x, self._one(BOOL, U8, S16, S64))
        mask = given if given.type is BOOL else maps.mapped(lambda v: v > 1, given)
        if self._odds(0.3):
            mask = reductions.reduce(mask, self._axes(mask), self._one(Combine.MAX, Combine.MIN))
        elif self._odds(0.3):
            mask = views.pad(mask, mask.shape, [n != 1 and 1 for n in mask.shape], fill=True)
        return maps.mapped(values.select, mask, x, self._beside(x))

    def _counted(self, x: Node) -> Node:
        whole = maps.cast(self._beside(x, self._one(BOOL, U8, S32)), S64)
        total = reductions.reduce(whole, self._axes(whole), self._one(*Combine))
        within = maps.mapped(lambda n: values.minimum(n, 2**15), total)  # of float16's range
        return maps.mapped(lambda a, b: a + b / 8, x, maps.cast(within, x.type))

    def _rounded(self, x: Node) -> Node:
        return maps.cast(maps.cast(x, self._one(F32, F64, BF16)), x.type)

    def _permute(self, x: Node) -> Node:
        return views.permute(x, self._chance.sample(range(x.rank), x.rank))

    def _reshape(self, x: Node) -> Node:
        shape = list(x.shape)
        for _ in range(self._one(1, 1, 2, 3)):
            axis = self._chance.randrange(len(shape))
            if self._odds(0.5):
                shape[axis : axis + 2] = [arith.product(shape[axis : axis + 2])]
            else:
                part = math.gcd(arith.as_index(shape[axis]).multiple, self._one(2, 3, 4, 8, 16))
                shape[axis : axis + 1] = [part, shape[axis] // part][:: self._one(1, -1)]
        return views.reshape(x, shape)

    def _broadcast(self, x: Node) -> Node:
        axis = self._chance.randint(0, x.rank)
        before, after = x.shape[:axis], x.shape[axis:]
        apart = views.reshape(x, (*before, 1, *after))
        return views.broadcast(apart, (*before, self._one(2, 3, self._size()), *after))

    def _narrow(self, x: Node) -> Node:
        axis = self._axis(x)
        size, step = x.shape[axis], self._one(1, 1, 2, 3)
        start = self._chance.randrange(arith.as_index(size).low)
        if not isinstance(size, int):
            if self._odds(0.5):
                return views.narrow(x, axis, size - 1, 1)
            return views.narrow(x, axis, start, size - start)
        return views.narrow(
            x, axis, start, self._chance.randint(1, -((start - size) // step)), step
        )

    def _roll(self, x: Node) -> Node:
        return views.roll(x, [self._one(0, 0, 1, -3) for _ in x.shape])

    def _flip(self, x: Node) -> Node:
        axes = self._axes(x)
        indices = [n - 1 - position(a) if a in axes else position(a) for a, n in enumerate(x.shape)]
        return views.indexed(x, x.shape, indices)

    def _pad(self, x: Node) -> Node:
        axes, mode = self._axes(x), self._one(PaddingMode.ZEROS, *PaddingMode)
        most = [min(3, arith.as_index(n).low - 1) * (a in axes) for a, n in enumerate(x.shape)]
        before = [self._chance.randint(0, n) for n in most]
        triples = zip(x.shape, before, most, strict=True)
        shape = [n + start + self._chance.randint(0, end) for n, start, end in triples]
        return views.pad(x, shape, before, mode, self._one(0, 1.5))

    def _join(self, x: Node) -> Node:
        axis, parts = self._axis(x), [x]
        for _ in range(self._one(1, 1, 2, 5)):
            shape = (*x.shape[:axis], self._one(1, 3, 8, x.shape[axis]), *x.shape[axis + 1 :])
            alike = (y for y in self._made if y.shape == x.shape and y.type is x.type)
            parts.append(self._one(self._input(shape, x.type), *alike))
        self._chance.shuffle(parts)
        return views.join(parts, axis)

    def _gather(self, x: Node) -> Node:
        axis = self._axis(x)
        shape = (*x.shape[:axis], self._size(), *x.shape[axis + 1 :])
        is_each = self._odds(0.3)
        own = [n if is_each or a == axis else 1 for a, n in enumerate(shape)]
        index = self._input(own, self._one(S32, S64))
        if self._odds(0.3):
            index = maps.mapped(lambda v: v * 2 - 1, index)
        indices: list[Index | Node] = [*nodes.positions(x.rank)]
        indices[axis] = views.broadcast(index, shape)
        return views.gather(x, shape, indices, self._odds(0.5))

    def _reduce(self, x: Node) -> Node:
        axes = self._axes(x)
        combine = self._one(Combine.MAX, Combine.MIN, None, None)
        total = reductions.reduce(x, axes, combine) if combine else reductions.mean(x, axes)
        if self._odds(0.5):
            return maps.mapped(self._one(*_BINARY), x, total)
        return views.reshape(total, [n for a, n in enumerate(x.shape) if a not in axes])

    def _softmax(self, x: Node) -> Node:
        return self._one(reductions.softmax, reductions.log_softmax)(x, self._axis(x))

    def _running_sum(self, x: Node) -> Node | None:
        axis = self._axis(x)
        is_short = x.typical_elements * typical(x.shape[axis]) <= 8 * _MOST_ELEMENTS
        return reductions.running_sum(x, axis) if is_short else None

    def _norm(self, x: Node) -> Node:
        axes = range(x.rank - self._chance.randint(1, min(2, x.rank)), x.rank)
        weight, bias = (self._one(None, self._input(x.shape[axes[0] :])) for _ in "wb")
        if self._odds(0.3):
            return norms.rms_norm(x, axes, weight, 0.01)[0]
        return norms.layer_norm(x, axes, weight, bias, 0.01).result

    def _channel_norm(self, x: Node) -> Node | None:
        if x.rank < 3 or not isinstance(channels := x.shape[1], int):
            return None
        weight, bias = (self._one(None, self._input([channels])) for _ in "wb")
        if self._odds(0.5):
            groups = math.gcd(channels, self._one(1, 2, 4, 32))
            return norms.group_norm(x, groups, weight, bias, 0.01).result
        statistics = reductions.moments(x, [0, *range(2, x.rank)])
        return norms.by_channel(x, statistics, weight, bias, 0.01).result

    def _windows(self, sizes: Sequence[Index]) -> tuple[list[Index], list[int], list[Slide]]:
        """The outputs, taps and slides along axes of these sizes."""
        taps = [self._one(1, 3, 3, 2 + (arith.as_index(n).low < 2)) for n in sizes]
        strides = [self._one(1, 2) if isinstance(n, int) else 1 for n in sizes]
        slides = [Slide(s, 1, (k - 1) // 2) for k, s in zip(taps, strides, strict=True)]
        triples = zip(sizes, taps, slides, strict=True)
        return (
            [arith.plain((n + 2 * s.before - k) // s.stride + 1) for n, k, s in triples],
            taps,
            slides,
        )

    def _pool(self, x: Node) -> Node:
        first = max(0, x.rank - 2)
        outputs, taps, slides = self._windows(x.shape[first:])
        arguments = x, (*x.shape[:first], *outputs), (*taps,), slides
        if self._odds(0.5):
            return pooling.max_pool(*arguments)[0]
        return pooling.average_pool(*arguments, self._odds(0.5))

    def _weights(self, shape: Sequence[Index], terms: Index, type_: Type) -> Node:
        weights = self._input(shape, type_)
        if self._odds(0.7):
            return weights
        return maps.mapped(lambda w: w * typical(terms) ** -0.5, weights, type=type_)

    def _matmul(self, x: Node) -> Node | None:
        terms, columns = x.shape[-1], self._size()
        if typical(terms * columns) > _MOST_ELEMENTS:
            return None
        if x.rank == 3 and self._odds(0.5):
            b = self._weights((x.shape[0], terms, columns), terms, x.type)
            b = views.permute(x, (0, 2, 1)) if self._odds(0.3) else b
            return nodes.Matmul((*x.shape[:2], b.shape[2]), x.type, (x, b), False)
        rows = views.reshape(x, (arith.product(x.shape[:-1]), terms))
        b = views.permute(self._weights((columns, terms), terms, x.type), (1, 0))
        product = nodes.Matmul((rows.shape[0], columns), x.type, (rows, b), False)
        return views.reshape(product, (*x.shape[:-1], columns))

    def _partly_read(self, x: Node) -> Node | None:
        """A matmul of which a slice is read some steps later, or two that gate each other."""
        y = self._matmul(x)
        if y is None:
            return None
        steps = self._unary, self._binary, self._positional, self._norm, self._reshape, self._flip
        for _ in range(self._one(0, 1, 2, 3)):
            y = maps.retyped(self._one(*steps, self._permute)(y), x.type)
        if self._odds(0.6) or not isinstance(size := y.shape[-1], int) or size < 2:
            return self._narrow(y)
        step, half = self._one(1, 2), size // 2
        halves = (views.narrow(y, y.rank - 1, at, half, step) for at in (0, (half, 1)[step - 1]))
        return maps.mapped(self._one(*_BINARY), *halves)

    def _convolution(self, x: Node) -> Node | None:
        if x.rank not in (3, 4) or not isinstance(channels := x.shape[1], int) or channels > 128:
            return None
        groups = self._one(1, 1, channels)
        filters = channels if groups > 1 else self._one(3, 8, 16, 24)
        outputs, taps, slides = self._windows(x.shape[2:])
        weights = self._weights((filters, channels // groups, *taps), channels // groups, x.type)
        shape, geometry = (x.shape[0], filters, *outputs), Geometry((*slides,), groups)
        return nodes.Convolution(shape, x.type, (x, weights), False, convolution.forward, geometry)

    def _attention(self, x: Node) -> Node | None:
        if x.rank != 4 or not all(isinstance(n, int) and n <= 64 for n in x.shape[1::2]):
            return None
        if x.typical_elements * typical(x.shape[2]) > 32 * _MOST_ELEMENTS:
            return None
        q = maps.mapped(lambda v: values.unary(Function.TANH, v), x, type=x.type)
        k, v = (self._one(x, self._input(x.shape, x.type)) for _ in "kv")
        band = self._one(Band(), Band(None, 0))
        return nodes.Attention(x.shape, x.type, (q, k, v), False, band, self._one(None, 0.25), ())


_KINDS = (
    *["_unary", "_binary", "_binary", "_permute", "_reshape", "_reduce", "_join", "_matmul"] * 2,
    *("_positional", "_masked", "_counted", "_rounded", "_broadcast", "_narrow", "_narrow"),
    *("_roll", "_flip", "_pad", "_gather", "_softmax", "_running_sum", "_norm", "_channel_norm"),
    *("_pool", "_convolution", "_convolution", "_convolution", "_attention", "_partly_read"),
)
