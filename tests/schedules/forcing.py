"""Overriding the cost model: any choice that it offers must give the right result."""

from dataclasses import replace
from functools import partial

from tilewright.passes.pipeline import lower_program
from tilewright.runtime.recipes import SteeredMachine
from tilewright.schedules.select import build_program
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.cuda.table import SM80, SM90
from tilewright.targets.interpreter.target import InterpreterTarget
from tilewright.targets.xe.table import PVC

TABLES = {"sm90": SM90, "sm90-no-tma": replace(SM90, tma=None), "sm80": SM80, "pvc": PVC}
_MOST_ATTEMPTS = 6
# These are on offer for nearly every problem, and would crowd out the kinds that seldom are.
_COMMON_WEIGHTS = {("plain",): 0.04, ("sliding",): 0.2, ("mma",): 0.3}


def with_processors(table, count):
    """With few processors, a persistent group takes several tiles even of a small problem."""
    return replace(table, rates=replace(table.rates, processors=count))


class RandomChoice:
    """A shortlist in which a kind of choice is no likelier for coming in many tiles.

    With a `keyword`, only choices that have it are taken. `taken` lists the kinds that built.
    """

    def __init__(self, chance, keyword=None):
        self._chance, self._keyword, self.taken = chance, keyword, []

    def __call__(self, choices):
        kinds = {}
        for choice in choices:
            if self._keyword in (None, *choice.kind):
                kinds.setdefault(choice.kind, []).append(choice)
        groups = [kinds[kind] for kind in sorted(kinds)]
        families = [kind[:1] for kind in sorted(kinds)]
        weights = [_COMMON_WEIGHTS.get(family, 1) / families.count(family) for family in families]
        drawn = self._chance.choices(groups, weights, k=_MOST_ATTEMPTS) if groups else []
        # The cheaper a choice is, the likelier users are to get it.
        picks = [group[int(len(group) * self._chance.random() ** 2)] for group in drawn]
        last_resort = [c for c in choices if "plain" in c.kind][:1]
        return [replace(c, build=partial(self._build, c)) for c in picks + last_resort]

    def _build(self, choice, assembly):
        choice.build(assembly)
        self.taken.append(choice.kind)

    def took(self, keyword):
        return any(keyword in kind for kind in self.taken)


def cheapest_with(*words):
    """A shortlist of the choices that have all these keywords; one of them has to build."""
    return lambda choices: [c for c in choices if set(words) <= set(c.kind)]


def lowered(case, table, shortlist=list, known=None):
    program = build_program(case.problem, table, known=known, shortlist=shortlist)
    return lower_program(program, table)


def machine_taking(target, *words, loosens=False):
    """A `target=` for the public functions, which takes the cheapest choice with these keywords."""
    table = target.capabilities

    def plan(recipe):
        return lower_program(recipe.program(machine, cheapest_with(*words)), table)

    machine = SteeredMachine(target, object(), planner=plan, loosens=loosens)
    return machine


def target_for(machine, table):
    return CpuTarget() if machine == "cpu" else InterpreterTarget(table)
