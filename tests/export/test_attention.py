"""Attention's exports, called from C."""

import ctypes
import subprocess

import numpy as np
import pytest

from tests.export.programs import needed
from tilewright.bench.calls import call_for
from tilewright.bench.devices import Host
from tilewright.bench.runner import expectation_for
from tilewright.cli import execute
from tilewright.problems.descriptor import parse_descriptor
from tilewright.problems.tasks import Task

PROBLEM = "mb2h4hk2q20k30d8dv12_causal_lse_mask2x1x1x30"
TRAINING_STEP = """\
#include <stdlib.h>
#include "fwd.h"
#include "bwd.h"
int step(void *grad, void *q, void *k, void *v, void *result, void *lse, void *mask,
         void *grad_q, void *grad_k, void *grad_v) {
  void *room = malloc(tw_fwd_workspace_bytes(2) + tw_bwd_workspace_bytes(2));
  const int status = tw_fwd(q, k, v, mask, result, lse, room, 2) ||
      tw_bwd(q, k, v, mask, grad, result, lse, grad_q, grad_k, grad_v, room, 2);
  free(room);
  return status;
}
"""


def test_c_runs_a_forward_pass_with_lse_and_then_the_backward_pass(tmp_path):
    for stem in ("fwd", "bwd"):
        flags = "--dir", stem, "--target", "cpu", "-o", str(tmp_path / stem)
        assert execute(["emit", PROBLEM, *flags]) == 0
    (tmp_path / "step.c").write_text(TRAINING_STEP)
    build = [
        needed("cc"),
        "-Wall",
        "-Werror",
        "-shared",
        "-fPIC",
        "step.c",
        "fwd.o",
        "bwd.o",
        "-lm",
    ]
    subprocess.run(build, cwd=tmp_path, check=True)

    forward, backward = (call_for(Task(parse_descriptor(PROBLEM), x)) for x in ("fwd", "bwd"))
    arrays = _, q, k, v, result, lse, mask = Host().random_inputs(backward)
    gradients = [Host().laid_out(np.nan, x) for x in (backward.result, *backward.further_results)]
    pointers = (ctypes.c_void_p(x.ctypes.data) for x in (*arrays, *gradients))
    assert ctypes.CDLL(tmp_path / "a.out").step(*pointers) == 0
    assert expectation_for(forward, (q, k, v, mask)).judge((result, lse)).violation is None
    assert expectation_for(backward, arrays).judge(tuple(gradients)).violation is None


@pytest.mark.parametrize("target", ["cuda-sm90", "xe-pvc"])
def test_other_targets_take_the_results_last_too(tmp_path, target):
    flags = "--dt", "bf16", "--target", target, "-o", str(tmp_path / "fwd")
    assert execute(["emit", PROBLEM, *flags]) == 0
    entry = (tmp_path / "fwd.h").read_text().partition("tw_fwd(")[2].partition(")")[0]
    names = [parameter.split()[-1].lstrip("*") for parameter in entry.split(",")]
    assert names[:6] == [f"{name}_ptr" for name in ("q", "k", "v", "mask", "out", "lse")]
