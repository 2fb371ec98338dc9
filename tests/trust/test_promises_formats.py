"""Files that users keep, as this format's first release wrote them. Never regenerate a sample.

`tests/runtime/test_tuning.py` opens the tuning file's.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.export.programs import needed
from tilewright.bench.suite import load_suite
from tilewright.cli import execute

SAMPLES = Path(__file__).parent / "samples"


def printed_json(capsys, *arguments):
    assert execute([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_journal_is_resumed(tmp_path, capsys):
    journal = Path(shutil.copy(SAMPLES / "journal-v1.jsonl", tmp_path))
    before = journal.read_text()
    problems = "ic4ih5oc4kh3ph1", "3x8:8x5"
    results = printed_json(capsys, "run", *problems, "--check-only", "--resume", journal)["results"]
    stored = [json.loads(line)["outcome"] for line in before.splitlines()[1:]]
    assert [result | outcome for result, outcome in zip(results, stored, strict=True)] == results
    assert journal.read_text() == before


def test_a_suite_is_read():
    entries = load_suite(str(SAMPLES / "suite.jsonl"))
    assert [(e.case.name, e.family, e.case.y_shape) for e in entries] == [
        ("line 1", "matmul", (3, 5)),
        ("stem", "conv", (1, 4, 5, 5)),
        ("up", "decoder", (1, 6, 12)),
    ]


def test_a_batch_file_is_read(capsys):
    flags = "--batch", SAMPLES / "batch", "--check-only", "--jobs", 1
    keys = "op", "direction", "bias", "types", "layout", "y_shape"
    results = printed_json(capsys, "run", *flags)["results"]
    assert [[result[key] for key in keys] for result in results] == [
        ["conv", "fwd", True, "bf16", "last", [2, 4, 5, 5]],
        ["conv", "bwd_w", False, "bf16", "last", [2, 4, 5, 5]],
        ["conv_transpose", "fwd", False, "f32", "first", [3, 2, 7]],
        ["matmul", "fwd", False, "f32", "last", [3, 5]],
    ]


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for each in value for key in keys_of(each, path)}
    if isinstance(value, dict):
        return {key for name, each in value.items() for key in keys_of(each, f"{path}/{name}")}
    return {path}


@pytest.mark.parametrize(
    "arguments",
    [
        ("run", "3x8:8x5", "--check-only"),
        ("bench", SAMPLES / "suite.jsonl", "--family", "matmul", "--layout", "first"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_json_keeps_its_keys(arguments, capsys):
    stored = json.loads((SAMPLES / f"{arguments[0]}-v1.json").read_text())
    document = printed_json(capsys, *arguments)
    assert [document[key] for key in ("format", "version")] == [stored["format"], 1]
    assert keys_of(stored) <= keys_of(document)


ENTRY_POINTS = {
    "cpu-avx2": ({".h", ".o"}, "const void *, const void *, void *, void *, int"),
    "cuda-sm90": ({".h", ".cu"}, "const void *, const void *, void *, void *, cudaStream_t"),
    "xe-pvc": ({".h", ".cl"}, "cl_mem, cl_mem, cl_mem, cl_mem, cl_program, cl_command_queue"),
}


def exported(target, folder):
    assert execute(["emit", "8x16:16x4", "--target", target, "-o", str(folder / "new")]) == 0
    return (folder / "new.h").read_text()


@pytest.mark.parametrize("target", ENTRY_POINTS)
def test_an_export_keeps_its_files_parameters_and_statuses(target, tmp_path):
    header, stored = exported(target, tmp_path), (SAMPLES / "export-v1.h").read_text()
    parameters = re.search(r"int tw_new\((.*?)\)", header)[1]
    types = re.sub(r" ?\w+(,|$)", r"\1", parameters)
    assert ({path.suffix for path in tmp_path.iterdir()}, types) == ENTRY_POINTS[target]
    assert "#define TW_NEW_FORMAT 1\n" in header
    assert "size_t tw_new_workspace_bytes(" in header
    new, old = (re.findall(r"TILEWRIGHT_\w+ = \d+", text) for text in (header, stored))
    assert new == old


def test_an_old_header_and_a_new_one_compile_together(tmp_path):
    """They share a guarded part, of which the compiler sees only the first."""
    exported("cpu-avx2", tmp_path)
    headers = [SAMPLES / "export-v1.h", tmp_path / "new.h"]
    for order in (headers, headers[::-1]):
        included = [word for header in order for word in ("-include", header)]
        command = [needed("cc"), "-fsyntax-only", "-Wall", "-Werror", *included, "-xc", "-"]
        assert subprocess.run(command, input=b"", check=False).returncode == 0
