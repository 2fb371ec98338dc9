"""Compiling many calls before they are made, in worker processes that share the disk cache.

Whatever a worker fails to compile is compiled at its first call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tilewright.api.named_calls import named_call
from tilewright.api.sites import Site, SiteDispatcher
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import TilewrightError
from tilewright.runtime import disk, stored_builds
from tilewright.runtime.arrays import HOST, Device, Placeholder
from tilewright.runtime.families import Families
from tilewright.runtime.loose import LooseFamilies
from tilewright.runtime.machines import Machine, machine_for
from tilewright.runtime.recipes import Recipe
from tilewright.runtime.tuning_file import labels_for
from tilewright.runtime.worker_pool import WorkerPool

MAX_PROCESSES = 16
_CALLS_FOR_A_PROCESS = 3  # fewer do not repay its start


@dataclass(frozen=True)
class PrecompiledCall:
    """A call that a graph will make, with placeholders for its arrays so that it can be pickled.

    `arrays` are all the inputs, and then the epilogue's operands.
    """

    site: Site
    settings: tuple[Any, ...]
    arrays: tuple[Placeholder | None, ...]
    is_packed: bool
    device: Device

    def stated(self, machine: Machine) -> tuple[Families | LooseFamilies, Recipe]:
        count = SiteDispatcher(self.site).input_count
        inputs, operands = self.arrays[:count], self.arrays[count:]
        dispatcher = SiteDispatcher(self.site, inputs[1:] if self.is_packed else ())
        values = dispatcher.named(inputs[: dispatcher.input_count], operands, None)
        settings = (*self.settings[:-1], machine.target)
        return dispatcher.families, dispatcher.bind(settings, values, self.site.formula, False)[1]


@dataclass(frozen=True)
class PrecompiledFunctionCall:
    """Likewise, for a call of a public function."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    device: Device

    def stated(self, machine: Machine) -> tuple[Families | LooseFamilies, Recipe]:
        keywords = {**self.keywords, "target": machine.target}
        call = named_call("precompile", self.function, self.args, keywords, to_run=False)
        return call.dispatcher.families, call.recipe


Precompiled: TypeAlias = PrecompiledCall | PrecompiledFunctionCall


def compile_call(call: Precompiled, machine: Machine) -> None:
    with BUILD_LOCK, contextlib.suppress(TilewrightError):
        families, recipe = call.stated(machine)
        families.serve(recipe, machine)


def precompile(calls: Iterable[Precompiled], processes: int) -> None:
    """Returns when they are compiled. This process is one of the `processes`."""
    jobs = [(call, processor_of(call.device)) for call in _missing(calls)]
    count = min(processes, MAX_PROCESSES, len(jobs) // _CALLS_FOR_A_PROCESS)
    with WorkerPool(_compile_in_worker, jobs, count - 1, is_quiet=True) as pool:
        for call, _ in pool.take():
            compile_call(call, _machine(call))
        list(pool.results())


def _machine(call: Precompiled) -> Machine:
    return machine_for(None, call.device, to_run=True)


def _missing(calls: Iterable[Precompiled]) -> Iterable[Precompiled]:
    found = {}
    for call in {repr(call): call for call in calls}.values():
        with BUILD_LOCK, contextlib.suppress(TilewrightError):
            families, recipe = call.stated(machine := _machine(call))
            recipe = families.serving_recipe(recipe, machine)
            assert machine.native
            key = stored_builds.key_of(recipe, labels_for(recipe, machine), machine.native)
            if disk.read(key) is None:
                found[key] = call
    return found.values()


def processor_of(device: Device) -> Any:
    """A CPU's number of threads, or a GPU without its context, which a worker has no use for."""
    from tilewright.targets.cpu.threads import get_num_threads
    from tilewright.targets.cuda.driver import open_device

    if device == HOST:
        return get_num_threads()
    return replace(open_device(device.number), context=None)


def workers_machine(processor: Any) -> Machine:
    from tilewright.targets.cpu.threads import set_num_threads
    from tilewright.targets.cuda.target import CudaTarget

    if isinstance(processor, int):
        set_num_threads(processor)
        return machine_for(None, HOST, to_run=True)
    target = CudaTarget(device=processor)
    return Machine(target, processor, target, follows_tuning=True)


def _compile_in_worker(job: tuple[Precompiled, Any]) -> None:
    call, processor = job
    compile_call(call, workers_machine(processor))
