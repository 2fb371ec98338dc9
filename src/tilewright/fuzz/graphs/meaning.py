"""What a graph's nodes mean, in NumPy's float64 and int64.

With a source of noise, each float is also moved as far as a rounding could move it. How much the
results then change says how much error they are allowed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tilewright.graph import nodes
from tilewright.graph.nodes import Node, computed, operand, position
from tilewright.ir import expr
from tilewright.ir.expr import Expr, Function, Index, Op
from tilewright.ir.types import BF16, BOOL, F16, F32, F64, INDEX, Kind, Type

ROUNDING = {F64: 2.0**-53, F32: 2.0**-24, F16: 2.0**-11, BF16: 2.0**-8}
_BINARY: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.MOD: np.mod,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.DIV: lambda a, b: a / b if np.result_type(a).kind == "f" else a // b,
    Op.WITHIN: lambda a, b: (a >= 0) & (a < b),
}
_UNARY: dict[Function, Callable[..., Any]] = {
    Function.NOT: np.logical_not,
    Function.NEG: np.negative,
    Function.ABS: np.abs,
    Function.SQRT: np.sqrt,
    Function.EXP: np.exp,
    Function.LOG: np.log,
    Function.TANH: np.tanh,
}


def _held(x: Any, type_: Type) -> Any:
    return np.asarray(x, bool if type_ is BOOL else float if type_.kind is Kind.FLOAT else np.int64)


class Meaning:
    def __init__(self, sizes: Mapping[Expr, int], noise: np.random.Generator | None = None) -> None:
        self._sizes, self._noise = sizes, noise

    def numbers(self, sizes: Sequence[Index]) -> tuple[int, ...]:
        return tuple(int(self._value(size, dict(self._sizes))) for size in sizes)

    def of(self, results: Sequence[Node], given: Mapping[Node, Any]) -> list[Any]:
        known = {node: _held(x, node.type) for node, x in given.items()}
        for node in nodes.in_order(results, given.__contains__):
            if node not in known:
                shape = self.numbers(node.shape)
                found = self._node(node, shape, [known[x] for x in node.inputs])
                known[node] = np.broadcast_to(_held(found, node.type), shape)
        return [known[node] for node in results]

    def _moved(self, x: Any, type_: Type, magnitudes: Any = None) -> Any:
        if self._noise is None or type_.kind is not Kind.FLOAT:
            return x
        size = np.nan_to_num(abs(x) if magnitudes is None else magnitudes, posinf=0)
        size = np.maximum(size, 2.0**-14) if type_ is F16 else size  # it soon has denormals
        return x + size * ROUNDING[type_] * self._noise.uniform(-1, 1, np.shape(x))

    def _node(self, node: Node, shape: tuple[int, ...], inputs: Sequence[Any]) -> Any:
        known: dict[Expr, Any] = dict(self._sizes)
        known |= {position(axis): x for axis, x in enumerate(np.indices(shape, sparse=True))}
        match node:
            case nodes.View():
                known |= {operand(n, INDEX): x for n, x in enumerate(inputs) if n}
                inside = np.ones(shape, bool)
                for value, bound in node.bounds:
                    inside &= _BINARY[Op.WITHIN](*(self._value(x, known) for x in (value, bound)))
                at = tuple(np.where(inside, self._value(x, known), 0) for x in node.indices)
                assert all((x >= 0).all() for x in at), "a view has a negative index"
                return np.where(inside, inputs[0][at], _held(node.fill, node.type))
            case nodes.Map():
                known |= {operand(n, x.type): inputs[n] for n, x in enumerate(node.inputs)}
                return self._moved(self._value(node.term, known), node.type)
            case nodes.Join():
                return np.concatenate(inputs, node.axis)
            case nodes.Reduce():
                terms = inputs[0].reshape(*shape, -1)
                total = getattr(terms, node.combine.value)(-1)
                is_sum = node.combine.value == "sum"
                return self._moved(total, node.type, abs(terms).sum(-1)) if is_sum else total
            case nodes.Attention():
                return self._attention(node, *inputs)
        total, magnitudes = (_product(node, shape, *x) for x in (inputs, [*map(abs, inputs)]))
        return self._moved(self._moved(total, computed(node.type), magnitudes), node.type)

    def _attention(self, node: nodes.Attention, q: Any, k: Any, v: Any) -> Any:
        scores = q @ k.swapaxes(-1, -2) * (node.scale or 1 / math.sqrt(q.shape[-1]))
        scores = self._moved(scores, computed(node.type))
        if node.band.after == 0:
            scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        return self._moved(weights @ v, node.type, weights @ abs(v))

    def _value(self, x: Index, known: dict[Expr, Any]) -> Any:
        if isinstance(x, int):
            return x
        if isinstance(x, expr.Const):
            return _held(x.value, x.type)
        if x not in known:
            found = _operation(x, [self._value(each, known) for each in x.operands])
            known[x] = found if isinstance(x, expr.Select) else self._moved(found, x.type)
        return known[x]


def _operation(x: Expr, operands: Sequence[Any]) -> Any:
    match x:
        case expr.Sum(terms, constant):
            return sum(w * each for (_, w), each in zip(terms, operands, strict=True)) + constant
        case expr.Product():
            return reduce(np.multiply, operands)
        case expr.Binary(op):
            return _BINARY[op](*operands)
        case expr.Unary(function):
            return _UNARY[function](*operands)
        case expr.Fma():
            return operands[0] * operands[1] + operands[2]
        case expr.Select():
            return np.where(*operands)
    assert isinstance(x, expr.Cast), x
    return _held(operands[0], x.type)


def _product(node: Node, shape: tuple[int, ...], a: Any, b: Any) -> Any:
    """A matmul, or a forward convolution."""
    if not isinstance(node, nodes.Convolution):
        return a @ b
    slides, groups = node.geometry.slides, int(node.geometry.groups)
    a = np.pad(a, [(0, 0), (0, 0), *((int(s.before),) * 2 for s in slides)])
    total = np.zeros(shape)
    for taps in itertools.product(*map(range, b.shape[2:])):
        triples = zip(taps, slides, shape[2:], strict=True)
        seen = a[:, :, *(slice(t, t + (n - 1) * s.stride + 1, s.stride) for t, s, n in triples)]
        weights = b[:, :, *taps].reshape(groups, -1, b.shape[1])
        total += (weights @ seen.reshape(shape[0], groups, b.shape[1], -1)).reshape(shape)
    return total
