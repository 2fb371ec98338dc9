"""The ResNet-18 example, on a narrow network of random weights so that nothing is downloaded."""

import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")
Image = pytest.importorskip("PIL.Image")

EXAMPLE = Path(__file__).parents[2] / "examples/classify.py"
WIDTH = 16


def random_weights():
    torch.manual_seed(0)
    layers = [("conv1", "bn1", 3, 7)]
    for stage in (1, 2, 3, 4):
        for name in (f"layer{stage}.0", f"layer{stage}.1"):
            layers += [(f"{name}.conv{i}", f"{name}.bn{i}", WIDTH, 3) for i in (1, 2)]
        layers.append((f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", WIDTH, 1))
    weights = {"fc.weight": torch.randn(10, WIDTH) / WIDTH, "fc.bias": torch.randn(10) / 10}
    for conv, norm, inputs, size in layers:
        weights[f"{conv}.weight"] = torch.randn(WIDTH, inputs, size, size) / size / inputs**0.5
        weights |= {f"{norm}.{p}": torch.rand(WIDTH) + 0.5 for p in ("weight", "running_var")}
        weights |= {f"{norm}.{p}": torch.randn(WIDTH) / 4 for p in ("bias", "running_mean")}
    return weights


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_fused_network_gives_pytorchs_top_five(tmp_path, device):
    safetensors.save_file(random_weights(), tmp_path / "weights")
    Image.radial_gradient("L").resize((300, 200)).save(tmp_path / "picture.png")
    arguments = [EXAMPLE, "picture.png", "--weights", "weights", "--device", device]
    done = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    schedules, top_five, _ = done.stdout.split("\n\n")
    assert len(schedules.splitlines()) == 21
    for row in top_five.splitlines()[1:]:
        ours, theirs = (float(word[:-1]) for word in row.split() if word.endswith("%"))
        assert ours == pytest.approx(theirs, abs=0.02 if device == "cpu" else 0.5)
