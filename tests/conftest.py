"""What every test shares: the `gpu` marker, outside inputs, and Hypothesis's settings."""

import importlib.util
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# An example may compile a kernel, so none has a deadline.
settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=2000, derandomize=False
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def _has_gpu() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu and not _has_gpu():
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason="needs PyTorch with a CUDA device"))


@pytest.fixture(scope="session")
def shared() -> Path:
    """The folder beside the checkout that holds other projects' test inputs."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no ../shared folder of outside inputs")
    return folder
