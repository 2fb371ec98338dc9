"""Entries that release 0.1.0 wrote still select their candidates, whatever the cost constants."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

import tilewright as tw
from tests.runtime import tuned_calls
from tilewright.plan.costs import Costs
from tilewright.runtime import tuning_file
from tilewright.runtime.machines import Machine
from tilewright.runtime.problem_names import name_of
from tilewright.runtime.recipes import Noting
from tilewright.targets.cpu import host
from tilewright.targets.interpreter.target import InterpreterTarget

SAMPLE = Path(__file__).parent / "samples" / "tuning-v1-every-kind.json"
ENTRIES = {(x["machine"], x["problem"]): x for x in json.loads(SAMPLE.read_text())["entries"]}
RENAMED = {"teams": "warpgroups", "turned": "transposed"}


@pytest.fixture(autouse=True)
def sample_machine(cache_folder, monkeypatch, restart):
    cache_folder.mkdir()
    shutil.copy(SAMPLE, tuning_file.path())
    threads = tw.get_num_threads()
    monkeypatch.setattr(host, "cache_bytes", tuned_calls.CACHE_BYTES.get)
    host.capabilities.cache_clear()
    tw.set_num_threads(tuned_calls.THREADS)
    yield
    tw.set_num_threads(threads)
    host.capabilities.cache_clear()


def words(texts):
    return [[RENAMED.get(word, word) for word in text.replace(",", " ").split()] for text in texts]


def scrambled(table, chance):
    """With constants so wrong that the searches would keep other candidates."""
    document = table.costs.document
    sections = {
        section: {name: value * 4 ** chance.uniform(-1, 1) for name, value in constants.items()}
        for section, constants in document["sections"].items()
    }
    return replace(table, costs=Costs({**document, "sections": sections}))


@pytest.mark.parametrize("target", tuned_calls.TARGETS)
@pytest.mark.parametrize("part", range(12))
@pytest.mark.one_in(5)
def test_each_entry_selects_its_candidate(target, part):
    chance = Random(target)
    for operation, arguments, keywords in list(tuned_calls.calls(target))[part::12]:
        plan = tw.explain(operation, *arguments, **keywords, target=target)
        recipe, machine = plan._recipe, plan._machine
        entry = ENTRIES[machine.kind, name_of(recipe)]
        assert words(plan._chosen.taken_labels) == words(entry["schedules"]), entry["problem"]
        assert words(" / ".join(x.kind) for x in plan._chosen.taken) == words(entry["kinds"])

        refitted = Machine(InterpreterTarget(scrambled(machine.target.capabilities, chance)), None)
        recipe.program(refitted, chosen := Noting(tuning_file.labels_for(recipe, machine)))
        assert chosen.taken_labels == plan._chosen.taken_labels, entry["problem"]


def test_tuning_rewrites_the_file_as_version_2_with_the_same_entries():
    before = tuning_file.read(tuning_file.path())
    tuning_file.store(tuning_file.Tuning("cpu-avx2 x 1", "another", ("plain",), 1.0, 1.0, 1))
    text = tuning_file.path().read_text()
    assert json.loads(text)["version"] == 2
    assert "teams" not in text
    after = tuning_file.read(tuning_file.path())
    assert after.pop(("cpu-avx2 x 1", "another"))
    assert after == before
    assert len(before) == len(ENTRIES)
