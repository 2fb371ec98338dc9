"""The capability tables of CPUs. A lane is 32 bits of a vector register.

The rates here are those of a typical core; `host.capabilities` puts in this machine's.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.types import BF16, F32, F64, S8, S16, S32, U8, Type
from tilewright.plan.capabilities import Capabilities, LinearRules, MultiplyInstruction, Rates
from tilewright.targets.costs import costs_of
from tilewright.tensor.fragment import COPIES, LANE, SLOT, FragmentLayout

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


def _table(lanes: int, registers: int) -> Capabilities:
    return Capabilities(
        name="",
        lanes=lanes,
        register_bytes=lanes * 4,
        registers=registers,
        processor_registers=registers,
        subgroups=1,
        staging_bytes=8192 * KIB,
        cache_line_bytes=64,
        linear=LinearRules(
            0, slots=lanes, block_bytes=lanes * 8, row_bytes=4, block_lane_masks=True
        ),
        multiplies=_multiplies(lanes),
        rates=Rates(
            processors=8,
            clock_ghz=3.0,
            memory_bytes_per_clock=16.0,
            cache_bytes_per_clock=32.0,
            near_cache_bytes=32 * KIB,
            far_cache_bytes=1024 * KIB,
        ),
        costs=costs_of("cpu"),
        stages_in_cache=True,
        zero_page_bytes=ZERO_PAGE_BYTES,
    )


def _dot(lanes: int, a: Type, b: Type, spelling: str, clocks: float = 0.5) -> MultiplyInstruction:
    """Each lane adds the products of a word of `a`, which all share, and its own word of `b`."""
    word, total = ("k", 4 // a.bytes, SLOT), S32 if a.is_integer else F32
    row = FragmentLayout.of(("n", lanes, LANE))
    splat, words = (FragmentLayout.of(word, (dim, lanes, LANE)) for dim in (COPIES, "n"))
    name = f"dot.{a}.{b}"
    return MultiplyInstruction(name, a, b, total, word[1], row, splat, words, clocks, spelling)


def _amx(a: Type, b: Type, spelling: str) -> MultiplyInstruction:
    """A tile has sixteen rows of 64 bytes. Its rows are the lanes."""
    word, total = 4 // a.bytes, S32 if a.is_integer else F32
    accumulator = FragmentLayout.of(("n", 16, SLOT), ("m", 16, LANE))
    left = FragmentLayout.of(("k", 16 * word, SLOT), ("m", 16, LANE))
    right = FragmentLayout.of(("k", word, SLOT), ("n", 16, SLOT), ("k", 16, LANE))
    name = f"amx.{a}.{b}"
    return MultiplyInstruction(name, a, b, total, 16 * word, accumulator, left, right, 16, spelling)


def _with(table: Capabilities, name: str, *multiplies: MultiplyInstruction) -> Capabilities:
    packed = {each.name: each for each in (*table.packed_multiplies, *multiplies)}
    row_bytes = max(4 * each.m for each in packed.values())
    linear = replace(table.linear, row_bytes=row_bytes)
    return replace(table, name=name, packed_multiplies=tuple(packed.values()), linear=linear)


def _vnni(lanes: int) -> tuple[MultiplyInstruction, ...]:
    return (
        _dot(lanes, U8, S8, f"x86.avx512.vpdpbusd.{32 * lanes}"),
        _dot(lanes, S16, S16, f"x86.avx512.vpdpwssd.{32 * lanes}"),
    )


def _pairs(lanes: int, spelling: str, clocks: float) -> MultiplyInstruction:
    """It adds two products in 16 bits, which hold 2 * 255 * 64."""
    return replace(_dot(lanes, U8, S8, spelling, clocks), largest_b=64)


# Widened to 16 bits, 8-bit integers multiply exactly over their whole range.
GENERIC = _with(_table(4, 16), "cpu-generic", _dot(4, S16, S16, "x86.sse2.pmadd.wd", 0.75))
AVX2 = _with(
    _table(8, 16),
    "cpu-avx2",
    _dot(8, S16, S16, "x86.avx2.pmadd.wd", 0.6),
    _pairs(8, "x86.avx2.pmadd.ub.sw", 0.9),
)
AVX2_VNNI = _with(AVX2, "cpu-avx2-vnni", *_vnni(8))
AVX512 = _with(
    replace(_table(16, 32), functions=frozenset({"exp2"})),
    "cpu-avx512",
    _dot(16, S16, S16, "x86.avx512.pmaddw.d.512", 1),
    _pairs(16, "x86.avx512.pmaddubs.w.512", 1.5),
)
AVX512_VNNI = _with(AVX512, "cpu-avx512-vnni", *_vnni(16))
AVX512_BF16 = _with(
    AVX512_VNNI, "cpu-avx512-bf16", _dot(16, BF16, BF16, "x86.avx512bf16.dpbf16ps.512")
)
# Processors that have AMX are slow at the bfloat16 dot product.
AMX = _with(
    replace(AVX512_VNNI, costs=costs_of("amx")),
    "cpu-amx",
    _amx(BF16, BF16, "tdpbf16ps"),
    _amx(S8, S8, "tdpbssd"),
    _amx(S8, U8, "tdpbsud"),
    _amx(U8, S8, "tdpbusd"),
    _amx(U8, U8, "tdpbuud"),
)
NEON = replace(_table(4, 32), name="cpu-neon")
NEON_DOT = _with(
    NEON,
    "cpu-neon-dot",
    _dot(4, S8, S8, "aarch64.neon.sdot.v4i32.v16i8"),
    _dot(4, U8, U8, "aarch64.neon.udot.v4i32.v16i8"),
)
