"""Every pass keeps what the interpreter computes."""

import numpy as np
import pytest

from tests.passes.kernels import (
    GROUP,
    LANE,
    PLAIN,
    SOURCE,
    VECTOR,
    WITH_HEADERS,
    counter,
    floats,
    kernel_of,
    load,
    loop,
    register,
    run,
    store,
)
from tilewright.ir import arith, values
from tilewright.ir.expr import FALSE, ZERO, Address, Buffer, size_symbol, variable
from tilewright.ir.stmt import Alloc, If, Let, Set, While
from tilewright.ir.types import F32, INDEX, Space
from tilewright.passes.pipeline import lower

WIDTH, CHANNELS = size_symbol("width"), size_symbol("channels")
NOTHING = values.constant(0, F32)


def convolution(width=5, channels=3):
    """Three output positions of a padded 3x3 filter, in a perfect nest."""
    kh, kw, c = counter("kh", 3), counter("kw", 3), counter("c", channels)
    sums, x, w = Buffer("sums", VECTOR, 3), register("x", F32), register("w")
    body = [Alloc(w.buffer), load(w, 1024 + 64 * ((kh * 3 + kw) * channels + c)), Alloc(x.buffer)]
    for position, total in enumerate(sums.slots):
        row, column = GROUP + kh - 1, 2 * position + kw - 1
        inside = arith.within(row, 3) & arith.within(column, width)
        body += [
            load(x, 4 * ((row * width + column) * channels + c), inside),
            Set(total, values.fma(x, w, total)),
        ]
    return kernel_of(
        Alloc(sums),
        *(Set(total, NOTHING) for total in sums.slots),
        loop(kh, loop(kw, loop(c, *body, stop=channels))),
        *(store(total, 64 * (3 * GROUP + total.position)) for total in sums.slots),
        sizes=[size for size in (width, channels) if not isinstance(size, int)],
    )


def stepped_nest():
    """Starts, steps, a gather, and an inner loop that one group never enters."""
    i, j = variable("i", INDEX, 2, 8), variable("j", INDEX, 1, 6)
    total, x = register("total"), register("x")
    inner = loop(
        j,
        load(x, 4 * (2 * LANE + 40 * i - 3 * j), 2 * j + LANE < 20, values.constant(2, F32)),
        Set(total, total + x),
        start=1,
        stop=7 * GROUP,
        step=2,
    )
    return kernel_of(
        Alloc(total.buffer),
        Alloc(x.buffer),
        Set(total, floats(LANE)),
        loop(i, inner, start=2, step=3),
        store(total, 64 * GROUP),
    )


def mutable_scalars():
    """The same expressions of a register, on both sides of writes to it."""
    n, total = register("n", INDEX), register("total")
    i, before = counter("i", 3), variable("before")
    add = Set(total, total * 0.5 + floats(3 * n + LANE))
    return kernel_of(
        Alloc(n.buffer),
        Alloc(total.buffer),
        Set(n, GROUP),
        Set(total, NOTHING),
        add,
        While(
            2 * n + 3 * GROUP < 14,
            (
                Let(before, 3 * n),
                loop(i, add),
                If(n < 2, (Set(n, n + 1), add), (add,)),
                loop(i, add, Set(n, n + i), Set(total, total + floats(before * i))),
                add,
            ),
        ),
        loop(
            variable("once"),
            Set(n, ZERO),
            Set(total, total + floats(variable("once"))),
            start=n,
            stop=n + 1,
        ),
        store(total, 64 * GROUP),
    )


def unpacked_index():
    i, x = counter("i", 20), register("x")
    flat = 20 * GROUP + i
    row = flat // WIDTH
    digits = flat % WIDTH + 10 * (row % arith.ceil_div(CHANNELS, 2)) + 100 * (LANE // CHANNELS)
    body = (Alloc(x.buffer), Set(x, floats(digits)), store(x, 64 * flat))
    return kernel_of(loop(i, *body), sizes=(WIDTH, CHANNELS))


def staged_twice():
    first, second = (Buffer(name, F32, 64, Space.STAGING, 64) for name in ("first", "second"))
    i, x, unread = counter("i", 4), register("x"), register("unread")
    return kernel_of(
        *map(Alloc, (first, second, x.buffer, unread.buffer)),
        loop(
            i,
            load(x, 64 * i, pointer=SOURCE + 256 * GROUP),
            store(x, 64 * i, pointer=Address(first)),
        ),
        loop(i, load(x, 192 - 64 * i, pointer=Address(first)), store(x, 512 * GROUP + 64 * i)),
        load(unread, 0),
        load(x, 0, FALSE, values.constant(7, F32)),
        loop(i, store(x, 64 * i, pointer=Address(second))),
        loop(i, load(x, 64 * i, pointer=Address(second)), store(x, 512 * GROUP + 256 + 64 * i)),
    )


KERNELS = {
    "convolution": convolution(),
    "symbolic convolution": convolution(WIDTH, CHANNELS),
    "stepped nest": stepped_nest(),
    "mutable scalars": mutable_scalars(),
    "unpacked index": unpacked_index(),
    "staged twice": staged_twice(),
}


@pytest.mark.parametrize("capabilities", [PLAIN, WITH_HEADERS], ids=["plain", "headers"])
@pytest.mark.parametrize("name", KERNELS)
def test_each_pass_keeps_the_result(name, capabilities):
    sizes = {WIDTH: 5, CHANNELS: 3}
    trace = []
    lower(KERNELS[name], capabilities, trace)
    expected = run(KERNELS[name], capabilities, sizes)
    assert expected.any()
    for record in trace:
        actual = run(record.kernel, capabilities, sizes)
        np.testing.assert_array_equal(actual, expected, err_msg=record.name)
