"""The capability tables of CPUs. A lane is 32 bits of a vector register.

The rates here are those of a typical core; `host.capabilities` puts in this machine's.
"""

from __future__ import annotations

from tilewright.ir.types import F32, F64, S32
from tilewright.plan.capabilities import Capabilities, LinearRules, MultiplyInstruction, Rates
from tilewright.tensor.fragment import COPIES, LANE, FragmentLayout

KIB = 1024
ZERO_PAGE_BYTES = 64 * KIB


def _multiplies(lanes: int) -> tuple[MultiplyInstruction, ...]:
    row = FragmentLayout.of(("n", lanes, LANE))
    splat = FragmentLayout.of((COPIES, lanes, LANE))
    # A core has two FMA units. A float64 value fills two registers.
    return tuple(
        MultiplyInstruction(f"fma.{type_}", type_, type_, type_, 1, row, splat, row, clocks)
        for type_, clocks in ((F32, 0.5), (F64, 1.0), (S32, 1.0))
    )


def _table(name: str, lanes: int, registers: int) -> Capabilities:
    return Capabilities(
        name=name,
        lanes=lanes,
        register_bytes=lanes * 4,
        registers=registers,
        processor_registers=registers,
        subgroups=1,
        staging_bytes=256 * KIB,
        cache_line_bytes=64,
        linear=LinearRules(slot_bytes=0, slots=lanes, block_bytes=lanes * 8, block_lane_masks=True),
        multiplies=_multiplies(lanes),
        rates=Rates(
            processors=8,
            clock_ghz=3.0,
            memory_bytes_per_clock=16.0,
            cache_bytes_per_clock=32.0,
            near_cache_bytes=32 * KIB,
            far_cache_bytes=1024 * KIB,
        ),
        zero_page_bytes=ZERO_PAGE_BYTES,
    )


AVX2 = _table("cpu-avx2", lanes=8, registers=16)
AVX512 = _table("cpu-avx512", lanes=16, registers=32)
NEON = _table("cpu-neon", lanes=4, registers=32)
GENERIC = _table("cpu-generic", lanes=4, registers=16)
