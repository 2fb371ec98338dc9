"""What Intel's Xe GPUs can do, as far as OpenCL C lets a kernel ask for it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilewright.ir.stmt import Action, BlockShape, Transform
from tilewright.ir.types import BF16, F16, F32, F64, S8, S32, Type
from tilewright.plan.capabilities import (
    Block2DRules,
    Capabilities,
    LinearRules,
    MultiplyInstruction,
    Rates,
)
from tilewright.targets.costs import costs_of
from tilewright.tensor.fragment import COPIES, LANE, SLOT, FragmentLayout

_ROWS = (1, 2, 4, 8, 16, 32)
_DPAS_ROWS = 8
_REDUCTION_BYTES = 32


def _shapes(
    bits: int,
    widths: Iterable[int],
    counts: Iterable[int],
    heights: Iterable[int],
    transform: Transform = Transform.PLAIN,
) -> list[BlockShape]:
    return [BlockShape(bits, c, h, w, transform) for w in widths for c in counts for h in heights]


def _rules(reads: list[BlockShape], writes: list[BlockShape]) -> Block2DRules:
    prefetches = [shape for shape in reads if shape.transform is Transform.PLAIN]
    by_action = {Action.LOAD: reads, Action.STORE: writes, Action.PREFETCH: prefetches}
    return Block2DRules(tuple((a, shape) for a, shapes in by_action.items() for shape in shapes))


# cl_intel_subgroup_2d_block_io offers these shapes only.
OPENCL_2D = _rules(
    _shapes(8, [32], (1, 2), _ROWS)
    + _shapes(8, [16], [4], _ROWS[3:])
    + _shapes(16, [16], (1, 2), _ROWS)
    + _shapes(32, [8], (1, 2), _ROWS)
    + _shapes(32, [16], [1], _ROWS)
    + _shapes(8, [16], (1, 2, 4), [32], Transform.VNNI)
    + _shapes(16, [16], (1, 2), (16, 32), Transform.VNNI)
    + _shapes(32, [8], [1], (16, 32), Transform.TRANSPOSE),
    _shapes(8, (16, 32), [1], _ROWS[:4])
    + _shapes(16, [16], [1], _ROWS[:4])
    + _shapes(32, [16], [1], _ROWS[:4]),
)


def hardware_2d() -> Block2DRules:
    """Every shape that the messages themselves allow."""
    reads: list[BlockShape] = _shapes(32, range(1, 9), [1], range(1, 33), Transform.TRANSPOSE)
    writes: list[BlockShape] = []
    for bits in (8, 16, 32):
        word = 32 // bits
        widths = range(word, 16 * word + 1, word)
        reads += _shapes(bits, widths, (1, 2, 4), range(1, 33))
        writes += _shapes(bits, widths, [1], range(1, 9))
        if bits < 32:
            packed = range(word, 33, word)
            reads += _shapes(bits, range(word, 17, word), (1, 2, 4), packed, Transform.VNNI)
    return _rules([s for s in reads if s.count * s.width * s.bits <= 512], writes)


def _dpas(type_: Type, name: str, lanes: int) -> MultiplyInstruction:
    k = _REDUCTION_BYTES // type_.bytes
    # A lane holds its share of each row of a; with fewer k than lanes, rows take turns.
    shared_rows = max(1, lanes // k)
    a = FragmentLayout.of(
        ("k", max(1, k // lanes), SLOT),
        ("k", min(k, lanes), LANE),
        ("m", shared_rows, LANE),
        ("m", _DPAS_ROWS // shared_rows, SLOT),
    )
    return MultiplyInstruction(
        f"dpas.8x{lanes}x{k}.{name}",
        type_,
        type_,
        S32 if type_ is S8 else F32,
        k,
        FragmentLayout.of(("n", lanes, LANE), ("m", _DPAS_ROWS, SLOT)),
        a,
        FragmentLayout.of(("k", k, SLOT), ("n", lanes, LANE)),
        clocks=1,
        spelling=f"intel_sub_group_{name}_{name}_matrix_mad_k{k}",
        reduced_precision=type_ is F32,
    )


def _fma(type_: Type, lanes: int) -> MultiplyInstruction:
    across, copied = FragmentLayout.of(("n", lanes, LANE)), FragmentLayout.of((COPIES, lanes, LANE))
    return MultiplyInstruction(
        f"fma.{type_}", type_, type_, type_, 1, across, copied, across, 1 / 8
    )


def _multiplies(lanes: int) -> tuple[MultiplyInstruction, ...]:
    types = {BF16: "bf16", F16: "f16", S8: "i8"} | ({F32: "tf32"} if lanes == 16 else {})
    matrix = (_dpas(type_, name, lanes) for type_, name in types.items())
    return (*matrix, *(_fma(type_, lanes) for type_ in (F32, F64, S32)))


# The rates are nominal: no Xe device has been measured.
PVC = Capabilities(
    "xe-pvc",
    lanes=16,
    register_bytes=64,
    registers=256,
    processor_registers=8192,
    subgroups=32,
    staging_bytes=128 * 1024,
    cache_line_bytes=64,
    linear=LinearRules(
        slot_bytes=8,
        slots=32,
        block_bytes=512,
        block_load_alignment=8,
        block_store_alignment=16,
        header_bytes_per_slot=8,
    ),
    multiplies=_multiplies(16),
    rates=Rates(64, 1.6, 1000, 64, 512 * 1024, 192 * 2**20),
    costs=costs_of("xe"),
    block_2d=OPENCL_2D,
    prefetches=True,
    functions=frozenset({"exp", "log", "sin", "tanh", "erf"}),
)

BMG = replace(PVC, name="xe-bmg", rates=Rates(20, 2.6, 170, 64, 256 * 1024, 18 * 2**20))

DG2 = replace(
    PVC,
    name="xe-dg2",
    lanes=8,
    register_bytes=32,
    processor_registers=16384,
    staging_bytes=64 * 1024,
    linear=replace(PVC.linear, block_bytes=256, payload_bytes=256),
    multiplies=_multiplies(8),
    rates=Rates(32, 2.1, 260, 64, 192 * 1024, 16 * 2**20),
    block_2d=None,
    has_float64=False,
)
