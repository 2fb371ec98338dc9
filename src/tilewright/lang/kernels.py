"""Calling a kernel. As for the library's operations, a repeated call is a lookup and a launch."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast, overload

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
from tilewright.ir.types import BOOL
from tilewright.lang.captures import watch
from tilewright.lang.index_checks import Reports, index_arrays
from tilewright.lang.overlaps import Overlaps
from tilewright.lang.recipes import KernelRecipe, Recorder, Scalar, identifier
from tilewright.lang.registry import KERNELS
from tilewright.lang.symbols import with_symbols
from tilewright.lang.views import Array
from tilewright.problems.stored import Stored
from tilewright.runtime import arguments
from tilewright.runtime.arguments import READERS, map_arrays
from tilewright.runtime.arrays import HOST
from tilewright.runtime.compiling import build
from tilewright.runtime.composites import Quantized, Tensor
from tilewright.runtime.launching import Place, WorkspaceAllocator, runner
from tilewright.runtime.tables import COUNTS, remember
from tilewright.runtime.tuning_file import labels_for
from tilewright.targets.compiled import Bound

_FLOATS = (float, np.floating)
_CONSTANTS = (int, str, tuple, list, np.integer, type(None))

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
    is_unchanged: Callable[[], bool]
    records_the_same: Callable[[], bool]


@dataclass(slots=True)
class _Entry:
    """What serves the calls with one signature, while the function would still do the same."""

    launch: Bound
    stream: Callable[[], int]
    claims: list[tuple[int, Callable[[Any], None]]]
    overlaps: Overlaps
    is_unchanged: Callable[[], bool]
    records_the_same: Callable[[], bool]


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
        self._dispatcher = Dispatcher(Operation(self._names, (), Recorder.recipe))
        self._entries = cast(dict[Hashable, _Entry], self._dispatcher.table)
        self._general: dict[Hashable, KernelRecipe] = {}
        self._reports = Reports()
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

    def check_indices(self) -> None:
        """Raises `tw.LoadedIndexError` if a finished CUDA call has a bad index yet to be reported.

        The next call does this too. It waits for nothing, so synchronise first.
        """
        self._reports.raise_pending()

    def _launch(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any) -> None:
        values = args if not kwargs and len(args) == len(self._names) else self._all(args, kwargs)
        try:
            key, addresses, numbers = _signature_of(values, target)
            entry = self._entries.get(key)
            if entry and not (entry.is_unchanged() or self._is_current(entry, values)):
                entry = None
        except Exception:  # an array of a new kind, or a wrong argument, which is named below
            entry = None
        if entry is None:
            self._launch_slowly(values, target)
            return
        for i, j, low, high in entry.overlaps.bounds:
            if low < addresses[j] - addresses[i] < high and entry.overlaps.to_copy(addresses):
                self._launch_slowly(values, target)
                return
        COUNTS.hits += 1
        for position, claim in entry.claims:
            claim(values[position])
        entry.launch(addresses, numbers, entry.stream())

    def _launch_slowly(self, given: Sequence[Any], target: Any) -> None:
        """Makes the arguments usable, builds what is missing, and copies what a result overlaps."""
        values = self._usable(given)
        while True:
            key, addresses, numbers = _signature_of(values, target)
            entry = self._entry(key, values, target)
            if not (shared := entry.overlaps.to_copy(addresses)):
                break
            values = tuple(
                map_arrays(name, x, arguments.copied) if identifier(name) in shared else x
                for name, x in zip(self._names, values, strict=True)
            )
        for position, claim in entry.claims:
            claim(values[position])
        entry.launch(addresses, numbers, entry.stream())
        arguments.settle_foreign(zip(self._names, given, strict=True), values)

    def _watch(self, values: Sequence[Any]) -> Callable[[], bool]:
        # A tuple's or a list's items are in the signature already.
        given = (x for x in values if _is_constant(x) and type(x) not in (tuple, list))
        return watch([self._function, *given])

    def _is_current(self, entry: _Entry, values: Sequence[Any]) -> bool:
        """Runs the function again, since what it reads from outside may have changed."""
        with BUILD_LOCK:
            is_unchanged = self._watch(values)
            if is_same := entry.records_the_same():
                entry.is_unchanged = is_unchanged
            return is_same

    def _entry(self, key: Hashable, values: Sequence[Any], target: Any) -> _Entry:
        with BUILD_LOCK:
            is_named = isinstance(target, str | None)  # a target object may not be hashable
            if is_named and (known := self._entries.get(key)):
                with suppress(Exception):  # as when a global is deleted; the run below says so
                    if known.is_unchanged() or self._is_current(known, values):
                        COUNTS.hits += 1
                        return known
            entry = self._new_entry(self._checked(values, target, to_run=True))
            if is_named:
                self._dispatcher.remember(key, cast(Entry, entry))
            return entry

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
        for name, value in given.items():
            if (own := identifier(name)) in binding.numbers:
                given[name] = Scalar(f"{own}_value", _type_name(value))
            elif own in passed:
                given[name] = replace(binding.tensor(own), name=own)
            else:  # the caller may go on to change a list
                given[name] = copy.deepcopy(value) if isinstance(value, list | tuple) else value
        booleans = frozenset(name for name, facts in binding.facts.items() if facts.type is BOOL)
        caps = binding.machine.target.capabilities
        recorder = Recorder(self._function, frozenset(written), booleans, caps)
        is_unchanged = self._watch(values)  # first, in case the function changes what it reads
        recipe = exact = recorder.recipe(given)
        if masks := sorted(booleans.intersection(index_arrays(exact.launches))):
            raise ArgumentTypeError(f"{masks[0]} is used as an index, but its type is bool")
        sizes: dict[Var, int] = {}
        if self._dynamic:
            recipe, sizes = self._generalised(recorder, exact, given)
        named = {size.name: n for size, n in sizes.items()}
        return _Call(
            binding, recipe, named, written, is_unchanged, lambda: recorder.recipe(given) == exact
        )

    def _generalised(
        self, recorder: Recorder, exact: KernelRecipe, given: dict[str, Any]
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
        key = recorder.recipe(given | family, list(symbols))
        if key not in self._general:
            general, examples = with_symbols(arrays, axes, examples=True)
            recipe = recorder.recipe(given | general, list(examples))
            remember(self._general, key, recipe, MAX_SIGNATURES)
        return self._general[key], symbols

    def _new_entry(self, call: _Call) -> _Entry:
        binding, machine = call.binding, call.binding.machine
        built = build(call.recipe, machine, labels_for(call.recipe, machine))
        extents = {binding.pointer(n).name: x.extent_bytes for n, x in binding.facts.items()}
        place = Place(binding.first_framework, binding.device or HOST)
        launch = built.main.bind(call.sizes, extents)
        if allocate := place.workspace_allocator(built.main.host["workspaces"], call.sizes):
            launch = _with_workspaces(launch, allocate, place)
        launch = self._reports.checking(launch, call.recipe, call.sizes, extents, machine, place)
        claims: list[tuple[int, Callable[[Any], None]]] = []
        for position, name in enumerate(map(identifier, self._names)):
            if name in call.written:
                claim = binding.frameworks[name].claim
                is_blocked = isinstance(binding.values[name], Tensor)
                claims.append(
                    (position, functools.partial(_claim_buffer, claim) if is_blocked else claim)
                )
        overlaps = Overlaps(binding.facts, call.written, call.recipe.launches)
        return _Entry(
            launch, place.stream, claims, overlaps, call.is_unchanged, call.records_the_same
        )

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


def _with_workspaces(launch: Bound, allocate: WorkspaceAllocator, place: Place) -> Bound:
    framework = place.framework if place.device.kind == "cuda" else None
    run = runner(launch, place.stream, None, allocate, None, [], [], framework)
    return lambda addresses, numbers, _: run([*addresses], [*numbers], None)


def _signature_of(values: Sequence[Any], target: Any) -> tuple[Hashable, list[int], list[float]]:
    addresses: list[int] = []
    numbers: list[float] = []
    key: list[Any] = [target]
    for value in values:
        if reader := READERS.get(type(value)):
            key.append(reader(value, addresses, numbers))
        elif isinstance(value, _FLOATS):
            numbers.append(float(value))
            key.append(type(value))
        elif _is_constant(value):
            key.append(value if inspect.isfunction(value) else repr(value))  # tells 1 from True
        else:
            raise KeyError(type(value))
    return tuple(key), addresses, numbers


def _type_name(number: Any) -> str:
    if not isinstance(number, np.floating):
        return ""
    return "float64" if number.itemsize >= 8 else "float32"


def _claim_buffer(claim: Callable[[Any], None], tensor: Tensor) -> None:
    claim(tensor.buffer)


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

    The function is run for each new set of shapes, strides, types and constants, with an `Array` in
    place of each array. What it reads from elsewhere is compiled in, and again if it changes.

    Args:
        function: It stores to its arguments, and returns nothing.
        writes: The parameters that it stores to; by default, its last array. They may overlap the
            other arguments, which are read as they were before the call, but not each other.
        dynamic: For a parameter's name, the axes whose sizes are passed at each launch, so that a
            new size compiles nothing: `{"a": (0,), "c": (0,)}`.
    """
    make = functools.partial(Kernel, writes=writes, dynamic=dynamic)
    return make if function is None else make(function)
