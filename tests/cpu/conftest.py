import pytest

from tests.cpu.kernels import Machine
from tests.cpu.stand_ins import target_named
from tilewright.targets.cpu.isa import INSTRUCTION_SETS


@pytest.fixture(params=[name for name, isa in INSTRUCTION_SETS.items() if not isa.extensions])
def machine(request: pytest.FixtureRequest) -> Machine:
    return Machine(target_named(request.param))
