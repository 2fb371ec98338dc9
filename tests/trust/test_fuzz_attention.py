"""The fuzzer's trials of attention: what they cover, and that they notice a fault."""

from dataclasses import fields, replace

import pytest

import tilewright as tw
from tests.trust.test_fuzz import assert_passes
from tilewright.fuzz.attention.meaning import SCORES
from tilewright.fuzz.drawing import draw_trial
from tilewright.fuzz.running import run_trial
from tilewright.fuzz.shrinking import shrink
from tilewright.fuzz.trial import ATTENTIONS, Attention, Axis, Stored, Trial
from tilewright.targets.cpu.target import CpuTarget

SMALL = Attention(2, 9, 40, 8, 8, causal="end", before=20, lengths="int32", score="gate")
BFLOAT16 = dict.fromkeys(("a", "b", "out"), Stored("bfloat16", "projected"))


def test_every_option_is_drawn_and_can_be_replayed():
    trials = [draw_trial("cpu", seed, "attention") for seed in range(400)]
    assert all(Trial.from_json(trial.to_json()) == trial for trial in trials)
    assert {trial.operation for trial in trials} == set(ATTENTIONS)
    assert {trial.attention.score for trial in trials} == {"", *SCORES}
    assert any(0 in trial.scores_shape for trial in trials)
    for field in fields(Attention):
        assert len({getattr(trial.attention, field.name) for trial in trials}) > 1, field.name


@pytest.mark.parametrize("operation", ATTENTIONS)
def test_a_window_that_is_one_key_short_is_seen_even_in_bfloat16(monkeypatch, operation):
    right = getattr(tw, operation)
    monkeypatch.setattr(tw, operation, lambda *x, **y: right(*x, **y | {"window": (19, None)}))
    trial = Trial(operation=operation, attention=replace(SMALL, lengths=""), **BFLOAT16)
    assert run_trial(trial).status == "wrong"


@pytest.mark.parametrize("operation", ATTENTIONS)
def test_the_gpus_arrays_can_be_made_by_pytorch(operation):
    pytest.importorskip("torch")
    own = replace(SMALL, mask_type="bool", mask_axes="11", mask_form="scattered")
    own = replace(own, returns_lse=True, has_further_gradients=True)
    trial = Trial(operation=operation, attention=own, values=1, **BFLOAT16)
    assert_passes(trial, target=CpuTarget(), device="cpu")


def test_shrinking_keeps_only_what_the_fault_needs():
    def fails(trial):
        return trial.attention.keys > 16 and bool(trial.attention.lengths)

    start = Trial(operation="attention", axes=(Axis(3),), attention=SMALL, **BFLOAT16)
    least = shrink(start, lambda trials: next(filter(fails, trials), None))
    assert least == Trial(operation="attention", attention=Attention(keys=17, lengths="int32"))


def test_a_general_kernel_is_reached_on_the_interpreter():
    own = replace(SMALL, is_general=True)
    trial = Trial("cuda-sm90", True, operation="attention", attention=own, **BFLOAT16)
    assert "general" in assert_passes(trial).reached


FOUND = {
    "keys that are repacked have lengths": Trial(
        operation="attention_backward",
        axes=(Axis(2),),
        b=Stored(order="transposed"),
        attention=Attention(queries=16, keys=17, size=49, lengths="int64"),
    ),
    "a mask's gradient is summed over heads that share their keys": Trial(
        operation="attention_backward",
        attention=Attention(
            2, keys=5, mask_type="float32", mask_axes="1", has_further_gradients=True
        ),
    ),
}


@pytest.mark.parametrize("trial", FOUND.values(), ids=FOUND)
def test_what_the_fuzzer_has_found(trial):
    assert_passes(trial)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_a_random_case_is_right_on_the_gpu(seed):
    assert_passes(draw_trial("cuda", seed, "attention"))
