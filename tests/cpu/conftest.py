from dataclasses import replace

import pytest

from tests.cpu.kernels import Machine
from tilewright.ir.kernel import Program
from tilewright.targets.cpu import host
from tilewright.targets.cpu.isa import INSTRUCTION_SETS
from tilewright.targets.cpu.target import CpuTarget


class Transplanted(CpuTarget):
    """Compiles for another processor, then runs the same LLVM text as this one's code."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.foreign, own = CpuTarget(name), host.best_instruction_set()
        self.isa = replace(
            self.isa,
            architecture=own.architecture,
            level=own.level,
            required=own.required,
            converts_float16=own.converts_float16,
        )

    def compile(self, program: Program, triple: str | None = None) -> bytes:
        assert self.foreign.compile(program, triple)
        return super().compile(program, triple)


@pytest.fixture(params=INSTRUCTION_SETS)
def machine(request: pytest.FixtureRequest) -> Machine:
    is_foreign = host.why_cannot_run(INSTRUCTION_SETS[request.param])
    return Machine((Transplanted if is_foreign else CpuTarget)(request.param))
