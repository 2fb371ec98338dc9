"""The matrix product of `matmul.py`, made a convolution by its views alone.

python -m examples.convolution
"""

import numpy as np

import tilewright as tw
from examples.matmul import product
from tilewright import lang


@lang.kernel
def convolution(x, w, y, stride=1, padding=0):
    """`x` is (N, H, W, C), `w` is (R, S, C, O) and `y` is (N, P, Q, O)."""
    (i, p, q), o = lang.dims(m=y.shape[:3], n=y.shape[3])
    r, s, c = lang.dims(r=w.shape[0], s=w.shape[1], k=w.shape[2])
    windows = x.padded()[i, stride * p + r - padding, stride * q + s - padding, c]
    product(windows, w[r, s, c, o], y[i, p, q, o])


def main():
    random = np.random.default_rng(0).random
    x, w = random((2, 14, 14, 24), np.float32), random((3, 3, 24, 40), np.float32)
    y = np.empty((2, 7, 7, 40), np.float32)
    print(tw.explain(convolution, x, w, y, stride=2, padding=1))
    convolution(x, w, y, stride=2, padding=1)
    want = tw.conv(x, w.transpose(3, 2, 0, 1), stride=2, padding=1, channels_last=True)
    print(f"largest relative error: {abs(y / want - 1).max():.1e}")


if __name__ == "__main__":
    main()
