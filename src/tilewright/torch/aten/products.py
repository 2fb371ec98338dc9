"""ATen's convolutions and matmuls, and our own attention operator."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.graph.nodes import Convolution, GroupedMatmul, Matmul, Node, Shape, position
from tilewright.graph.ops import attention, maps, reductions, views
from tilewright.ir.types import BOOL, Kind
from tilewright.problems import convolution
from tilewright.problems.geometry import Geometry, Slide
from tilewright.problems.operations import Problem
from tilewright.problems.scores import Band
from tilewright.torch import kernels
from tilewright.torch.aten.pointwise import elementwise
from tilewright.torch.aten.rules import Call, fixed, rule
from tilewright.torch.aten.sizes import Unsupported
from tilewright.torch.attention.operators import BACKWARD, FORWARD


def _may_use_tf32(call: Call, operation: str, *inputs: Node) -> bool:
    """It also refuses inputs that no product takes."""
    if inputs[0].type.kind is not Kind.FLOAT:
        raise Unsupported(f"{call.traced[0].dtype} is not supported")
    if any(x.type is not call.type for x in inputs):
        raise Unsupported("the tensors differ in type or device")
    return kernels.precision_for(operation, call.traced[0]) == "tf32"


@rule("mm bmm")
def _matmul_or_attention(call: Call, a: Node, b: Node) -> Node:
    product = _matmul(call, a, b)
    return attention.recognised(product) or product


def _matmul(call: Call, a: Node, b: Node) -> Matmul:
    shape = (*a.shape[:-1], b.shape[-1])
    return Matmul(shape, call.type, (a, b), _may_use_tf32(call, kernels.MATMUL, a, b))


@rule("_grouped_mm")
def _grouped_matmul(
    call: Call, a: Node, b: Node, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Node:
    if (a.rank, b.rank) != (2, 3) or offs is None or bias is not None:
        raise Unsupported("only groups of rows are taken, with no bias")
    earlier = views.padded(offs, offs.shape, [position(0) - 1])
    call.outside += (
        maps.is_outside(offs, 0, a.shape[0] + 1),
        maps.mapped(operator.lt, offs, earlier),
    )
    is_coarse = _may_use_tf32(call, kernels.MATMUL, a, b)
    return GroupedMatmul(call.shape, call.type, (a, b, offs), is_coarse)


@rule("mv")
def _matrix_by_vector(call: Call, a: Node, b: Node) -> Node:
    row = _matmul(call, views.reshape(b, (1, *b.shape)), views.permute(a, (1, 0)))
    return views.reshape(row, call.shape)


@rule("addmm baddbmm")
def _matmul_and_add(
    call: Call, bias: Node, a: Node, b: Node, beta: Any = 1, alpha: Any = 1
) -> Node:
    def finish(total: Any, added: Any, first: Any, second: Any) -> Any:
        total = total if first == 1 else total * first
        return total if second == 0 else total + (added if second == 1 else added * second)

    return elementwise(call, finish, (_matmul(call, a, b), bias, alpha, beta), call.type)


def _geometry(weight: Shape, *options: Any) -> Geometry:
    stride, padding, dilation, groups = options
    rank = len(fixed(*weight)) - 2
    columns = (fixed(*x) * (rank if len(x) == 1 else 1) for x in (stride, dilation, padding))
    return Geometry(tuple(Slide(*each) for each in zip(*columns, strict=True)), fixed(groups)[0])


def _convolved(
    call: Call, problem: Callable[..., Problem], shape: Shape, geometry: Geometry, *inputs: Node
) -> Node:
    is_coarse = _may_use_tf32(call, kernels.CONV, *inputs)
    return Convolution(shape, call.type, inputs, is_coarse, problem, geometry)


@rule("convolution")
def _convolution(call: Call, x: Node, weight: Node, bias: Node | None, *options: Any) -> Node:
    geometry = _geometry(weight.shape, *options[:3], options[5])
    problem = convolution.transposed if options[3] else convolution.forward
    return _with_bias(call, _convolved(call, problem, call.shape, geometry, x, weight), bias)


def _with_bias(call: Call, y: Node, bias: object) -> Node:
    if not isinstance(bias, Node):
        return y
    return elementwise(call, operator.add, (y, views.along(bias, 1, y.rank)), call.type)


@rule("convolution_backward")
def _convolution_gradients(
    call: Call, grad: Node, x: Node, weight: Node, bias_sizes: Any, *options: Any
) -> list[Node]:
    geometry, is_transposed = _geometry(weight.shape, *options[:3], options[5]), options[3]
    of_data = convolution.forward if is_transposed else convolution.transposed
    factors = (grad, x) if is_transposed else (x, grad)
    total = reductions.reduce(grad, [0, *range(2, grad.rank)])
    return [
        _convolved(call, of_data, x.shape, geometry, grad, weight),
        _convolved(call, convolution.weight_gradient, weight.shape, geometry, *factors),
        views.reshape(total, [grad.shape[1]]),
    ]


def _own_convolution(
    problem: Callable[..., Problem], call: Call, a: Node, b: Node, third: Any, *options: Any
) -> Node:
    """`third` is a bias, or a gradient's shape."""
    stride, padding, dilation, groups, _ = options
    is_of_weights = problem is convolution.weight_gradient
    weight_shape, inputs = (call.shape, (b, a)) if is_of_weights else (b.shape, (a, b))
    geometry = _geometry(weight_shape, stride, padding[::2], dilation, groups)
    return _with_bias(call, _convolved(call, problem, call.shape, geometry, *inputs), third)


for _name, _problem in {
    kernels.CONV: convolution.forward,
    kernels.TRANSPOSE: convolution.transposed,
    kernels.DATA_GRADIENT: convolution.transposed,
    kernels.WEIGHT_GRADIENT: convolution.weight_gradient,
}.items():
    rule("", getattr(torch.ops.tilewright, _name).default)(partial(_own_convolution, _problem))


@rule("", torch.ops.tilewright.matmul.default)
def _own_matmul(call: Call, a: Node, b: Node, bias: Node | None, order: Any) -> Node:
    a, b = (views.broadcast(x, (*call.shape[:-2], *x.shape[-2:])) for x in (a, b))
    return _matmul_and_add(call, bias, a, b) if bias else _matmul_or_attention(call, a, b)


def _attention_options(call: Call, tensors: Sequence[Any], *options: Any) -> dict[str, Any]:
    (q, k, v, mask, seed), (dropout, causal, scale) = tensors, options
    if not isinstance(scale, float | int | None) or not isinstance(dropout, float | int):
        raise Unsupported("its scale or its dropout varies")
    fixed(q.shape[-1], v.shape[-1], q.shape[-3], k.shape[-3])
    others = {"seen" if mask and mask.type is BOOL else "bias": mask, "seed": seed}
    return {
        "others": {name: x for name, x in others.items() if x},
        "reduced_precision": _may_use_tf32(call, kernels.MATMUL, q, k, v),
        "band": Band(None, 0, causal == "end") if causal else Band(),
        "scale": scale,
        "dropout": dropout,
    }


@rule("", FORWARD)
def _attention(call: Call, *args: Any) -> Sequence[Node]:
    result = attention.attend(*args[:3], **_attention_options(call, args[:5], *args[5:8]))
    return result, attention.log_sums(result)


@rule("", BACKWARD)
def _attention_gradients(call: Call, *args: Any) -> Sequence[Node]:
    if args[-1]:
        raise Unsupported("its mask needs a gradient")
    options = _attention_options(call, args[:5], *args[8:11])
    return attention.gradients(args[0], args[1], args[2], given=args[5:8], **options)
