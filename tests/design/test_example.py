"""The example's one matmul is right on three machines, each by its own best instructions."""

import inspect

import pytest

from examples import matmul as example
from tests.schedules.cases import Tensor, matmul_case
from tests.schedules.running import assert_right
from tilewright.ir.stmt import Action, Multiply, Send, Send2D
from tilewright.ir.types import BF16, F32
from tilewright.ir.walk import statements_of
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.cuda.table import SM90
from tilewright.targets.interpreter.target import InterpreterTarget
from tilewright.targets.xe.table import PVC
from tilewright.tensor.tile import Tile

M, N, K = 150, 72, 200  # no tile divides any of them


def run(target, type_, tile, teams=None):
    """The kernel's statements, and the executable that ran them."""
    shapes = {"a": {"m": M, "k": K}, "b": {"k": K, "n": N}, "c": {"m": M, "n": N}}
    types = {"a": type_, "b": type_, "c": F32}
    views = [example.matrix(name, types[name], 64, **sizes) for name, sizes in shapes.items()]
    program = example.matmul(target.capabilities, *views, tile, teams)
    case = matmul_case(*(Tensor(n, types[n], tuple(s.values())) for n, s in shapes.items()))
    return statements_of(program.kernels[0].body), assert_right(case, program, target)


def families(statements):
    return {s.instruction.partition(".")[0] for s in statements if isinstance(s, Multiply)}


def test_it_is_short():
    assert len(inspect.getsourcelines(example.matmul)[0]) <= 40


def test_on_the_cpu():
    run(CpuTarget(), F32, Tile(m=4, n=32, k=3))


def test_with_boxes_and_wgmma():
    statements, code = run(InterpreterTarget(SM90), BF16, Tile(m=128, n=64, k=64), Tile(m=2))
    assert families(statements) == {"wgmma"}
    assert code.counts["multiplications"] == 256 * 128 * 256
    assert code.counts["CopyBox"] == 4 * 4 * 2  # tiles, steps, operands
    assert not code.counts["CopyAsync"]


def test_with_2d_loads_and_dpas():
    statements, code = run(InterpreterTarget(PVC), BF16, Tile(m=64, n=32, k=32), Tile(m=2))
    assert families(statements) == {"dpas"}
    assert code.counts["Multiply"] * 8 * 16 * 16 == 192 * 96 * 224
    assert code.counts["Send2D"]
    assert {s.action for s in statements if isinstance(s, Send2D)} >= {Action.LOAD, Action.STORE}
    assert Action.LOAD not in {s.action for s in statements if isinstance(s, Send)}


def test_it_runs_as_a_script(capsys):
    example.main()
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(0, abs=1e-5)
