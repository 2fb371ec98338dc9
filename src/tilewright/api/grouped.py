"""`tw.grouped_matmul`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.api.binding import Binding, shape_of
from tilewright.api.dispatch import Dispatcher, Operation, usable
from tilewright.api.operations import DISPATCHERS
from tilewright.api.options import DType
from tilewright.api.tracing import Epilogue
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.types import Kind
from tilewright.problems import grouped
from tilewright.runtime.arguments import framework_for
from tilewright.runtime.arrays import HOST, Array
from tilewright.runtime.frameworks import framework_of
from tilewright.runtime.recipes import Recipe, Varying

_USUAL_ROWS = 256


def _statement(binding: Binding) -> Recipe:
    a, b, ends = map(binding.tensor, ("a", "b", "ends"))
    types = [binding.type_of(name) for name in ("a", "b", "ends")]
    if types[0] is not types[1] or a.type.kind is not Kind.FLOAT or a.type.bits < 16:
        described = " and ".join(x.numpy_name for x in types[:2])
        raise ArgumentTypeError(f"a and b must have one float type of 16 bits or more: {described}")
    if not types[2].is_integer:
        raise ArgumentTypeError(f"ends must hold integers, not {types[2].numpy_name}")
    if (a.rank, b.rank) != (2, 3) or a.shape[1] != b.shape[1] or ends.shape != b.shape[:1]:
        shapes = ", ".join(str(shape_of(x)) for x in (a, b, ends))
        raise ArgumentError(f"a, b and ends must be (M, K), (G, K, N) and (G,), not {shapes}")
    result = binding.result((int(a.shape[0]), int(b.shape[2])), a.type)
    recipe = binding.recipe(
        grouped.grouped_matmul, a, b, ends, result, binding.common.reduced_precision
    )
    tall = (x for x in (a, result.output, *result.operands) if x.rank == 2 and x.shape[0] != 1)
    rows = Varying("rows", tuple((x.name, 0) for x in tall), _USUAL_ROWS)
    return replace(recipe, varying=(rows,))


_dispatcher = Dispatcher(Operation(("a", "b", "ends"), (), _statement, is_loose=True))


def _check_ends(a: Array, ends: Array) -> None:
    """Where the host can read them. Any other mistake is the statement's to name."""
    arrays = usable({"a": a, "ends": ends})
    if None in map(framework_of, arrays.values()):
        return
    of_a, of_ends = (framework_for(x, name).facts(x, name) for name, x in arrays.items())
    is_vector = len(of_ends.shape) == 1 and of_ends.type.is_integer
    if of_ends.device == HOST and is_vector and of_a.shape:
        bounds = np.concatenate([[0], np.from_dlpack(arrays["ends"]), of_a.shape[:1]])
        if len(wrong := np.flatnonzero(bounds[1:] < bounds[:-1])):
            at = min(wrong[0], len(bounds) - 3)
            raise ArgumentError(
                f"ends must run from 0 up to the {of_a.shape[0]} rows of a and never decrease, "
                f"but ends[{at}] is {bounds[at + 1]}"
            )


def grouped_matmul(
    a: Array,
    b: Array,
    ends: Array,
    *,
    epilogue: Epilogue | None = None,
    operands: Sequence[Array] = (),
    out: Array | None = None,
    out_dtype: DType = None,
    precision: str | None = None,
    deterministic: bool = True,
    target: str | None = None,
) -> Array:
    """Multiplies each group of rows by a matrix of its own, as a mixture of experts does.

    Args:
        a: `(M, K)`, of floats, with its rows sorted by group.
        b: `(G, K, N)`, of the same type.
        ends: `(G,)` integers, on the same device. Rows `ends[g - 1]:ends[g]` meet `b[g]`, and may
            be none. The sums of rows after the last end are zero. New values compile nothing.

    The keywords are those of `conv`.

    Raises:
        ArgumentError: For ends on the host that decrease or overrun. A GPU takes the nearest ends
            that do not.
    """
    _check_ends(a, ends)
    settings = (out_dtype, precision, deterministic, target)
    return _dispatcher.call(settings, (a, b, ends), epilogue, operands, out)


DISPATCHERS[grouped_matmul] = _dispatcher
