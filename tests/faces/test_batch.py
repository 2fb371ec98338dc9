import pytest

from tilewright.errors import ArgumentError
from tilewright.problems.batch import MAX_INCLUDE_DEPTH, Options, read_batch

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
        (f"{CONV}\n--attr-post-ops=relu", "batch:2: option --attr-post-ops is not supported"),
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
