"""Stands in for a new process, which has the disk cache but nothing in memory."""

import pytest

from tilewright.api.dispatch import forget_signatures
from tilewright.runtime import compiling


@pytest.fixture
def restart(monkeypatch):
    def forget_builds():
        monkeypatch.setattr(compiling, "_BUILDS", {})
        monkeypatch.setattr(compiling, "_PREPARATIONS", {})
        forget_signatures()

    forget_builds()
    yield forget_builds
    forget_signatures()
