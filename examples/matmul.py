"""A matrix product in the kernel language. It names no instruction and computes no address.

python -m examples.matmul
"""

import numpy as np

import tilewright as tw
from tilewright import lang


def product(a, b, c):
    """`c = a @ b`, for any three views."""
    for tile in lang.tiles(c):
        sums = lang.Accumulator(tile)
        for a_part, b_part in lang.pipeline(a[tile], b[tile]):
            lang.multiply(sums, a_part, b_part)
        lang.store(c[tile], sums)


@lang.kernel
def matmul(a, b, c):
    m, n, k = lang.dims(m=c.shape[0], n=c.shape[1], k=a.shape[1])
    product(a[m, k], b[k, n], c[m, n])


def main():
    random = np.random.default_rng(0).random
    a, b = random((100, 300), np.float32), random((300, 200), np.float32)
    c = np.empty((100, 200), np.float32)
    print(tw.explain(matmul, a, b, c))
    matmul(a, b, c)
    print(f"largest relative error: {abs(c / (a @ b) - 1).max():.1e}")


if __name__ == "__main__":
    main()
