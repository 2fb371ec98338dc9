"""Running a call's candidate builds, on its inputs but into memory of our own."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.api.binding import OUT
from tilewright.api.entries import fixed_arguments
from tilewright.api.named_calls import NamedCall
from tilewright.build_lock import BUILD_LOCK
from tilewright.ir.types import F64, U8
from tilewright.runtime.arrays import ALIGNMENT_BYTES, HOST, Array, ArrayFacts
from tilewright.runtime.frameworks.numpy import numpy_dtype
from tilewright.runtime.launching import Place, Prepared
from tilewright.runtime.stages import Build
from tilewright.targets.cpu.measuring import Cpu

if TYPE_CHECKING:
    from tilewright.targets.cuda.measuring import Gpu

_POISON = 0xFF  # NaN in every float type
_MOST_SETS, _FEWEST_ROTATED_CALLS = 32, 4


class Trials:
    """Holds enough copies of the arrays that a GPU's cache never has the next one."""

    def __init__(self, call: NamedCall) -> None:
        self._call, binding = call, call.binding
        self._place = Place(binding.first_framework, binding.device or HOST)
        self._meter: Cpu | Gpu = Cpu()
        if self._place.device != HOST:
            from tilewright.targets.cuda import measuring

            self._meter = measuring.Gpu(self._place.device.number)
        self._held: list[Array] = []
        names, self._result = binding.array_names, binding.result_facts
        inputs = [binding.facts[n] for n in names[: names.index(OUT)] if n in binding.facts]
        self._further = [*map(self._allocate_like, binding.further_results.values())]
        size_bytes = sum(_size_bytes(facts) for facts in (*inputs, self._result))
        sets = min(_MOST_SETS, math.ceil(self._meter.rotated_bytes / size_bytes))
        self._sets = [[*(facts.address for facts in inputs), self._allocate_like(self._result)]]
        for _ in range(sets - 1):
            self._sets.append([*map(self._copy_of, inputs), self._allocate_like(self._result)])
        self._want: Any = None
        self._checked: list[Build] = []

    def _allocate_like(self, facts: ArrayFacts) -> int:
        """An address that is aligned as the array's is."""
        shape = (_size_bytes(facts) + ALIGNMENT_BYTES,)
        memory, start = self._place.framework.allocator(shape, (1,), U8, self._place.device)()
        self._held.append(memory)
        address = start - facts.extent_bytes[0]
        return address + (facts.address - address) % ALIGNMENT_BYTES

    def _copy_of(self, facts: ArrayFacts) -> int:
        address, low = self._allocate_like(facts), facts.extent_bytes[0]
        self._meter.copy(address + low, facts.address + low, _size_bytes(facts))
        return address

    def seconds(self, build: Build) -> float | None:
        """The time of a call, or None if its result is not that of the first build tried."""
        binding, place, prepared = self._call.binding, self._place, Prepared()
        with BUILD_LOCK:
            fixed, _ = fixed_arguments(binding, build, place, prepared)
            launch = build.main.bind({}, {})
        allocate = place.workspace_allocator(build.main.host["workspaces"], {})
        _held, workspaces = allocate() if allocate else (None, [])
        calls = [[*self._further, *addresses, *fixed, *workspaces] for addresses in self._sets]
        numbers = [*self._call.captured, *binding.numbers.values()]

        # Checking a large result on the host takes far longer than timing it.
        is_new = not any(build is checked for checked in self._checked)
        start = self._sets[0][-1] + self._result.extent_bytes[0]
        self._meter.fill(start, _POISON, _size_bytes(self._result))
        launch(calls[0], numbers, place.stream())
        if is_new and not self._is_right(self._values_at(start)):
            return None
        self._checked.append(build)
        if self._meter.rotated_bytes:
            calls *= math.ceil(_FEWEST_ROTATED_CALLS / len(calls))

        def launch_all(stream: int) -> None:
            for addresses in calls:
                launch(addresses, numbers, stream)

        return self._meter.seconds(launch_all) / len(calls)

    def _values_at(self, start: int) -> Any:
        facts = self._result
        memory = np.empty(_size_bytes(facts), np.uint8)
        self._meter.read(memory.ctypes.data, start, memory.size)
        strides = [step * facts.item_bytes for step in facts.strides]
        dtype, offset = numpy_dtype(facts.type), -facts.extent_bytes[0]
        values: Any = np.ndarray(facts.shape, dtype, memory.data, offset, strides)
        is_wide = facts.type is F64 or facts.type.is_integer
        return values.astype(np.float64 if is_wide else np.float32)

    @np.errstate(invalid="ignore", over="ignore")
    def _is_right(self, got: Any) -> bool:
        """Element by element, allowing for another order of summation."""
        if self._want is None:
            self._want = got
        want, type_ = self._want, self._result.type
        if np.array_equal(got, want):
            return True
        if type_.is_integer:  # a requantised sum may round the other way
            return bool(np.allclose(got, want, rtol=0, atol=type_.bits < 32))
        import ml_dtypes

        finfo: Any = ml_dtypes.finfo
        least = (
            1e-10 if type_ is F64 else 1e-2 if self._call.binding.common.reduced_precision else 1e-3
        )
        share = max(least, 2 * float(finfo(numpy_dtype(type_)).eps))
        typical = float(np.abs(np.nan_to_num(want, posinf=0, neginf=0)).mean(dtype=np.float64))
        return bool(np.allclose(got, want, rtol=share, atol=share * typical, equal_nan=True))


def _size_bytes(facts: ArrayFacts) -> int:
    low, high = facts.extent_bytes
    return high - low
