"""ATen's convolutions and matmuls, and our own attention operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.graph.nodes import Convolution, Matmul, Node, Shape
from tilewright.graph.ops import attention, reductions, views
from tilewright.ir.types import BOOL, Kind
from tilewright.problems import convolution
from tilewright.problems.geometry import Geometry, Slide
from tilewright.problems.operations import Problem
from tilewright.problems.scores import Band
from tilewright.torch import kernels
from tilewright.torch.aten.pointwise import elementwise
from tilewright.torch.aten.rules import Call, fixed, rule
from tilewright.torch.aten.sizes import Unsupported
from tilewright.torch.attention.operators import FORWARD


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


def _geometry(weight: Node, *options: Any) -> Geometry:
    stride, padding, dilation, groups = options
    rank, _ = weight.rank - 2, fixed(*weight.shape)
    columns = (fixed(*x) * (rank if len(x) == 1 else 1) for x in (stride, dilation, padding))
    return Geometry(tuple(Slide(*each) for each in zip(*columns, strict=True)), fixed(groups)[0])


def _convolved(
    call: Call, problem: Callable[..., Problem], shape: Shape, geometry: Geometry, *inputs: Node
) -> Node:
    is_coarse = _may_use_tf32(call, kernels.CONV, *inputs)
    return Convolution(shape, call.type, inputs, is_coarse, problem, geometry)


@rule("convolution")
def _convolution(call: Call, x: Node, weight: Node, bias: Node | None, *options: Any) -> Node:
    geometry = _geometry(weight, *options[:3], options[5])
    problem = convolution.transposed if options[3] else convolution.forward
    result = _convolved(call, problem, call.shape, geometry, x, weight)
    if bias is None:
        return result
    return elementwise(call, lambda y, b: y + b, (result, views.along(bias, 1, x.rank)), call.type)


@rule("convolution_backward")
def _convolution_gradients(
    call: Call, grad: Node, x: Node, weight: Node, bias_sizes: Any, *options: Any
) -> list[Node]:
    geometry, is_transposed = _geometry(weight, *options[:3], options[5]), options[3]
    of_data = convolution.forward if is_transposed else convolution.transposed
    factors = (grad, x) if is_transposed else (x, grad)
    total = reductions.reduce(grad, [0, *range(2, grad.rank)])
    return [
        _convolved(call, of_data, x.shape, geometry, grad, weight),
        _convolved(call, convolution.weight_gradient, weight.shape, geometry, *factors),
        views.reshape(total, [grad.shape[1]]),
    ]


@rule("", FORWARD)
def _attention(call: Call, *args: Any) -> Sequence[Node | None]:
    q, k, v, mask, seed, _, causal, scale, _ = args
    if seed is not None or not isinstance(scale, float | int | None):
        raise Unsupported("it has dropout, or a scale that varies")
    fixed(q.shape[-1], v.shape[-1], q.shape[-3], k.shape[-3])
    band = Band(None, 0, causal == "end") if causal else Band()
    is_coarse = _may_use_tf32(call, kernels.MATMUL, q, k, v)
    masks = {} if mask is None else {"seen" if mask.type is BOOL else "bias": mask}
    return attention.attend(q, k, v, masks, band, scale, is_coarse), None
