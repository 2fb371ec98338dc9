"""The random trials on a real GPU: the interpreter's own sizes, and larger ones."""

import pytest

from tests.schedules.fuzzing import draw_trial
from tests.schedules.running import assert_right, on_gpu
from tilewright.ir.types import BF16, F16, F32
from tilewright.targets.cuda.driver import open_device
from tilewright.targets.cuda.target import CudaTarget

pytestmark = pytest.mark.gpu

TYPES = (BF16, F16, BF16, F32, BF16)
TRIALS = [
    pytest.param(machine, seed, type_, scale, id=f"{machine}-{seed}-{type_}-x{scale}")
    for machine, count in {"sm90": 90, "sm90-no-boxes": 33, "sm80": 27}.items()
    for seed in range(count)
    for type_, scale in [(TYPES[seed % len(TYPES)], (1, 3, 6)[seed % 3])]
]


@pytest.mark.parametrize(("machine", "seed", "type_", "scale"), TRIALS)
def test_a_random_choice_is_right_on_the_gpu(machine, seed, type_, scale):
    if machine != "sm80" and open_device(0).compute_capability != 90:
        pytest.skip("needs a Hopper GPU")
    trial = draw_trial(machine, seed, type_, scale)
    program = trial.program()
    print(trial)
    assert_right(trial.case, program, CudaTarget(trial.table.name, 0, trial.table), on_gpu)
