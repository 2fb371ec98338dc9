"""An OpenCL queue for the tests that run emitted kernels, and a way to choose staged ones."""

import pytest

from tilewright.errors import DeviceError
from tilewright.schedules import select
from tilewright.targets.xe import devices


@pytest.fixture(scope="session")
def queue():
    try:
        return devices.default_queue()
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def emulation(queue):
    if not devices.is_emulated(queue.device):
        pytest.skip("needs a CPU runtime, where a broken rule is caught and does no harm")


@pytest.fixture
def staged_operands(monkeypatch):
    """Whatever the cost model would take for a problem so small."""
    every = select.contraction_candidates

    def staged(*arguments):
        return [c for c in every(*arguments) if "by m2 n2" in c.label and ", staged" in c.label]

    monkeypatch.setattr(select, "contraction_candidates", staged)
