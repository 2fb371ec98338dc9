"""Calling a kernel. As for the library's operations, a repeated call is a lookup and a launch."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np

from tilewright.api import options
from tilewright.api.binding import OUT, Binding
from tilewright.api.dispatch import MAX_SIGNATURES, Dispatcher, Operation, _writable
from tilewright.api.entries import Entry
from tilewright.api.explain import Explanation
from tilewright.api.named_calls import NamedCall
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.expr import Var
from tilewright.lang.recipes import KernelRecipe, identifier, recipe_for
from tilewright.lang.symbols import with_symbols
from tilewright.lang.views import Array
from tilewright.problems.stored import Stored
from tilewright.runtime import arguments
from tilewright.runtime.arguments import READERS, map_arrays
from tilewright.runtime.arrays import HOST
from tilewright.runtime.compiling import build
from tilewright.runtime.composites import Quantized, Tensor
from tilewright.runtime.launching import Place, runner
from tilewright.runtime.tables import COUNTS, remember
from tilewright.runtime.tuning_file import labels_for

_FLOATS = (float, np.floating)
_CONSTANTS = (int, str, tuple, list, np.integer, type(None))

# A graph of `torch.compile` names a kernel by its number.
KERNELS: weakref.WeakValueDictionary[int, Kernel] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def _is_constant(value: object) -> bool:
    return isinstance(value, _CONSTANTS) or inspect.isfunction(value)


@dataclass(frozen=True)
class _Call:
    """A checked call. Arrays and floats go by the names that the binding has for them."""

    binding: Binding
    recipe: KernelRecipe
    sizes: dict[str, int]
    written: list[str]


class Kernel:
    """A function marked `@kernel`. Call it as the function, with arrays of any framework.

    An int, a string, a tuple, a function or None is compiled in, and a new one compiles anew. A
    float is passed at each launch. The keyword `target` is as for `tw.conv`. `tw.explain` and
    `tw.tune` take a kernel as they take an operation, and `torch.compile` can call one.
    """

    def __init__(
        self,
        function: Callable[..., None],
        writes: Sequence[str] | None = None,
        dynamic: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        if not inspect.isfunction(function):
            raise ArgumentTypeError(f"lang.kernel takes a function, not {function!r}")
        self._function, self._signature = function, inspect.signature(function)
        self._names = tuple(self._signature.parameters)
        for name, parameter in self._signature.parameters.items():
            plain = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if name == "target" or not plain:
                raise ArgumentError(f"a kernel cannot have the parameter {parameter}")
        self._writes = (
            None if writes is None else (writes,) if isinstance(writes, str) else (*writes,)
        )
        self._dynamic = {n: options.axes("dynamic", axes) for n, axes in (dynamic or {}).items()}
        if unknown := [n for n in (*(self._writes or ()), *self._dynamic) if n not in self._names]:
            raise ArgumentError(f"{function.__name__} has no parameter {unknown[0]!r}")
        # Its table is emptied whenever tuning or the number of threads changes a call's program.
        self._dispatcher = Dispatcher(Operation(self._names, (), recipe_for))
        self._general: dict[Hashable, KernelRecipe] = {}
        self._number = next(_NUMBERS)
        KERNELS[self._number] = self
        functools.update_wrapper(self, function)

    def __call__(self, /, *args: Any, target: Any = None, **kwargs: Any) -> None:
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling():
            from tilewright.lang.torch_operator import added_to_graph

            given = dict(zip(self._names[: len(args)], args, strict=True)) | kwargs
            if added_to_graph(self._number, self._names, self._writes, given, target):
                return
        self._launch(args, kwargs, target)

    def _launch(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any) -> None:
        values = args if not kwargs and len(args) == len(self._names) else self._all(args, kwargs)
        try:
            key, addresses, numbers = _signature_of(values, target)
            entry = self._dispatcher.table.get(key)
        except Exception:  # an array of a new kind, or a wrong argument, which is named below
            entry = None
        given = values
        if entry is None:
            values = self._usable(values)
            key, addresses, numbers = _signature_of(values, target)
            entry = self._entry(key, values, target)
        else:
            COUNTS.hits += 1
        entry.claim(values)
        entry.run(addresses, numbers, None)
        if values is not given:
            arguments.settle_foreign(zip(self._names, given, strict=True), values)

    def _entry(self, key: Hashable, values: Sequence[Any], target: Any) -> Entry:
        with BUILD_LOCK:
            is_named = isinstance(target, str | None)  # a target object may not be hashable
            if is_named and (known := self._dispatcher.table.get(key)):
                COUNTS.hits += 1
                return known
            entry = self._new_entry(self._checked(values, target, to_run=True))
            return self._dispatcher.remember(key, entry) if is_named else entry

    def _all(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"{self._function.__name__}: {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def _written(self, values: Sequence[Any]) -> Sequence[str]:
        pairs = zip(self._names, values, strict=True)
        arrays = [n for n, x in pairs if not (_is_constant(x) or isinstance(x, _FLOATS))]
        if not arrays:
            raise ArgumentTypeError(f"{self._function.__name__} was given no array")
        return arrays[-1:] if self._writes is None else [n for n in arrays if n in self._writes]

    def _usable(self, values: Sequence[Any]) -> tuple[Any, ...]:
        written, usable = self._written(values), []
        for name, value in zip(self._names, values, strict=True):
            if isinstance(value, Quantized):
                raise ArgumentTypeError(f"{name} is quantised: pass its values and scale apart")
            if isinstance(value, Array):
                value = value._stand_in
            if _is_constant(value) or isinstance(value, _FLOATS):
                usable.append(_checked_constant(name, value))
            else:
                change = _writable if name in written else arguments.readable
                usable.append(map_arrays(name, value, functools.partial(change, beside=values)))
        return tuple(usable)

    def _checked(self, values: Sequence[Any], target: Any, to_run: bool) -> _Call:
        given = dict(zip(self._names, values, strict=True))
        passed = {identifier(name): x for name, x in given.items() if not _is_constant(x)}
        binding = Binding(passed, {}, None, options.common(None, None, True, target), to_run)
        written = [identifier(name) for name in self._written(values)]
        for name in written:
            if binding.facts[name].may_overlap_itself:
                raise ArgumentError(f"{name} is written, but its strides make elements overlap")
        for name in given:
            if (own := identifier(name)) in passed:
                given[name] = (
                    binding.scalar(f"{own}_value")
                    if own in binding.numbers
                    else replace(binding.tensor(own), name=own)
                )
        recipe = recipe_for(self._function, given, frozenset(written))
        sizes: dict[Var, int] = {}
        if self._dynamic:
            recipe, sizes = self._generalised(recipe, given, frozenset(written))
        return _Call(binding, recipe, {size.name: n for size, n in sizes.items()}, written)

    def _generalised(
        self, exact: KernelRecipe, given: dict[str, Any], written: frozenset[str]
    ) -> tuple[KernelRecipe, dict[Var, int]]:
        """Tiles are chosen for the first sizes that come."""
        arrays = {name: x for name, x in given.items() if isinstance(x, Stored)}
        for name in self._dynamic.keys() & arrays.keys():
            rank = arrays[name].rank
            if arrays[name].is_blocked or not all(-rank <= n < rank for n in self._dynamic[name]):
                raise ArgumentError(f"{name} must be strided, with the axes {self._dynamic[name]}")
        axes = {
            n: [a % arrays[n].rank for a in self._dynamic[n]] for n in arrays if n in self._dynamic
        }
        if exact.has_empty_loop or any(array.is_empty for array in arrays.values()):
            return exact, {}
        family, symbols = with_symbols(arrays, axes, examples=False)
        key = recipe_for(self._function, given | family, written, list(symbols))
        if key not in self._general:
            general, examples = with_symbols(arrays, axes, examples=True)
            recipe = recipe_for(self._function, given | general, written, list(examples))
            remember(self._general, key, recipe, MAX_SIGNATURES)
        return self._general[key], symbols

    def _new_entry(self, call: _Call) -> Entry:
        binding, machine = call.binding, call.binding.machine
        built = build(call.recipe, machine, labels_for(call.recipe, machine))
        extents = {binding.pointer(n).name: x.extent_bytes for n, x in binding.facts.items()}
        place = Place(binding.first_framework, binding.device or HOST)
        run = runner(built.main.bind(call.sizes, extents), place.stream, None, None, None, [], [])
        claims = [
            (position, binding.frameworks[name].claim)
            for position, name in enumerate(map(identifier, self._names))
            if name in call.written
        ]

        def claim(values: Sequence[Any]) -> None:
            for position, claim_one in claims:
                out = values[position]
                claim_one(out.buffer if isinstance(out, Tensor) else out)

        return Entry(run, None, claim)

    def _asked(self, args: tuple[Any, ...], kwargs: dict[str, Any], to_run: bool) -> _Call:
        own = {name: value for name, value in kwargs.items() if name != "target"}
        return self._checked(self._usable(self._all(args, own)), kwargs.get("target"), to_run)

    def _explanation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
        call = self._asked(args, kwargs, to_run=False)
        return call.recipe.explained(call.binding.machine, call.written)

    def _trial_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NamedCall:
        """For the tuner, which gives `out` memory of its own. Other written arrays are copied."""
        call = self._asked(args, kwargs, to_run=True)
        if call.sizes:
            raise ArgumentError("a kernel with dynamic axes cannot be tuned: pin its extents")
        *others, last = call.written
        values, binding = dict(call.binding.values), call.binding
        for name in others:
            values[name] = map_arrays(name, values[name], arguments.copied)
        out = values.pop(last)
        order = [*(name for name in binding.facts if name != last), last]
        trial = Binding(
            {f"{n}_": x for n, x in values.items()} | {OUT: out}, {}, None, binding.common, True
        )
        if any(trial.facts[f"{n}_"].steps != binding.facts[n].steps for n in others):
            raise ArgumentError("to be tuned, every written array but the last must be dense")
        recipe = replace(call.recipe, arrays=tuple(map(binding.pointer, order)))
        return NamedCall(self._dispatcher, trial, recipe, [])


def _signature_of(values: Sequence[Any], target: Any) -> tuple[Hashable, list[int], list[float]]:
    addresses: list[int] = []
    numbers: list[float] = []
    key: list[Any] = [target]
    for value in values:
        if reader := READERS.get(type(value)):
            key.append(reader(value, addresses, numbers))
        elif isinstance(value, _FLOATS):
            numbers.append(float(value))
            key.append(float)
        elif _is_constant(value):
            key.append(value if inspect.isfunction(value) else repr(value))  # tells 1 from True
        else:
            raise KeyError(type(value))
    return tuple(key), addresses, numbers


def _checked_constant(name: str, value: Any) -> Any:
    for item in value if isinstance(value, tuple | list) else ():
        if not isinstance(_checked_constant(name, item), _CONSTANTS + _FLOATS):
            raise ArgumentTypeError(
                f"{name} may hold only numbers, strings and None, not {type(item).__name__}"
            )
    return value


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *, writes: Sequence[str] | None = None, dynamic: Mapping[str, Sequence[int]] | None = None
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None,
    /,
    *,
    writes: Sequence[str] | None = None,
    dynamic: Mapping[str, Sequence[int]] | None = None,
) -> Any:
    """Makes a `Kernel` of a function: `@kernel`, or `@kernel(writes=("y", "mean"))`.

    The function is run once for each new set of shapes, strides, types and constants, with an
    `Array` in place of each array. What it reads from elsewhere is compiled in as it is then.

    Args:
        function: It stores to its arguments, and returns nothing.
        writes: The parameters that it stores to; by default, its last array. They must not
            overlap another argument, unless each element is read just where it is written.
        dynamic: For a parameter's name, the axes whose sizes are passed at each launch, so that a
            new size compiles nothing: `{"a": (0,), "c": (0,)}`.
    """
    make = functools.partial(Kernel, writes=writes, dynamic=dynamic)
    return make if function is None else make(function)
