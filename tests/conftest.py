"""What every test shares: the markers, caches, outside inputs, and Hypothesis's settings."""

import gc
import importlib.util
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from random import Random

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


def _thin_out(items: list[pytest.Item]) -> None:
    """A test with `one_in(n)` keeps that share of its cases. The others count as slow."""
    cases = defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("one_in")) and not item.get_closest_marker("gpu"):
            cases[item.nodeid.partition("[")[0], *mark.args].append(item)
    for (name, n), own in cases.items():
        for item in Random(name).sample(own, len(own) - math.ceil(len(own) / n)):
            item.add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    _thin_out(items)
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu and not _has_gpu():
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason="needs PyTorch with a CUDA device"))


@pytest.fixture(scope="module", autouse=True)
def _short_collections() -> None:
    """Or each full collection walks over all of PyTorch, and all that earlier tests left cached."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def _cache_folders(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Iterator[Path]]:
    """Keeps fixtures of wider scope out of the user's cache too."""
    root = tmp_path_factory.mktemp("caches")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_DIR", str(root / "fixtures"))
        yield (root / str(number) for number in itertools.count())


@pytest.fixture(autouse=True)
def cache_folder(_cache_folders: Iterator[Path]) -> Iterator[Path]:
    """Each test has a disk cache of its own, so that none can see what another has patched."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_DIR", str(folder := next(_cache_folders)))
        yield folder


@pytest.fixture(scope="session")
def shared() -> Path:
    """The folder beside the checkout that holds other projects' test inputs."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no ../shared folder of outside inputs")
    return folder
