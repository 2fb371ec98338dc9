"""Real kernels are built by the general machinery, which is no exhibit kept beside them."""

import json
import subprocess
import sys
from pathlib import Path

LEAST_SHARE = 0.8


def test_compiling_the_suites_executes_most_of_the_core():
    """In a new process, where nothing has been imported or remembered yet."""
    command = [sys.executable, Path(__file__).with_name("compile_suites.py"), str(LEAST_SHARE)]
    shares = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert set(shares) == {"tensor", "plan", "passes"}
    assert min(shares.values()) >= LEAST_SHARE, shares
