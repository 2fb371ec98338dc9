"""What the schedules write compiles for NVIDIA GPUs. None is needed."""

import itertools
from dataclasses import replace
from random import Random

import pytest

import tilewright as tw
from tests.schedules.cases import Tensor, dense_matmul, reduce_case
from tests.schedules.forcing import TABLES, RandomChoice, cheapest_with, lowered
from tests.trust.planning import planned
from tilewright.fuzz.drawing import draw_trial
from tilewright.ir import types
from tilewright.ir.expr import variable
from tilewright.ir.types import BF16, F16, F32, F64, S8, S32, S64
from tilewright.passes.pipeline import lower_program
from tilewright.problems.reorder import reorder
from tilewright.problems.result import Result
from tilewright.runtime.arrays import Placeholder, dense_strides
from tilewright.schedules.select import build_program
from tilewright.targets.cuda.driver import compile_source
from tilewright.targets.cuda.target import CudaTarget

pytest.importorskip("cuda.bindings.nvrtc")

STORED_TYPES = [t for t in types.ELEMENT_TYPES.values() if t.bits >= 8 and t.numpy_name]
FUNCTIONS = {
    1: "neg abs round relu sqrt exp log sin tanh erf sigmoid silu gelu gelu_tanh",
    2: "add sub mul div lt le eq ne minimum maximum leaky_relu floordiv mod pow",
    3: "where",
}
INTEGER_FUNCTIONS = {1: "not", 2: "and or xor lshift rshift"}


def assert_compiles(program, table):
    assert CudaTarget(table.name, None, table).compile(program).cubin.startswith(b"\x7fELF")


def reordering(table, results):
    """One program, with a kernel for each pair of a source and its result."""
    problems = [reorder(x.stored, result) for x, result in results]
    whole = replace(
        problems[0],
        steps=tuple(step for problem in problems for step in problem.steps),
        arrays=tuple(dict.fromkeys(array for problem in problems for array in problem.arrays)),
    )
    return lower_program(build_program(whole, table), table)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("machine", ["sm90", "sm80"])
def test_a_random_choice_compiles(machine, seed):
    for program in planned(draw_trial(f"cuda-{machine}", seed)):
        assert_compiles(program, TABLES[machine])


@pytest.mark.parametrize("type_", [BF16, F16, F32, F64, S8], ids=str)
@pytest.mark.parametrize(("machine", "family"), [("sm90", "wgmma"), ("sm80", "mma")])
def test_each_multiply_instruction_compiles(machine, family, type_):
    case = replace(dense_matmul(type_, 64, 32, 64, b_order=(1, 0)), reduced_precision=type_ is F32)
    choice = RandomChoice(Random(0), "fma" if type_ is F64 else family)
    assert_compiles(lowered(case, TABLES[machine], choice), TABLES[machine])
    assert not choice.took("plain")


def test_a_workspace_is_not_hidden_by_the_registers_that_read_it():
    """Both are named for the view, and both are numbered."""
    shortlist = cheapest_with("repack b", "splits")
    program = lowered(dense_matmul(BF16, 16, 17, 64), TABLES["sm80"], shortlist)
    assert len(program.workspaces) == 2
    assert_compiles(program, TABLES["sm80"])


@pytest.mark.parametrize("type_", [BF16, F16, F32, F64, S8], ids=str)
@pytest.mark.parametrize("combine", ["max", "min"])
def test_the_fill_value_of_an_extreme_compiles(combine, type_):
    case = reduce_case(Tensor("x", type_, (3, 45)), Tensor("y", type_, (3,)), (1,), combine)
    assert_compiles(lowered(case, TABLES["sm80"]), TABLES["sm80"])


@pytest.mark.parametrize("machine", ["sm90", "sm80"])
def test_conversions_to_and_from_every_type_compile(machine):
    pairs = [p for t in STORED_TYPES for hub in (F32, S32) for p in ((t, hub), (hub, t))]
    results = [
        (Tensor(f"x_{a}", a, (64,)), Result(Tensor(f"y_{b}", b, (64,)).stored))
        for a, b in dict.fromkeys([*pairs, *itertools.pairwise(STORED_TYPES)])
    ]
    assert_compiles(reordering(TABLES[machine], results), TABLES[machine])


@pytest.mark.parametrize("type_", [F32, F64, S32, S64], ids=str)
@pytest.mark.parametrize("machine", ["sm90", "sm80"])
def test_every_epilogue_function_compiles(machine, type_):
    """The result is the sum of them all, so that none is dead."""
    formula = [("input", 0), ("input", 1), ("number", 0), ("integer", 3), ("add", 2, 3)]
    for arity, names in (*FUNCTIONS.items(), *[*INTEGER_FUNCTIONS.items()] * type_.is_integer):
        for name in names.split():
            last = len(formula) - 1
            formula += [(name, *(0, 1, 1)[:arity]), ("add", last, last + 1)]
    x, y, skip = (Tensor(name, type_, (32,)) for name in ("x", "y", "skip"))
    number = variable("number", F64 if type_ is F64 else F32)
    result = Result(y.stored, None, (skip.stored,), tuple(formula), (number,))
    assert_compiles(reordering(TABLES[machine], [(x, result)]), TABLES[machine])


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_sums_stay_in_registers_where_a_tile_skips_taps(dtype):
    shapes = (8, 2048, 33, 33), (256, 2048, 3, 3)
    x, w = (Placeholder(shape, dtype, dense_strides(shape, (0, 2, 3, 1))) for shape in shapes)
    plan = tw.explain(tw.conv, x, w, padding=12, dilation=12, target="cuda-sm90")
    log = compile_source(plan.source, "sm_90a").log
    assert "serialized" not in log
    assert log.count(" 0 bytes spill stores") == log.count("spill stores") > 0
