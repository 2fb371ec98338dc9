"""ONNX Runtime's fused activations, norms and products, as the operators that they were made of."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

from tilewright.graph.nodes import Node
from tilewright.graph.ops import functions, maps, reductions, views
from tilewright.ir.types import S32
from tilewright.onnx.operators import products
from tilewright.onnx.operators.elementwise import add, elementwise, gelu
from tilewright.onnx.operators.lookups import gather
from tilewright.onnx.operators.norms import layer_norm, rms_norm
from tilewright.onnx.operators.windows import AUTO_PADS
from tilewright.onnx.rules import RULES, Call, floats, in_type, require, rule
from tilewright.problems.arithmetic.floats import FUNCTIONS

_PARAMETERS = {
    "": (),
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}


def _biased_gelu(approximate: str, call: Call, x: Node, bias: Node | None = None) -> Node:
    return gelu(call, add(call, x, bias) if bias else x, approximate=approximate)


rule("com.microsoft.Gelu com.microsoft.BiasGelu")(partial(_biased_gelu, "none"))
rule("com.microsoft.FastGelu")(partial(_biased_gelu, "tanh"))


@rule("com.microsoft.QuickGelu")
def _quick_gelu(call: Call, x: Node, *, alpha: float = 1.702) -> Node:
    return elementwise(
        call, lambda a: a * FUNCTIONS["sigmoid"](functions.times(a, alpha)), floats(x)
    )


@rule("com.microsoft.FusedMatMul", only={"trans_batch_a": (0,), "trans_batch_b": (0,)})
def _fused_matmul(
    call: Call,
    a: Node,
    b: Node,
    *,
    alpha: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Node:
    a, b = (products.transposed(call, x) if t else x for x, t in ((a, trans_a), (b, trans_b)))
    product = products.matmul(call, floats(a), b)
    return product if alpha == 1 else elementwise(call, lambda total: total * alpha, product)


def _activated(call: Call, x: Node, name: str, numbers: Any) -> Node:
    if name == "Clip":
        return elementwise(call, lambda value: functions.clamp(value, *numbers), x)
    options = dict(zip(_PARAMETERS[name], numbers, strict=False))
    return RULES[name].function(call, x, **options) if name else x


@rule("com.microsoft.FusedConv", only=AUTO_PADS | {"activation": (*_PARAMETERS, "Clip")})
def _fused_conv(
    call: Call,
    x: Node,
    w: Node,
    bias: Node | None = None,
    residual: Node | None = None,
    *,
    activation: str = "",
    activation_params: Any = (),
    **options: Any,
) -> Node:
    y = products.conv(call, x, w, bias, **options)
    return _activated(
        call, add(call, y, residual) if residual else y, activation, activation_params
    )


@rule("com.microsoft.FusedGemm", only={"activation": _PARAMETERS})
def _fused_gemm(
    call: Call,
    *inputs: Node,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **options: Any,
) -> Node:
    numbers = [x for x in (activation_alpha, activation_beta) if x is not None]
    return _activated(call, products.gemm(call, *inputs, **options), activation, numbers)


def _sum(call: Call, *terms: Node | None) -> Node:
    return reduce(partial(add, call), filter(None, terms))


@rule("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    call: Call,
    x: Node,
    skip: Node,
    scale: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Node, ...]:
    total = _sum(call, x, bias, skip)
    return *layer_norm(call, total, scale, shift, epsilon=epsilon), total


@rule("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    call: Call,
    x: Node,
    skip: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Node | None, ...]:
    result, inverse = rms_norm(call, total := _sum(call, x, bias, skip), scale, epsilon=epsilon)
    return result, None, inverse, total


@rule("com.microsoft.EmbedLayerNormalization")
def _embed_layer_norm(
    call: Call,
    tokens: Node,
    segments: Node | None,
    of_words: Node,
    of_places: Node,
    of_segments: Node | None,
    scale: Node,
    shift: Node,
    mask: Node | None = None,
    places: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Node, Node, Node]:
    batch, length = tokens.shape
    require(places or call.sizes.holds(length <= of_places.shape[0]), "the text is too long")
    total = _sum(
        call,
        gather(call, of_words, tokens),
        gather(call, of_places, places) if places else views.narrow(of_places, 0, 0, length),
        segments and of_segments and gather(call, of_segments, segments),
    )
    lengths = maps.filled(0, S32, [batch])
    if mask:
        counts = reductions.reduce(call.fitted(mask, tokens.shape), [1])
        lengths = views.reshape(in_type(counts, S32), [batch])
    return layer_norm(call, total, scale, shift, epsilon=epsilon)[0], lengths, total
