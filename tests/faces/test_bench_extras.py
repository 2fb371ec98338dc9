"""Second peers, plain calls and the roofline's picture."""

import json
from xml.etree import ElementTree

import pytest

from tests.faces.test_cli import SUITE, in_new_process
from tilewright.cli import execute
from tilewright.report.roofline import Row, draw_roofline

SVG = "{http://www.w3.org/2000/svg}"


def test_names_stay_text_and_marks_are_placed_by_their_share():
    name = "<script>&\x00"
    rows = [Row(name, 1.0, {"ours": 1.0, "theirs": 4.0}), Row("half", 1.0, {"ours": 2.0})]
    svg = ElementTree.fromstring(draw_roofline("title", "1 FLOP/s", [*rows, Row("none", 1.0, {})]))
    assert "<script>&\\x00" in [text.text for text in svg.iter(f"{SVG}text")]
    marks = [path for path in svg.iter(f"{SVG}path") if len(path)]
    quarter, whole, half = (float(mark.get("d")[1:].split()[0]) for mark in marks)
    assert whole - half == pytest.approx(half - quarter, abs=0.2)
    assert whole == float(svg.find(f"{SVG}line[@class='roof']").get("x1"))


def test_onnx_runtime_is_timed_and_drawn_beside_the_first_peer(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("onnxruntime")
    up = {"name": "up", "op": "conv_transpose", "x": [1, 4, 5], "w": [4, 3, 4], "padding": 1}
    (tmp_path / "suite").write_text("\n".join(map(json.dumps, [*SUITE, up])))
    flags = "--target", "cpu", "--layout", "last", "--also", "onnxruntime", "--json", "--plot"
    out = in_new_process("bench", tmp_path / "suite", *flags, tmp_path / "p.svg", with_torch=True)
    assert [result["second_peer_seconds"] > 0 for result in json.loads(out)["results"]] == [1] * 3
    marks = ElementTree.parse(tmp_path / "p.svg").findall(f".//{SVG}path/{SVG}title")
    assert len(marks) == 9


@pytest.mark.parametrize("flags", ["--dt u8:s8:f32", "--unpacked"])
@pytest.mark.one_in(2)
def test_other_methods_have_a_peer_that_computes_the_same(tmp_path, flags):
    pytest.importorskip("torch")
    (tmp_path / "suite").write_text("\n".join(map(json.dumps, SUITE)))
    flags = f"{flags} --target cpu --layout last --json".split()
    report = json.loads(in_new_process("bench", tmp_path / "suite", *flags, with_torch=True))
    assert [result["speedup"] > 0 for result in report["results"]] == [True, True]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--also tvm", "unknown peer 'tvm'"),
        ("--also torch.compile", "--unpacked on a CPU"),
        ("--also onnxruntime --unpacked", "not --unpacked"),
        ("--dt f16", "has peers for --dt"),
        ("--dt u8:s8:f32 --dir bwd_d", "only with --dir fwd"),
        ("--plot absent/p.svg", "cannot write"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_timed(capsys, flags, reason):
    assert execute(["bench", "cpu", *flags.split()]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert reason in err
