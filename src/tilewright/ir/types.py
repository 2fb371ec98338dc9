"""Types of values.

A type has one lane (the value is uniform in its subgroup) or as many lanes as the subgroup.
`INDEX` is the mathematical integer: it never wraps, and an emitter gives each index expression
32 or 64 bits according to its bounds. Types narrower than 32 bits are for storage and for
matrix instructions; arithmetic converts them first.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cache

from tilewright.errors import KernelError


class Kind(Enum):
    BOOL = "bool"
    INDEX = "index"
    SIGNED = "signed"
    UNSIGNED = "unsigned"
    FLOAT = "float"
    POINTER = "pointer"


class Space(Enum):
    """Where a buffer lives."""

    GLOBAL = "global"
    STAGING = "staging"  # shared by a group: shared memory, SLM, or a CPU thread's scratch
    REGISTER = "register"


@dataclass(frozen=True, eq=False)
class Type:
    """A scalar type and its number of lanes.

    Types are compared by identity: use the constants below, `pointer_type` and `with_lanes`.
    """

    name: str
    kind: Kind
    bits: int
    numpy_name: str = ""
    space: Space | None = None
    lanes: int = 1

    def with_lanes(self, lanes: int) -> Type:
        return self if lanes == self.lanes else _vector(self.name, lanes)

    @property
    def scalar(self) -> Type:
        return _SCALARS[self.name]

    @property
    def bytes(self) -> int:
        if self.bits % 8:
            raise KernelError(f"{self.name} is not a whole number of bytes")
        return self.bits // 8

    @property
    def is_integer(self) -> bool:
        return self.kind in (Kind.INDEX, Kind.SIGNED, Kind.UNSIGNED)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        if self.kind is Kind.UNSIGNED:
            return 0, 2**self.bits - 1
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def __reduce__(self) -> tuple[object, ...]:
        return _restored, (self.name, self.lanes, self.space)

    def __repr__(self) -> str:
        return self.name if self.lanes == 1 else f"{self.name}x{self.lanes}"


_SCALARS: dict[str, Type] = {}


def _scalar(name: str, kind: Kind, bits: int, numpy_name: str, space: Space | None = None) -> Type:
    return _SCALARS.setdefault(name, Type(name, kind, bits, numpy_name, space))


@cache
def _vector(name: str, lanes: int) -> Type:
    base = _SCALARS[name]
    if lanes == 1:
        return base
    return Type(name, base.kind, base.bits, base.numpy_name, base.space, lanes)


BOOL = _scalar("bool", Kind.BOOL, 8, "bool")
INDEX = _scalar("index", Kind.INDEX, 64, "int64")
S4, S8, S16, S32, S64 = (_scalar(f"s{n}", Kind.SIGNED, n, f"int{n}") for n in (4, 8, 16, 32, 64))
U4, U8, U16, U32, U64 = (_scalar(f"u{n}", Kind.UNSIGNED, n, f"uint{n}") for n in (4, 8, 16, 32, 64))
E2M1 = _scalar("e2m1", Kind.FLOAT, 4, "float4_e2m1fn")
E4M3 = _scalar("e4m3", Kind.FLOAT, 8, "float8_e4m3fn")
E5M2 = _scalar("e5m2", Kind.FLOAT, 8, "float8_e5m2")
F16 = _scalar("f16", Kind.FLOAT, 16, "float16")
BF16 = _scalar("bf16", Kind.FLOAT, 16, "bfloat16")
F32 = _scalar("f32", Kind.FLOAT, 32, "float32")
F64 = _scalar("f64", Kind.FLOAT, 64, "float64")

UNSIGNED_OF_BITS = {t.bits: t for t in (U4, U8, U16, U32, U64)}
SIGNED_OF_BITS = {t.bits: t for t in (S4, S8, S16, S32, S64)}
ELEMENT_TYPES = {t.numpy_name: t for t in _SCALARS.values() if t.kind is not Kind.INDEX}


def pointer_type(space: Space) -> Type:
    """Pointers are untyped and count bytes."""
    return _scalar(f"{space.value}*", Kind.POINTER, 64 if space is Space.GLOBAL else 32, "", space)


def _restored(name: str, lanes: int, space: Space | None) -> Type:
    return (pointer_type(space) if space else _SCALARS[name]).with_lanes(lanes)
