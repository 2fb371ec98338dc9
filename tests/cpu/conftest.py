import pytest

from tests.cpu.kernels import Machine
from tilewright.targets.cpu import host
from tilewright.targets.cpu.isa import INSTRUCTION_SETS
from tilewright.targets.cpu.target import CpuTarget

RUNNABLE = [name for name, isa in INSTRUCTION_SETS.items() if not host.why_cannot_run(isa)]


@pytest.fixture(params=RUNNABLE)
def machine(request: pytest.FixtureRequest) -> Machine:
    """Each instruction set that this processor can run."""
    return Machine(CpuTarget(request.param))
