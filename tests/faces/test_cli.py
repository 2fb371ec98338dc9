"""The commands, end to end, on problems small enough to compile quickly."""

import json
import platform
import subprocess
import sys

import pytest

import tilewright as tw
from tilewright.bench import reference
from tilewright.cli import execute

CONV, MATMUL = "mb1ic5ih7oc6kh3ph1", "5x9:9x7"
FOREIGN_CPU = "cpu-avx2" if platform.machine().lower() in ("aarch64", "arm64") else "cpu-neon"
SUITE = [
    {"name": "layer", "family": "dense", "op": "conv", "x": [1, 8, 6, 6], "w": [8, 8, 3, 3]},
    {"name": "product", "family": "matmul", "op": "matmul", "x": [8, 16], "w": [16, 8]},
]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, giving its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    return lambda line: (execute(line.split()), *capsys.readouterr())


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "suite.jsonl").write_text("\n".join(map(json.dumps, SUITE)))
    return str(tmp_path / "suite.jsonl")


def in_new_process(*arguments, with_torch):
    """`bench` pins its process to a core, and only a new process can be without PyTorch."""
    hide = "" if with_torch else "import sys; sys.modules['torch'] = None; "
    program = hide + "from tilewright.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_run_checks_and_times_with_the_base_install():
    report = json.loads(in_new_process("run", CONV, MATMUL, "--json", with_torch=False))
    assert report["counts"] == {"ok": 2}
    assert [result["op"] for result in report["results"]] == ["conv", "matmul"]
    assert all(r["relative_error"] < 1e-5 and r["seconds"] > 0 for r in report["results"])


@pytest.mark.parametrize("flags", ["", "--deconv"])
def test_run_takes_lists_of_directions_and_layouts(command, flags):
    status, out, _ = command(
        f"run {CONV} {flags} --dir fwd_b,bwd_d,bwd_w --layout both --check-only"
    )
    assert (status, out.splitlines()[-1]) == (0, "6 ok")


@pytest.mark.parametrize("name", ["run", "explain", "emit --target cuda-sm80"])
def test_benchdnns_flags_are_taken_anywhere_on_the_line(command, name):
    status, out, err = command(
        f"{name} --matmul --reset -v2 --engine=cpu {MATMUL} --attr-post-ops=sum+tanh --mode=P"
    )
    assert (status, err) == (0, "")
    assert ("with sum:1, tanh" if name == "run" else "operand0") in out


def test_the_interpreter_is_checked_but_not_timed(command):
    status, out, _ = command(f"run {MATMUL} --target interpreter --json")
    assert (status, json.loads(out)["results"][0]["seconds"]) == (0, None)


def test_names_are_printed_as_they_are(command):
    assert "[bold]x[/red]:smile:" in command(f"run {MATMUL}n[bold]x[/red]:smile: --check-only")[1]


def test_a_wrong_result_exits_with_1(command, monkeypatch):
    monkeypatch.setattr(reference, "matmul", lambda a, b: a.astype(float) @ b + 1)
    status, out, _ = command(f"run {MATMUL}")
    assert status == 1
    assert "WRONG: 35 of 35 elements" in out


def test_a_crash_is_that_problems_failure(command, monkeypatch):
    def crash(*arrays, **keywords):
        raise RuntimeError("broken\nin two")

    monkeypatch.setattr(tw, "conv", crash)
    status, out, _ = command(f"run {CONV} {MATMUL} --check-only")
    assert (status, out.splitlines()[-1]) == (1, "1 failed, 1 ok")
    assert "FAILED: RuntimeError: broken in two" in out


def test_a_batch_runs_in_workers_and_resumes(command, tmp_path):
    line = "run --batch shapes --check-only --jobs 2 --resume journal"
    (tmp_path / "shapes").write_text(f"{CONV} {MATMUL}")
    assert command(line)[1].endswith("\n2 ok\n")
    (tmp_path / "shapes").write_text(f"{CONV} {MATMUL} 3x4:4x5")
    status, out, _ = command(line)
    assert (status, out.splitlines()[-1]) == (0, "3 ok (2 from the journal)")
    assert CONV not in out


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("run", "give a PROBLEM"),
        ("run ic3[/oc]", "bad problem 'ic3[/oc]'"),
        (f"run {CONV} --dt f31", "--dt=f31 is not supported"),
        (f"run {CONV} --dt f32:s8:f32", "int8"),
        (f"run {CONV} --layout sideways", "first, last, both"),
        (f"run {CONV} --target tpu", "unknown target 'tpu'"),
        (f"run {CONV} --target {FOREIGN_CPU}", f"cannot run {FOREIGN_CPU}"),
        (f"run {CONV} --jobs 0", "--jobs"),
        (f"run {CONV} --fast", "--fast"),
        (f"run {CONV} --resume absent/journal", "cannot write"),
        (f"run --conv {CONV} --deconv {CONV}", "use a batch file"),
        (f"run --stag=abx {CONV} --stag=axb {CONV}", "use a batch file"),
        (f"run --stag=abx {CONV} --reset {CONV}", "use a batch file"),
        ("run onednn_verbose,v1,info,gpu,runtime:none", "runs no convolution"),
        ("run onednn_verbose,exec,cpu,matmul,jit", "cut short"),
        ("run --batch absent", "cannot read absent"),
        ("run 99999999x99999999:99999999x1", "not enough memory"),
        ("bench absent", "cannot read absent"),
        ("bench cpu --family sparse", "unknown family 'sparse'"),
        ("bench cpu --name nothing", "no problem's name matches"),
        ("bench --target interpreter", "is simulated"),
        (f"emit {CONV}", "--target"),
        (f"emit {CONV} --target cpu --layout both", "one kernel"),
        (f"emit {CONV} --target cpu -o absent/kernel", "cannot write"),
        ("compile", "compile"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(command, line, reason):
    status, out, err = command(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert reason in err


def test_with_no_arguments_the_commands_are_listed(command):
    status, out, _ = command("")
    assert status == 0
    assert all(name in out for name in ("run", "bench", "explain", "emit", "info"))


def test_a_transposed_float64_operand_is_planned_without_the_transposing_message(command):
    status, out, _ = command("explain 64x64:64x64 --dt f64 --layout last --target xe-pvc")
    assert status == 0
    assert "contraction of f64" in out


def test_explain_needs_no_device_and_passes_adds_to_it(command):
    line = "explain mb8ic64ih28oc64kh3ph1 --dt bf16 --target cuda-sm90"
    (status, plan, _), (_, with_passes, _) = command(line), command(line + " --passes")
    assert status == 0
    assert "wgmma" in plan
    assert with_passes.startswith(plan)
    assert len(with_passes) > len(plan)


def test_emit_writes_the_same_source_to_a_file(command, tmp_path):
    line = f"emit {MATMUL} --target cuda-sm80"
    assert command(line + " -o kernel.cu") == (0, "kernel.h\nkernel.cu\n", "")
    assert command(line)[1] in (tmp_path / "kernel.cu").read_text().replace("tw_kernel_", "")
    assert "__global__" in command(line)[1]


def test_info_names_the_cpu(command):
    status, out, _ = command("info")
    assert status == 0
    assert "cpu" in out.lower()


def test_bench_reports_each_problem_beside_onednn(suite):
    pytest.importorskip("torch")
    out = in_new_process("bench", suite, "--target", "cpu", "--json", with_torch=True)
    report = json.loads(out)
    assert [(r["name"], r["layout"], r["peer"]) for r in report["results"]] == [
        (name, layout, "oneDNN") for name in ("layer", "product") for layout in ("first", "last")
    ]
    assert all(r["speedup"] == r["peer_seconds"] / r["seconds"] for r in report["results"])
    assert [(m["family"], m["layout"]) for m in report["means"]][-1] == ("all", "best")


def test_bench_keeps_directions_apart_and_runs_matmuls_only_forward(suite):
    pytest.importorskip("torch")
    flags = "--target", "cpu", "--layout", "last", "--dir", "fwd,bwd_w", "--json"
    report = json.loads(in_new_process("bench", suite, *flags, with_torch=True))
    rows = [(r["name"], r["direction"]) for r in report["results"] if r["speedup"]]
    assert rows == [("layer", "fwd"), ("product", "fwd"), ("layer", "bwd_w")]
    assert [(m["direction"], m["problems"]) for m in report["means"][-2:]] == [
        ("fwd", 2),
        ("bwd_w", 1),
    ]


def test_bench_without_pytorch_says_what_it_lacks(suite):
    out = in_new_process("bench", suite, "--layout", "first", with_torch=False)
    assert "none for convolution" in out
    assert "2 (2 timed, 1 beside a peer)" in out


@pytest.mark.gpu
def test_bench_on_a_gpu_is_beside_cudnn_and_cublas(suite):
    report = json.loads(
        in_new_process("bench", suite, "--dir", "fwd,bwd_d,bwd_w", "--json", with_torch=True)
    )
    assert {result["peer"] for result in report["results"]} == {"cuDNN", "cuBLAS"}
    assert all(result["speedup"] > 0 for result in report["results"])
