"""Two linear layers with a GELU between them. The hidden layer never reaches memory.

python -m examples.mlp
"""

import math

import numpy as np

import tilewright as tw
from tilewright import lang


@lang.kernel
def mlp(x, w1, bias, w2, y):
    """`y = gelu(x @ w1 + bias) @ w2`."""
    m, k, h, n = lang.dims(m=x.shape[0], k=x.shape[1], h=w2.shape[0], n=w2.shape[1])
    for tile in lang.tiles(m, n):
        result = lang.Accumulator(tile)
        for units in lang.pipeline(h):
            hidden = lang.Accumulator((m, h))
            for parts in lang.pipeline(x[m, k][tile], w1[k, h][units]):
                lang.multiply(hidden, *parts)
            active = tw.gelu(hidden + lang.load(bias[h][units]))
            lang.multiply(result, active, w2[h, n][tile][units])
        lang.store(y[m, n][tile], result)


def main():
    random = np.random.default_rng(0).random
    shapes = (500, 48), (48, 200), (200,), (200, 40)
    x, w1, bias, w2 = arrays = [random(shape, np.float32) / 4 for shape in shapes]
    y = np.empty((500, 40), np.float32)
    print(tw.explain(mlp, *arrays, y))
    mlp(*arrays, y)
    hidden = x.astype(float) @ w1 + bias
    want = hidden * (1 + np.vectorize(math.erf)(hidden / 2**0.5)) / 2 @ w2
    print(f"largest relative error: {abs(y / want - 1).max():.1e}")


if __name__ == "__main__":
    main()
