"""The warp-specialised sm90 kernel comes from the IR, and the interpreter polices it."""

from dataclasses import replace
from functools import cache

import pytest

from tests.schedules.cases import dense_convolution, dense_matmul
from tests.schedules.forcing import TABLES, lowered, with_processors
from tests.schedules.running import assert_right
from tilewright.errors import ExecutionError
from tilewright.ir.stmt import (
    Arrive,
    AwaitMbarrier,
    Barrier,
    Fence,
    FenceKind,
    Queue,
    TmaCopy,
    Wait,
)
from tilewright.ir.types import BF16
from tilewright.ir.walk import blocks_of, statements_of, transform
from tilewright.targets.interpreter.target import InterpreterTarget

# Whatever the tile, the one group takes several, and goes round its ring of slots.
HOPPER = with_processors(TABLES["sm90"], 1)
MATMUL = dense_matmul(BF16, 264, 24, 1280)
CONVOLUTION = dense_convolution(BF16, 2, 64, 7, 32)


def unsplit_wgmma(choices):
    return [choice for choice in choices if choice.kind == ("wgmma",)]


@cache
def warp_specialised():
    return lowered(MATMUL, HOPPER, unsplit_wgmma)


def loads_by_tma(block):
    return any(isinstance(s, TmaCopy) and s.mbarrier is not None for s in statements_of(block))


def producer_statements(kernel):
    """Those of the branch that loads by TMA."""
    return next(
        statements_of(block)
        for stmt in kernel.body
        for block in blocks_of(stmt)
        if loads_by_tma(block)
    )


def is_producers(stmt, kernel):
    return any(stmt is other for other in producer_statements(kernel))


REMOVALS = {
    "full-mbarrier wait": lambda s, k: isinstance(s, AwaitMbarrier) and not is_producers(s, k),
    "empty-mbarrier wait": lambda s, k: isinstance(s, AwaitMbarrier) and is_producers(s, k),
    "multiply wait before a slot is released": (
        lambda s, _: isinstance(s, Wait) and s.queue is Queue.MULTIPLY and s.pending > 0
    ),
    "multiply wait before the sums are read": (
        lambda s, _: isinstance(s, Wait) and s.queue is Queue.MULTIPLY and s.pending == 0
    ),
    "TMA-store wait": lambda s, _: isinstance(s, Wait) and s.queue is Queue.TMA_STORE,
    "proxy fence": lambda s, _: isinstance(s, Fence) and s.kind is FenceKind.PROXY,
    "multiply fence": lambda s, _: isinstance(s, Fence) and s.kind is FenceKind.MULTIPLY,
    "barrier of a warpgroup": lambda s, k: isinstance(s, Barrier) and 1 < s.subgroups < k.subgroups,
    "barrier of the group": lambda s, k: isinstance(s, Barrier) and s.subgroups == k.subgroups,
    "release of a slot": lambda s, k: isinstance(s, Arrive) and not is_producers(s, k),
}


@pytest.mark.parametrize("seed", range(3))
def test_the_interpreter_runs_the_warp_specialised_kernel(seed):
    program = warp_specialised()
    (kernel,) = program.kernels
    assert kernel.roles.producers
    counts = assert_right(MATMUL, program, InterpreterTarget(HOPPER, seed)).counts
    assert all(counts[name] for name in ("TmaCopy", "AwaitMbarrier", "Multiply"))
    assert not counts["CopyAsync"]


@pytest.mark.parametrize("removed", REMOVALS)
def test_the_interpreter_catches_a_missing(removed):
    program = warp_specialised()
    (kernel,) = program.kernels
    body = transform(kernel.body, lambda s: () if REMOVALS[removed](s, kernel) else (s,))
    assert body != kernel.body
    broken = replace(program, kernels=(replace(kernel, body=body),))
    with pytest.raises(ExecutionError):
        assert_right(MATMUL, broken, InterpreterTarget(HOPPER))


@pytest.mark.parametrize("case", [MATMUL, CONVOLUTION], ids=["matmul", "convolution"])
def test_without_tma_the_same_schedule_falls_back_to_asynchronous_copies(case):
    runs = []
    for table in (HOPPER, replace(HOPPER, tma=None)):
        program = lowered(case, table, unsplit_wgmma)
        assert program.kernels[0].roles.producers
        counts = assert_right(case, program, InterpreterTarget(table)).counts
        runs.append((program.kernels[0].name, bool(counts["TmaCopy"]), bool(counts["CopyAsync"])))
    name = runs[0][0]
    assert runs == [(name, True, False), (name, False, True)]


def test_one_schedule_gives_both_matmul_and_convolution():
    programs = [lowered(case, HOPPER, unsplit_wgmma) for case in (MATMUL, CONVOLUTION)]
    for case, program in zip((MATMUL, CONVOLUTION), programs, strict=True):
        assert_right(case, program, InterpreterTarget(HOPPER))
    (product,), (convolution,) = (program.kernels for program in programs)
    assert product.name == convolution.name
    # Only the planner's answers differ: the windows are gathered, and the matrix is not.
    assert any(surface.gather for surface in convolution.tensor_maps)
    assert not any(surface.gather for surface in product.tensor_maps)
