"""One matrix product for every machine, written with the kernel builder.

Nothing here names an instruction. The table that it is built for decides what it becomes: vector
FMAs on a CPU, TMA and `wgmma` with loader warps on Hopper, 2D block loads and DPAS on Xe.

    python examples/matmul.py
"""

import numpy as np

from tilewright.builder.access import store
from tilewright.builder.multiply import (
    multiply,
    multiplying_kernel,
    new_sums,
    operand_feed,
    team_region,
)
from tilewright.builder.pipeline import pipeline
from tilewright.ir.arith import ceil_div
from tilewright.ir.expr import variable
from tilewright.ir.kernel import Program
from tilewright.ir.types import F32, Space, pointer_type
from tilewright.passes.pipeline import lower_program
from tilewright.plan.multiply import plan_multiply, usable_instructions
from tilewright.targets.cpu.target import CpuTarget
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View


def matrix(name, type_, alignment, **sizes):
    pointer = variable(name, pointer_type(Space.GLOBAL), multiple=alignment)
    return View.of(name, pointer, Layout.dense(type_, Tile(sizes)))


def matmul(table, a, b, c, tile, teams=None):
    """`c[m, n] = sum over k of a[m, k] * b[k, n]`, with a `tile` of `c` for each group."""
    plan = plan_multiply(usable_instructions(table, a.type, F32), tile, teams)
    tiles = Tile({dim: ceil_div(c.sizes[dim], tile[dim]) for dim in "mn"})
    steps = Tile(k=ceil_div(a.sizes["k"], tile["k"]))

    kernel = multiplying_kernel("matmul", table, plan, groups=tiles.elements)
    place = tiles.unravel(kernel.group)
    origin = Coord(m=place["m"] * tile["m"], n=place["n"] * tile["n"])

    def feeds(step):
        """The tiles that one step needs. Where they overrun a matrix, they read as zero."""
        at = origin | {"k": step["k"] * tile["k"]}
        return [
            operand_feed(plan, a.tile(tile, at), "m"),
            operand_feed(plan, b.tile(tile, at), "n"),
        ]

    sums = new_sums(kernel, plan)
    with pipeline(kernel, steps, feeds, depth=3) as (_, (a_tile, b_tile)):
        multiply(kernel, plan, sums, a_tile, b_tile)

    own = team_region(kernel, plan)
    store(kernel, c.tile(own.tile, origin + own.origin), sums)
    return lower_program(Program((a.pointer, b.pointer, c.pointer), (kernel.finish(),)), table)


def main():
    m, n, k = 100, 200, 300
    views = matrix("a", F32, 4, m=m, k=k), matrix("b", F32, 4, k=k, n=n)
    target = CpuTarget()
    tile = Tile(m=4, n=2 * target.capabilities.lanes, k=4)
    program = matmul(target.capabilities, *views, matrix("c", F32, 4, m=m, n=n), tile)
    print(*program.kernels[0].notes, sep="\n")

    random = np.random.default_rng(0).random
    a, b, c = random((m, k), np.float32), random((k, n), np.float32), np.empty((m, n), np.float32)
    target.load(program)([array.ctypes.data for array in (a, b, c)])
    print(f"largest relative error: {abs(c / (a @ b) - 1).max():.1e}")


if __name__ == "__main__":
    main()
