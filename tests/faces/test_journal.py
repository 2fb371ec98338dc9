import pytest

from tilewright.bench.journal import Journal
from tilewright.bench.outcome import Outcome
from tilewright.errors import ArgumentError
from tilewright.problems.tasks import Options

FORWARD, GRADIENT = Options().updated("dir", "fwd,bwd_d").tasks("ic4oc4ih5kh3")
PASSED = Outcome("ok", schedule="plain", relative_error=1e-7)


def test_only_the_same_task_passing_on_the_same_target_is_skipped(tmp_path):
    journal = Journal(tmp_path / "journal", "cpu")
    journal.record(FORWARD, PASSED)
    journal.record(GRADIENT, Outcome("wrong", "a corner"))
    reopened = Journal(tmp_path / "journal", "cpu")
    assert reopened.passed(FORWARD, timed=False) == PASSED
    assert reopened.passed(FORWARD, timed=True) is None
    assert reopened.passed(GRADIENT, timed=False) is None
    assert Journal(tmp_path / "journal", "cuda").passed(FORWARD, timed=False) is None


def test_a_line_cut_short_loses_only_itself(tmp_path):
    path = tmp_path / "journal"
    Journal(path, "cpu").record(FORWARD, PASSED)
    path.write_text(path.read_text()[:-20])
    Journal(path, "cpu").record(GRADIENT, PASSED)
    assert Journal(path, "cpu").passed(FORWARD, timed=False) is None
    assert Journal(path, "cpu").passed(GRADIENT, timed=False) == PASSED


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("ic4oc4ih5kh3\n", "is not a journal"),
        ('{"format": "tilewright-journal", "version": 2}\n', "is a version 2 journal"),
    ],
)
def test_another_file_is_refused_and_left_alone(tmp_path, text, reason):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ArgumentError, match=reason):
        Journal(tmp_path / "file", "cpu")
    assert (tmp_path / "file").read_text() == text
