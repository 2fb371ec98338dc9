"""Damaged text either reads, or is refused in one of our own errors. Nothing else may happen."""

import math
import re
from pathlib import Path
from random import Random

import numpy as np
import pytest

import tilewright as tw
from tests.faces.test_verbose import LINES
from tilewright.bench.journal import Journal
from tilewright.bench.outcome import Outcome
from tilewright.bench.suite import BUILT_IN, load_suite
from tilewright.fuzz.drawing import draw_trial
from tilewright.fuzz.trial import Trial
from tilewright.ir.types import F32
from tilewright.problems.batch import read_batch
from tilewright.problems.descriptor import parse_descriptor
from tilewright.problems.reorder import named_layout
from tilewright.problems.tasks import Options
from tilewright.runtime import tuning_file

DESCRIPTORS = ["g2mb3_ic4ih9iw8oc6kh3kw2sh2ph1dw1n'a'", "ic3id5oc2od3kd2", "7x32x16:1x16x8:7x32x8"]
BATCH = f"""# shapes
--dir=FWD_B,BWD_W --dt=u8:s8:s32 --mb=0,2 --stag=axb {DESCRIPTORS[0]} \\
_ --reset --deconv --batch=other --layout=both --wtag=any {DESCRIPTORS[2]}
"""
NOISE = [
    *"0-_:x,=#\\\"'{}[]\n\0 é\u00b2\u0663\ufeff\u2028",
    *("-1", "1e999", "0.5", "9" * 19, "9" * 5000, "a" * 5000, "[" * 5000, "../", "\\ud800"),
    *("null", "true", "NaN", "[]", "{}", '""', "--batch=", "--batch=.", "--batch=text"),
]


def damaged(samples, count=1500):
    """Pieces are dropped, repeated, exchanged, or replaced with noise."""
    chance = Random(0)
    for _ in range(count):
        pieces = re.findall(r'"[^"]*"|\d+|[a-z]{1,2}|.', chance.choice(samples), re.DOTALL)
        for _ in range(chance.choice([1, 1, 2, 4])):
            at, other = chance.randrange(len(pieces)), chance.choice(pieces)
            changes = ["", pieces[at] * 2, other, chance.choice(NOISE), pieces[at] + other]
            pieces[at] = chance.choice([*changes, pieces[at] + chance.choice(NOISE)])
        yield "".join(pieces)


def accepted(read, texts):
    found, refusals = [], 0
    for text in texts:
        try:
            found.append(read(text))
        except tw.ArgumentError:
            refusals += 1
        except Exception as error:
            error.add_note(f"from {text[:300]!r}")
            raise
    assert found, "the damage left nothing readable"
    assert refusals, "the damage broke nothing"
    return found


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(text):
        Path("text").write_text(text, encoding="utf-8")
        return Path("text")

    return save


def assert_consistent(case):
    assert min(*case.x_shape, *case.w_shape, *case.y_shape) >= 1
    assert case.flops > 0
    if case.op == "conv":
        windows = zip(case.w_shape[2:], case.stride, case.padding, case.dilation, strict=True)
        for size, outputs, (taps, stride, ends, gap) in zip(
            case.x_shape[2:], case.y_shape[2:], windows, strict=True
        ):
            assert outputs == (size + sum(ends) - (taps - 1) * gap - 1) // stride + 1


def test_descriptors():
    for case in accepted(parse_descriptor, damaged(DESCRIPTORS)):
        assert_consistent(case)


def test_batch_files(saved):
    Path("other").write_text(DESCRIPTORS[1])
    for tasks in accepted(lambda text: read_batch(saved(text)), damaged([BATCH])):
        for task in tasks:
            assert_consistent(task.case)


def test_verbose_lines(saved):
    for tasks in accepted(lambda text: read_batch(saved(text)), damaged(list(LINES), 600)):
        for task in tasks:
            assert_consistent(task.case)


def test_suites(saved):
    lines = BUILT_IN["cpu"].read_text().splitlines()
    for entries in accepted(lambda text: load_suite(str(saved(text))), damaged(lines)):
        assert_consistent(entries[0].case)


def test_layout_tags():
    shape = (2, 20, 3, 5)
    tags = damaged(["nChw16c", "ABcd4b8a2b", "ohwi", "axb"])
    for layout in accepted(lambda tag: named_layout(tag, F32, shape), tags):
        assert layout.tile.elements >= math.prod(shape)


def test_tuning_files(saved):
    sample = (Path(__file__).parents[1] / "runtime/samples/tuning-v1.json").read_text()
    for records in accepted(lambda text: tuning_file.read(saved(text)), damaged([sample])):
        assert all(isinstance(x, str) for record in records.values() for x in record["schedules"])


@pytest.mark.filterwarnings("ignore:tilewright is running untuned")
def test_no_tuning_file_changes_a_result(cache_folder):
    a = np.arange(24 * 24, dtype=np.float32).reshape(24, 24) % 7
    tw.tune(tw.matmul, a, a, candidates=2)
    for text in damaged([tuning_file.path().read_text()], 60):
        tuning_file.path().write_text(text, encoding="utf-8")
        assert (tw.Matmul(a)(a) == a @ a).all()
        tw.set_num_threads(tw.get_num_threads())  # forgets which kernel served a call
        assert (tw.matmul(a, a) == a @ a).all()


def test_journals(saved):
    (task,), outcome = Options().tasks(DESCRIPTORS[1]), Outcome("ok", seconds=0.5)
    Journal(Path("whole"), "cpu").record(task, outcome)
    texts = damaged([Path("whole").read_text()])
    found = accepted(lambda text: Journal(saved(text), "cpu").passed(task, timed=False), texts)
    assert {each.status for each in found if each} == {"ok"}


def test_fuzz_cases():
    samples = [draw_trial("cpu", seed).to_json() for seed in range(20)]
    for trial in accepted(Trial.from_json, damaged(samples)):
        assert Trial.from_json(trial.to_json()) == trial
