"""Networks of a few shared stages, whose every sum is exact, to link and run on any target."""

from functools import cache

import numpy as np

from tests.schedules.cases import Tensor, dense_matmul, reorder_case
from tests.schedules.forcing import lowered
from tilewright.build_lock import BUILD_LOCK
from tilewright.ir.expr import size_symbol
from tilewright.runtime.linking import Address, Call, link
from tilewright.runtime.stages import NativeStage, ProgramStage
from tilewright.targets.hosting import host_program_of

ROWS, WIDTH = size_symbol("rows"), 64
INPUT, RESULT, ARENA, WEIGHTS = range(4)


def stage_of(program, machine):
    if target := machine.native:
        code = target.code_of(target.source(program))
        return NativeStage(host_program_of(program), "", code, target)
    return ProgramStage(program, "", machine.target)


@cache
def _stages(machine, type_):
    """A product, and copies to column order and back, which mix the rows of all threads."""
    by_rows, by_columns = (Tensor("x", type_, (ROWS, WIDTH), order) for order in ((0, 1), (1, 0)))
    to_rows, to_columns = (Tensor("y", type_, (ROWS, WIDTH), order) for order in ((0, 1), (1, 0)))
    cases = [dense_matmul(type_, ROWS, WIDTH, WIDTH)]
    cases += reorder_case(by_rows, to_columns), reorder_case(by_columns, to_rows)
    return [stage_of(lowered(case, machine.target.capabilities), machine) for case in cases]


class Chain:
    """`x @ w0 @ w1 ...` for `x` of `batch * length` rows. Two halves of the arena take turns."""

    def __init__(self, machine, type_, layers, is_mixed=True):
        product, *copies = _stages(machine, type_)
        rows = ["*", "batch", "length"]
        size_bytes, weight_bytes = ["*", rows, WIDTH * type_.bytes], WIDTH * WIDTH * type_.bytes
        steps = []
        for layer in range(layers):
            steps += [(copy, []) for copy in copies if is_mixed and layer % 2]
            steps.append((product, [Address(WEIGHTS + layer, 0, weight_bytes)]))
        halves = [Address(ARENA, offset, size_bytes) for offset in (0, size_bytes)]
        places = [halves[n % 2] for n in range(len(steps) - 1)]
        places = [Address(INPUT, 0, size_bytes), *places, Address(RESULT, 0, size_bytes)]
        self.calls = [
            Call(stage, {"rows": rows}, [places[n], *weights, places[n + 1]], [])
            for n, (stage, weights) in enumerate(steps)
        ]
        with BUILD_LOCK:
            self.linked = link(self.calls, ["batch", "length"], machine)
        rng = np.random.default_rng(layers)
        self.weights = [
            rng.permutation(np.eye(WIDTH)) * rng.choice([-1, 1], WIDTH) for _ in range(layers)
        ]
        self._product = np.linalg.multi_dot([np.eye(WIDTH), *self.weights])

    def case(self, rows, seed=0):
        """An input, and its result."""
        x = np.random.default_rng(seed).integers(-100, 100, (rows, WIDTH)).astype(float)
        return x, x @ self._product
