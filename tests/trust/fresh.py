"""Running a function of the tests in a new process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TIMEOUT_SECONDS = 300  # only a hang takes so long

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def start(function, *arguments, wrapper=(), **environment):
    call = f"{function.__name__}(*{arguments!r})"
    program = f"import json, {function.__module__} as m; print(json.dumps(m.{call}))"
    return subprocess.Popen(
        [*wrapper, sys.executable, "-c", program],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Its exit status, its output and its errors."""
    try:
        output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    return process.returncode, output, errors


def result_of(process):
    status, output, errors = finish(process)
    assert status == 0, output + errors
    return json.loads(output)


def run(function, *arguments, **environment):
    return result_of(start(function, *arguments, **environment))
