"""A fuzz trial's lowered programs, for tests that look at them and run nothing."""

from tilewright.fuzz.running import run_trial
from tilewright.fuzz.steering import named_target


class _Keeper:
    def __init__(self, target):
        self.capabilities, self.programs = target.capabilities, []

    def load(self, program, extents=()):
        self.programs.append(program)
        return lambda *arguments: None


def planned(trial):
    keeper = _Keeper(named_target(trial.target))
    finding = run_trial(trial, keeper)
    assert finding.status in ("ok", "wrong"), finding.message
    return keeper.programs
