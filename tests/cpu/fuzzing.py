"""Random problems by the staged schedule, for every instruction set.

For a longer run than the tests make: `python -m tests.cpu.fuzzing 0 500`.
"""

import sys
import traceback
from dataclasses import replace
from random import Random

from tests.cpu.stand_ins import target_named
from tests.schedules.draws import draw_case
from tests.schedules.forcing import RandomChoice, lowered, with_processors
from tests.schedules.running import assert_right
from tilewright.ir.types import BF16, F16, F32, F64, S8, U8
from tilewright.targets.interpreter.target import InterpreterTarget

# An instruction set, the type of the inputs, and a word of the schedule's label.
KINDS = (
    ("cpu-avx2", F32, "staged"),
    ("cpu-avx2", F32, "winograd"),
    ("cpu-avx512", F32, "staged"),
    ("cpu-avx512", F32, "winograd"),
    ("cpu-amx", BF16, "amx"),
    ("cpu-amx", BF16, "lines"),
    ("cpu-amx", S8, "amx"),
    ("cpu-amx", U8, "amx"),
    ("cpu-avx512-bf16", BF16, "dot"),
    ("cpu-avx512-vnni", U8, "dot"),
    ("cpu-avx2-vnni", S8, "dot"),
    ("cpu-avx2", S8, "dot"),
    ("cpu-generic", U8, "dot"),
    ("cpu-neon-dot", S8, "dot"),
    ("cpu-neon", F16, "winograd"),
    ("cpu-avx2", F64, "staged"),
    ("cpu-avx512", BF16, "sliding"),
)


def _case(chance, type_, products):
    """Unsigned activations meet signed weights."""
    case = draw_case(chance, S8 if type_ is U8 else type_, products)
    first, *others = case.inputs
    return replace(case, inputs=(replace(first, type=type_), *others), reduced_precision=False)


def run_trial(seed, interprets=False):
    name, type_, word = KINDS[seed % len(KINDS)]
    chance, target = Random(seed), target_named(name)
    table = with_processors(target.capabilities, chance.choice([1, 2, 16]))
    # A small cache makes small problems take several blocks.
    rates = replace(table.rates, far_cache_bytes=chance.choice([2**16, 2**18, 2**20]))
    table = replace(table, rates=rates)
    while True:
        case = _case(chance, type_, 2**17 if interprets else 2**23)
        choice = RandomChoice(chance, word)
        try:
            if len(case.inputs) == 2:
                program = lowered(case, table, choice)
                if choice.took(word):
                    assert_right(case, program, InterpreterTarget(table) if interprets else target)
                    return choice.taken
        except Exception as error:
            error.add_note(f"{seed} on {name}: {case} by {choice.taken}")
            raise


if __name__ == "__main__":
    for number in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            print(number, *run_trial(number, interprets="--interpret" in sys.argv), flush=True)
        except Exception:
            traceback.print_exc(-3)
