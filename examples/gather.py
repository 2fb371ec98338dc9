"""A gather through a page table, as a language model reads its cache of keys.

python -m examples.gather
"""

import numpy as np

import tilewright as tw
from tilewright import lang


@lang.kernel
def gather(pages, table, out):
    """`pages` is (pages, slots, D), `table` is (B, pages of each), and `out` is (B, T, D)."""
    b, t, d = lang.dims(b=out.shape[0], t=out.shape[1], d=out.shape[2])
    slots = pages.shape[1]
    tokens = pages[table[b, t // slots], t % slots, d]
    for tile in lang.tiles(b, t, d):
        lang.store(out[b, t, d][tile], lang.load(tokens[tile]))


def main():
    random = np.random.default_rng(0)
    pages = random.random((50, 16, 64), np.float32)
    table = random.permutation(50)[:21].reshape(3, 7)
    out = np.empty((3, 100, 64), np.float32)
    print(tw.explain(gather, pages, table, out))
    gather(pages, table, out)
    error = abs(out - pages[table].reshape(3, -1, 64)[:, :100]).max()

    table[1, 2] = 50
    try:
        gather(pages, table, out)
    except IndexError as report:
        print(report)
    else:
        raise AssertionError("a page that does not exist went unreported")
    print(f"largest error: {error:.1e}")
    assert error == 0


if __name__ == "__main__":
    main()
