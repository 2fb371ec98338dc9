"""The matmul that `benchmark.py` times beside ours: Triton with TMA descriptors, autotuned."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

STEP, BAND = 64, 8


def _set_blocks(arguments):
    rows, columns = arguments["rows"], arguments["columns"]
    for name, block in {"a": [rows, STEP], "b": [STEP, columns], "c": [rows, columns]}.items():
        arguments[name].block_shape = block


@triton.autotune(
    [
        triton.Config({"rows": rows, "columns": columns}, warps, stages, pre_hook=_set_blocks)
        for rows, columns, warps, stages in ((128, 256, 8, 3), (128, 256, 8, 4), (128, 128, 4, 3))
    ],
    key=["m", "n", "k"],
)
@triton.jit
def _product(
    a,
    b,
    c,
    m,
    n,
    k,
    rows: tl.constexpr,
    columns: tl.constexpr,
    step: tl.constexpr,
    band: tl.constexpr,
):
    per_band = band * tl.cdiv(n, columns)
    first = tl.program_id(0) // per_band * band
    height = tl.minimum(band, tl.cdiv(m, rows) - first)
    within = tl.program_id(0) % per_band
    row, column = (first + within % height) * rows, within // height * columns
    sums = tl.zeros((rows, columns), tl.float32)
    for start in range(0, k, step):
        sums = tl.dot(a.load([row, start]), b.load([start, column]), sums)
    c.store([row, column], sums.to(c.dtype))


def triton_matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = torch.empty((m, n), dtype=a.dtype, device=a.device)

    def grid(tile):
        return (triton.cdiv(m, tile["rows"]) * triton.cdiv(n, tile["columns"]),)

    described = (TensorDescriptor.from_tensor(x, [STEP, STEP]) for x in (a, b, c))
    _product[grid](*described, m, n, k, step=STEP, band=BAND)
    return c
