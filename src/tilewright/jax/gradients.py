"""Differentiating the products: their tangents, and the transposes of the calls in those.

A product is linear in each factor, and its transposes are products, so every order is covered.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
from jax import numpy as jnp
from jax.interpreters import ad

from tilewright.api.derivatives import CONVOLUTION_GRADIENTS
from tilewright.api.windows import windows
from tilewright.errors import ArgumentTypeError
from tilewright.jax.calls import Arguments, Call
from tilewright.jax.epilogues import Slopes, elementwise, widened
from tilewright.jax.primitive import apply, bind
from tilewright.runtime.arrays import Array, Shape
from tilewright.runtime.composites import Quantized

_FACTORS = {
    "conv": ("x", "w"),
    "conv_transpose": ("x", "w"),
    "conv_backward_data": ("grad_y", "w"),
    "conv_backward_weights": ("grad_y", "x"),
    "matmul": ("a", "b"),
}
_SHAPES = {"conv_backward_data": "x_shape", "conv_backward_weights": "w_shape"}
_COMMON = ("precision", "deterministic", "target")
_WINDOW = ("stride", "padding", "dilation", "groups", "channels_last")
_PADDING_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def summed_to(x: Array, like: Any) -> Array:
    """The gradient of an array that was broadcast."""
    shape = (1,) * (x.ndim - like.ndim) + like.shape
    if axes := tuple(n for n, size in enumerate(shape) if size != x.shape[n]):
        x = x.sum(axes, dtype=widened(x.dtype))
    return x.reshape(like.shape).astype(like.dtype)


# Tangents


def differentiated(
    arrays: Sequence[Array], tangents: Sequence[Any], *, call: Call
) -> tuple[list[Array], list[Any]]:
    if call.operation.startswith("attention"):
        raise ArgumentTypeError("attention has first derivatives only, in reverse mode")
    given = {name: x for name, x in call.named(tangents).items() if type(x) is not ad.Zero}
    parts: list[Array] = []
    if not is_float(call.results(arrays)[0].dtype):
        (result,) = bind(call, arrays)
    elif call.fixed.get("epilogue"):
        result, parts = _with_epilogue(call, arrays, given)
    else:
        (result,) = bind(call, arrays)
        parts = _product_parts(call.operation, call.arguments(call.named(arrays)), given, result)
    if not parts:
        return [result], [ad.Zero(jax.typeof(result).to_tangent_aval())]
    return [result], [reduce(operator.add, parts)]


def _with_epilogue(
    call: Call, arrays: Sequence[Array], given: dict[str, Array]
) -> tuple[Array, list[Array]]:
    arguments, dtype = call.arguments(call.named(arrays)), call.results(arrays)[0].dtype
    epilogue, operands, target = (arguments[x] for x in ("epilogue", "operands", "target"))
    tangents = [given.get(name) for name in call.fixed["operands"]]
    if call.operation == "reorder":
        first, tangent, usual = arguments["x"], given.get("x"), arguments["x"]
    else:
        plain = arguments | {"epilogue": None, "operands": (), "out_dtype": None}
        product, factors = Call.of(call.operation, plain)
        first, usual = None, product.results(factors)[0]
        parts = _product_parts(call.operation, plain, given, usual)
        tangent = reduce(operator.add, parts) if parts else None
    tangents.insert(0, tangent)
    is_precise = dtype == usual.dtype or dtype.itemsize >= 4
    slopes = Slopes(epilogue, [x is not None for x in tangents], is_precise and dtype.itemsize > 1)
    if first is None and slopes.read_first_input:  # the sums must be stored, so nothing is fused
        (first,) = apply(call.operation, **plain | {"out_dtype": _sum_type(usual, plain["bias"])})
        result = elementwise(epilogue, [first, *operands], dtype, target)
    else:
        (result,) = bind(call, arrays)
    return result, slopes.parts([first, *operands], result, tangents, target)


def _sum_type(usual: Any, bias: Array | None) -> str:
    is_whole = not is_float(usual.dtype) and (bias is None or not is_float(bias.dtype))
    return str("int32" if is_whole else "float64" if usual.dtype == "float64" else "float32")


def _product_parts(
    operation: str, arguments: Arguments, given: dict[str, Array], result: Any
) -> list[Array]:
    """The arrays that add up to the tangent of a product with no epilogue."""
    factors, parts = _FACTORS[operation], []
    is_quantised = any(isinstance(arguments[name], Quantized) for name in factors)
    dtype = result.dtype if is_float(result.dtype) else jnp.dtype("float32")
    for name in given:
        if is_quantised and name.partition(".")[0] in factors:
            raise ArgumentTypeError(
                f"a product with a tw.Quantized has no derivative by {name}: "
                "dequantise it first, or use jax.lax.stop_gradient"
            )
        if name in factors:
            changed = arguments | {name: given[name]} | dict.fromkeys({"bias"} & {*arguments})
            parts += apply(operation, **_with_zero_padding(changed))
    if (bias := given.get("bias")) is not None:
        if operation != "matmul" and not arguments["channels_last"]:
            bias = bias.reshape(-1, *[1] * (result.ndim - 2))
        parts.append(jnp.broadcast_to(bias.astype(widened(dtype)), result.shape).astype(dtype))
    return parts


def _spatial(shape: Shape, arguments: Arguments) -> Shape:
    return shape[1:-1] if arguments["channels_last"] else shape[2:]


def _windows(arguments: Arguments, w_shape: Shape) -> Any:
    return windows("w", w_shape, *(arguments[name] for name in _WINDOW[:3]))


def _with_zero_padding(arguments: Arguments) -> Arguments:
    """The same convolution, with any other kind of padding left to JAX, which can transpose it."""
    if (mode := arguments.get("padding_mode", "zeros")) == "zeros":
        return arguments
    x, widths, crops = arguments["x"], [], []
    columns = _windows(arguments, arguments["w"].shape), _spatial(x.shape, arguments)
    for window, size in zip(*columns, strict=True):
        slide, outputs = window.forward(size)
        ends = slide.before, (outputs - 1) * window.stride + window.span - slide.before - size
        widths.append([max(end, 0) for end in ends])
        crops.append(tuple(min(end, 0) for end in ends))
    widths.insert(len(widths) if arguments["channels_last"] else 0, [0, 0])
    padded = jnp.pad(x, [[0, 0], *widths], _PADDING_MODES[mode])
    return arguments | {"x": padded, "padding": tuple(crops), "padding_mode": "zeros"}


# Transposes


def transposed(gradients: Sequence[Any], *arrays: Any, call: Call) -> list[Any]:
    named, (gradient,) = call.named(arrays), gradients
    name, *others = (name for name, x in named.items() if ad.is_undefined_primal(x))
    like, fixed = named[name].aval, call.fixed
    is_plain = len(arrays) == 2 and not fixed.get("epilogue")
    is_plain &= not any(isinstance(x, Quantized) for x in fixed.values())
    is_plain &= call.operation in _FACTORS and fixed.get("padding_mode", "zeros") == "zeros"
    if others or not (is_plain or call.operation == "reorder"):
        raise ArgumentTypeError(f"this {call.operation} has no linear transpose: use jax.vjp")
    if type(gradient) is ad.Zero or not (gradient.size and like.size):
        found = ad.Zero(like.to_tangent_aval())
    elif call.operation == "reorder":  # a slope times a tangent
        inputs = list((named | {name: gradient}).values())
        dtype = _unsummed_type(like, gradient.shape)
        found = summed_to(elementwise(fixed["epilogue"], inputs, dtype, fixed["target"]), like)
    else:
        side = _FACTORS[call.operation].index(name)
        other = named[_FACTORS[call.operation][1 - side]]
        # Eight bits would lose a gradient, so there it is the other factor that changes type.
        dtype = other.dtype if other.dtype.itemsize > 1 else widened(gradient.dtype)
        rule = _matmul_gradient if call.operation == "matmul" else _convolution_gradient
        found = rule(call, side, other.astype(dtype), gradient.astype(dtype), like)
    return [found if each == name else None for each in named]


def _unsummed_type(like: Any, shape: Shape) -> Any:
    return like.dtype if like.shape == shape else widened(like.dtype)


def _matmul_gradient(call: Call, side: int, other: Array, gradient: Array, like: Any) -> Array:
    if side == 0:
        a, b = gradient, other.mT
    elif like.ndim == 2:
        a, b = jax.lax.collapse(other, 0, -1).T, jax.lax.collapse(gradient, 0, -1)
    else:
        a, b = other.mT, gradient
    shape = (*jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *like.shape[-2:])
    options = {name: call.fixed[name] for name in _COMMON}
    (found,) = apply("matmul", a=a, b=b, out_dtype=_unsummed_type(like, shape).name, **options)
    return summed_to(found, like)


def _convolution_gradient(call: Call, side: int, other: Array, gradient: Array, like: Any) -> Array:
    operation, *sources = CONVOLUTION_GRADIENTS[call.operation][side]
    options = {name: call.fixed[name] for name in (*_WINDOW, *_COMMON)}
    if call.operation == "conv_transpose":
        x, w = (other, like) if side else (like, other)
        options["padding"] = _cropping(options, x.shape, w.shape, gradient.shape)
    if operation in _SHAPES:
        options[_SHAPES[operation]] = like.shape
    inputs = (gradient if source == "g" else other for source in sources)
    factors = dict(zip(_FACTORS[operation], inputs, strict=True))
    return apply(operation, **factors, out_dtype=like.dtype.name, **options)[0]


def _cropping(options: Arguments, x: Shape, w: Shape, result: Shape) -> tuple[tuple[int, int], ...]:
    """The padding of the convolution whose transpose has these shapes."""
    found = []
    columns = _windows(options, w), _spatial(x, options), _spatial(result, options)
    for window, size, outputs in zip(*columns, strict=True):
        before = window.transposed(0, 0)[0].before
        found.append((before, (size - 1) * window.stride + window.span - before - outputs))
    return tuple(found)
