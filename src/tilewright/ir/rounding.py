"""How long a running sum may be before its rounding errors break the numerical contract."""

from __future__ import annotations

from tilewright.ir.expr import UNBOUNDED
from tilewright.ir.types import BF16, F16, F64, Type

# float32's bound of 1e-5 is 167 roundings, which a block and the additions of blocks share.
FLOAT32_BLOCK = 128
_FLOAT64_BLOCK = 2**13
# Half of these types' bounds is left after the final rounding. Equal terms lose n/4 roundings.
FLOAT16_BLOCK, _BFLOAT16_BLOCK = 2**15, 2**16


def block_terms(sum_type: Type, result_type: Type, coarse_products: bool = False) -> int:
    """How many terms one running sum may take, for a result that keeps the numerical contract.

    `coarse_products` are those of TF32 and float8, whose results have float16's bound.
    """
    if sum_type.is_integer:
        return UNBOUNDED
    if result_type is BF16 or result_type.bits == 8:
        return _BFLOAT16_BLOCK
    if result_type is F16 or coarse_products:
        return FLOAT16_BLOCK
    return _FLOAT64_BLOCK if sum_type is F64 else FLOAT32_BLOCK
