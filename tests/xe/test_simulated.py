"""Every operation under `xe-sim`, which raises on any message that breaks a rule."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw, every_operation, laid_out
from tests.xe.support import aligned, assert_right, task_of
from tilewright.bench import reference
from tilewright.bench.contract import assert_close
from tilewright.problems.batch import read_batch
from tilewright.problems.tasks import Options
from tilewright.targets.interpreter.target import InterpreterTarget
from tilewright.targets.xe.table import DG2

MOST_FLOPS = 300_000


@pytest.mark.parametrize(
    ("name", "direction"),
    [
        ("conv/shapes_tails", "fwd"),
        ("conv/shapes_basic", "bwd_d"),
        ("conv/shapes_dilated", "bwd_w"),
        ("deconv/shapes_2d", "fwd"),
        ("deconv/shapes_1d", "bwd_d"),
        ("deconv/shapes_2d", "bwd_w"),
        ("matmul/shapes_2d", "fwd"),
    ],
)
def test_the_largest_small_problem_of_a_benchdnn_file(shared, name, direction):
    options = Options(transposed=name.startswith("deconv")).updated("dt", "bf16").updated("mb", "1")
    tasks = read_batch(shared / "benchdnn" / name, options)
    most = max(MOST_FLOPS, min(task.case.flops for task in tasks))
    task = max((t for t in tasks if t.case.flops <= most), key=lambda t: t.case.flops)
    assert_right(replace(task, direction=direction), "xe-sim")


@every_operation
def test_every_operation_on_ragged_rows(call):
    call.check([laid_out(array, "ragged") for array in call.draw("float16")], target="xe-sim")


@pytest.mark.parametrize(
    "descriptor",
    [
        "mb1ic32ih3iw17oc16kh3kw3sh2sw2ph1pw1",  # every second row of an odd number, from -1
        "mb1ic32iw29oc16kw5sw3pw4dw1",
        "mb9ic32ih3oc24kh3ph1",  # the batch gives the rows
    ],
)
def test_strided_and_padded_rows(descriptor):
    assert assert_right(task_of(descriptor, dt="bf16"), "xe-sim") == "pipelined/dpas"


@pytest.mark.parametrize(("shift_bytes", "has_2d"), [(0, True), (2, False), (16, False)])
def test_a_misaligned_array_gets_no_2d_message(shift_bytes, has_2d):
    a, b = aligned(draw((21, 64), "float16"), shift_bytes), aligned(draw((64, 40), "float16"))
    assert_close(tw.matmul(a, b, target="xe-sim"), reference.matmul(a, b))
    lines = str(tw.explain(tw.matmul, a, b, target="xe-sim")).splitlines()
    assert any("load a " in line and " 2d " in line for line in lines) == has_2d


@pytest.mark.usefixtures("staged_operands")
def test_eight_lanes_stage_their_operands_without_a_race():
    x, w = np.moveaxis(draw((2, 6, 7, 24), "float16"), 3, 1), draw((20, 24, 3, 3), "float16")
    target = InterpreterTarget(DG2)
    assert "load staged_" in str(tw.explain(tw.conv, x, w, padding=1, target=target))
    assert_close(tw.conv(x, w, padding=1, target=target), reference.conv(x, w, padding=1))
