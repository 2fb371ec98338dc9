"""Drawn graphs, on the CPU and through the interpreter, and the fuzzer's own judgement."""

from dataclasses import replace

import pytest

from tilewright.errors import ArgumentError
from tilewright.fuzz.graphs.drawing import Drawn
from tilewright.fuzz.graphs.running import run_trial
from tilewright.fuzz.graphs.trial import GraphTrial
from tilewright.ir import values
from tilewright.tiles.combine import Combine


def faults(target, seeds):
    trials = (GraphTrial.drawn(target, seed) for seed in seeds)
    return [(x.to_json(), y.message) for x in trials if (y := run_trial(x)).status != "ok"]


@pytest.mark.parametrize(("target", "count"), [("cpu", 30), ("interpreter", 15)])
def test_a_few(target, count):
    assert not faults(target, range(count))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_many(target):
    assert not faults(target, range(30, 530))


@pytest.mark.gpu
def test_on_a_gpu():
    assert not faults("cuda", range(30))


def test_a_wrong_kernel_is_noticed_and_shrunk(monkeypatch):
    monkeypatch.setattr(Combine, "__call__", lambda self, a, b: values.minimum(a, b))
    monkeypatch.setattr("tilewright.runtime.compiling._BUILDS", {})

    def first_failing(trials):
        return next((x for x in trials if run_trial(x).status == "wrong"), None)

    trials = (GraphTrial.drawn("interpreter", seed) for seed in range(100))
    found = first_failing(x for x in trials if "softmax" in Drawn(x).story and len(x.steps) < 6)
    assert len(found.shrunk(first_failing).steps) < len(found.steps)


def test_a_case_is_read_back():
    trial = GraphTrial.drawn("cpu", 3)
    assert GraphTrial.from_json(trial.to_json()) == trial
    assert GraphTrial.from_json('{"operation":"conv"}') is None
    with pytest.raises(ArgumentError, match="list of steps"):
        GraphTrial.from_json(replace(trial, steps=()).to_json())
