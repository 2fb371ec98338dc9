"""The CUDA launcher, against a driver that records what it is given."""

import ctypes
import json
from dataclasses import replace
from unittest import mock

import pytest

from tests.runtime.cards import CARDS
from tests.schedules.cases import dense_matmul
from tests.schedules.forcing import cheapest_with, lowered
from tilewright.errors import DeviceError
from tilewright.ir.expr import size_symbol
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import BF16
from tilewright.targets.cuda import launcher
from tilewright.targets.cuda.table import SM90
from tilewright.targets.hosting import host_program_of

ROWS, CONTEXT, STREAM = size_symbol("rows"), 7, 5


class EncodedMap:
    def __init__(self, address, sizes):
        self.word, self.sizes = ctypes.c_uint64(address), sizes

    def getPtr(self):  # noqa: N802
        return ctypes.addressof(self.word)


@pytest.fixture(scope="module")
def program():
    return lowered(dense_matmul(BF16, ROWS, 128, 64), SM90, cheapest_with("wgmma"))


@pytest.fixture
def driver(monkeypatch, program):
    """`launched` has the shape, the stream and each argument's first word, for each launch."""
    (kernel,) = program.kernels
    fake = mock.Mock(launched=[], maps=[], cuuint64_t=int, cuuint32_t=int)
    for name in ("CtxPushCurrent", "ModuleLoadData", "ModuleGetFunction", "FuncSetAttribute"):
        getattr(fake, f"cu{name}").return_value = (0, name)
    fake.cuCtxGetCurrent.return_value = (0, CONTEXT)

    def encode(data_type, rank, address, sizes, *rest):
        fake.maps.append(EncodedMap(address, sizes))
        return 0, fake.maps[-1]

    def replace_address(encoded, address):
        encoded.word.value = address
        return (0,)

    def launch(config, function, table, _):
        shape = [
            getattr(config, f"{kind}Dim{axis}") for kind in ("grid", "block") for axis in "XYZ"
        ]
        shape, stream = [*shape, config.sharedMemBytes], config.hStream
        count = len(kernel.parameters) + len(kernel.tensor_maps)
        cells = (ctypes.c_void_p * count).from_address(table)
        fake.launched.append(
            (shape, stream, [ctypes.c_uint64.from_address(c).value for c in cells])
        )
        return (0,)

    fake.cuTensorMapEncodeTiled.side_effect, fake.cuLaunchKernelEx.side_effect = encode, launch
    fake.cuTensorMapReplaceAddress.side_effect = replace_address
    monkeypatch.setattr(launcher, "cuda", lambda: fake)
    return fake


def executable_for(program):
    stored = json.loads(json.dumps(host_program_of(program)))
    return launcher.CudaExecutable(stored, b"cubin", replace(CARDS[90], context=CONTEXT))


@pytest.mark.parametrize("rows", [1, 777, 10**6])
def test_a_launch_has_what_the_ir_says(rows, program, driver):
    (kernel,), run = program.kernels, executable_for(program)
    for addresses in ([64, 128, 192], [256, 128, 192], [256, 128, 192]):
        run(addresses, [rows], stream=STREAM)
        values = {ROWS: rows, **kernel.derive({ROWS: rows})}
        values |= dict(zip(program.arrays, addresses, strict=True))
        words = [values[p] for p in (*kernel.parameters, *(m.pointer for m in kernel.tensor_maps))]
        groups = int(substitute(kernel.groups, {ROWS: rows}))
        shape = [groups, 1, 1, kernel.subgroups * 32, 1, 1, kernel.staging_bytes]
        assert driver.launched[-1] == (shape, STREAM, words)
    sizes = [[int(substitute(n, {ROWS: rows})) for n in m.sizes] for m in kernel.tensor_maps]
    assert [encoded.sizes for encoded in driver.maps] == sizes
    assert driver.cuTensorMapReplaceAddress.call_count == 1


def test_another_context_is_put_back_even_after_a_failure(program, driver):
    run = executable_for(program)
    driver.cuCtxGetCurrent.return_value = (0, 0)
    driver.cuLaunchKernelEx.side_effect = [(mock.Mock(),)]
    with pytest.raises(DeviceError, match="CUDA failed"):
        run([64, 128, 192], [8])
    assert driver.cuCtxPushCurrent.call_count == driver.cuCtxPopCurrent.call_count == 2
