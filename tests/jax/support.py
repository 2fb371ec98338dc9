"""References in JAX's own operations, and a comparison with them in float64."""

from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw

jax = pytest.importorskip("jax")
twj = pytest.importorskip("tilewright.jax")
jnp = jax.numpy

BOUNDS = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 5e-3}


def _pairs(padding, rank):
    each = [padding] * rank if isinstance(padding, int) else padding
    return [(x, x) if isinstance(x, int) else x for x in each]


def _finished(y, bias, channels_last, epilogue, operands):
    y = y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))
    y = jnp.moveaxis(y, 1, -1) if channels_last else y
    return epilogue(y, *operands) if epilogue else y


def _conv(x, w, bias=None, stride=1, padding=0, dilation=1, groups=1, **others):
    is_last, rank = others.get("channels_last"), w.ndim - 2
    x = jnp.moveaxis(x, -1, 1) if is_last else x
    stride, dilation = (np.broadcast_to(each, rank).tolist() for each in (stride, dilation))
    spans = (np.array(w.shape[2:]) - 1) * dilation + 1
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[2:], spans.tolist(), stride, padding.upper())
    padding = np.array(_pairs(padding, rank))
    mode = others.get("padding_mode", "zeros")
    mode = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}.get(mode, mode)
    x = jnp.pad(x, [(0, 0), (0, 0), *padding.clip(0, None).tolist()], mode)
    crops = padding.clip(None, 0).tolist()
    y = jax.lax.conv_general_dilated(x, w, stride, crops, None, dilation, None, groups)
    return _finished(y, bias, is_last, others.get("epilogue"), others.get("operands", ()))


def _conv_transpose(x, w, bias=None, stride=1, padding=0, dilation=1, groups=1, **others):
    is_last, rank = others.get("channels_last"), w.ndim - 2
    x = jnp.moveaxis(x, -1, 1) if is_last else x
    stride, dilation = (np.broadcast_to(each, rank) for each in (stride, dilation))
    reach = (np.array(w.shape[2:]) - 1) * dilation
    if padding == "same":
        before = np.maximum(reach + 1 - stride, 0) // 2
        padding = np.stack([before, reach + 1 - stride - before], 1).tolist()
    ends = reach[:, None] - _pairs(padding, rank)
    ends[:, 1] += others.get("output_padding", 0)
    w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
    w = jnp.flip(w.reshape(-1, *w.shape[2:]), range(2, rank + 2))
    steps = stride.tolist(), dilation.tolist()
    y = jax.lax.conv_general_dilated(x, w, [1] * rank, ends.tolist(), *steps, None, groups)
    return _finished(y, bias, is_last, others.get("epilogue"), others.get("operands", ()))


def _matmul(a, b, bias=0, epilogue=lambda y: y, operands=(), out_dtype=None):
    return epilogue(a @ b + bias, *operands)


def _attention(q, k, v, mask=None, causal=False, key_lengths=None, score=None, **others):
    k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    scores = q @ k.mT * others.get("scale", q.shape[-1] ** -0.5)
    batch, head, query, key = jnp.indices((scores[..., 0, 0, 0].size, *scores.shape[-3:]))
    batch, head, query, key = (x.reshape(scores.shape) for x in (batch, head, query, key))
    if score:
        scores = score(scores, batch, head, query, key, *others.get("score_operands", ()))
    if mask is not None:
        scores = jnp.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if key_lengths is not None:
        scores = jnp.where(key < key_lengths[..., None, None, None], scores, -np.inf)
    scores = jnp.where(key <= query, scores, -np.inf) if causal else scores
    y = jax.nn.softmax(scores) @ v
    y = others["epilogue"](y, *others.get("operands", ())) if "epilogue" in others else y
    return (y, jax.nn.logsumexp(scores, -1)) if others.get("return_lse") else y


_PRODUCTS = ("conv", "conv_transpose", "matmul", "attention")
_FUNCTIONS = ("relu", "tanh", "sigmoid", "silu", "gelu", "where", "sin", "exp", "clip")
OURS = SimpleNamespace(
    **{name: getattr(twj, name) for name in _PRODUCTS},
    **{name: getattr(tw, name) for name in _FUNCTIONS},
)
JAXS = SimpleNamespace(
    **{name: globals()[f"_{name}"] for name in _PRODUCTS},
    **{name: getattr(jax.nn, name, None) or getattr(jnp, name) for name in _FUNCTIONS},
)
JAXS.gelu = lambda x: jax.nn.gelu(x, approximate=False)


def drawn(*shapes, dtype="float32"):
    """An array is taken as it is."""
    each = enumerate(shapes)
    return [x if isinstance(x, np.ndarray) else draw(x, dtype, seed) for seed, x in each]


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def with_gradients(function):
    """Gives the results, and the gradients of a fixed mixture of them by every float array."""

    def both(library, *arrays):
        results, pull_back = jax.vjp(lambda *x: function(library, *x), *arrays)
        # Small whole numbers, which every type holds.
        weights = jax.tree.map(
            lambda x: np.random.default_rng(0).integers(-4, 5, x.shape).astype(x.dtype), results
        )
        gradients = pull_back(weights)
        return results, [g for g, x in zip(gradients, arrays, strict=True) if is_float(x)]

    return both


def check(function, arrays, slack=1):
    """`function` takes a library, and the arrays. Ours must keep the bound of their type."""
    got = jax.jit(lambda *x: function(OURS, *x))(*arrays)
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        wide = [x.astype(np.float64) if is_float(x) else x for x in arrays]
        lowered = jax.jit(lambda *x: function(JAXS, *x)).lower(*wide)
        want = lowered.compile({"xla_backend_optimization_level": 0})(*wide)
    bound = slack * BOUNDS[arrays[0].dtype.name]
    for number, pair in enumerate(zip(*map(jax.tree.leaves, (got, want)), strict=True)):
        ours, exact = (np.asarray(x, np.float64) for x in pair)
        assert ours.shape == exact.shape
        assert np.linalg.norm(ours - exact) <= bound * np.linalg.norm(exact), f"result {number}"
    return got


def compiled_text(function, *arrays):
    return jax.jit(function).lower(*arrays).compile().as_text()


def count_calls(function, *arrays):
    return compiled_text(function, *arrays).count('custom_call_target="tilewright"')
