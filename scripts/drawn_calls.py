"""Calls of every kind with drawn sizes and layouts, each as PyTorch and as tilewright write it."""

import math
import operator
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as f
from torch.nn import grad

import tilewright as tw
import tilewright.torch
from tilewright import lang

MOST_MULTIPLIES, MOST_ELEMENTS = 2e9, 8e6  # at a scale of 1

Function = Callable[..., Tensor]


class Call(NamedTuple):
    """All the arrays but the first count as weights. `plain` is the call in PyTorch.

    `ours` has our functions of the same arrays, by interface. `layer` takes the weights alone.
    """

    text: str
    arrays: list[Tensor]
    plain: Function
    ours: dict[str, Function]
    layer: Callable[..., Function] | None = None
    multiplies: float = 0
    in_xla: Function | None = None  # of JAX's arrays, where `tilewright.jax` has the function too


class Drawing(Random):
    def size(self, least: int, most: int) -> int:
        """Even in its logarithm, and half of the time a round number."""
        n = round(math.exp(self.uniform(math.log(least), math.log(most))))
        return n - n % 8 if n > 8 and self.random() < 0.5 else n

    def array(self, *shape: int, is_last: bool = False) -> Tensor:
        """It has no memory yet, as most draws are too large."""
        if not is_last:
            return torch.empty(shape, device="meta")
        return torch.empty(shape[0], *shape[2:], shape[1], device="meta").movedim(-1, 1)

    def image(self, channels: int, rank: int = 2) -> Tensor:
        sides = [self.size(4, (4096, 256, 32)[rank - 1]) for _ in range(rank)]
        return self.array(self.size(1, 32), channels, *sides, is_last=self.random() < 0.5)


def xla_convolution(x: Any, w: Any, stride: int, padding: int, dilation: int, groups: int) -> Any:
    from jax import lax

    steps, ends, gaps = ([each] * (x.ndim - 2) for each in (stride, (padding, padding), dilation))
    return lax.conv_general_dilated(x, w, steps, ends, None, gaps, feature_group_count=groups)


@lang.kernel
def written_product(a: Any, b: Any, c: Any) -> None:
    m, n, k = lang.dims(m=c.shape[0], n=c.shape[1], k=a.shape[1])
    for tile in lang.tiles(m, n):
        sums = lang.Accumulator(tile)
        for parts in lang.pipeline(a[m, k][tile], b[k, n][tile]):
            lang.multiply(sums, *parts)
        lang.store(c[m, n][tile], sums)


def by_lang(a: Tensor, b: Tensor) -> Tensor:
    written_product(a, b, c := a.new_empty(len(a), b.shape[1]))
    return c


def convolution(draw: Drawing) -> Call:
    rank, taps = draw.choice([1, 2, 2, 2, 2, 3]), draw.choice([1, 1, 3, 3, 3, 2, 4, 5, 7])
    groups, inputs, outputs = draw.choice(
        [(1, draw.size(1, 1024), draw.size(1, 1024))] * 4
        + [(draw.size(4, 1024), 1, 1), (draw.size(2, 32), draw.size(2, 32), draw.size(2, 32))]
    )
    options: dict[str, Any] = {"stride": draw.choice([1, 1, 2]), "groups": groups}
    options |= {"padding": draw.choice([0, taps // 2]), "dilation": draw.choice([1] * 7 + [2])}
    x, w = draw.image(groups * inputs, rank), draw.array(groups * outputs, inputs, *[taps] * rank)
    name = f"conv{rank}d"
    y = getattr(f, name)(x, w, **options)
    y = draw.array(*y.shape, is_last=x.stride(1) == 1)
    made = partial(Call, multiplies=y.numel() * w[0].numel())

    def of(module: Any, name: str, **more: Any) -> Function:
        return partial(getattr(module, name), **options, **more)

    match draw.choice(["forward"] * 3 + ["transposed", "data", "weights"]):
        case "forward":
            ours = {"function": of(tw, "conv"), "torch": of(tilewright.torch, name)}
            in_xla = partial(xla_convolution, **options)
            return made(f"conv {options}", [x, w], of(f, name), ours, of(tw, "Conv"), in_xla=in_xla)
        case "transposed":
            name, text = f"conv_transpose{rank}d", f"conv_transpose {options}"
            ours = {"function": of(tw, "conv_transpose"), "torch": of(tilewright.torch, name)}
            return made(text, [y, w], of(f, name), ours, of(tw, "ConvTranspose"))
        case "data":
            ours = {"function": of(tw, "conv_backward_data", x_shape=x.shape)}
            theirs = of(grad, f"{name}_input")
            text = f"conv_backward_data {options}"
            return made(text, [y, w], lambda y, w: theirs(x.shape, w, y), ours)
    ours = {"function": of(tw, "conv_backward_weights", w_shape=w.shape)}
    theirs = of(grad, f"{name}_weight")
    return made(
        f"conv_backward_weights {options}", [y, x], lambda y, x: theirs(x, w.shape, y), ours
    )


def matmul(draw: Drawing) -> Call:
    batch = [draw.size(2, 512)] * (draw.random() < 0.25)
    m, n, k = (draw.size(1, draw.choice([4096, 4096, 65536])) for _ in range(3))
    a, b = (
        draw.array(*batch, *sides[::-1]).mT if draw.random() < odds else draw.array(*batch, *sides)
        for sides, odds in (((m, k), 0.2), ((k, n), 0.5))
    )
    ours = {"function": partial(tw.matmul), "torch": tilewright.torch.matmul}
    ours |= {} if batch else {"lang": by_lang}
    layer = None if batch else tw.Matmul
    return Call("matmul", [a, b], torch.matmul, ours, layer, a.numel() * n, operator.matmul)


def attention(draw: Drawing) -> Call:
    heads, width = (draw.size(1, 16), draw.size(1, 16)), draw.choice([16, 32, 40, 64, 64, 80, 128])
    keys, is_causal = draw.size(8, 4096), draw.random() < 0.3
    queries = keys if is_causal else draw.choice([1, keys, keys, draw.size(1, 4096)])
    arrays = [draw.array(*heads, n, width) for n in (queries, keys, keys)]
    ours = {
        "function": partial(tw.attention, causal=is_causal),
        "torch": partial(tilewright.torch.scaled_dot_product_attention, is_causal=is_causal),
    }
    plain = partial(f.scaled_dot_product_attention, is_causal=is_causal)
    return Call(
        "causal " * is_causal + "attention", arrays, plain, ours, None, 2 * arrays[0].numel() * keys
    )


def reduction(draw: Drawing) -> Call:
    x = draw.array(*(draw.size(1, 4096) for _ in range(draw.randint(1, 4))))
    axes = tuple(sorted(draw.sample(range(x.ndim), draw.randint(1, x.ndim))))
    op, plain = draw.choice([("sum", torch.sum), ("mean", torch.mean), ("max", torch.amax)])
    ours = {"function": partial(tw.reduce, axis=axes, op=op)}
    return Call(f"{op} over {axes}", [x], lambda x: plain(x, axes), ours)


def reorder(draw: Drawing) -> Call:
    x = draw.array(*(draw.size(2, 2048) for _ in range(draw.randint(2, 4))))
    order = draw.sample(range(x.ndim), x.ndim)
    layout, back = "".join("abcd"[n] for n in order), [*map(order.index, range(x.ndim))]

    def plain(x: Tensor) -> Tensor:
        return x.permute(order).clone(memory_format=torch.contiguous_format).permute(back)

    return Call(
        f"reorder to {layout}", [x], plain, {"function": partial(tw.reorder, layout=layout)}
    )


def between_products(draw: Drawing) -> Call:
    """These have no function of their own, and run in a graph."""
    x, axis = draw.image(4 * draw.size(1, 256)), draw.choice([1, -1])
    text, plain = draw.choice(
        [
            (f"softmax over {axis}", lambda x: x.softmax(axis)),
            ("layer_norm", lambda x: f.layer_norm(x.movedim(axis, -1), [x.shape[axis]])),
            ("group_norm", lambda x: f.silu(f.group_norm(x, 4))),
            ("batch_norm", lambda x: f.batch_norm(x, None, None, training=True)),
            ("max_pool", lambda x: f.max_pool2d(x, 3, 2, 1)),
            ("avg_pool", lambda x: f.avg_pool2d(x, 2)),
            ("global pool", lambda x: f.adaptive_avg_pool2d(x, 1)),
            ("nearest", lambda x: f.interpolate(x, scale_factor=2)),
            ("bilinear", lambda x: f.interpolate(x, scale_factor=2, mode="bilinear")),
            ("pixel_shuffle", lambda x: f.pixel_shuffle(x, 2)),
            ("reflect", lambda x: f.pad(x, (2, 2, 2, 2), "reflect")),
            (f"cat over {axis}", lambda x: torch.cat([x, -x], axis)),
            (f"roll over {axis}", lambda x: x.roll(3, axis)),
            (f"var over {axis}", lambda x: x.var(axis)),
            ("gelu", f.gelu),
        ]
    )
    return Call(text, [x], plain, {})


KINDS = [convolution] * 4 + [matmul] * 3 + [between_products] * 2 + [attention, reduction, reorder]


def drawn(draw: Drawing, scale: float) -> Call:
    """With no array or product over `scale` times the usual most."""
    kind = draw.choice(KINDS)
    while True:
        try:
            call = kind(draw)
            sizes = [x.numel() for x in (*call.arrays, call.plain(*call.arrays))]
        except RuntimeError:  # as for a filter that is larger than its image
            continue
        is_small = call.multiplies <= MOST_MULTIPLIES * scale
        if is_small and 0 < min(sizes) <= max(sizes) <= MOST_ELEMENTS * scale:
            return call
