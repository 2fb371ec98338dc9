"""Instruction sets: what LLVM is told to use, and what a processor needs to run the result."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.plan.capabilities import Capabilities
from tilewright.targets.cpu import table

X86, ARM = "x86_64", "aarch64"


@dataclass(frozen=True)
class InstructionSet:
    """`level` is LLVM's name for a processor that has the `required` features and no others."""

    table: Capabilities
    architecture: str
    level: str
    required: frozenset[str] = frozenset()
    tuning: str = ""
    extensions: frozenset[str] = frozenset()  # required too, and beyond `level`
    fuses_multiply_add: bool = True
    converts_float16: bool = True
    has_mask_registers: bool = False  # masked moves of any element size cost no more than plain
    minimum_keeps_nan: bool = False
    looks_ahead: bool = False  # see `lookahead`: it gains on Xeons, and costs Zen 3 about 5%

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def llvm_features(self) -> str:
        return ",".join(filter(None, [self.tuning, *(f"+{x}" for x in sorted(self.extensions))]))

    def extended(self, extended: Capabilities, *features: str) -> InstructionSet:
        return replace(self, table=extended, extensions=self.extensions.union(features))


_X86_V3 = frozenset({"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"})
_X86_V4 = _X86_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

AVX512 = InstructionSet(table.AVX512, X86, "x86-64-v4", _X86_V4, has_mask_registers=True)
# Without the tuning, LLVM turns a masked gather into a branch for each lane.
AVX2 = InstructionSet(table.AVX2, X86, "x86-64-v3", _X86_V3, tuning="+fast-gather")
GENERIC = InstructionSet(
    table.GENERIC, X86, "x86-64", fuses_multiply_add=False, converts_float16=False
)
NEON = InstructionSet(table.NEON, ARM, "generic", minimum_keeps_nan=True)

_AVX512_VNNI = AVX512.extended(table.AVX512_VNNI, "avx512vnni")
_BEST_FIRST = (
    replace(_AVX512_VNNI, looks_ahead=True).extended(table.AMX, "amx-tile", "amx-bf16", "amx-int8"),
    _AVX512_VNNI.extended(table.AVX512_BF16, "avx512bf16"),
    _AVX512_VNNI,
    AVX512,
    AVX2.extended(table.AVX2_VNNI, "avxvnni"),
    AVX2,
    GENERIC,
    NEON.extended(table.NEON_DOT, "dotprod"),
    NEON,
)
INSTRUCTION_SETS = {isa.name: isa for isa in _BEST_FIRST}
