"""Tiles in registers. They are the values of an epilogue, so `tw.relu` and the rest take them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

from tilewright.api import options
from tilewright.api.tracing import Changing, Value, as_value, trace
from tilewright.errors import KernelError
from tilewright.ir.types import F32, F64, S32, S64
from tilewright.lang import record
from tilewright.lang.collisions import check_apart, check_stored_once
from tilewright.lang.indices import Index, dimension_of
from tilewright.lang.record import Term, Window, recording
from tilewright.lang.views import Array, Tile, View, tile_of
from tilewright.runtime.arrays import name_of_dtype

Operand: TypeAlias = "Value | Accumulator | Index | float"

_ACCUMULATOR_TYPES = {type_.numpy_name: type_ for type_ in (F32, F64, S32, S64)}
_ARITHMETIC = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)
_OTHER_OPERATORS = (
    *("lt", "le", "gt", "ge", "eq", "ne"),
    *("neg", "pos", "abs", "invert", "round", "bool", "float", "int"),
)


def numbered(number: int) -> Value:
    return Value("input", (number,))


def _term(value: object, may_have: frozenset[str] | None = None, holder: str = "") -> Term:
    if isinstance(value, View | Array):
        raise KernelError("a view is not a value: read it with lang.load")
    formula, numbers = trace(lambda _: as_value(value), 0)
    inputs = Term(formula, (), frozenset()).inputs
    dims = frozenset[str]().union(*map(recording().dims_of, inputs))
    if may_have is not None and (extra := sorted(dims - may_have)):
        raise KernelError(
            f"this value varies along {', '.join(extra)}, which {holder} lacks: use lang.reduce"
        )
    return Term(formula, tuple(numbers), dims)


def _stores_so_far() -> list[record.Store]:
    return [store for loop in recording().open_loops for store in loop.all(record.Store)]


def _read_window(view: object) -> Window:
    window = tile_of(view)
    if any(store.window.array.name == window.array.name for store in _stores_so_far()):
        raise KernelError(
            f"{window.array.name} has been stored to in this loop over tiles, "
            "and can be read again only in the next"
        )
    return window


def _dims_of(tile: object) -> frozenset[str]:
    loops = recording().open_loops
    if isinstance(tile, Tile) and tile._loop in loops:
        return frozenset(dim for loop in loops[: loops.index(tile._loop) + 1] for dim in loop.sizes)
    if not isinstance(tile, Index | tuple | list):
        raise KernelError("an accumulator needs the tile of a loop that it is in, or dimensions")
    dims = frozenset(dimension_of(x).name for x in ([tile] if isinstance(tile, Index) else tile))
    if uncut := sorted(dims.difference(*(loop.sizes for loop in loops))):
        raise KernelError(f"an accumulator over {uncut[0]} must be inside a loop that cuts it")
    return dims


class Accumulator(Changing):
    """A tile in registers that can change, and so carries values through a `pipeline`.

    Use it wherever a value can be used. Change it with `multiply`, with `+=` or any other in-place
    operator, or by `accumulator[...] = value`. A long sum keeps the numerical contract.

    Args:
        tile: It has this tile's dimensions. Or give dimensions, each cut by a loop around it:
            `Accumulator((row, key))`.
        start: Its first value.
        dtype: float32 or float64 rounds each value to that type, and int32 or int64 each float.
            Integers are kept exactly, in as many bits as they need. By default, it takes the
            type of what it is given.
    """

    __array_ufunc__ = None

    def __init__(
        self, tile: Tile | Index | Sequence[Index], start: Operand = 0, dtype: Any = None
    ) -> None:
        dims = _dims_of(tile)
        name = None if dtype is None else name_of_dtype(dtype, "dtype")
        if name is not None:
            options.choice("an accumulator's dtype", name, tuple(_ACCUMULATOR_TYPES))
        first, self._number = _term(start, dims, "the tile"), recording().new_number(dims)
        recording().add(record.Start(self._number, first, _ACCUMULATOR_TYPES.get(name or ""), dims))

    def _now(self) -> Value:
        number = recording().new_number(recording().dims_of(self._number))
        recording().add(record.Read(number, self._number))
        return numbered(number)

    def __setitem__(self, whole: EllipsisType, value: Operand) -> None:
        if whole is not Ellipsis:
            raise KernelError("an accumulator is set as a whole: accumulator[...] = value")
        term = _term(value, recording().dims_of(self._number), "the accumulator")
        recording().add(record.Update(self._number, term))


def _on_its_value(method: str) -> Callable[..., Any]:
    return lambda accumulator, *others: getattr(accumulator._now(), method)(*others)


def _in_place(method: str) -> Callable[[Accumulator, Operand], Accumulator]:
    def update(accumulator: Accumulator, value: Operand) -> Accumulator:
        accumulator[...] = getattr(accumulator._now(), method)(value)
        return accumulator

    return update


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHER_OPERATORS):
    setattr(Accumulator, f"__{_name}__", _on_its_value(f"__{_name}__"))
for _name in _ARITHMETIC:
    setattr(Accumulator, f"__i{_name}__", _in_place(f"__{_name}__"))


def load(view: View) -> Value:
    """Reads a tile of a view into registers.

    The value takes what an epilogue's does: arithmetic, comparisons, and `tw.relu`, `tw.where` and
    the rest. Values broadcast along the dimensions that they lack. Types are as in an
    epilogue, but all floats are float64 if any array is.
    """
    window = _read_window(view)
    number = recording().new_number(frozenset(window.sizes))
    recording().add(record.Load(number, window))
    return numbered(number)


def store(view: View, value: Operand) -> None:
    """Writes a value to a tile of a view, rounded once to the array's type."""
    window = tile_of(view)
    name = window.array.name
    if name not in recording().written:
        raise KernelError(
            f"{name} is only read: name it in @lang.kernel(writes=...) to store to it"
        )
    for loop in recording().open_loops:
        factors = (x for each in loop.all(record.Multiply) for x in (each.a, each.b))
        loaded = (load.window for load in loop.all(record.Load))
        for read in (*loaded, *(x for x in factors if isinstance(x, Window))):
            if read.array.name == name and read.positions != window.positions:
                raise KernelError(f"storing {window} could overwrite {read} before it is loaded")
    if recording().checks_bounds:
        check_stored_once(window)
        for earlier in {x.window for x in _stores_so_far() if x.window.array.name == name}:
            check_apart(window, earlier)
    recording().add(record.Store(window, _term(value, frozenset(window.sizes), str(window))))


def reduce(value: Operand, *dims: Index, op: str = "sum") -> Value:
    """Combines a value's elements along dimensions. Those past a dimension's end are left out.

    In a `pipeline` that covers one turn's part, so gather the results in an `Accumulator`. Along a
    dimension of the tile it covers all the tiles. If one tile cannot hold that, a second kernel
    combines them, and the result can only go to a `store`, with numbers and loads.

    Args:
        value: What to combine.
        dims: Along these.
        op: `"sum"`, `"max"` or `"min"`.
    """
    term, names = _term(value), tuple(dict.fromkeys(dimension_of(dim).name for dim in dims))
    options.choice("op", op, ("sum", "max", "min"))
    if not names or not term.dims.issuperset(names):
        raise KernelError(
            f"reduce needs some of this value's dimensions ({', '.join(sorted(term.dims))}), "
            f"not ({', '.join(names)})"
        )
    number = recording().new_number(term.dims.difference(names))
    recording().add(record.Reduce(number, term, names, op))
    return numbered(number)


def multiply(
    sums: Accumulator, a: View | Value, b: View | Value, *, precision: str | None = None
) -> None:
    """Adds `a @ b` to `sums`, with the target's best instruction for the type.

    It sums over the dimensions that `sums` lacks, which pipelines step through. Of the others,
    `a` has one that `b` lacks, and `b` one that `a` lacks; any more are a batch.

    Args:
        sums: It may also be read and changed between multiplies, which then wait for each other.
        a: A tile of a view, or any value, such as another product's result. A value is rounded to
            the other operand's type first.
        b: Likewise.
        precision: `"tf32"` lets float32 be multiplied as TF32.
    """
    loops = recording().open_loops
    if not isinstance(sums, Accumulator):
        raise KernelError(f"sums must be a lang.Accumulator, not {type(sums).__name__}")
    if len(loops) < 2:
        raise KernelError("lang.multiply must be inside a lang.pipeline, which it sums over")
    if precision is not None:
        options.choice("precision", precision, ("tf32",))
    own = recording().dims_of(sums._number)
    left, right = (_read_window(x) if isinstance(x, View | Array) else _term(x) for x in (a, b))
    if any(isinstance(x, Window) and x.fill for x in (left, right)):
        raise KernelError("a view that is multiplied must be padded with zeros: load it first")
    if lacking := sorted((left.dims | right.dims).intersection(loops[0].sizes) - own):
        raise KernelError(f"the operands vary along the tile's {lacking[0]}, which sums lacks")
    recording().add(record.Multiply(sums._number, left, right, precision is not None))
