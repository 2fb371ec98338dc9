"""A call of one of tilewright's functions, split into its arrays and all that JAX is to hold fixed.

Arrays go by the names that errors give them, such as `"x"`, `"w.scale"` and `"operands[0]"`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import jax
import numpy as np

from tilewright.api import attention, operations
from tilewright.api.binding import Binding
from tilewright.api.dispatch import checked_operands
from tilewright.api.named_calls import NamedCall, named_call
from tilewright.api.tracing import Value
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentTypeError
from tilewright.problems.formula import Formula
from tilewright.runtime.arguments import map_arrays
from tilewright.runtime.arrays import Array, ArrayFacts, Placeholder, Shape
from tilewright.runtime.composites import Tensor
from tilewright.runtime.frameworks.jax import check_unpacked, result_dtype

Arguments: TypeAlias = dict[str, Any]

_ARRAYS = frozenset(
    ("x", "w", "a", "b", "bias", "grad_y", "q", "k", "v", "mask", "key_lengths")
) | {"grad", "result", "lse"}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (*operations.DISPATCHERS, *attention.CALLS)
}


@dataclass(frozen=True)
class Replay:
    """An epilogue or a score function that does again what one trace of it recorded.

    JAX may differentiate or lower a call long after it was made, when a captured float has changed.
    """

    formula: Formula
    numbers: tuple[float, ...]

    def __call__(self, *inputs: Any) -> Value:
        done: list[Any] = []
        for name, *fields in self.formula:
            if name == "input":
                done.append(inputs[fields[0]])
            elif name == "number":
                done.append(Value(name, (self.numbers[fields[0]], *fields[1:])))
            elif name == "integer":
                done.append(Value(name, tuple(fields)))
            elif name == "lookup":
                operand, *indices = (done[x] for x in fields)
                done.append(operand[tuple(indices)] if indices else operand)
            else:
                done.append(Value(name, tuple(done[x] for x in fields)))
        return done[-1]  # type: ignore[no-any-return]

    def reads(self, number: int) -> bool:
        return ("input", number) in self.formula


def _mapped(arguments: Mapping[str, Any], change: Callable[[str, Any], Any]) -> Arguments:
    """With each array changed, given its name."""
    found = dict(arguments)
    for name, value in arguments.items():
        if name in ("operands", "score_operands"):
            items = enumerate(checked_operands(value, name))
            found[name] = tuple(change(f"{name}[{n}]", x) for n, x in items)
        elif name == "dropout" and isinstance(value, tuple | list) and len(value) == 2:
            found[name] = value[0], change("seed", value[1])
        elif isinstance(value, Tensor):
            raise ArgumentTypeError(f"{name} is blocked, and tilewright.jax takes plain arrays")
        elif name in _ARRAYS:
            found[name] = map_arrays(name, value, change)
    return found


class Call:
    """Equal calls compute the same thing. `fixed` has each array's name in its place."""

    def __init__(self, operation: str, fixed: Arguments, names: Sequence[str]) -> None:
        self.operation, self.fixed, self.names = operation, fixed, tuple(names)
        # As text, 0.0 differs from -0.0 and 1 from True, and a NaN equals itself.
        self._text = f"{operation}({', '.join(f'{n}={x!r}' for n, x in fixed.items())})"

    @staticmethod
    def of(operation: str, arguments: Mapping[str, Any]) -> tuple[Call, list[Array]]:
        """The call, and its arrays in the order of its `names`."""
        arrays = {}

        def take(name: str, array: Any) -> str:
            if not isinstance(array, jax.Array | np.ndarray | np.generic):
                raise ArgumentTypeError(
                    f"{name} must be a JAX or NumPy array, not {type(array).__name__}"
                )
            arrays[name] = array if isinstance(array, jax.Array) else jax.numpy.asarray(array)
            return name

        fixed = _mapped(arguments, take)
        return Call(operation, fixed, list(arrays)), list(arrays.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text

    def named(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, arrays, strict=True))

    def arguments(self, arrays: Mapping[str, Any]) -> Arguments:
        """The function's keywords, with these arrays."""
        return _mapped(self.fixed, lambda name, _: arrays[name])

    def stated(self, arrays: Sequence[Placeholder], **changes: Any) -> NamedCall:
        """Makes every check, and gives the recipe. The caller holds the build lock."""
        keywords = self.arguments(self.named(arrays)) | changes
        return named_call("JAX", _FUNCTIONS[self.operation], (), keywords, to_run=False)

    def results(self, arrays: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Their shapes and types, for any arrays or abstract values. It makes every check."""
        found = _results(self, tuple((x.shape, x.dtype) for x in arrays))
        return tuple(jax.ShapeDtypeStruct(x.shape, result_dtype(x.type)) for x in found)


def results_of(binding: Binding) -> list[ArrayFacts]:
    return [binding.result_facts, *binding.further_results.values()]


@lru_cache(4096)
def _results(call: Call, inputs: tuple[tuple[Shape, Any], ...]) -> list[ArrayFacts]:
    with BUILD_LOCK:
        arrays = [Placeholder(shape, dtype.name) for shape, dtype in inputs]
        binding = call.stated(arrays, target=None).binding
    for name, facts in binding.facts.items():
        check_unpacked(facts.type, name)
    return results_of(binding)
