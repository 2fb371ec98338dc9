"""The script that fits cost constants, on times that are made up from known constants."""

import importlib
import itertools
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.cards import CARDS
from tilewright.plan.costs import Costs
from tilewright.runtime.recipes import Noting
from tilewright.schedules.cost.kernels import call_clocks
from tilewright.schedules.select import build_program
from tilewright.targets.cpu.table import AMX, AVX512

SCRIPT = Path(__file__).parents[2] / "scripts" / "fit_costs"


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT)
    return importlib.import_module


def host_for(module, target):
    records = module("records")
    if target == "cpu":
        return records.Host.here("cpu-amx", None)
    return records.Host("a card", "cuda", vars(CARDS[90]) | {"context": None}, None)


def estimate(host, costs, layer, labels=(), rank=0):
    """The labels and microseconds of the candidates that are named, or else of one rank."""
    caps, recipe = replace(host.capabilities(), costs=costs), layer.recipe(host.target)
    noting = Noting(labels)

    def shortlist(found):
        unbuilt = [replace(each, build=lambda assembly: None) for each in found]
        return noting(unbuilt[min(rank, len(found) - 1) :])

    build_program(recipe.problem, caps, recipe.constants, shortlist=shortlist, sought=tuple(labels))
    return list(noting.taken_labels), call_clocks(caps, noting.taken) / caps.rates.clock_ghz / 1000


def test_processors_with_amx_have_constants_of_their_own_for_every_cpu_model():
    own, common = (table.costs.document["sections"] for table in (AMX, AVX512))
    assert own != common
    assert {name: set(x) for name, x in own.items()} == {name: set(x) for name, x in common.items()}


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_traced_estimates_are_the_models_at_other_constants(module, target):
    host = host_for(module, target)
    costs = host.capabilities().costs
    traced, measured = module("tracing").Estimates(costs), []
    for layer in itertools.islice(module("drawing").drawn(host, 7), 5):
        labels = [estimate(host, costs, layer, rank=rank)[0] for rank in (0, 5)]
        assert all(traced.add(host, layer, labels))
        measured += [(layer, each) for each in labels]
    traced.finish()
    chance = np.random.default_rng(0)
    moved = traced.start * np.exp(chance.uniform(-0.2, 0.2, len(traced.start)))
    other = Costs(traced.document(moved.tolist()))
    got = traced.at(moved)
    np.testing.assert_allclose(got, [estimate(host, other, *x)[1] for x in measured], rtol=0.02)

    gradient, step = traced.gradient(np.ones(len(got))), moved * chance.normal(0, 1e-7, len(moved))
    assert traced.at(moved + step).sum() - got.sum() == pytest.approx(gradient @ step, rel=1e-3)


def test_a_fit_recovers_a_slower_memory(module, tmp_path):
    pytest.importorskip("scipy")
    records, host = module("records"), host_for(module, "cuda")
    document = json.loads(json.dumps(host.capabilities().costs.document))
    document["sections"]["KernelCosts"]["memory_passes"] *= 2
    records.start(file := tmp_path / "times.jsonl", host)
    matmuls = (x for x in module("drawing").drawn(host, 7) if x.family == "matmul")
    for layer in itertools.islice(matmuls, 12):
        found = [estimate(host, Costs(document), layer, rank=rank) for rank in (0, 9)]
        records.append(file, layer, [{"labels": x, "us": us, "chosen_by": []} for x, us in found])
    data = module("fitting").Fit([file], None)
    fitted = data.estimates.at(data.constants(np.ones(len(data.times), bool), stiffness=0.1))
    before = data.estimates.at(data.estimates.start)
    assert np.abs(np.log(before) - data.times).max() > 0.2
    assert np.abs(np.log(fitted) - data.times).max() < 0.05


@pytest.mark.slow
def test_it_measures_on_this_cpu_and_refuses_to_fit_to_a_suite(tmp_path):
    pytest.importorskip("scipy")
    (suite := tmp_path / "suite.jsonl").write_text('{"op": "matmul", "x": [24, 40], "w": [40, 32]}')
    file = tmp_path / "times.jsonl"

    def run(*arguments):
        command = [sys.executable, SCRIPT, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    measured = run("measure", "cpu", file, "--suite", suite, "--candidates", "2", "--jobs", "1")
    assert "6 candidates of 2 problems" in measured.stdout, measured.stderr
    assert "are not fitted to" in run("fit", file).stderr
    assert "holds no measurements" in run("report", suite).stderr
