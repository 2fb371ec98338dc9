"""The tuner and its file. On the CPU the clock is replaced, so that the winner is known."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw
from tilewright.api import search
from tilewright.bench import reference
from tilewright.bench.comparison import Benchmark, summarise
from tilewright.bench.contract import assert_close
from tilewright.bench.suite import Entry
from tilewright.cli import execute
from tilewright.problems.descriptor import matmul_case
from tilewright.runtime import tuning_file
from tilewright.runtime.arrays import Placeholder
from tilewright.runtime.candidates import diverse_labels
from tilewright.runtime.machines import Untuned
from tilewright.schedules.assembly import Candidate
from tilewright.targets.cpu.measuring import Cpu

A, B = draw((12, 8)), draw((8, 16))
SAMPLE = Path(__file__).parent / "samples" / "tuning-v1.json"

pytestmark = pytest.mark.usefixtures("restart")


@pytest.fixture
def clock(monkeypatch):
    """Each candidate takes the next of the times given, or raises it; after those, all are slow."""

    def set_times(*times):
        pending = iter(times)

        def seconds(self, launch):
            if isinstance(time := next(pending, 100.0), BaseException):
                raise time
            return time

        monkeypatch.setattr(Cpu, "seconds", seconds)

    return set_times


def plan(*arrays, **keywords):
    lines = str(tw.explain(tw.matmul, *(arrays or (A, B)), **keywords)).splitlines()
    return [line for line in lines if not line.startswith("tuning")]


def test_the_winner_serves_later_calls_and_a_copy_of_the_file(clock, tmp_path, monkeypatch):
    untuned = plan()
    tw.matmul(A, B)
    clock(3.0, 2.0, 1.0, 4.0)
    found = tw.tune(tw.matmul, A, B, candidates=4)
    assert (found.candidates, found.untuned_microseconds, found.microseconds) == (4, 3e6, 1e6)
    tuned, compiled = plan(), tw.cache_info().compiled
    assert tuned != untuned == plan(target=Untuned("cpu"))
    assert_close(tw.matmul(A, B), reference.matmul(A, B))
    assert tw.cache_info().compiled > compiled

    original = tuning_file.path()
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    assert plan() == untuned
    shutil.copy(original, tmp_path)
    assert plan() == tuned


def test_a_layer_with_operands_is_tuned_without_writing_out(clock):
    clock(2.0, 1.0)
    skip = draw((12, 16))
    layer, out = tw.Matmul(B, epilogue=lambda y, skip: y + 0.5 * skip), skip.copy()
    assert tw.tune(layer, A, (out,), out, candidates=3).candidates == 3
    assert np.array_equal(out, skip)
    assert_close(layer(A, (out,), out), reference.matmul(A, B) + 0.5 * skip)


def test_each_contraction_of_a_problem_has_a_label(clock):
    clock(2.0, 1.0)
    x, w = draw((1, 4, 9)), draw((4, 8, 3))
    assert len(tw.tune(tw.conv_transpose, x, w, stride=2, candidates=2).schedules) == 2
    assert_close(tw.conv_transpose(x, w, stride=2), reference.conv_transpose(x, w, stride=2))


def test_a_candidate_that_writes_nothing_cannot_win(clock, monkeypatch):
    offers = search.candidates

    def with_the_second_broken(*arguments):
        first, second = offers(*arguments)
        second[1].main.host["launches"][-1]["groups"] = 0
        return [first, second]

    monkeypatch.setattr(search, "candidates", with_the_second_broken)
    clock(2.0)
    with pytest.warns(RuntimeWarning, match="gave another result"):
        assert tw.tune(tw.matmul, A, B, candidates=2).candidates == 1


def test_an_interrupted_search_keeps_its_best(clock):
    clock(2.0, 1.0, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        tw.tune(tw.matmul, A, B, candidates=3)
    (entry,) = tuning_file.read(tuning_file.path()).values()
    assert (entry["candidates"], entry["microseconds"]) == (2, 1e6)


def test_kinds_of_schedule_take_turns():
    clocks = {"a 1": 10, "a 2": 11, "a 3": 12, "b 1": 20, "c 1": 90}
    choices = [Candidate(label, (), cost, print) for label, cost in clocks.items()]
    assert diverse_labels(choices) == ["a 1", "b 1", "a 2", "a 3", "c 1"]


@pytest.mark.parametrize(("label", "is_followed"), [("plain", True), ("retired", False)])
def test_the_stored_sample_opens(label, is_followed, cache_folder):
    cache_folder.mkdir()
    text = SAMPLE.read_text().replace('"plain"', f'" {label}"').replace(" x ", "\xa0x ")
    tuning_file.path().write_text(text, encoding="utf-8-sig", newline="\r\n")
    arrays = Placeholder((512, 256), "bfloat16"), Placeholder((256, 512), "bfloat16")
    explanation = tw.explain(tw.matmul, *arrays, target="cuda-sm90")
    assert f"tuning prefers {label}" in str(explanation)
    assert (explanation.schedule == "plain") == is_followed


def test_tuning_keeps_the_entries_of_other_machines(cache_folder):
    cache_folder.mkdir()
    shutil.copy(SAMPLE, tuning_file.path())
    tw.tune(tw.matmul, A, B, candidates=1)
    entries = json.loads(tuning_file.path().read_text())["entries"]
    assert entries[1:] == json.loads(SAMPLE.read_text())["entries"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("}\n  ]", "},\n  ]", "is not JSON.*line 15"),
        ('"version": 1', '"version": 3', "has version 3"),
        ("tilewright-tuning", "other", "is not a tuning file"),
        ('"plain"', "7", "entry 1 needs"),
    ],
)
def test_a_bad_file_is_named_and_left_alone(old, new, cause, cache_folder):
    cache_folder.mkdir()
    tuning_file.path().write_text(text := SAMPLE.read_text().replace(old, new))
    with pytest.warns(RuntimeWarning, match=cause):
        assert_close(tw.matmul(A, B), reference.matmul(A, B))
    with pytest.raises(tw.ArgumentError, match=cause):
        tw.tune(tw.matmul, A, B)
    assert tuning_file.path().read_text() == text


@pytest.mark.parametrize(
    ("arguments", "keywords", "cause"),
    [
        ((np.matmul, A, B), {}, "tune takes an operation"),
        ((tw.reduce, A, 0), {}, "multiplies nothing"),
        ((tw.matmul, A, B), {"candidates": 0}, "candidates must be at least 1"),
        ((tw.matmul, A, B), {"target": "interpreter"}, "interpreter cannot be tuned"),
    ],
)
def test_what_cannot_be_tuned_is_refused(arguments, keywords, cause):
    with pytest.raises(tw.TilewrightError, match=cause):
        tw.tune(*arguments, **keywords)


def test_the_command_searches_only_what_is_new(capsys):
    for remark in (" 2 ", "tuned already"):
        assert execute(["tune", "5x9:9x7", "--candidates", "2"]) == 0
        assert remark in capsys.readouterr().out.splitlines()[-1]


def test_the_benchmark_has_tuned_beside_untuned(monkeypatch):
    monkeypatch.setattr("tilewright.bench.comparison.pin_threads", tw.get_num_threads)
    entry = Entry("matmul", matmul_case("small", (2, 4), (4, 8)))
    comparison = Benchmark("cpu", ["first"], tunes=True).compare(entry)
    assert comparison.ours["first"].status == comparison.tuned["first"].status == "ok"
    assert summarise([comparison], ["first"])[0].gain_from_tuning > 0
    assert len(tuning_file.read(tuning_file.path())) == 1


@pytest.mark.gpu
def test_tuning_on_a_gpu():
    import torch

    a, b = (torch.randn(shape, device="cuda").bfloat16() for shape in ((512, 256), (256, 512)))
    found = tw.tune(tw.matmul, a, b, candidates=4)
    assert found.candidates == 4
    assert 0 < found.microseconds <= found.untuned_microseconds
    assert_close(tw.matmul(a, b), reference.matmul(a, b))
