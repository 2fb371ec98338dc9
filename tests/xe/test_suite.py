"""What the GPU suite becomes: its messages in the IR, and in the output of Intel's compiler."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.bench.arrays import numpy_dtype
from tilewright.bench.calls import call_for
from tilewright.bench.suite import load_suite
from tilewright.problems.tasks import Task
from tilewright.runtime.arrays import Placeholder

SUITE = {entry.case.name: entry for entry in load_suite("gpu")}
DENSE = [name for name, entry in SUITE.items() if entry.family == "dense"]
ALIGNED_MATMULS = ["square", "bert.ffn", "llama7b.decode", "weight-gradient"]


def plan_of(name, layout, target, types="bf16"):
    call = call_for(Task(SUITE[name].case, types=types, layout=layout))
    arrays = [Placeholder(array.shape, array.dtype, array.strides) for array in call.inputs]
    plan = tw.explain(call.operation, *call.arguments(arrays), **call.keywords(target, numpy_dtype))
    (kernel,) = [text for text in str(plan).split("\nkernel ") if text.startswith("pipelined_dpas")]
    return kernel.splitlines()


def messages(lines, action):
    return [line for line in lines if line.startswith(f"  {action} ")]


@pytest.mark.parametrize(
    ("name", "layout", "target", "types"),
    [
        *((name, "last", ("xe-pvc", "xe-bmg")[i % 2], "bf16") for i, name in enumerate(DENSE)),
        *((name, "first", "xe-bmg", "f16") for name in ALIGNED_MATMULS),
        ("bert.ffn", "last", "xe-pvc", "bf16"),
        ("bert.ffn", "first", "xe-pvc", "s8"),
    ],
)
def test_2d_messages_feed_both_operands_and_prefetch_them(name, layout, target, types):
    lines = plan_of(name, layout, target, types)
    assert [" x 2d (" in line for line in messages(lines, "load")] == [True, True]
    assert len(messages(lines, "prefetch")) == 2


@pytest.mark.parametrize("target", ["xe-pvc", "xe-dg2"])
def test_operands_that_no_2d_message_fits_go_through_local_memory(target):
    assert sum("load staged_" in line for line in plan_of("vit-b.patchify", "first", target)) == 2


@pytest.mark.skipif(shutil.which("ocloc") is None, reason="needs Intel's ocloc on PATH")
def test_the_script_finds_no_spill_and_2d_messages_in_the_loop():
    script = Path(__file__).parents[2] / "scripts" / "compile_for_xe.py"
    command = [sys.executable, script, "--name", "resnet50.l2.3x3s2", "--layout", "last"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines()[-1:] == ["3 compiled, 0 failed"], done.stdout + done.stderr
