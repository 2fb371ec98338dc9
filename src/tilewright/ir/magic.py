"""Division by a run-time size, as a multiplication and a shift.

A magic holds a multiplier in its low 32 bits and a shift in its high 32. For 3 they are
0x55555556 and 32. The quotient is exact for `0 <= x < 2**31`.
"""

from tilewright.errors import KernelError

DIVIDEND_LIMIT = 2**31


def encode(divisor: int) -> int:
    if not 0 < divisor < DIVIDEND_LIMIT:
        raise KernelError(f"cannot divide by {divisor} with a magic number")
    if divisor & (divisor - 1) == 0:
        return (divisor.bit_length() - 1) << 32
    # The dividend that leaves the largest remainder is the first to go wrong.
    worst = DIVIDEND_LIMIT // divisor * divisor - 1
    shift = 32
    while 2**shift <= worst * (-(2**shift) % divisor):
        shift += 1
    return shift << 32 | -(-(1 << shift) // divisor)


def divide(x: int, magic: int) -> int:
    """The meaning of `Op.DIV_MAGIC`. A multiplier of 0 stands for 1."""
    return x * max(magic & 0xFFFFFFFF, 1) >> (magic >> 32)
