"""Prefetches change no result, and a lookahead keeps to the weights that it was given."""

import ctypes
import threading
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.schedules.cases import dense_matmul
from tests.schedules.forcing import cheapest_with, lowered, machine_taking, with_processors
from tilewright.bench.contract import assert_close
from tilewright.builder.block_multiply import RowsAhead
from tilewright.ir.types import F32
from tilewright.schedules.cpu.staged import direct
from tilewright.schedules.cpu.tiled import candidates
from tilewright.targets.cpu import dealing, launcher, threads
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.host_program import evaluate


def test_a_ragged_result_is_right_when_it_is_fetched_ahead(monkeypatch):
    monkeypatch.setattr(candidates, "_FAR_RESULT_BYTES", 0)
    random = np.random.default_rng(0)
    a, b, c = (random.standard_normal(x, np.float32) for x in ((61, 20), (20, 53), (61, 53)))
    target = machine_taking(CpuTarget(), "tiled")
    found = tw.matmul(a, b, epilogue=lambda y, c: y + c, operands=[c], target=target)
    assert_close(found, a.astype(float) @ b + c)


def test_a_long_sum_is_right_when_its_next_blocks_are_fetched(monkeypatch):
    monkeypatch.setattr(direct, "_FAR_OPERAND_BYTES", 0)
    fetches, fetch = [], RowsAhead.fetch
    monkeypatch.setattr(RowsAhead, "fetch", lambda *given: fetches.append(fetch(*given)))
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((9001, n), np.float32) for n in (101, 53))
    assert_close(
        tw.matmul(a.T, b, target=machine_taking(CpuTarget(), "staged")), a.T.astype(float) @ b
    )
    assert fetches


def test_multiplies_move_a_lookahead_up_to_its_end():
    target = CpuTarget()
    target.isa = replace(target.isa, looks_ahead=True)
    table = with_processors(target.capabilities, 1)
    program = lowered(dense_matmul(F32, 48, 64, 64), table, cheapest_with("tiled"))
    code = target.load(program).code
    ((launch,), (function,)) = code.host["launches"], code.functions
    arrays = {name: np.ones((64, 64), np.float32) for name in launch["parameters"]}
    arguments = np.array([x.ctypes.data for x in arrays.values()])
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(function)

    def moved(room_bytes):
        words = np.array([4096, 4096 + room_bytes])
        run(arguments.ctypes.data, 0, 0, evaluate(launch["groups"], {}), words.ctypes.data)
        return words[0] - 4096

    assert moved(100) == 100
    assert 100 < moved(2**30) < 2**30
    assert any((x[:48] == 64).all() for x in arrays.values())


@pytest.mark.parametrize(("sweeps", "expected"), [(1, [(0, 3), (3, 6)]), (2, [(0, 6), (0, 6)])])
def test_each_thread_looks_ahead_at_the_panels_that_it_will_meet(sweeps, expected, monkeypatch):
    weights, panel_bytes, seen, both = 2**20, 4096, [], threading.Barrier(2, timeout=30)

    @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4, ctypes.POINTER(ctypes.c_int64))
    def kernel(arguments, staging, first, stop, ahead):
        seen.append(tuple((x - weights) // panel_bytes for x in ahead[:2]))
        both.wait()  # so that neither takes the other's group

    monkeypatch.setattr(threads._process, "threads", 2)
    address = ctypes.cast(kernel, ctypes.c_void_p).value
    task = np.array([address, 0, 2, 20_000, weights, panel_bytes, sweeps, 6])
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(launcher._dealing_address(dealing.ENTRY))
    run(threads.packed_team(True, 0).address, task.ctypes.data, 1)
    assert sorted(seen) == expected
