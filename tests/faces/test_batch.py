import pytest

from tilewright.errors import ArgumentError
from tilewright.problems.batch import MAX_INCLUDE_DEPTH, read_batch
from tilewright.problems.tasks import Options

CONV = "ic4oc4ih5kh3"


@pytest.fixture
def read(tmp_path):
    def read_text(text, defaults=None):
        (tmp_path / "batch").write_bytes(text.encode())
        return read_batch(tmp_path / "batch", defaults)

    return read_text


def test_a_comment_starts_only_at_the_start_of_a_token(read):
    tasks = read(f"# {CONV}\n{CONV}na#1 {CONV}nb #c {CONV}\n")
    assert [task.case.name for task in tasks] == ["a#1", "b"]


@pytest.mark.parametrize("text", ["ic4oc4\\\n  ih5kh3", "ic4oc4 \\\nih5kh3", "ic4\\ oc4ih5kh3\\"])
def test_a_backslash_joins_tokens(read, text):
    assert [task.case.name for task in read(text)] == [CONV]


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read(f"\ufeff--mb=3\r\n{CONV}\r\n") == read(f"--mb=3\n{CONV}\n")


def test_lists_multiply_and_reset_returns_to_the_callers_defaults(read):
    text = f"--mb=0,5 --dir=FWD_B,BWD_W --dt=f32,u8:s8:s32 {CONV} --reset {CONV}"
    *varied, last = read(text, Options(types=("bf16",)))
    assert {(t.case.x_shape[0], t.direction, t.bias, t.types) for t in varied} == {
        (batch, *direction, types)
        for batch in (2, 5)
        for direction in (("fwd", True), ("bwd_w", False))
        for types in ("f32", "u8:s8:s32")
    }
    assert (last.case.x_shape[0], last.direction, last.types) == (2, "fwd", "bf16")


def test_options_that_change_no_result_are_accepted(read):
    options = "--mode=C --engine=gpu:1 -v6 --verbose=1 --fix-times-per-prb=9 --max-ms-per-prb=3e3"
    options += " --perf-template=%prb%,%-time% --alg=auto --attr-scratchpad=user --attr-fpmath=tf32"
    assert read(f"{options} --attr-post-ops= --bia-dt=undef {CONV}") == read(CONV)


def test_attributes_multiply_and_reset(read):
    text = "--bia-dt=f32 --attr-post-ops=,sum:0.5+relu+mul:bf16:per_oc"
    text += f" {CONV} 2x5x3:1x3x4 --reset {CONV}"
    assert [(task.bias, *map(str, task.post_ops)) for task in read(text)] == [
        (True,),
        (True, "sum:0.5", "relu:0", "mul:bf16:2"),
        (True,),
        (True, "sum:0.5", "relu:0", "mul:bf16:4"),
        (False,),
    ]


def test_an_inner_product_and_its_gradients_are_matmuls(read):
    tasks = read("--ip --reset --dir=FWD_B,BWD_D,BWD_W --dt=bf16:f16:f32 --mb=5 mb9ic4ih3oc7")
    assert [(t.case.x_shape, t.case.w_shape, t.types, t.transposes_x) for t in tasks] == [
        ((5, 36), (36, 7), "bf16:f16:f32", False),
        ((5, 7), (7, 36), "f32:f16:bf16", False),
        ((7, 5), (5, 36), "f32:bf16:f16", True),
    ]


def test_tags_choose_the_layout(read):
    text = f"{CONV} 2x3:3x4 --stag=abx,nhwc {CONV} --reset --wtag=ba 2x3:3x4"
    assert [task.layout for task in read(text)] == ["last", "first", "first", "last", "last"]


def test_a_matmul_runs_once_among_gradients(read):
    assert [task.direction for task in read("--dir=FWD_D,BWD_D --mb=1,2 2x3:3x4")] == ["fwd"]


def test_includes_find_siblings_and_share_options(read, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/set").write_text("--batch=shapes --deconv")
    (tmp_path / "inner/shapes").write_text(CONV)
    tasks = read("--mb=7 --batch=inner/set --batch=shapes")
    assert [(t.case.op, t.case.x_shape[0]) for t in tasks] == [("conv", 7), ("conv_transpose", 7)]


def test_an_include_cycle_is_refused_where_it_closes(read, tmp_path):
    (tmp_path / "other").write_text("\n--batch=batch")
    with pytest.raises(ArgumentError, match=r"other:2: .*batch includes itself"):
        read("--batch=other")


def test_includes_have_a_depth_limit(read, tmp_path):
    for depth in range(MAX_INCLUDE_DEPTH + 1):
        (tmp_path / f"level{depth}").write_text(f"--batch=level{depth + 1}")
    with pytest.raises(ArgumentError, match="nest more than"):
        read("--batch=level0")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"{CONV}\n--match=net.*", "batch:2: option --match is not supported"),
        (f"--attr-post-ops=relu+dw:k3s1p1 {CONV}", "the post-op dw:k3s1p1 is not supported"),
        (f"--attr-post-ops=sum:1:7 {CONV}", "the post-op sum:1:7 is not supported"),
        (f"--attr-post-ops=clip:low {CONV}", "must be numbers"),
        (f"--attr-post-ops=relu --dir=BWD_D {CONV}", "only forward"),
        (
            f"--attr-zero-points=wei:common:2 {CONV}",
            "attr-zero-points wei:common:2 is not supported",
        ),
        ("--attr-scales=wei:per_ocic:f32:32x1 4x64:64x8", "attr-scales wei:per_ocic"),
        ("--attr-dropout=0.5", "attr-dropout is not supported"),
        ("--attr-acc-mode=f16", "attr-acc-mode is not supported"),
        (f"--bia-dt=f32 --dir=BWD_W {CONV}", "the gradient of the bias"),
        ("--pool", "option --pool is not supported"),
        ("--dir=BWD_WB", "--dir=bwd_wb is not supported"),
        ("--dt=f4_e2m1", "--dt=f4_e2m1 is not supported"),
        ("--dt=u8:s8", "one type, or three"),
        ("--mb=-1", "not a batch size"),
        (f"--stag=aBx16b {CONV}", "--stag=aBx16b is not supported"),
        (f"--wtag=xba {CONV}", "--wtag=xba is not supported"),
        (f"--stag=abx --dtag=axb {CONV}", "they differ"),
        ("--stag=ba 2x3:3x4", "--stag=ba is not supported"),
        ("--dir=BWD_D 2x3:3x4", "is a matmul"),
        ("--batch=absent", "cannot find the included file 'absent'"),
        ("\n\nic4oc4", "batch:3: bad problem 'ic4oc4'"),
        ("# only a comment", "holds no problems"),
    ],
)
def test_what_cannot_be_honoured_is_named(read, text, reason):
    with pytest.raises(ArgumentError, match=reason):
        read(text)


def test_all_of_onednns_shape_files_are_read(shared):
    counts = {
        kind: sum(
            len(read_batch(path, Options(transposed=kind == "deconv")))
            for path in (shared / "benchdnn" / kind).iterdir()
        )
        for kind in ("conv", "deconv", "matmul")
    }
    assert counts == {"conv": 308, "deconv": 68, "matmul": 29}
