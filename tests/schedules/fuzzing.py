"""One seed gives a problem, a type, a machine and a choice of schedule.

To try more seeds than the tests do: `python -m tests.schedules.fuzzing sm90,cpu 1000 1200`.
"""

import sys
import traceback
from dataclasses import dataclass
from random import Random

from tests.schedules.cases import Case
from tests.schedules.draws import draw_case
from tests.schedules.forcing import TABLES, RandomChoice, lowered, with_processors
from tests.schedules.running import assert_right
from tilewright.ir.types import BF16, F16, F32, F64, S8
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.interpreter.target import InterpreterTarget

_GPU_TYPES = (BF16,) * 6 + (F16, F16, F32, F32, F32, F64, S8)
_CPU_TYPES = (F32,) * 6 + (F64, BF16, F16, S8)


@dataclass(frozen=True)
class Trial:
    case: Case
    table: Capabilities
    choice: RandomChoice

    def program(self):
        return lowered(self.case, self.table, self.choice)

    def __str__(self):
        return f"{self.case} on {self.table.rates.processors} processors by {self.choice.taken}"


def draw_trial(machine, seed, type_=None, scale=1):
    chance = Random(f"{machine} {seed}")
    on_cpu = machine == "cpu"
    drawn_type = chance.choice(_CPU_TYPES if on_cpu else _GPU_TYPES)
    type_ = type_ or drawn_type
    # The interpreter is slow at products that no matrix instruction takes.
    products = 2**24 if on_cpu else 2**21 if type_.bits <= 16 else 2**18
    case = draw_case(chance, type_, products if scale == 1 else 2**31, scale)
    table = CpuTarget().capabilities if on_cpu else TABLES[machine]
    processors = chance.choice([2, 8 if on_cpu else table.rates.processors])
    return Trial(case, with_processors(table, processors), RandomChoice(chance))


def target_for(machine, table, seed=0):
    return CpuTarget() if machine == "cpu" else InterpreterTarget(table, seed)


def run_trial(machine, seed):
    trial = draw_trial(machine, seed)
    try:
        assert_right(trial.case, trial.program(), target_for(machine, trial.table, seed))
    except Exception as error:
        error.add_note(f"{machine} {seed}: {trial}")
        raise
    return trial


if __name__ == "__main__":
    for number in range(int(sys.argv[2]), int(sys.argv[3])):
        for name in sys.argv[1].split(","):
            try:
                print(name, number, *run_trial(name, number).choice.taken, flush=True)
            except Exception:
                traceback.print_exc(-3)
