"""Each kind of machine's cost constants, as data. `plan/costs.py` says how they are used."""

from pathlib import Path

from tilewright.plan.costs import Costs


def costs_of(machine: str) -> Costs:
    return Costs(Path(__file__).with_name(f"{machine}.json"))
