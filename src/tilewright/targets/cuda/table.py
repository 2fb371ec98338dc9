"""What each generation of NVIDIA GPUs can do.

The layouts are those of the PTX ISA's fragment figures. Rates that were not measured are from the
architectures' white papers and the CUDA programming guide's table of throughputs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir.stmt import Action
from tilewright.ir.types import BF16, E4M3, E5M2, F16, F32, F64, S8, S32, U8, Kind, Type
from tilewright.plan.capabilities import (
    Capabilities,
    Im2colLimits,
    LinearRules,
    MultiplyInstruction,
    Rates,
    TmaRules,
)
from tilewright.targets.costs import costs_of
from tilewright.tensor.fragment import COPIES, LANE, SLOT, SUBGROUP, FragmentLayout

_ACCUMULATOR_16X8 = FragmentLayout.of(
    ("n", 2, SLOT), ("n", 4, LANE), ("m", 8, LANE), ("m", 2, SLOT)
)
# The types of the two operands.
_PAIRS = (*((t, t) for t in (BF16, F16, F32)), *itertools.product((S8, U8), repeat=2))
_FLOAT8_PAIRS = tuple(itertools.product((E4M3, E5M2), repeat=2))
_REDUCTION_BYTES = 32
_FLOAT8_TERMS = 128  # float8 products are added with about 14 bits


def _spelled(a: Type, b: Type) -> tuple[Type, str, str]:
    """The type of the accumulator; and the operands' types in our names, and in PTX's."""
    first, second = ("tf32" if type_ is F32 else type_.name for type_ in (a, b))
    both = f"{first}.{second}"
    return S32 if a.is_integer else F32, first if a is b else both, both


def _longest_sum(type_: Type) -> int:
    return _FLOAT8_TERMS * (type_.kind is Kind.FLOAT and type_.bits == 8)


def _mma(a: Type, b: Type, clocks: float) -> MultiplyInstruction:
    sum_type, name, both = _spelled(a, b)
    k, word = _REDUCTION_BYTES // a.bytes, 4 // a.bytes
    along_k = (("k", word, SLOT), ("k", 4, LANE))
    return MultiplyInstruction(
        f"mma.m16n8k{k}.{name}",
        a,
        b,
        sum_type,
        k,
        _ACCUMULATOR_16X8,
        FragmentLayout.of(*along_k, ("m", 8, LANE), ("m", 2, SLOT), ("k", 2, SLOT)),
        FragmentLayout.of(*along_k, ("n", 8, LANE), ("k", 2, SLOT)),
        clocks,
        f"mma.sync.aligned.m16n8k{k}.row.col.{sum_type}.{both}.{sum_type}"
        " {accumulator}, {a}, {b}, {accumulator};",
        reduced_precision=a is F32,
        transposes=a.bits > 8,  # or lanes would have to read byte by byte
        longest_sum=_longest_sum(a),
    )


def _wgmmas(n: int) -> Iterator[MultiplyInstruction]:
    accumulator = _ACCUMULATOR_16X8.repeated("m", 4, SUBGROUP).repeated("n", n // 8)
    for a, b in (*_PAIRS, *_FLOAT8_PAIRS):
        sum_type, name, both = _spelled(a, b)
        k, transposes = _REDUCTION_BYTES // a.bytes, a.bits == 16
        options = ", 1, 1" * (sum_type is F32) + ", {transpose_a}, {transpose_b}" * transposes
        yield MultiplyInstruction(
            f"wgmma.m64n{n}k{k}.{name}",
            a,
            b,
            sum_type,
            k,
            accumulator,
            None,
            None,
            max(n / 2, 16 + n / 4),  # the tensor cores, or the reading of both operands
            f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.{sum_type}.{both}"
            f" {{accumulator}}, {{a}}, {{b}}, {{adds}}{options};",
            reduced_precision=a is F32,
            transposes=transposes,
            longest_sum=_longest_sum(a),
        )


def _from_registers(wgmma: MultiplyInstruction) -> MultiplyInstruction:
    """Each warp holds its 16 rows of `a` as it would for `mma`."""
    layout = _mma(wgmma.a_type, wgmma.b_type, 0).a
    assert layout is not None
    return replace(
        wgmma,
        name=f"{wgmma.name}.registers",
        a=layout.repeated("m", wgmma.subgroups, SUBGROUP),
        clocks=wgmma.n / 2,
        spelling=wgmma.spelling.replace(", {transpose_a}", ""),
    )


_WGMMAS = tuple(i for n in (8, *range(16, 257, 16)) for i in _wgmmas(n))


def _fmas(type_: Type, per_clock: int) -> Iterator[MultiplyInstruction]:
    """Each lane accumulates a square of results. Its rows and columns are either adjacent, for an
    operand that is contiguous along them, or interleaved with other lanes', which spares bank
    conflicts where the operand is contiguous along the sum."""
    side = 16 // type_.bytes
    for m_order, n_order in itertools.product((1, -1), repeat=2):
        m = (("m", side, SLOT), ("m", 4, LANE))[::m_order]
        n = (("n", side, SLOT), ("n", 8, LANE))[::n_order]
        yield MultiplyInstruction(
            f"fma.{type_}.{'m' * (m_order > 0)}{'n' * (n_order > 0)}".rstrip("."),
            type_,
            type_,
            type_,
            1,
            FragmentLayout.of(*n, *m),
            FragmentLayout.of((COPIES, 8, LANE), *m),
            FragmentLayout.of(*n, (COPIES, 4, LANE)),
            32 * side * side / per_clock,
        )


def _synchronous(
    clocks: float, fmas: tuple[int, int], has_float8: bool = False
) -> tuple[MultiplyInstruction, ...]:
    """`fmas` are a processor's in each clock, for float32 and float64."""
    mmas = (_mma(a, b, clocks) for a, b in (*_PAIRS, *_FLOAT8_PAIRS * has_float8))
    return *mmas, *_fmas(F32, fmas[0]), *_fmas(F64, fmas[1]), *_fmas(S32, 64)


SM80 = Capabilities(
    "cuda-sm80",
    lanes=32,
    register_bytes=128,
    registers=255,
    processor_registers=2048,
    subgroups=32,
    staging_bytes=99 * 1024,  # what every later chip has too
    cache_line_bytes=128,
    linear=LinearRules(slot_bytes=16, slots=32),
    multiplies=_synchronous(2, (64, 32)),
    rates=Rates(108, 1.41, 1100, 40, 192 * 1024, 40 * 2**20),
    costs=costs_of("sm80"),
    async_copy_bytes=(4, 8, 16),
    matrix_moves=frozenset({Action.LOAD}),
    functions=frozenset({"exp", "log", "sin", "tanh", "erf", "exp2", "reciprocal", "tf32"}),
)

SM90 = replace(
    SM80,
    name="cuda-sm90",
    staging_bytes=227 * 1024,
    multiplies=(*_WGMMAS, *_synchronous(1.6, (128, 64))),
    rates=Rates(132, 1.7, 1750, 72, 256 * 1024, 50 * 2**20),
    costs=costs_of("sm90"),
    chained={i.name: _from_registers(i) for i in _WGMMAS if i.a_type.bits == 16},
    tma=TmaRules(gather=(Im2colLimits(2**15, 2**16), Im2colLimits(128, 256), Im2colLimits(16, 32))),
    matrix_moves=frozenset({Action.LOAD, Action.STORE}),
    mbarriers=True,
    register_budgets=True,
    overlaps_launches=True,
)

# These run sm80's schedules. Their rates are those of an A40, an L40S, a B200 and an RTX PRO 6000.
SM86 = replace(
    SM80,
    name="cuda-sm86",
    tuned_as=SM80.name,
    processor_subgroups=48,
    multiplies=_synchronous(4, (128, 2)),
    rates=Rates(84, 1.74, 400, 32, 128 * 1024, 6 * 2**20),
)
SM89 = replace(
    SM86,
    name="cuda-sm89",
    multiplies=_synchronous(4, (128, 2), has_float8=True),
    rates=Rates(142, 2.52, 343, 32, 128 * 1024, 96 * 2**20),
)
SM100 = replace(
    SM80,
    name="cuda-sm100",
    tuned_as=SM80.name,
    staging_bytes=SM90.staging_bytes,
    multiplies=_synchronous(1.6, (128, 64)),  # no rate is published for `mma`, so it is sm90's
    rates=Rates(148, 1.97, 3900, 72, 256 * 1024, 126 * 2**20),
)
SM120 = replace(SM89, name="cuda-sm120", rates=Rates(188, 2.62, 684, 32, 128 * 1024, 128 * 2**20))

TABLES = {80: SM80, 86: SM86, 89: SM89, 90: SM90, 100: SM100, 120: SM120}  # by compute capability


def for_geforce(table: Capabilities) -> Capabilities:
    """Its tensor cores take twice as long where they sum in float32."""
    multiplies = (
        replace(i, clocks=2 * i.clocks) if i.spelling and i.sum_type is F32 else i
        for i in table.multiplies
    )
    return replace(table, multiplies=tuple(multiplies))
