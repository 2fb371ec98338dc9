"""Attention in the commands: descriptors, suites, the check against float64, and peers."""

import json
import re

import numpy as np
import pytest

from tests.faces.test_cli import in_new_process
from tilewright.bench import attention_check
from tilewright.bench.calls import call_for
from tilewright.bench.devices import Host
from tilewright.bench.peers import as_tensor
from tilewright.bench.precompiling import precompile
from tilewright.bench.roofline import H100
from tilewright.bench.runner import expectation_for, run_task
from tilewright.bench.suite import load_suite
from tilewright.cli import execute
from tilewright.errors import ArgumentError
from tilewright.problems.descriptor import parse_descriptor
from tilewright.problems.tasks import Task
from tilewright.runtime.tables import COUNTS

BIASED = "mb3h4hk2q20k30d8dv12_causal_bias1x4x20x30"
MASKED = "mb3h4hk2q1k40d8_mask3x1x1x40"


def test_a_descriptor_and_a_suites_line_give_the_same_problem(tmp_path):
    sizes = {"batch": 3, "heads": 4, "key_heads": 2, "queries": 20, "keys": 30, "size": 8}
    line = sizes | {"name": "x", "value_size": 12, "causal": True, "bias": [1, 4, 20, 30]}
    (tmp_path / "suite").write_text(json.dumps(line))
    (entry,) = load_suite(str(tmp_path / "suite"))
    assert entry.case == parse_descriptor(f"{BIASED}nx")
    q, k, v, bias = call_for(entry.task("f32")).inputs
    assert (k.shape, v.shape, bias.shape) == ((3, 2, 30, 8), (3, 2, 30, 12), (1, 4, 20, 30))
    assert q.strides == (640, 8, 32, 1)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("run q4k4", "size is missing"),
        ("run q0k4d4", "queries must be at least 1"),
        ("run h4hk3q4k4d4", "3 key heads must divide the 4 heads"),
        ("run q4k4d4ic3", "cannot read 'ic3'"),
        ("run q4k4d4_mask4x4", "needs the 4 axes"),
        ("run q4k4d4_mask1x1x1x4_bias1x1x4x4", "not both"),
        ("run q4k4d513", "from 1 to 512"),
        ("run q4k4d4 --dir bwd_w", "only with --dir=fwd,bwd$"),
        ("run q4k4d4 --dir fwd_b", "no bias"),
        ("run q4k4d4 --dt s8", "needs one of --dt=f64"),
        ("run ic4oc4ih4kh1 --dir bwd", "only with --dir=fwd,bwd_d,bwd_w"),
        ("tune q4k4d4 --layer", "no fixed weights"),
        ("bench attention --dir bwd_d", "only with --dir fwd,bwd$"),
        ("bench attention --dt u8:s8:f32", "needs one of --dt f64"),
    ],
)
def test_bad_input_is_named(capsys, command, reason):
    assert execute(command.split()) == 2
    assert re.search(reason, capsys.readouterr().err)


def test_a_suites_line_is_checked(tmp_path):
    (tmp_path / "suite").write_text('{"queries": 4, "keys": 4, "size": 4, "causal": 1}')
    with pytest.raises(ArgumentError, match='suite:1: "causal" must be true or false'):
        load_suite(str(tmp_path / "suite"))


def test_the_h100s_floors_are_the_published_ones(shared):
    rows = re.findall(r"\| (\S+) \| ([\d.]+) \|", (shared / "notes/attention.md").read_text())
    floors = {
        e.case.name: H100.floor_seconds(
            e.case.flops, call_for(e.task("bf16")).size_bytes, e.case.scores
        )
        for e in load_suite("attention")
    }
    assert floors == pytest.approx({name: float(floor) / 1e6 for name, floor in rows}, rel=0.01)


def test_a_cut_keeps_lengths_groups_and_a_key_head_for_each_thread():
    cuts = [(entry.case, entry.cut_to_fit(4)) for entry in load_suite("attention")]
    assert {cut.is_cut for _, cut in cuts} == {False, True}
    for whole, cut in cuts:
        (batch, heads, *_), (_, key_heads, *sizes) = cut.case.x_shape, cut.case.w_shape
        assert cut.is_cut == (cut.case.flops < whole.flops)
        assert (*sizes, heads / key_heads) == (
            *whole.w_shape[2:],
            whole.x_shape[1] / whole.w_shape[1],
        )
        assert batch * key_heads >= min(4, whole.w_shape[0] * whole.w_shape[1])


@pytest.mark.parametrize("direction", ["fwd", "bwd"])
@pytest.mark.parametrize("descriptor", [BIASED, MASKED])
@pytest.mark.parametrize("as_tensors", [False, True])
def test_the_check_agrees_with_pytorch_and_finds_one_wrong_element(
    monkeypatch, descriptor, direction, as_tensors
):
    pytest.importorskip("torch")
    from tilewright.bench.attention_peers import plain_call

    for name in ("_HOST_BLOCK", "_GPU_BLOCK"):  # several blocks, and runs of queries
        monkeypatch.setattr(attention_check, name, 500)
    task = Task(parse_descriptor(descriptor), direction, "f64")
    arrays = Host().random_inputs(call := call_for(task))
    tensors = list(map(as_tensor, arrays))
    got = plain_call(task, *tensors)()
    got = [x if as_tensors else x.numpy() for x in (got if direction == "bwd" else [got])]
    expectation = expectation_for(call, tensors if as_tensors else arrays)
    assert expectation.judge(tuple(got)).ok
    got[-1][1, 1, 0, 3] += 1e-8
    assert "1 of" in expectation.judge(tuple(got)).violation


def test_a_nan_outside_the_sample_is_found(monkeypatch):
    monkeypatch.setattr(attention_check, "_HOST_BLOCK", 1)
    monkeypatch.setattr(attention_check, "_HOST_SAMPLE", 1)
    arrays = Host().random_inputs(call := call_for(Task(parse_descriptor("mb3q2k1d4"))))
    got, expectation = arrays[2].repeat(2, 2), expectation_for(call, arrays)
    assert expectation.judge(got).ok
    got[1] = np.nan
    assert not expectation.judge(got).ok


def test_bench_times_a_backward_pass_beside_pytorch():
    pytest.importorskip("torch")
    flags = "--target", "cpu", "--dir", "bwd", "--dt", "bf16", "--json"
    (result,) = json.loads(in_new_process("bench", "q16k16d8", *flags, with_torch=True))["results"]
    assert (result["direction"], result["layout"], result["status"]) == ("bwd", "last", "ok")
    assert result["peer_kernel_seconds"] == {"PyTorch": result["peer_seconds"]}


def test_workers_compile_a_backward_pass_and_the_forward_one_that_it_needs():
    task = Task(parse_descriptor("h5q9k11d6"), "bwd")
    assert task in precompile([task], "cpu", processes=2)
    before = COUNTS.compiled
    assert run_task(task, "cpu", timed=False).status == "ok"
    assert COUNTS.compiled == before


def test_run_checks_lse_and_resumes(capsys, tmp_path):
    command = ["run", f"{BIASED}_lse", "--check-only", "--resume", str(tmp_path / "journal")]
    assert (execute(command), execute(command)) == (0, 0)
    assert capsys.readouterr().out.endswith("1 ok (1 from the journal)\n")
