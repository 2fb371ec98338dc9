"""Lines and logs of ONEDNN_VERBOSE output, in the forms that oneDNN's versions have printed."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tilewright.bench.calls import Expectation, call_for
from tilewright.bench.devices import device_for
from tilewright.bench.runner import attempt, run_task
from tilewright.cli import execute
from tilewright.problems.attributes import BINARY, ELEMENTWISE
from tilewright.problems.batch import Reader
from tilewright.problems.tasks import Options

WINDOW = "mb3_ic4oc6_ih7oh7kh3sh1dh0ph1_iw5ow5kw3sw1dw0pw1"
CONV = (3, 4, 7, 5), (6, 4, 3, 3)
# The operation and shapes; the direction, types, layout and bias; and the post-ops.
LINES = {
    "onednn_verbose,v1,1798888526017.895,primitive,exec,cpu,convolution,brg:avx2,forward_inference,"
    "src:bf16::blocked:abcd::f0 wei:bf16:ap:blocked:AcdB16a2b::f0 bia:f32:a:blocked:a::f0 "
    "dst:f32::blocked:abcd::f0,attr-scratchpad:user attr-post-ops:sum+eltwise_clip:0:6 ,"
    f"alg:convolution_direct,{WINDOW},0.02": (
        "conv",
        *CONV,
        "fwd bf16:bf16:f32 first True sum:1 clip:0:6",
    ),
    "[rank3]: onednn_verbose,exec,gpu:0,deconvolution,ocl,backward_data,src_f16::blocked:acdb:f0 "
    "wei_f16::blocked:abcd:f0 bia_undef::undef::f0 dst_f16::blocked:acdb:f0,,"
    f"alg:deconvolution_direct,{WINDOW},1.5": (
        "conv_transpose",
        CONV[0],
        (4, 6, 3, 3),
        "bwd_d f16 last False",
    ),
    "dnnl_verbose,create:cache_miss,cpu,convolution,jit,forward_training,"
    "src_f32::blocked:aBcd8b:f0 "
    "wei_f32::blocked:ABcd8b8a:f0 bia_undef::undef::f0 dst_f32::blocked:aBcd8b:f0,"
    f"scratchpad_mode:user;post_ops:'sum;eltwise_relu:0.25;';,alg:convolution_direct,{WINDOW}": (
        "conv",
        *CONV,
        "fwd f32 last False sum:1 relu:0.25",
    ),
    "onednn_verbose,primitive,exec,cpu,matmul,gemm:jit,undef,src_f32::blocked:acb::f0 "
    "wei_f32::blocked:acb::f0 bia_f32::blocked:abc::f0_mask6 dst_f32::blocked:abc::f0,"
    "attr-fpmath:bf16 ,,2x5x9:1x9x7:2x5x7,3e-05": (
        "matmul",
        (2, 5, 9),
        (1, 9, 7),
        "fwd f32 last False add:f32:6",
    ),
    "onednn_verbose,v1,primitive,exec,cpu,inner_product,gemm,forward_training,"
    "src:f32::blocked:abcd::f0 wei:f32::blocked:abcd::f0 bia:f32::blocked:a::f0 "
    "dst:f32::blocked:ab::f0,,,mb6ic2ih3iw4oc10,0.1": (
        "matmul",
        (6, 24),
        (24, 10),
        "fwd f32 last True",
    ),
    "onednn_verbose,v1,primitive,exec,cpu,convolution,vnni,forward_inference,"
    "src:u8::blocked:acdb::f0 wei:s8:ap:blocked:AcdB16a4b::f8:zpm1 bia:f32:a:blocked:a::f0 "
    "dst:u8::blocked:acdb::f0,attr-scales:src0:0:f32+dst:0:f32+wei:1:f32 "
    f"attr-zero-points:src0:0:s32+dst:0:s32,alg:convolution_direct,{WINDOW},0.03": (
        "conv",
        *CONV,
        "fwd u8:s8:u8 last False linear:0.000976562:0 mul:f32:2 add:f32:2 linear:2:3",
    ),
}
FUSED, *_ = LINES


def tasks_of(*arguments):
    reader = Reader(Options())
    reader.read_arguments(arguments)
    return reader.tasks


@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_a_line_runs_as_it_says_with_or_without_quotes(line):
    (task,) = tasks_of(line)
    settings = task.direction, task.types, task.layout, task.bias, *task.post_ops
    said = task.case.op, task.case.x_shape, task.case.w_shape, " ".join(map(str, settings))
    assert said == LINES[line]
    assert (task.transposes_x, bool(task.zero_point)) == ("2x5x9" in line, "zero-points" in line)
    assert tasks_of(*line.removeprefix("[rank3]:").split()) == [task]
    assert run_task(task, "cpu", timed=False).status == "ok"


def test_each_post_op_means_what_it_does_in_pytorch():
    torch = pytest.importorskip("torch")
    f = torch.nn.functional
    meanings = {
        "relu:0.2": lambda y: f.leaky_relu(y, 0.2),
        "tanh": torch.tanh,
        "logistic": torch.sigmoid,
        "gelu_erf": f.gelu,
        "gelu_tanh": lambda y: f.gelu(y, approximate="tanh"),
        "abs": torch.abs,
        "square": torch.square,
        "elu:0.7": lambda y: f.elu(y, 0.7),
        "swish:1": f.silu,
        "linear:3:-1": lambda y: 3 * y - 1,
        "clip_v2:-1:2": lambda y: f.hardtanh(y, -1, 2),
        f"hardsigmoid:{1 / 6}:0.5": f.hardsigmoid,
        f"hardswish:{1 / 6}:0.5": f.hardswish,
        "sum:2": lambda y, other: y + 2 * other,
        **{f"{x}:f32:per_oc": getattr(torch, x) for x in BINARY},
    }
    assert len(meanings) == len(ELEMENTWISE) + len(BINARY) + 1
    for spelled, meaning in meanings.items():
        call = call_for(*tasks_of(f"--attr-post-ops={spelled}", "9x4:4x8"))
        a, b, *operands = (torch.tensor(x).double() for x in device_for("cpu").random_inputs(call))
        got = call.epilogue.reference((a @ b).numpy(), [x.numpy() for x in operands])
        np.testing.assert_allclose(got, meaning(a @ b, *operands), atol=1e-7, err_msg=spelled)
    chain = "+".join(sorted(meanings, key=lambda name: ":f32" not in name))
    assert run_task(*tasks_of(f"--attr-post-ops={chain}", "9x4:4x8"), "cpu", False).status == "ok"


def test_a_layer_takes_the_post_ops_too():
    call, device = call_for(*tasks_of([*LINES][-1])), device_for("cpu")
    arrays = device.random_inputs(call)
    first = attempt(call, arrays, Expectation(call, arrays), "cpu", device, prepacked=True)
    assert first.outcome.status == "ok"
    assert len(np.unique(first.result)) > 20


def test_a_log_runs_what_it_can_once_and_accounts_for_the_rest(tmp_path, capsys):
    lines = [
        "onednn_verbose,v1,info,oneDNN v3.9.0 (commit 0)",
        "--- epoch 1: loss 0.3, --lr 0.1",
        FUSED.replace("exec", "create:cache_miss").replace("mb3", "mb30"),
        FUSED,
        FUSED.replace("convolution", "reorder"),
        FUSED.replace("sum+", "prelu:2+"),
        FUSED.replace("0.02", "0.07"),
        f"# {FUSED.replace('mb3', 'mb4')}",
        "--dt=f64 3x4:4x2",
    ]
    (tmp_path / "log").write_bytes("\r\n".join(lines).encode())
    status = execute(
        ["run", "--batch", str(tmp_path / "log"), "--check-only", "--json", "--jobs=1"]
    )
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert (status, [r["types"] for r in report["results"]]) == (2, ["bf16:bf16:f32", "f64"])
    assert report["counts"] == {"ok": 2}
    assert report["skipped_lines"] == {
        "of other output": 1,
        "of information": 2,
        "of other primitives": 1,
        "refused": 1,
        "repeated": 1,
    }
    assert "log:6: the post-op prelu:2 is not supported" in err


def test_the_log_of_pytorchs_onednn_names_its_layers(tmp_path):
    if not pytest.importorskip("torch").backends.mkldnn.is_available():
        pytest.skip("this PyTorch lacks oneDNN")
    script = """
import torch
x = torch.ones(4, 10, 33, 21, requires_grad=True)
for _ in range(2):
    torch.nn.Conv2d(10, 12, (3, 5), 2, 1, groups=2)(x).sum().backward()
"""
    environment = os.environ | {"ONEDNN_VERBOSE": "all", "ONEDNN_VERBOSE_TIMESTAMP": "1"}
    with (tmp_path / "log").open("w") as log:
        subprocess.run([sys.executable, "-c", script], env=environment, stdout=log, check=True)
    reader = Reader(Options())
    reader.read_file(tmp_path / "log")
    assert [(t.direction, t.bias) for t in reader.tasks] == [
        ("fwd", True),
        ("bwd_d", False),
        ("bwd_w", False),
    ]
    assert {(t.case.x_shape, t.case.w_shape, t.case.stride) for t in reader.tasks} == {
        ((4, 10, 33, 21), (12, 5, 3, 5), (2, 2))
    }
    assert (reader.skipped["repeated"], reader.bias_gradients, reader.refusals) == (3, 1, {})
