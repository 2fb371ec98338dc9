"""Two hundred steps of training follow PyTorch's loss curve."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.torch.support import holding
from tests.torch.training import ROUTES, STEPS, losses, network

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


def _curve_under_autocast(route):
    """Of a network that is large enough for a GPU's own cuts. It learns the brightest channel."""
    torch.manual_seed(0)
    convolutions = (nn.Conv2d(n, 64, 3, padding=1, bias=False) for n in (8, 64))
    norms = nn.BatchNorm2d(64), nn.GroupNorm(8, 64)
    blocks = [x for pair in zip(convolutions, norms, strict=True) for x in (*pair, nn.SiLU())]
    encoder = nn.TransformerEncoderLayer(64, 2, 256, 0, "gelu", batch_first=True, norm_first=True)

    def forward(m, x):
        return m.head(m.encoder(m.blocks(x).flatten(2).mT).mean(1))

    parts = {"blocks": nn.Sequential(*blocks), "encoder": encoder, "head": nn.Linear(64, 8)}
    model, curve = holding(forward, **parts).cuda().train(), []
    run, optimiser = route(model), torch.optim.SGD(model.parameters(), 0.02, 0.9)
    for _ in range(STEPS):
        labels = torch.randint(8, (32,), device="cuda")
        bright = nn.functional.one_hot(labels, 8)[..., None, None] / 3
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(
                run(torch.randn(32, 8, 32, 32, device="cuda") + bright), labels
            )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
    return np.array(curve)


@pytest.mark.gpu
def test_under_autocast_it_follows_eager_and_repeats_its_bits(fresh_dynamo):
    expected = _curve_under_autocast(lambda model: model)
    ours, again = (_curve_under_autocast(ROUTES["compile"]) for _ in range(2))
    assert expected[-20:].mean() < expected[:20].mean() / 2
    np.testing.assert_allclose(*(x.reshape(10, -1).mean(1) for x in (ours, expected)), atol=0.05)
    np.testing.assert_array_equal(ours, again)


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
