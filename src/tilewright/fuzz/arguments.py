"""A trial's arrays, with random values and their meaning in float64."""

from __future__ import annotations

import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.bench.arrays import Array, is_integer
from tilewright.fuzz.meaning import WITHOUT_OPERAND
from tilewright.fuzz.memory import Placed
from tilewright.fuzz.patterns import PATTERNS
from tilewright.fuzz.trial import Shape, Stored, Trial
from tilewright.runtime.composites import Quantized

_NIBBLES = {"int8": (-8, 7), "uint8": (0, 15)}


class Arguments:
    """An array's values depend on its name and shape alone. `placed` has all that were made."""

    def __init__(self, trial: Trial, device: str | None) -> None:
        self._trial, self._device = trial, device
        self.placed: dict[str, Placed] = {}

    def chance(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._trial.values, zlib.crc32(name.encode())])

    def place(self, name: str, stored: Stored, shape: Shape, values: Any = None) -> Placed:
        placed = self.placed[name] = Placed(stored, shape, self._device)
        if values is not None:
            placed.fill(values)
        return placed

    def random(self, name: str, stored: Stored, shape: Shape) -> tuple[Array, Any]:
        chance = self.chance(name)
        values: Any
        if is_integer(stored.type):
            low, high = (0, 255) if stored.type == "uint8" else (-128, 127)
            values = chance.integers(low, high + 1, shape)
        else:
            values = np.asarray(chance.standard_normal(shape))
            if stored.pattern and values.size and values.ndim:
                values = PATTERNS[stored.pattern](values, chance)
            for special in [np.inf, np.nan, -np.inf][: stored.specials * bool(values.size)]:
                values.flat[chance.integers(values.size)] = special
        placed = self.place(name, stored, shape, values)
        return placed.argument, placed.values().astype(np.float64)

    def input(self, name: str, stored: Stored, shape: Shape) -> tuple[Array, Any]:
        """An array or a `Quantized`, and what it stands for."""
        if stored.packed_axis:
            argument, values = self._packed(name, stored, shape)
        else:
            argument, values = self.random(name, stored, shape)
        if not (stored.scale or stored.zero_point or stored.packed_axis):
            return argument, values
        scale, factors = self._parameter(f"{name}.scale", stored, shape)
        zero_point, zeros = self._parameter(f"{name}.zero_point", stored, shape)
        quantised = Quantized(
            argument,
            scale,
            0 if zero_point is None else zero_point,
            stored.group_size or None,
            stored.packed_axis or None,
        )
        return quantised, (values - zeros) * factors

    def operand(self, shape: Shape, per_channel: Shape) -> tuple[Array, Any]:
        """The epilogue's, for a result of this shape; or None."""
        trial, stored = self._trial, self._trial.out
        if not trial.epilogue or trial.epilogue in WITHOUT_OPERAND:
            return None, 0
        if trial.operand == "out":
            return self.random("out", stored, shape)
        if trial.operand in ("channel", "scalar"):
            stored = Stored(stored.type, at_end=True)
            shape = per_channel if trial.operand == "channel" else ()
        elif trial.operand:
            stored = replace(stored, order=trial.operand)
        return self.random("operand", stored, shape)

    def damage(self, result: str) -> str | None:
        """The first change to memory, other than to the elements of the array named `result`."""
        for name, placed in self.placed.items():
            if damage := placed.damage(is_result=name == result):
                return f"{name} {damage}"
        return None

    def _packed(self, name: str, stored: Stored, shape: Shape) -> tuple[Array, Any]:
        low, high = _NIBBLES[stored.type]
        values = self.chance(name).integers(low, high + 1, shape)
        along = np.moveaxis(values & 15, stored.packed_axis, 0)
        packed = np.moveaxis(along[0::2] | along[1::2] << 4, 0, stored.packed_axis)
        codes = packed.astype(np.uint8).view(stored.type)
        placed = self.place(name, replace(stored, repeats=False, block=0), codes.shape, codes)
        return placed.argument, values.astype(np.float64)

    def _parameter(self, name: str, stored: Stored, shape: Shape) -> tuple[Any, Any]:
        is_scale, chance = name.endswith("scale"), self.chance(name)
        kind = stored.scale if is_scale else stored.zero_point
        if not kind:
            return None, int(is_scale)
        if kind == "number":
            number = 0.03125 if is_scale else 3
            return number, number
        sizes = [size if axis == int(kind) % len(shape) else 1 for axis, size in enumerate(shape)]
        if stored.group_size:
            sizes[-2] = -(-shape[-2] // stored.group_size)
        values = chance.uniform(0.01, 0.05, sizes) if is_scale else chance.integers(0, 8, sizes)
        like = Stored("float32" if is_scale else stored.type, at_end=stored.at_end)
        placed = self.place(name, like, tuple(sizes), values)
        wide = placed.values().astype(np.float64)
        if stored.group_size:
            wide = wide.repeat(stored.group_size, -2)[..., : shape[-2], :]
        return placed.argument, wide
