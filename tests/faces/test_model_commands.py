"""The commands, on ONNX files."""

import json

import numpy as np
import pytest

from tests.export.models import OK, Built, aligned
from tests.onnx.support import assert_close, normal, saved
from tilewright.bench import models
from tilewright.cli import execute

W = normal(8, 5)
GRAPH = """net (float[n, 8] x, float[n, 1] b) => (float[n, 5] y) {
    ["<i>\x1b[2J*/"] p = MatMul(x, w)
    y = Add(p, b)
}"""


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command line beside `model.onnx`, giving its status, stdout and stderr."""
    monkeypatch.chdir(saved(tmp_path, GRAPH, {"w": W}).parent)
    monkeypatch.setattr(models, "_ROUNDS", 1)
    return lambda line: (execute(line.split()), *capsys.readouterr())


def test_run_checks_and_times(command):
    status, out, _ = command("run model.onnx --shape x=3x8 --json")
    document = json.loads(out)
    assert (status, document["shapes"]) == (0, {"x": [3, 8], "b": [3, 1]})
    (ours,) = document["results"]
    assert ours["status"] == "ok"
    assert ours["relative_error"] < 1e-6
    assert ours["seconds"] > 0


@pytest.mark.slow
def test_run_needs_no_peer(command, monkeypatch):
    monkeypatch.setattr(models, "installed_peers", list)
    np.save("x.npy", normal(2, 8))
    status, out, _ = command("run model.onnx --input x=x.npy --check-only")
    assert status == 0
    assert "x=2x8 b=2x1" in out
    assert "against ONNX's reference" in out


@pytest.mark.slow
def test_a_wrong_result_has_status_1(command, monkeypatch):
    monkeypatch.setattr(models, "_expected", lambda job: [np.ones((1, 5))])
    status, out, _ = command("run model.onnx --check-only")
    assert status == 1
    assert out.split()[-1] == "wrong"


@pytest.mark.slow
def test_bench_times_the_peers(command):
    pytest.importorskip("onnxruntime")
    status, out, _ = command("bench model.onnx --json")
    ours, *peers = (document := json.loads(out))["results"]
    assert (status, peers[0]["engine"]) == (0, "ONNX Runtime")
    assert document["speedup"] == min(x["seconds"] for x in peers) / ours["seconds"]


def test_explain_keeps_names_as_text(command, tmp_path):
    status, out, _ = command("explain model.onnx --html page.html")
    assert status == 0
    assert "MatMul, Add" in out
    assert "<i>\\x1b[2J" in out
    assert "&lt;i&gt;" in (page := (tmp_path / "page.html").read_text())
    assert "<i>" not in page


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("flags", "sizes"), [("--shape x=3x8", ()), ("--dynamic", (3,))])
def test_emit_writes_a_model_for_c(command, flags, sizes, tmp_path):
    assert command(f"emit model.onnx --target cpu -o net {flags}")[0] == 0
    x, b = normal(3, 8), normal(3, 1)
    status, (y,) = Built(tmp_path / "net")(aligned(x.tobytes()), aligned(b.tobytes()), sizes=sizes)
    assert status == OK
    assert_close(y.view(np.float32).reshape(3, 5), [x @ W + b])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run absent.onnx", "no such file"),
        ("run model.onnx --shape z=1x8", "none of the model's inputs: 'x', 'b'"),
        ("run model.onnx --shape x=1,8", "sizes such as"),
        ("run model.onnx --shape x=99999999999999x8", "at most 2**40 elements"),
        ("run model.onnx --input x=model.onnx", "needs a .npy file"),
        ("run model.onnx --dt s8", "--dt must be one of f32, bf16, f16"),
        ("run model.onnx --dir bwd_d", "--dir is not for a model"),
        ("run model.onnx 5x9:9x7", "a model runs alone"),
        ("run 5x9:9x7 --shape x=1", "--shape is only for a model"),
        ("explain model.onnx --shape x=1x9", "must have shape ('n', 8)"),
        ("bench model.onnx --target cuda", "peers run on the CPU"),
        ("emit model.onnx --target cpu", "give -o PATH"),
    ],
)
def test_bad_input_gets_one_line(command, line, words):
    status, out, err = command(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err
