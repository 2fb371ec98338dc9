"""Index arithmetic around 2^31 and 2^32, as LLVM and as C, against Python's integers.

The emitters take 32 bits wherever the bounds allow, so each variable is tried at its ends.
"""

import itertools
import operator
import shutil
import subprocess
from random import Random

import numpy as np
import pytest

from tests.cpu.kernels import OUT, A, Machine, addresses
from tilewright.ir import values
from tilewright.ir.expr import Op, variable
from tilewright.ir.kernel import Program
from tilewright.ir.types import INDEX, S64
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.cuda.scalars import CudaExpressions

RANGES = [(0, 2**31 - 1), (-(2**31), 5), (-3, 2**32 + 1), (1, 46341), (1, 2**16)]
CONSTANTS = (1, 2, 3, 16, 56, 2**16, 2**31 - 1, 2**31, 2**32)
MEANINGS = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.floordiv,
    Op.MOD: operator.mod,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.LT: operator.lt,
    Op.WITHIN: lambda x, bound: (x >= 0) & (x < bound),
}
SIZES = [variable(f"s{i}", INDEX, *ends) for i, ends in enumerate(RANGES)]
POINTS = list(itertools.product(*((low, (low + high) // 2, high) for low, high in RANGES)))


def expressions(seed, lane=None):
    """Each with its exact values: a row for each point, and a column for each lane."""
    chance, columns = Random(seed), np.array(POINTS, object).T[..., None]
    leaves = list(zip(SIZES, columns, strict=True))
    if lane is not None:
        leaves += [(lane, np.arange(lane.high + 1).astype(object))] * 2

    def draw(depth):
        if depth == 0:
            number = chance.choice(CONSTANTS)
            return (
                chance.choice(leaves) if chance.random() < 0.7 else (number + 0 * SIZES[0], number)
            )
        while True:
            op, (a, x), (b, y) = chance.choice(list(MEANINGS)), draw(depth - 1), draw(depth // 2)
            if op in (Op.DIV, Op.MOD) and b.low < 1:
                continue
            node, value = values.binary(op, a, b), MEANINGS[op](np.asarray(x, object), y)
            if op in (Op.LT, Op.WITHIN):
                pair = np.asarray(x, object), np.asarray(y, object)
                node, value = values.select(node, a, b), np.where(np.asarray(value, bool), *pair)
            if max(-node.low, node.high) < 2**56:
                return node, value

    shape = len(POINTS), 1 if lane is None else lane.high + 1
    drawn = [draw(chance.randint(1, 3)) for _ in range(150)]
    return [x for x, _ in drawn], np.stack([np.broadcast_to(y, shape) for _, y in drawn], 1)


@pytest.mark.parametrize("seed", range(2))
def test_llvm_gives_the_exact_value(seed):
    machine = Machine(CpuTarget())
    nodes, want = expressions(seed, machine.lane)
    body = []
    for row, node in enumerate(nodes):
        wide = values.broadcast(values.cast(node, S64), machine.lanes)
        body += machine.emit(wide, 8 * machine.lanes * row)
    kernel = machine.kernel(body, extra=SIZES)
    run = machine.target.load(Program(kernel.pointers, (kernel,), tuple(SIZES)))
    assert kernel.pointers[::2] == (A, OUT)
    got = np.zeros(want.shape, np.int64)
    for point, out in zip(POINTS, got, strict=True):
        run(addresses(out, out, out), point)
    wrong = np.argwhere(got != want)
    assert not wrong.size, (nodes[wrong[0][1]], POINTS[wrong[0][0]])


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("seed", range(2))
def test_cuda_c_gives_the_exact_value_and_never_overflows(seed, tmp_path):
    printer, (nodes, want) = CudaExpressions({}), expressions(seed)
    parameters = ", ".join(f"{printer.type_of(x)} {printer.name_of(x)}" for x in SIZES)
    lines = [
        "#include <algorithm>\n#include <cstdio>\nusing std::min; using std::max;",
        f"void show({parameters}) {{",
        *(f'printf("%lld ", (long long){printer.text(node)});' for node in nodes),
        "}\nint main() {",
        *(f"show({', '.join(f'{x}LL' for x in point)});" for point in POINTS),
        "}",
    ]
    (tmp_path / "main.cpp").write_text("\n".join(lines))
    traps = ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]
    subprocess.run(["g++", "-w", *traps, "main.cpp"], cwd=tmp_path, check=True)
    printed = subprocess.run(tmp_path / "a.out", capture_output=True, check=True).stdout
    got = np.array(printed.split(), np.int64).reshape(want.shape)
    wrong = np.argwhere(got != want)
    assert not wrong.size, (nodes[wrong[0][1]], POINTS[wrong[0][0]])
