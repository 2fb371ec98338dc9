"""Each hardware rule, broken on purpose. Intel's compiler would accept all of these."""

import numpy as np
import pytest

from tests.xe.support import RESULT, SOURCE, aligned, loaded
from tilewright.builder.kernel import Builder
from tilewright.errors import ExecutionError, KernelError
from tilewright.ir.arith import as_index
from tilewright.ir.expr import size_symbol
from tilewright.ir.stmt import Action, BlockShape, Send, Send2D, Transform
from tilewright.ir.types import U16, U32
from tilewright.targets.interpreter.target import InterpreterTarget
from tilewright.targets.xe.table import DG2, PVC
from tilewright.targets.xe.target import XeTarget

LEGAL = {"offset": 0, "width": 64, "height": 8, "pitch": 64, "x": 0, "y": 0}
FIELDS = tuple(size_symbol(name, low=0) for name in LEGAL)
BLOCK = BlockShape(16, 1, 8, 16)
SURFACE = aligned(np.arange(1024, dtype=np.uint16).reshape(-1, 32))
BROKEN_SURFACES = [
    ({"offset": 32}, "base"),
    ({"width": 60}, "width"),
    ({"width": 2**24 + 4, "pitch": 2**24 + 16}, "width"),
    ({"width": 66, "pitch": 80}, "width"),
    ({"height": 0}, "height"),
    ({"height": 2**24 + 1}, "height"),
    ({"width": 128}, "pitch"),
    ({"pitch": 72}, "pitch"),
    ({"pitch": 2**24}, "pitch"),
    ({"x": 1}, "x"),
]


def copier(target, action=Action.LOAD):
    """Copies a block, with the surface of one action's message given at launch."""
    k = Builder("copy", target.capabilities, 1)
    slots, result = k.registers("block", U16, 8).slots, aligned(np.zeros_like(SURFACE))
    for each, pointer in ((Action.PREFETCH, SOURCE), (Action.LOAD, SOURCE), (Action.STORE, RESULT)):
        fields = FIELDS if each is action else map(as_index, LEGAL.values())
        k.emit(Send2D(each, BLOCK, pointer, *fields, slots * (each is not Action.PREFETCH), 1))
    return loaded(target, k.finish(), SURFACE, result, FIELDS), result


@pytest.fixture(scope="module", params=["xe-sim", "stand-ins"])
def target(request):
    if request.param == "xe-sim":
        return InterpreterTarget(PVC)
    request.getfixturevalue("emulation")
    return XeTarget("xe-pvc")


@pytest.fixture(scope="module", params=[Action.LOAD, Action.STORE, Action.PREFETCH], ids=str)
def copy(request, target):
    return copier(target, request.param)


@pytest.mark.parametrize(("changes", "rule"), BROKEN_SURFACES, ids=str)
def test_a_surface_that_breaks_a_rule_is_caught(copy, changes, rule):
    run, result = copy
    with pytest.raises(ExecutionError, match=f"(surface's|needs a|needs|:) {rule} "):
        run(*(LEGAL | changes).values())
    run(*LEGAL.values())
    np.testing.assert_array_equal(result[:8, :16], SURFACE[:8, :16])


def test_a_2d_message_needs_sixteen_lanes(target):
    narrow = XeTarget("xe-dg2") if isinstance(target, XeTarget) else InterpreterTarget(DG2)
    with pytest.raises(ExecutionError, match=r"16 lanes|does not support a 2D"):
        copier(narrow)[0](*LEGAL.values())


def simulate(caps, type_, count, message):
    k = Builder("broken", caps, 1)
    slots = k.registers("data", type_, count).slots[:count]
    for slot in slots:
        k.assign(slot, 0)
    k.emit(message(k, slots))
    k.emit(Send(Action.STORE, False, type_, 1, RESULT, k.lane * 4, slots[:1]))
    loaded(InterpreterTarget(caps), k.finish(), SURFACE, aligned(np.zeros_like(SURFACE)))()


@pytest.mark.parametrize(
    ("action", "shape"),
    [
        (Action.LOAD, BlockShape(16, 1, 64, 16)),
        (Action.LOAD, BlockShape(16, 1, 3, 16)),
        (Action.LOAD, BlockShape(16, 1, 8, 64)),
        (Action.LOAD, BlockShape(16, 4, 8, 16)),
        (Action.LOAD, BlockShape(64, 1, 8, 8)),
        (Action.LOAD, BlockShape(32, 1, 16, 16, Transform.VNNI)),
        (Action.LOAD, BlockShape(16, 1, 16, 8, Transform.TRANSPOSE)),
        (Action.LOAD, BlockShape(32, 1, 16, 16, Transform.TRANSPOSE)),
        (Action.LOAD, BlockShape(32, 2, 16, 8, Transform.TRANSPOSE)),
        (Action.STORE, BlockShape(16, 1, 16, 16)),
        (Action.STORE, BlockShape(16, 2, 8, 16)),
        (Action.STORE, BlockShape(16, 1, 8, 16, Transform.VNNI)),
    ],
    ids=str,
)
def test_a_block_shape_that_does_not_exist_is_caught(action, shape):
    fields = list(map(as_index, LEGAL.values()))
    with pytest.raises(ExecutionError, match="does not support a 2D"):
        simulate(PVC, U16, 8, lambda k, slots: Send2D(action, shape, RESULT, *fields, slots, 1))


def test_a_2d_message_to_local_memory_is_caught():
    fields = list(map(as_index, LEGAL.values()))

    def message(k, slots):
        return Send2D(Action.STORE, BLOCK, k.staging("tile", 512, 64), *fields, slots, 1)

    with pytest.raises((ExecutionError, KernelError), match="global"):
        simulate(PVC, U16, 8, message)


@pytest.mark.parametrize("caps", [PVC, DG2], ids=lambda caps: caps.name)
@pytest.mark.parametrize(
    ("action", "is_block", "count", "offset", "rule"),
    [
        (Action.LOAD, True, 1, lambda lane: 2, "misaligned"),
        (Action.STORE, True, 1, lambda lane: 8, "misaligned"),
        (Action.LOAD, True, 16, lambda lane: 0, "payload"),
        (Action.LOAD, False, 4, lambda lane: lane * 16, "slot of 16 bytes"),
        (Action.LOAD, False, 2, lambda lane: lane * 8 + 4, "misaligned"),
        (Action.ATOMIC_ADD, False, 2, lambda lane: lane * 8, "atomics of several"),
        (Action.LOAD, True, 1, lambda lane: SURFACE.nbytes - 16, "out of bounds"),
    ],
)
def test_a_1d_message_that_breaks_a_rule_is_caught(caps, action, is_block, count, offset, rule):
    def message(k, slots):
        return Send(action, is_block, U32, count, RESULT, as_index(offset(k.lane)), slots)

    with pytest.raises(ExecutionError, match=rule):
        simulate(caps, U32, count, message)
