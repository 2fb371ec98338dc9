"""Checks and times calls on arrays of 2^28, 2^31 and 2^32 elements. They need 9 GB.

    python scripts/large_arrays.py [--device cuda]

The inputs repeat a small random block along one axis, so every result follows from the block's,
which is computed in float64. The period is odd, so an offset that wraps at 32 bits meets others.
"""

import argparse
import math
import time
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

import tilewright as tw
from tilewright.bench import reference

PERIOD = 7
_COMPARED_AT_ONCE = 2**26
_SAME = {"padding": 1}
_TAPS = (16, 16, 3, 3)


@dataclass(frozen=True)
class Problem:
    """The first input is `shape` after its long axis, which is the outermost in memory.

    `weights` is the shape of the second input, or of a weight gradient.
    """

    operation: str
    shape: tuple[int, ...]
    weights: tuple[int, ...] = ()
    keywords: dict = field(default_factory=dict)
    is_last: bool = False


PROBLEMS = {
    "dense, channels last": Problem("conv", (16, 32, 32), _TAPS, _SAME, is_last=True),
    "dense, channels first": Problem("conv", (16, 32, 32), _TAPS, _SAME),
    "depthwise": Problem("conv", (64, 16, 16), (64, 1, 3, 3), {"groups": 64} | _SAME, is_last=True),
    "transposed": Problem("conv_transpose", (16, 32, 32), _TAPS, _SAME, is_last=True),
    "weight gradient": Problem("conv_backward_weights", (16, 32, 32), (16, 16, 1, 1), is_last=True),
    "general layer": Problem("conv", (16, 32, 32), _TAPS, {"dynamic": (0, 2, 3)} | _SAME),
    "one signal": Problem("conv", (), (1, 1, 5)),
    "matmul": Problem("matmul", (64,), (64, 64)),
    "reduce": Problem("reduce", (64,)),
    "reorder": Problem("reorder", (16, 32, 32)),
}


def _repeated(block, count, problem, device):
    layout = torch.channels_last if problem.is_last else torch.contiguous_format
    shape = (count * PERIOD, *block.shape[1:])
    whole = torch.empty(shape, dtype=torch.int8, device=device, memory_format=layout)
    whole.unflatten(0, (count, PERIOD)).copy_(torch.from_numpy(block).to(device))
    return whole


def _repeats(got, block):
    want = torch.from_numpy(np.ascontiguousarray(block)).to(got.device, got.dtype)
    periods = got.unflatten(0, (-1, PERIOD))
    step = max(1, _COMPARED_AT_ONCE // want.numel())
    return all(bool((part == want).all()) for part in periods.split(step))


def prepared(problem, elements, device):
    """The call, on just over so many elements, and a function that says if its result is right."""
    chance, operation = np.random.default_rng(0), problem.operation
    block = chance.integers(-1, 2, (PERIOD, *problem.shape), np.int8)
    count = elements // block.size + 2
    x = _repeated(block, count, problem, device)
    if operation == "reduce":
        want = count * block.sum(0, float)
        return lambda: tw.reduce(x, 0), lambda y: (y.cpu().numpy() == want).all()
    if operation == "conv_backward_weights":
        want = count * np.asarray(reference.conv_backward_weights(block, block, problem.weights))
        return (
            lambda: tw.conv_backward_weights(x, x, problem.weights),
            lambda y: (y.cpu().numpy() == want).all(),
        )
    if operation == "reorder":
        out = torch.zeros_like(x, memory_format=torch.channels_last)
        return lambda: tw.reorder(x, "nhwc", out=out), lambda y: _repeats(y, block)
    w = chance.integers(-1, 2, problem.weights, np.int8)
    window = {name: value for name, value in problem.keywords.items() if name != "dynamic"}
    if problem.shape:
        want = getattr(reference, operation)(block, w, **window)
        out = result = torch.zeros_like(x)
    else:
        want = reference.conv(np.tile(block, 2)[None, None], w)[0, 0, :PERIOD]
        result = torch.zeros_like(x[PERIOD:])
        x, out = x[None, None, : len(result) + w.size - 1], result[None, None]
    weights = torch.from_numpy(w).to(device)
    if "dynamic" in problem.keywords:
        call = partial(tw.Conv(weights, **problem.keywords), x, out=out)
    else:
        call = partial(getattr(tw, operation), x, weights, out=out, **window)
    return call, lambda _: _repeats(result, np.asarray(want).clip(-128, 127))


def picoseconds_an_element(problem, elements, device):
    call, is_right = prepared(problem, elements, device)
    if not is_right(call()):
        raise SystemExit(f"wrong result for {elements} elements of {problem}")
    best = math.inf
    for _ in range(2):
        start = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        best = min(best, time.perf_counter() - start)
    return best / elements * 1e12


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, default=PROBLEMS, metavar="NAME")
    arguments = parser.parse_args()
    print("| Picoseconds an element | 2^28 | 2^31 | 2^32 |\n| --- | ---: | ---: | ---: |")
    for name in arguments.only:
        times = (
            picoseconds_an_element(PROBLEMS[name], 2**n, arguments.device) for n in (28, 31, 32)
        )
        print(f"| {name} | {' | '.join(f'{each:.1f}' for each in times)} |", flush=True)


if __name__ == "__main__":
    main()
