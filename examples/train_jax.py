"""Train a small Equinox network on tilewright's kernels and on XLA's, and compare the two.

    pip install ".[jax]" equinox
    python examples/train_jax.py [--steps 100]

Three convolutions make 64 tokens of a noisy picture, and a transformer block follows. The network
learns in which of eight directions the picture's stripes run. Both sides start from the same
weights and see the same batches. The exit status is 1 if their losses part, or do not fall.
"""

import argparse
import statistics
import sys
import time

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

import tilewright as tw
import tilewright.jax as twj

SIDE, CLASSES, WIDTH, HEADS = 32, 8, 128, 4
RATE, MOMENTUM = 0.01, 0.9
TOLERANCE = 1e-3  # of a loss; each step magnifies the rounding of those before


class Ours:
    """The layers for one example. Transposes next to our calls copy nothing."""

    @staticmethod
    def conv(x: Array, w: Array, bias: Array, stride: int) -> Array:
        options = {"stride": stride, "padding": "same", "channels_last": True}
        return twj.conv(x[None], w.transpose(3, 2, 0, 1), bias, epilogue=tw.silu, **options)[0]

    @staticmethod
    def attention(q: Array, k: Array, v: Array) -> Array:
        return twj.attention(*(x.swapaxes(0, 1) for x in (q, k, v))).swapaxes(0, 1)

    linear = staticmethod(twj.matmul)


class Xlas:
    """The same in JAX's own operations."""

    @staticmethod
    def conv(x: Array, w: Array, bias: Array, stride: int) -> Array:
        axes = "NHWC", "HWIO", "NHWC"
        y = jax.lax.conv_general_dilated(x[None], w, (stride, stride), "SAME", None, None, axes)
        return jax.nn.silu(y[0] + bias)

    attention = staticmethod(jax.nn.dot_product_attention)

    @staticmethod
    def linear(x: Array, w: Array, bias: Array) -> Array:
        return x @ w + bias


def weights_and_bias(rng: np.random.Generator, *shape: int) -> tuple[Array, Array]:
    deviation = (2 / np.prod(shape[:-1])) ** 0.5
    return jnp.asarray(rng.normal(0, deviation, shape), jnp.float32), jnp.zeros(shape[-1])


class Network(eqx.Module):
    layers: type = eqx.field(static=True)
    convolutions: list[tuple[Array, Array]]
    linears: list[tuple[Array, Array]]
    norms: list[eqx.nn.LayerNorm]

    def __init__(self, layers: type) -> None:
        rng = np.random.default_rng(0)
        self.layers = layers
        channels = (3, 32), (32, 64), (64, WIDTH)
        self.convolutions = [weights_and_bias(rng, 3, 3, *pair) for pair in channels]
        sizes = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH)
        self.linears = [weights_and_bias(rng, *pair) for pair in (*sizes, (WIDTH, CLASSES))]
        self.norms = [eqx.nn.LayerNorm(WIDTH) for _ in range(3)]

    def __call__(self, picture: Array) -> Array:
        x, linear = picture, self.layers.linear
        for weights, stride in zip(self.convolutions, (1, 2, 2), strict=True):
            x = self.layers.conv(x, *weights, stride)
        x = x.reshape(-1, WIDTH)
        project, mix, widen, narrow, head = self.linears
        projected = linear(jax.vmap(self.norms[0])(x), *project).reshape(len(x), 3, HEADS, -1)
        x += linear(self.layers.attention(*projected.swapaxes(0, 1)).reshape(x.shape), *mix)
        x += linear(jax.nn.silu(linear(jax.vmap(self.norms[1])(x), *widen)), *narrow)
        return linear(self.norms[2](x.mean(0)), *head)


def loss_of(network: Network, pictures: Array, labels: Array) -> Array:
    logarithms = jax.nn.log_softmax(jax.vmap(network)(pictures))
    return -jnp.take_along_axis(logarithms, labels[:, None], 1).mean()


@jax.jit
def step(network: Network, velocity: Network, *batch: Array) -> tuple[Network, Network, Array]:
    loss, gradients = jax.value_and_grad(loss_of)(network, *batch)
    velocity = jax.tree.map(lambda v, g: MOMENTUM * v - RATE * g, velocity, gradients)
    return eqx.apply_updates(network, velocity), velocity, loss


def stripes(rng: np.random.Generator, count: int) -> tuple[Array, Array]:
    labels = rng.integers(0, CLASSES, count)
    angles = np.pi * labels[:, None, None] / CLASSES
    rows, columns = np.indices((SIDE, SIDE))
    phases = rows * np.cos(angles) + columns * np.sin(angles) + rng.uniform(0, 7, (count, 1, 1))
    pictures = np.sin(phases)[..., None] + rng.normal(0, 1, (count, SIDE, SIDE, 3))
    return jnp.asarray(pictures, jnp.float32), jnp.asarray(labels)


class Run:
    """One side's training, with the loss and the time of each step."""

    def __init__(self, layers: type) -> None:
        network = Network(layers)
        self.state = network, jax.tree.map(jnp.zeros_like, network)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def advance(self, batch: tuple[Array, Array]) -> None:
        start = time.perf_counter()
        *self.state, loss = jax.block_until_ready(step(*self.state, *batch))
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(float(loss))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=32)
    options = parser.parse_args(arguments)
    if options.steps < 2 or options.batch < 1:
        parser.error("it takes at least two steps, of at least one picture")
    rng, ours, xlas = np.random.default_rng(1), Run(Ours), Run(Xlas)
    print("step  our loss  XLA's loss")
    for number in range(options.steps):
        batch = jax.block_until_ready(stripes(rng, options.batch))
        with jax.default_matmul_precision("highest"):  # XLA's default on a GPU is TF32
            ours.advance(batch)
            xlas.advance(batch)
        if number % 10 == 0 or number == options.steps - 1:
            print(f"{number:4}  {ours.losses[-1]:8.5f}  {xlas.losses[-1]:10.5f}")
    gap = np.abs(np.subtract(ours.losses, xlas.losses)).max()
    times = [1e3 * statistics.median(run.seconds[1:]) for run in (ours, xlas)]
    print(f"The losses differ by at most {gap:.1e}.")
    print(f"The first step, which compiles: {ours.seconds[0]:.1f} s, XLA {xlas.seconds[0]:.1f} s.")
    print(f"A step: {times[0]:.2f} ms, XLA {times[1]:.2f} ms, which is {times[1] / times[0]:.2f}x.")
    return 0 if gap <= TOLERANCE and ours.losses[-1] < ours.losses[0] else 1


if __name__ == "__main__":
    sys.exit(main())
