"""Plants faults in a copy of the compiler, one at a time, and checks that the tests catch each.

python scripts/plant_faults.py [WORD ...]    # all, or those whose names have one of the words
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
FUZZ = "tests/trust/test_fuzz.py"
FORMS = "tests/schedules/test_hopper_forms.py"


class Fault(NamedTuple):
    """`tests` only saves time: they are part of what CI runs."""

    name: str
    file: str
    right: str
    wrong: str
    tests: str


FAULTS = [
    Fault(
        "a dropped mask",
        "plan/linear.py",
        "view.test(coord + place, masks)",
        "view.test(coord + place, masks[1:])",
        FUZZ,
    ),
    Fault(
        "a tap off by one",
        "problems/phases.py",
        "return run.first_tap + phase + tap * self._period",
        "return phase + tap * self._period",
        FUZZ,
    ),
    Fault(
        "a proof off by one",
        "ir/arith.py",
        "if difference.high < 0 or difference.low >= 0:",
        "if difference.high < 0 or difference.low >= -1:",
        "tests/spec/test_simplifier_laws.py",
    ),
    Fault(
        "a fact read too strongly",
        "ir/requirements.py",
        "return x, (x.low, int(value) - 1, 1)",
        "return x, (x.low, int(value) - 2, 1)",
        "tests/spec/test_simplifier_laws.py",
    ),
    Fault(
        "an alignment that was not proved",
        "plan/run.py",
        "view.pointer.multiple % alignment == 0 and prover.requires_multiple(first, alignment)",
        "view.pointer.multiple % alignment == 0",
        f"{FUZZ} -k interpreter",
    ),
    Fault(
        "a missing barrier",
        "builder/pipeline.py",
        "        k.barrier()\n        grid",
        "        grid",
        f"{FUZZ} -k interpreter",
    ),
    Fault(
        "a missing proxy fence",
        "builder/ring.py",
        "    k.emit(Fence(FenceKind.PROXY))\n    k.barrier(1)",
        "    k.barrier(1)",
        FORMS,
    ),
    Fault(
        "a slot refilled a phase early",
        "builder/ring.py",
        "partial(k.emit, AwaitMbarrier(self._empty + own, 1 - self._parity))",
        "lambda: None",
        FORMS,
    ),
    Fault(
        "staging buffers that overlap",
        "passes/assign_staging.py",
        "round_up(offsets[other] + other.bytes, buffer.alignment)",
        "round_up(offsets[other] + other.bytes - 16, buffer.alignment)",
        f"{FUZZ} -k interpreter",
    ),
    Fault(
        "an offset that is not wound back",
        "passes/reduce_strength.py",
        "travelled[terms] = stride * trips",
        "travelled[terms] = stride * (trips - 1)",
        FUZZ,
    ),
    Fault(
        "a 32-bit index past 2^31",
        "targets/cfamily/expressions.py",
        "range(-(2**31) + 1, 2**31)",
        "range(-(2**31) + 1, 2**32)",
        "tests/trust/test_overflow.py",
    ),
    Fault(
        "an infinity spread by zeros",
        "tiles/passes/pipeline.py",
        "    run(redo_nans)\n",
        "",
        FORMS,
    ),
]


def planted(fault: Fault) -> str:
    text = (ROOT / "src/tilewright" / fault.file).read_text(encoding="utf-8")
    if text.count(fault.right) != 1:
        raise ValueError(f"{fault.file} no longer has one place for {fault.name}")
    return text.replace(fault.right, fault.wrong)


def catcher(fault: Fault) -> str | None:
    """The first test that fails."""
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        for folder in ("src", "tests"):
            shutil.copytree(ROOT / folder, copy / folder)
        shutil.copy(ROOT / "pyproject.toml", copy)
        (copy / "src/tilewright" / fault.file).write_text(planted(fault), encoding="utf-8")
        # In a worker, so that a test which kills its process is named too.
        command = [sys.executable, "-m", "pytest", "-qx", "-n1", "--tb=no", *fault.tests.split()]
        environment = {**os.environ, "PYTHONPATH": str(copy / "src"), "COLUMNS": "200"}
        done = subprocess.run(
            command, cwd=copy, env=environment, capture_output=True, text=True, check=False
        )
    return next((x[7:] for x in done.stdout.splitlines() if x.startswith("FAILED ")), None)


def main(words: list[str]) -> int:
    missed = 0
    for fault in FAULTS:
        if not words or any(word in fault.name for word in words):
            test = catcher(fault)
            missed += test is None
            print(f"{fault.name}: {test or 'NOT CAUGHT'}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
