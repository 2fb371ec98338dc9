"""Fits a target's cost constants to the times of drawn layers, and reports how well they choose.

    python scripts/fit_costs measure cuda fit.jsonl --seed 1 --problems 400
    python scripts/fit_costs fit fit.jsonl --write new.json
    python scripts/fit_costs measure cuda check.jsonl --seed 2 --also new.json
    python scripts/fit_costs measure cuda suite.jsonl --suite gpu --candidates 0 --also new.json
    python scripts/fit_costs report check.jsonl suite.jsonl

Only `measure` needs the device. If the report favours them, the new constants replace the target's
file in `src/tilewright/targets/costs`. The times behind those files are in `times`.
"""

import argparse
import math
from pathlib import Path

import records

from tilewright.errors import TilewrightError
from tilewright.targets.cpu.cores import usable_cores


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "fit_costs", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = top.add_subparsers(dest="command", required=True)

    add = commands.add_parser("measure", help="time the candidates of drawn layers").add_argument
    add("target", help="cpu, cuda, or one of their variants")
    add("file", type=Path, help="the times are added to it, so a run can be resumed")
    add("--seed", type=int, default=1)
    add("--attention", action="store_true", help="draw attention, in place of other layers")
    add("--problems", type=int, default=200)
    add("--candidates", type=int, default=12, help="for each problem, beside the model's choice")
    add("--also", type=Path, action="append", default=[], help="time these constants' choice too")
    add("--suite", help="a suite's layers in place of drawn ones; they are never fitted to")
    add("--types", help="with --suite, as for `tilewright bench --dt`")
    add("--dir", default="fwd,bwd_d,bwd_w", help="with --suite")
    add("--jobs", type=int, default=usable_cores(), help="processes that compile")
    add("--seconds", type=float, default=math.inf, help="stop after so long")
    add("--builds", type=Path, help="a folder that keeps the compiled code between runs")
    add("--compile-only", action="store_true", help="only fill that folder")

    add = commands.add_parser("fit", help="fit constants to measurements").add_argument
    add("files", type=Path, nargs="+", help="of machines that are to share their constants")
    add("--start", type=Path, help="the constants to stay near; by default, the target's")
    add("--stiffness", type=float, default=1.0, help="how near")
    add("--only", default="", help="a pattern of the `Section.constant`s that may change")
    add("--write", type=Path)

    add = commands.add_parser("report", help="each choice's time over the best one").add_argument
    add("files", type=Path, nargs="+")
    return top


def main() -> None:
    options = parser().parse_args()
    if options.command == "measure":
        import measuring

        measuring.measure(options)
        records.report(options.file)
    elif options.command == "fit":
        import fitting  # with SciPy, which the machine that measures need not have

        fitting.fit(options)
    else:
        for file in options.files:
            records.report(file)


if __name__ == "__main__":
    try:
        main()
    except (TilewrightError, OSError) as error:
        raise SystemExit(f"fit_costs: {error}") from None
