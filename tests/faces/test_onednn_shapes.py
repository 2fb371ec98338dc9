"""A seeded sample of oneDNN's own test shapes, in every direction and both layouts."""

from dataclasses import replace
from random import Random

import pytest

from tilewright.bench.runner import run_task
from tilewright.problems.batch import read_batch
from tilewright.problems.tasks import Options

MOST_FLOPS = 2e8


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kind", "count"), [("conv", 4), ("deconv", 2), ("matmul", 3)])
def test_a_sample_meets_the_contract(kind, count, target, shared):
    paths = sorted((shared / "benchdnn" / kind).iterdir())
    options = Options(transposed=kind == "deconv")
    tasks = [task for path in paths for task in read_batch(path, options)]
    for task in Random(0).sample([t for t in tasks if t.case.flops < MOST_FLOPS], count):
        for direction in ["fwd"] if kind == "matmul" else ["fwd", "bwd_d", "bwd_w"]:
            for layout in ("first", "last"):
                variant = replace(task, direction=direction, layout=layout)
                outcome = run_task(variant, target, timed=False)
                assert outcome.status == "ok", f"{variant}: {outcome.message}"
