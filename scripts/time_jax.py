"""Times single operations of `tilewright.jax` beside XLA's own, under `jit`.

    python scripts/time_jax.py [--dtype bfloat16] [NAME...]

Both sides get the layouts that XLA prefers: channels last, weights as (*kernel, C, O), and heads
after positions. Each is timed alone and with all its gradients. Our results are checked against
XLA's in float64.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import numpy as jnp

import tilewright as tw
import tilewright.jax as twj

ROUNDS, ROUND_SECONDS, LEAST_CALLS = 5, 0.04, 3
BOUNDS = {"float32": 2e-5, "bfloat16": 1e-2, "float16": 2e-3}

Function = Callable[..., Any]


class Problem(NamedTuple):
    ours: Function
    peers: list[Function]  # the fastest counts, and the first is the reference
    shapes: list[tuple[int, ...]]


def convolution(batch: int, side: int, channels: tuple[int, int], taps: int, **window: int):
    stride, groups = window.get("stride", 1), window.get("groups", 1)

    def ours(x, w, bias):
        w = w.transpose(3, 2, 0, 1)
        return twj.conv(x, w, bias, padding="same", channels_last=True, epilogue=tw.silu, **window)

    def xlas(x, w, bias):
        axes = "NHWC", "HWIO", "NHWC"
        y = jax.lax.conv_general_dilated(x, w, [stride] * 2, "SAME", None, None, axes, groups)
        return jax.nn.silu(y + bias)

    inputs, outputs = channels
    x, w = (batch, side, side, inputs), (taps, taps, inputs // groups, outputs)
    return Problem(ours, [xlas], [x, w, (outputs,)])


def product(rows: int, terms: int, columns: int):
    return Problem(twj.matmul, [jnp.matmul], [(rows, terms), (terms, columns)])


def attention(batch: int, length: int, heads: int, size: int, causal: bool = False):
    def ours(*arrays):
        return twj.attention(*(x.swapaxes(1, 2) for x in arrays), causal=causal).swapaxes(1, 2)

    def written(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * size**-0.5
        scores = jnp.where(jnp.tri(length, dtype=bool), scores, -np.inf) if causal else scores
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

    built_in = partial(jax.nn.dot_product_attention, is_causal=causal)
    return Problem(ours, [written, built_in], [(batch, length, heads, size)] * 3)


PROBLEMS = {
    "conv.tiny": convolution(1, 8, (16, 16), 3),
    "conv.stem": convolution(4, 128, (3, 32), 7, stride=2),
    "conv.3x3": convolution(8, 28, (128, 128), 3),
    "conv.strided": convolution(32, 32, (32, 64), 3, stride=2),
    "conv.deep": convolution(4, 7, (512, 512), 3),
    "conv.1x1": convolution(8, 28, (128, 256), 1),
    "conv.depthwise": convolution(2, 28, (96, 96), 3, groups=96),
    "matmul.tiny": product(16, 32, 32),
    "matmul.row": product(1, 1024, 1024),
    "matmul.small": product(128, 256, 256),
    "matmul.large": product(1024, 1024, 1024),
    "attention.tiny": attention(1, 16, 2, 32),
    "attention.vit": attention(4, 197, 6, 64),
    "attention.causal": attention(1, 1024, 4, 64, causal=True),
}


def with_gradients(function: Function) -> Function:
    def both(gradient, *arrays):
        result, pull_back = jax.vjp(function, *arrays)
        return result, *pull_back(gradient)

    return both


def check(got: Any, reference: Function, arrays: list[Any]) -> None:
    with jax.enable_x64():
        want = jax.jit(reference)(*(np.asarray(x, np.float64) for x in arrays))
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        ours, exact = (np.asarray(x, np.float64) for x in pair)
        error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
        if not error <= BOUNDS[arrays[0].dtype.name]:
            raise SystemExit(f"a result is wrong: its relative error is {error:.1e}")


def seconds(function: Function, arrays: list[Any]) -> float:
    """The median of some calls, since the first after another function's is slow on both sides."""
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < ROUND_SECONDS or len(marks) <= LEAST_CALLS:
        jax.block_until_ready(function(*arrays))
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


def compare(functions: list[Function], arrays: list[Any]) -> str:
    """The first function is ours. The sides take turns, and each one's median counts."""
    compiled = [jax.jit(function) for function in functions]
    got, *_ = jax.block_until_ready([function(*arrays) for function in compiled])
    check(got, functions[1], arrays)
    rounds = [[seconds(function, arrays) for function in compiled] for _ in range(ROUNDS)]
    ours, *peers = map(statistics.median, zip(*rounds, strict=True))
    return f"{ours * 1e6:9.0f} {min(peers) * 1e6:9.0f} {min(peers) / ours:7.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="the problems whose names start so")
    parser.add_argument("--dtype", default="float32", choices=BOUNDS)
    options = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")  # no TF32 on either side
    rng = np.random.default_rng(0)
    print(f"{'':18}{'forward, microseconds':^27}  {'with gradients':^27}")
    print(f"{'':18}" + f"{'ours':>9} {'XLA':>9} {'ratio':>7}  " * 2)
    for name, (ours, peers, shapes) in PROBLEMS.items():
        if name.startswith(tuple(options.names or [""])):
            shapes = [jax.eval_shape(peers[0], *map(jnp.zeros, shapes)).shape, *shapes]
            arrays = [jnp.asarray(rng.normal(0, 0.3, x), options.dtype) for x in shapes]
            forward = compare([ours, *peers], arrays[1:])
            both = compare([*map(with_gradients, [ours, *peers])], arrays)
            print(f"{name:18}{forward}  {both}", flush=True)


if __name__ == "__main__":
    main()
