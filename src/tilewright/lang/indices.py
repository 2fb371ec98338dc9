"""Named dimensions, and the whole-number expressions of them that index an array."""

from __future__ import annotations

import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilewright.api import options
from tilewright.api.tracing import Changing, Value, as_value
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import KernelError
from tilewright.ir import arith, expr
from tilewright.ir.types import S32
from tilewright.lang.record import RECORDING, Dimension, Position, recording
from tilewright.tensor.loaded import bounded, clamped
from tilewright.tensor.tile import Tile, index_of

_KEYWORDS = ("stages", "warps")  # of the loops, whose other keywords are dimensions
_LARGEST = 2**63 - 2**32  # leaves room to add an axis's size


def merged(dimensions: Iterable[Dimension]) -> dict[str, Dimension]:
    found: dict[str, Dimension] = {}
    for new in dimensions:
        if (old := found.setdefault(new.name, new)) != new:
            raise KernelError(f"two dimensions are named {new.name}: {old.parts} and {new.parts}")
    return found


class Source(NamedTuple):
    """A view of integers inside an index: its element, and the `record.Window` that is read."""

    value: expr.Expr
    window: Any


def _may_overflow(x: Index) -> bool:
    reach = bounded(x._value, Tile(item for d in x._dimensions for item in d.parts.items()))
    return max(reach.high, -reach.low) >= _LARGEST


def _narrowed(x: Index) -> Index:
    """Beyond 32 bits, an index that has loaded parts counts as out of range."""
    if not x._sources:
        return x
    value, (low, high) = arith.as_index(x._value), S32.limits
    exists = x._exists & (value >= low) & (value <= high)
    return Index(clamped(value, low, high), x._dimensions, None, x._sources, exists)


def _combined(apply: Callable[[Any, Any], Any], left: Index, right: Index) -> Index:
    dimensions = tuple(merged((*left._dimensions, *right._dimensions)).values())
    value = apply(arith.as_index(left._value), arith.as_index(right._value))
    sources = (*left._sources, *right._sources)
    return Index(value, dimensions, None, sources, left._exists & right._exists)


def _of_values(apply: Callable[..., Any], swapped: bool = False) -> Callable[..., Any]:
    return lambda *sides: apply(*map(as_value, sides[:: -1 if swapped else 1]))


def _comparison(apply: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def compare(self: Index, other: object) -> Any:
        is_in_loop = any(record.open_loops for record in RECORDING)
        return _of_values(apply)(self, other) if is_in_loop else bool(self)

    return compare


def _operator(apply: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[..., Any]:
    def method(self: IndexLike, other: IndexLike | int) -> Any:
        is_value = isinstance(other, Value | Changing | float | np.floating)
        if isinstance(self, Index) and is_value and not isinstance(other, Index):
            return _of_values(apply, swapped)(self, other)
        left, right = map(as_index, (other, self) if swapped else (self, other))
        with BUILD_LOCK:
            if apply in (operator.floordiv, operator.mod):
                if right._dimensions or right._sources or arith.as_index(right._value).low < 1:
                    raise KernelError(
                        f"an index can be divided only by a positive size, not {right}"
                    )
                return _combined(apply, left, right)
            result = _combined(apply, left, right)
            if result._sources and _may_overflow(result):
                result = _combined(apply, _narrowed(left), _narrowed(right))
                if _may_overflow(result):
                    raise KernelError(f"{result} could overflow 64 bits")
            return result

    return method


class IndexLike(ABC):
    """What can index an array, and take part in the arithmetic of indices."""

    @abstractmethod
    def _as_index(self) -> Index: ...

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, swapped=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, swapped=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, swapped=True)
    __floordiv__, __mod__ = _operator(operator.floordiv), _operator(operator.mod)
    __rfloordiv__ = _operator(operator.floordiv, swapped=True)
    __rmod__ = _operator(operator.mod, swapped=True)

    def __neg__(self) -> Index:
        negated: Index = self * -1
        return negated


class Index(IndexLike, Changing):
    """A dimension, a size that is `dynamic`, or an expression of those and of views of integers.

    Combine them with each other and with ints by `+`, `-`, `*`, `//` and `%`. Only `dims` and
    `Array.shape` make them. In a loop an index is also a value, each element's own position:
    compare
    it, or use it with a float or another value, as in `tw.where(key <= query, score, -math.inf)`.
    """

    __array_ufunc__ = None

    def __init__(
        self,
        value: expr.Index,
        dimensions: tuple[Dimension, ...] = (),
        part: str | None = None,
        sources: tuple[Source, ...] = (),
        exists: expr.Expr = expr.TRUE,
    ) -> None:
        self._value, self._dimensions, self._part = arith.plain(value), dimensions, part
        # Where `exists` fails, a source was itself out of range, and so is this on any axis.
        self._sources, self._exists = sources, exists

    def _as_index(self) -> Index:
        return self

    def _now(self) -> Value:
        record = recording()
        if self._sources:
            raise KernelError(f"{self} is loaded from an array: as a value, read it with lang.load")
        for dimension in self._dimensions:
            if all(dimension.name not in loop.sizes for loop in record.open_loops):
                raise KernelError(f"{self} is a value only inside a loop over {dimension.name}")
        number = record.new_number(frozenset(dimension.name for dimension in self._dimensions))
        record.add(Position(number, self._value, self._dimensions))
        return Value("input", (number,))

    def __bool__(self) -> NoReturn:
        raise KernelError(f"{self} is known only when the kernel runs, so Python cannot test it")

    __lt__, __le__, __gt__ = map(_comparison, (operator.lt, operator.le, operator.gt))
    __ge__, __eq__, __ne__ = map(_comparison, (operator.ge, operator.eq, operator.ne))
    __truediv__, __rtruediv__ = _of_values(operator.truediv), _of_values(operator.truediv, True)
    __pow__, __rpow__ = _of_values(operator.pow), _of_values(operator.pow, swapped=True)
    __abs__ = _of_values(abs)
    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        text = str(self._value)
        for value, window in self._sources:
            text = text.replace(str(value), str(window)) if value.free else text
        return text.replace("_idx", "")


def as_index(value: object) -> Index:
    if isinstance(value, IndexLike):
        return value._as_index()
    return Index(options.integer("an index", value))


def dimension_of(index: object) -> Dimension:
    """A part stands for the whole of its dimension."""
    if not isinstance(index, Index) or index._part is None:
        raise KernelError(f"expected a dimension from lang.dims, not {index!r}")
    return index._dimensions[0]


def _size(name: str, size: object) -> expr.Index:
    if not isinstance(size, Index):
        return options.integer(f"the size of {name}", size, 0)
    if size._dimensions:
        raise KernelError(f"the size of {name} cannot depend on a dimension, as {size} does")
    if size._sources:
        raise KernelError(f"the size of {name} cannot be loaded from an array, as {size} is")
    if isinstance(size._value, int):
        return _size(name, size._value)
    # A call for which it is not positive has a kernel of its own.
    return arith.extreme(expr.Op.MAX, size._value, arith.as_index(1))


def dims(**sizes: int | Index | Sequence[int | Index]) -> tuple[Any, ...]:
    """Makes dimensions, in the order given: `m, n = dims(m=64, n=32)`.

    A tuple of sizes makes one dimension that counts through several parts, the last fastest, and
    gives an index for each part: `(i, p, q), c = dims(m=(8, 28, 28), k=64)`. A view that uses any
    of the parts has the whole dimension.

    Args:
        sizes: By name. A name has only ASCII letters and digits.
    """
    made: list[Any] = []
    with BUILD_LOCK:
        for name, size in sizes.items():
            if not re.fullmatch("[A-Za-z][A-Za-z0-9]*", name) or name in _KEYWORDS:
                raise KernelError(
                    f"a dimension cannot be named {name!r}: use ASCII letters and digits, "
                    f"but not {' or '.join(_KEYWORDS)}"
                )
            if not isinstance(size, tuple | list):
                parts = Tile({name: _size(name, size)})
            elif size:
                parts = Tile((f"{name}_{i}", _size(name, n)) for i, n in enumerate(size))
            else:
                raise KernelError(f"the dimension {name} needs at least one size")
            own = tuple(Index(index_of(part), (Dimension(name, parts),), part) for part in parts)
            made.append(own[0] if name in parts else own)
    return tuple(made)
