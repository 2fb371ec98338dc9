"""Two hundred steps of training follow PyTorch's loss curve."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.torch.training import ROUTES, losses, network

SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def expected():
    curve, _ = losses(network())
    assert np.mean(curve[-20:]) < np.mean(curve[:20]) / 5
    return curve


@pytest.mark.parametrize("route", ["optimize", pytest.param("compile", marks=SLOW)])
def test_alone(route, device, expected, fresh_dynamo):
    curve, share = losses(ROUTES[route](network().to(device)))
    np.testing.assert_allclose(curve, expected, atol=1e-4)
    assert share == 1


@pytest.mark.parametrize(
    "setups",
    [("optimize-ddp",), pytest.param(("optimize-fsdp", "compile-ddp", "compile-fsdp"), marks=SLOW)],
    ids="+".join,
)
def test_in_two_processes_that_share_a_cache(setups, expected, tmp_path):
    command = [sys.executable, "-m", "tests.torch.training"]
    options = {"cwd": Path(__file__).parents[2], "env": {**os.environ, "OMP_NUM_THREADS": "1"}}
    ranks = [
        subprocess.Popen(
            [*command, rank, tmp_path / "store", *setups], stdout=subprocess.PIPE, **options
        )
        for rank in "01"
    ]
    try:
        results = [json.loads(rank.communicate(timeout=600)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for setup in setups:
        curves, shares = zip(*(result[setup] for result in results), strict=True)
        np.testing.assert_allclose(np.mean(curves, axis=0), expected, atol=1e-4)
        assert shares == (1, 1), setup
