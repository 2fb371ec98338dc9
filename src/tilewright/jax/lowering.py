"""A call as XLA's custom call. This is when its kernels are compiled.

XLA's arrays have no strides, and it copies an array to transpose it for a custom call. So where an
argument comes from a transpose, the kernel gets that transpose's input, and reads it with strides.
A result is likewise written in the order that suits the kernel and then transposed, which cancels
with a transpose that follows.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from string import ascii_lowercase
from typing import Any

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from tilewright.api.binding import OUT
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError
from tilewright.jax import handlers
from tilewright.jax.calls import Call, results_of
from tilewright.jax.programs import Compiled, program_for
from tilewright.runtime.arrays import HOST, Array, Device, Placeholder, dense_strides
from tilewright.runtime.compiling import build
from tilewright.runtime.machines import machine_for
from tilewright.runtime.stages import NativeStage
from tilewright.runtime.tuning_file import labels_for
from tilewright.targets.cpu.threads import get_num_threads

PLATFORMS = ("cpu", "cuda")


def _untransposed(value: Any, rank: int) -> tuple[Any, list[int]]:
    """The value before any transposes, and which of the given one's axes its own are."""
    order = list(range(rank))
    while isinstance(maker := getattr(value.owner, "opview", None), stablehlo.TransposeOp):
        value, order = maker.operand, [order[axis] for axis in np.argsort(list(maker.permutation))]
    return value, order


def _devices(platform: str) -> dict[int, Device]:
    """By XLA's numbers. Lowering is not told which of them will run the call."""
    if platform == "cpu":
        return {0: HOST}
    numbers = (x.local_hardware_id for x in jax.local_devices(backend=platform))
    return {number: Device(platform, number) for number in numbers}


def _lower(platform: str, context: Any, *given: Any, call: Call) -> Any:
    inputs = context.avals_in
    values, orders = zip(*map(_untransposed, given, (x.ndim for x in inputs)), strict=True)
    arrays = [
        Placeholder(x.shape, x.dtype.name, dense_strides(x.shape, order))
        for x, order in zip(inputs, orders, strict=True)
    ]
    changes = {}
    if call.operation == "reorder":  # it only computes an epilogue, and is to move nothing
        changes["layout"] = "".join(ascii_lowercase[axis] for axis in orders[0])
    with BUILD_LOCK:
        handlers.register(platform)
        compiled = {}
        for number, device in _devices(platform).items():
            machine = machine_for(target := call.fixed.get("target"), device, to_run=True)
            if not machine.native:
                raise ArgumentError(f"target {target!r} runs in Python, so XLA cannot call it")
            _, binding, recipe, captured = call.stated(arrays, target=machine, **changes)
            stage = build(recipe, machine, labels_for(recipe, machine)).main
            assert isinstance(stage, NativeStage)
            compiled[number] = Compiled(stage, machine.native)
        names = [*call.names, OUT, *binding.further_results]
        buffers = [names.index(name) for name in binding.array_names]
        program = program_for(compiled, buffers, get_num_threads() if platform == "cpu" else 0)
    words = np.frombuffer(program.attribute([*captured, *binding.numbers.values()]), np.int64)
    result_orders = [facts.memory_order for facts in results_of(binding)]

    def custom_call(*arguments: Array) -> list[Array]:
        shapes = [*map(_in_memory, context.avals_out, result_orders)]
        shapes.append(jax.ShapeDtypeStruct((program.scratch_bytes,), np.uint8))
        *results, _ = jax.ffi.ffi_call(handlers.TARGET, shapes)(*arguments, words=words)
        return [*map(jax.lax.transpose, results, map(np.argsort, result_orders))]

    in_memory = context.replace(avals_in=[*map(_in_memory, inputs, orders)])
    return mlir.lower_fun(custom_call, multiple_results=True)(in_memory, *values)


def _in_memory(array: Any, order: Sequence[int]) -> Any:
    return array.update(shape=tuple(array.shape[axis] for axis in order))


RULES = {platform: partial(_lower, platform) for platform in PLATFORMS}
