"""An operation that the library lacks: 2x2 average pooling, a 1x1 convolution, a bias and a ReLU.

python -m examples.pooled_convolution
"""

import numpy as np

import tilewright as tw
from tilewright import lang


@lang.kernel
def pooled_convolution(x, w, bias, y):
    """`x` is (N, H, W, C), `w` is (C, O) and `y` is (N, H // 2, W // 2, O)."""
    (i, p, q), o, c = lang.dims(m=y.shape[:3], n=y.shape[3], k=x.shape[3])
    corners = [x[i, 2 * p + r, 2 * q + s, c] for r in (0, 1) for s in (0, 1)]
    result = y[i, p, q, o]
    for tile in lang.tiles(result):
        sums = lang.Accumulator(tile)
        for *parts, weights in lang.pipeline(*(view[tile] for view in (*corners, w[c, o]))):
            lang.multiply(sums, sum(map(lang.load, parts)) * 0.25, weights)
        lang.store(result[tile], tw.relu(sums + lang.load(bias[o][tile])))


def main():
    random = np.random.default_rng(0).random
    x, w = random((2, 14, 14, 48), np.float32), random((48, 24), np.float32)
    bias, y = random(24, np.float32), np.empty((2, 7, 7, 24), np.float32)
    print(tw.explain(pooled_convolution, x, w, bias, y))
    pooled_convolution(x, w, bias, y)
    want = np.maximum(x.reshape(2, 7, 2, 7, 2, 48).mean((2, 4)) @ w + bias, 0)
    print(f"largest relative error: {abs(y / want - 1).max():.1e}")


if __name__ == "__main__":
    main()
