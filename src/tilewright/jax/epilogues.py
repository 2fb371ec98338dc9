"""An epilogue as a kernel of its own, and its tangents, which are epilogues too.

The tangent of `tw.sin(y) * gate` by `gate` is `lambda tangent, y: tw.sin(y) * tangent`. So
derivatives of any order have the arithmetic of the fused kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax import numpy as jnp

from tilewright.api.derivatives import derivative
from tilewright.api.tracing import Value, record, trace
from tilewright.jax.calls import Replay
from tilewright.jax.primitive import apply, plain_layout
from tilewright.runtime.arrays import Array


def replay_of(epilogue: Any, operands: int) -> Replay:
    formula, numbers = trace(epilogue, operands)
    return Replay(formula, tuple(numbers))


def elementwise(epilogue: Replay, inputs: Sequence[Array], dtype: Any, target: str | None) -> Array:
    """The first input has the result's shape."""
    x, *operands = inputs
    common = {"out_dtype": jnp.dtype(dtype).name, "target": target}
    layout = plain_layout(x.ndim)
    return apply("reorder", x=x, layout=layout, epilogue=epilogue, operands=operands, **common)[0]


class Slopes:
    """An epilogue's derivatives by those of its inputs whose tangents are not None.

    Each is a number, or a function of the inputs, the result and a tangent. Where that makes the
    first input needless, as for a ReLU, the result is read and not computed again.
    """

    def __init__(self, epilogue: Replay, has_tangent: Sequence[bool], has_result: bool) -> None:
        """`has_result` says whether the stored result is precise enough to be read."""
        *inputs, _, tangent = (Value("input", (n,)) for n in range(len(has_tangent) + 2))
        result, count = epilogue(*inputs), len(inputs)
        computing: dict[int, Replay | float] = {}
        reading: dict[int, Replay | float] = {}
        for number in (n for n, wanted in enumerate(has_tangent) if wanted):
            slope = derivative(result, inputs[number], {})
            if isinstance(slope, float):
                computing[number] = reading[number] = slope
            elif slope is not None:
                formula, numbers, (at, _) = record([result, tangent * slope])
                cut = (*formula[:at], ("input", count), *formula[at + 1 :])
                # Tracing again drops what is not used.
                computing[number] = replay_of(Replay(formula, tuple(numbers)), count + 1)
                reading[number] = replay_of(Replay(cut, tuple(numbers)), count + 1)
        self._terms = reading
        if not has_result or self.read_first_input:
            self._terms = computing

    @property
    def read_first_input(self) -> bool:
        return any(isinstance(term, Replay) and term.reads(0) for term in self._terms.values())

    def parts(
        self, inputs: Sequence[Array], result: Array, tangents: Sequence[Array], target: str | None
    ) -> list[Array]:
        """The arrays that add up to the result's tangent."""
        found = []
        for number, term in self._terms.items():
            tangent = tangents[number]
            if tangent.shape != result.shape:  # its gradient is a sum, which should be wide
                tangent = jnp.broadcast_to(tangent.astype(widened(tangent.dtype)), result.shape)
            if isinstance(term, Replay):
                found.append(_part(term, [*inputs, result, tangent], result.dtype, target))
            else:
                found.append((tangent if term == 1 else term * tangent).astype(result.dtype))
        return found


def widened(dtype: Any) -> Any:
    """The type in which floats of this one are summed."""
    return dtype if dtype.itemsize >= 4 else jnp.dtype("float32")


def _part(term: Replay, inputs: Sequence[Array], dtype: Any, target: str | None) -> Array:
    """Passes the tangent first, and then only the arrays that are read: JAX will keep those."""
    *others, last = range(len(inputs))
    used = [last, *filter(term.reads, others)]

    def reordered(*values: Value) -> Value:
        return term(*map(dict(zip(used, values, strict=True)).get, range(len(inputs))))

    epilogue = replay_of(reordered, len(used) - 1)
    return elementwise(epilogue, [inputs[number] for number in used], dtype, target)
