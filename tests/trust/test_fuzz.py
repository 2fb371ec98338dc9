"""A seeded minute of the fuzzer, and that it finds, shrinks and resumes."""

import itertools
import shlex
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.cpu.stand_ins import target_named
from tests.trust.planning import planned
from tilewright.cli import execute
from tilewright.fuzz.drawing import draw_trial
from tilewright.fuzz.memory import Placed
from tilewright.fuzz.running import run_trial
from tilewright.fuzz.shrinking import shrink
from tilewright.fuzz.steering import PASSES
from tilewright.fuzz.trial import ATTENTIONS, Axis, Stored, Trial
from tilewright.passes.pipeline import lower
from tilewright.targets.cpu.target import CpuTarget

SEEDS = {"cpu": 100, "interpreter": 36, "xe-sim": 12}


def assert_passes(trial, **stand_ins):
    finding = run_trial(trial, **stand_ins)
    assert finding.status == "ok", f"{finding.schedule}: {finding.message}\n{trial.to_json()}"
    return finding


@pytest.mark.parametrize(
    ("target", "seed"), [(name, seed) for name, count in SEEDS.items() for seed in range(count)]
)
@pytest.mark.one_in(2)
def test_a_random_case_is_right(target, seed):
    assert_passes(draw_trial(target, seed))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(150))
def test_a_random_case_is_right_on_the_gpu(seed):
    assert_passes(draw_trial("cuda", seed))


@pytest.mark.parametrize("seed", range(12))
def test_the_gpus_arrays_can_be_made_by_pytorch(seed):
    pytest.importorskip("torch")
    trial = next(
        x for x in (draw_trial("cuda", n) for n in itertools.count(100 * seed)) if small(x)
    )
    assert_passes(replace(trial, target="cpu", pick=0), target=CpuTarget(), device="cpu")


def small(trial):
    return 0 < trial.products < 2**20


@pytest.mark.parametrize(
    ("target", "types", "word"),
    [
        ("cpu-avx512", "float32 float32", "winograd"),
        ("cpu-avx512", "bfloat16 bfloat16", "sliding"),
        ("cpu-amx", "bfloat16 bfloat16", "amx"),
        ("cpu-amx", "bfloat16 bfloat16", "lines"),
        ("cpu-amx", "int8 int8", "amx"),
        ("cpu-amx", "uint8 int8", "amx"),
        ("cpu-avx512-bf16", "bfloat16 bfloat16", "dot"),
        ("cpu-avx512-vnni", "uint8 int8", "dot"),
        ("cpu-avx2-vnni", "int8 int8", "dot"),
        ("cpu-generic", "uint8 uint8", "dot"),
        ("cpu-neon-dot", "int8 int8", "dot"),
        ("cpu-neon", "float16 float16", "winograd"),
    ],
)
def test_instructions_that_this_processor_may_lack(target, types, word):
    trials = (draw_trial(target, seed, word) for seed in range(3000))
    typed = (x for x in trials if f"{x.a.type} {x.b.type}" == types and small(x))
    assert any(word in assert_passes(x, target=target_named(target)).reached for x in typed)


LAYER = Trial(
    interpreted=True,
    inputs=16,
    outputs=16,
    axes=(Axis(5, 3, before=1, after=1), Axis(8, 3, before=1, after=1)),
    **dict.fromkeys(("a", "b", "out"), Stored("bfloat16", "last")),
    epilogue="silu",
    processors=2,
)


@pytest.mark.parametrize("passes", range(1, PASSES))
@pytest.mark.parametrize(
    ("target", "word"), [("cuda-sm90", "halo"), ("xe-pvc", "dpas"), ("cpu-avx512", "staged")]
)
@pytest.mark.one_in(3)
def test_each_pass_keeps_a_real_kernel_right(target, word, passes):
    trial = replace(LAYER, target=target, schedule=word, passes=passes)
    assert word in assert_passes(trial).reached


@pytest.mark.parametrize(
    ("groups", "channels", "word"), [(1, 16, "summing"), (8, 8, "merged"), (12, 4, "merged")]
)
def test_a_channels_first_weight_gradient_can_take_the_other_layouts_candidates(
    groups, channels, word
):
    trial = replace(
        LAYER,
        target="cuda-sm90",
        schedule=word,
        operation="conv_backward_weights",
        groups=groups,
        inputs=channels,
        outputs=channels,
        axes=(Axis(8, 3, before=1, after=1),) * 2,
        **dict.fromkeys(("a", "b", "out"), Stored("bfloat16")),
    )
    assert {word, "copied"} <= set(assert_passes(trial).reached)


def test_the_fuzzer_knows_of_every_pass():
    trace = []
    trial = replace(LAYER, interpreted=False, passes=1)
    lower(planned(trial)[-1].kernels[-1], CpuTarget().capabilities, trace)
    assert len(trace) == 1 + PASSES


@pytest.mark.parametrize("at_end", [False, True])
def test_reading_one_byte_too_far_kills_the_process(at_end):
    if sys.platform == "win32":
        pytest.skip("there are no guard pages on Windows")
    program = f"""if True:
        import ctypes
        from tilewright.fuzz.memory import Placed, Stored
        x = Placed(Stored(at_end={at_end}), (5, 3)).argument
        ctypes.string_at(x.ctypes.data, 60)
        print("inside", flush=True)
        ctypes.string_at(x.ctypes.data + {60 if at_end else -1}, 1)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert done.stdout == b"inside\n"
    assert -done.returncode in (signal.SIGSEGV, signal.SIGBUS)


def test_a_write_between_rows_is_seen():
    placed = Placed(Stored(gap=1), (2, 3))
    placed.argument[...] = 1
    assert placed.damage(is_result=True) is None
    assert placed.damage(is_result=False)
    np.lib.stride_tricks.as_strided(placed.argument, (1, 4))[0, 3] = 0
    assert placed.damage(is_result=True)


def test_shrinking_keeps_only_what_the_fault_needs():
    def fails(trial):
        return trial.outputs > 16 and any(axis.dilation > 1 for axis in trial.axes)

    trials = (draw_trial("cpu-avx2", seed) for seed in itertools.count())
    start = next(x for x in trials if x.operation == "conv" and x.a.type != "float32" and fails(x))
    least = shrink(start, lambda trials: next(filter(fails, trials), None))
    assert least == Trial("cpu-avx2", outputs=17, axes=(Axis(dilation=2),))


def test_the_command_resumes(tmp_path, capsys):
    command = ["fuzz", "--jobs", "1", "--resume", str(tmp_path / "journal"), "--cases"]
    assert execute([*command, "2"]) == execute([*command, "3"]) == 0
    assert capsys.readouterr().out.endswith("3 ok (2 from the journal), 0 faults\n")


def test_a_fault_is_shrunk_to_a_command_that_repeats_it(capsys):
    case = Trial(operation="reorder", axes=(Axis(2), Axis(3)), a=Stored("complex64"), bias=True)
    assert execute(["fuzz", "--jobs", "1", "--replay", case.to_json()]) == 1
    *_, shrunk = (line for line in capsys.readouterr().out.splitlines() if "--replay" in line)
    assert Trial.from_json(shlex.split(shrunk)[-1]) == replace(case, axes=(Axis(),), bias=False)


FOUND = {
    "a weight gradient's terms move along the axis of its taps": Trial(
        "cuda-sm90",
        interpreted=True,
        schedule="transposed",
        operation="conv_backward_weights",
        groups=3,
        axes=(Axis(11, 3, 3), Axis(15, 3, 3)),
        **dict.fromkeys(("a", "b", "out"), Stored("bfloat16", "last")),
    ),
    "a gathered band ends past its rows": Trial(
        "cuda-sm90",
        interpreted=True,
        processors=2,
        pick=763,
        axes=(Axis(5, 11, before=5, after=5), Axis(19, 7, dilation=14, before=17, after=39)),
        is_layer=True,
        **dict.fromkeys("ab", Stored("float8_e5m2")),
    ),
    "a warpgroup of a general kernel starts past the last row": Trial(
        "cuda-sm90",
        interpreted=True,
        pick=12,
        schedule="transposed",
        inputs=16,
        outputs=16,
        axes=(Axis(7, 3, before=1, after=1), Axis(41, 3, before=1, after=1)),
        is_layer=True,
        growth=8,
        **dict.fromkeys(("a", "b", "out"), Stored("bfloat16")),
    ),
    "a thin kernel's window reaches past an axis of size 1": Trial(
        "cuda-sm90",
        interpreted=True,
        schedule="thin",
        operation="conv_backward_data",
        inputs=10,
        outputs=11,
        axes=(Axis(taps=3), Axis(2, 2)),
        **dict.fromkeys(("a", "b", "out"), Stored("bfloat16")),
    ),
    "a halo's last chunk runs on into infinite elements": Trial(
        "cuda-sm90",
        interpreted=True,
        processors=2,
        operation="conv_backward_weights",
        inputs=128,
        outputs=3,
        axes=(Axis(5, 3, before=4, after=-2), Axis(25, 3, before=4, after=-2)),
        b=Stored("bfloat16", specials=3),
        **dict.fromkeys(("a", "out"), Stored("bfloat16")),
        values=6,
    ),
    "a GPU skips a NaN weight that sees only padding": Trial(
        "cuda-sm90",
        interpreted=True,
        groups=2,
        inputs=2,
        axes=(Axis(3, 4, 2), Axis(taps=5, after=1), Axis(taps=3, before=1, after=1)),
        a=Stored("bfloat16", offset=1),
        b=Stored("bfloat16", specials=1),
        out=Stored("bfloat16"),
    ),
    "dequantised weights are rounded no more coarsely than the result": Trial(
        operation="matmul",
        batch=16,
        inputs=64,
        outputs=16,
        a=Stored("bfloat16"),
        b=Stored("int8", scale="0"),
        out=Stored("float16"),
    ),
}


@pytest.mark.parametrize("trial", FOUND.values(), ids=FOUND)
def test_what_the_fuzzer_has_found(trial):
    assert_passes(trial)


def test_a_depthwise_case_is_small_enough_to_interpret():
    trials = [draw_trial("xe-sim", seed) for seed in range(1000)]
    depthwise = (t for t in trials if t.inputs == t.outputs == 1 and t.operation not in ATTENTIONS)
    assert 0 < max(t.products for t in depthwise) <= 2**19
