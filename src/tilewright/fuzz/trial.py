"""One fuzz case, as plain data. Each default is the simplest value, which shrinking moves to."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeAlias

from tilewright.errors import ArgumentError

Shape: TypeAlias = tuple[int, ...]

TRANSPOSES = ("conv_transpose", "conv_backward_data")
CONVOLUTIONS = ("conv", *TRANSPOSES, "conv_backward_weights")
LAYERED = ("conv", "conv_transpose", "matmul")
PRODUCTS = (*CONVOLUTIONS, "matmul")
ATTENTIONS = ("attention", "attention_backward")
OPERATIONS = (*PRODUCTS, *ATTENTIONS, "reduce", "reorder", "arithmetic")


@dataclass(frozen=True)
class Axis:
    """A spatial axis, of `size` windows; or an axis of a stack, a batch or a lone array."""

    size: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    leftover: int = 0  # inputs past the last window
    role: str = ""  # "summed" in a reduction; "a" or "b" if only that side of a matmul has it

    @property
    def inputs(self) -> int:
        reach = (self.size - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return reach - self.before - self.after + self.leftover


@dataclass(frozen=True)
class Stored:
    """An array's type, its place in memory, and for an input its quantisation."""

    type: str = "float32"
    # "last" (axis 1 innermost), "transposed" (the last two exchanged), "projected" (the two before
    # the last exchanged), or any seed.
    order: str = ""
    block: int = 0  # of axis 1, in a `tw.Tensor`
    gap: int = 0  # elements after each row
    step: int = 1  # along a row; negative flips it
    offset: int = 0  # elements past an aligned address
    repeats: bool = False  # its first axis has the stride 0
    at_end: bool = False  # it ends at an unreadable page, where the others start after one
    scale: str = ""  # "number", or the digit of the axis along which it varies
    zero_point: str = ""  # likewise
    group_size: int = 0
    packed_axis: int = 0
    specials: int = 0  # so many elements are infinite or NaN
    pattern: str = ""  # of its floats, if they are not normal: see `patterns`


@dataclass(frozen=True)
class Attention:
    """What only attention has. The types in `v`, `grad` and `mask` are not used."""

    sharing: int = 1  # query heads for each key head
    queries: int = 1
    keys: int = 1
    size: int = 1
    value_size: int = 1
    causal: str = ""  # or "start" or "end"
    before: int = -1  # the window; negative is no limit
    after: int = -1
    lengths: str = ""  # the type of `key_lengths`
    scale: str = ""  # a multiple of the usual one
    score: str = ""  # its name
    mask_type: str = ""
    mask_axes: str = ""  # a digit for each of the scores' last axes: 1 if the mask varies along it
    mask_form: str = ""  # what it hides: nothing, the "ends" of rows, or "scattered" keys
    is_general: bool = False  # its kernel is one for any batch and lengths
    returns_lse: bool = False
    has_out: bool = False
    has_further_gradients: bool = False  # of a float mask and of the score function's operand
    v: Stored = Stored()
    grad: Stored = Stored()
    mask: Stored = Stored()

    @property
    def is_valid(self) -> bool:
        return min(self.sharing, self.queries, self.keys, self.size - 1, self.value_size - 1) >= 0


@dataclass(frozen=True)
class Trial:
    """A matmul is `batch` x `inputs` times `inputs` x `outputs`. Channels are for each group.

    Attention has `a` as q and `b` as k, `groups` key heads, and `axes` as its batch.
    """

    target: str = "cpu"
    interpreted: bool = False
    passes: int = 0  # not 0: lowering stops after so many, which only the interpreter can run
    processors: int = 0  # 0 leaves this, or the next, as the target has it
    cache_kib: int = 0
    lacks_tma: bool = False
    pick: int = 0  # seeds the choice of schedule and tiles; 0 leaves it to the cost model
    schedule: str = ""  # a word that the candidate should have

    operation: str = "conv"
    batch: int = 1
    groups: int = 1
    inputs: int = 1
    outputs: int = 1
    axes: tuple[Axis, ...] = ()
    # The padding mode, the reduction, which side of a matmul is a vector, or "lang" for arithmetic.
    option: str = ""
    tf32: bool = False
    is_layer: bool = False
    growth: int = 0  # not 0: the kernel is general, and first meets sizes that are so much larger

    a: Stored = Stored()
    b: Stored = Stored()
    out: Stored = Stored()
    bias: bool = False
    epilogue: str = ""  # its name; for arithmetic, an expression
    operand: str = ""  # as `out` is; or "out" itself, "channel", "scalar", or in another order
    values: int = 0  # their seed
    attention: Attention = Attention()

    @property
    def scores_shape(self) -> Shape:
        own = self.attention
        return *(axis.size for axis in self.axes), self.groups * own.sharing, own.queries, own.keys

    def shapes(self) -> tuple[Shape, ...]:
        """Of the inputs, in the call's order, and last of the result."""
        sizes = tuple(axis.size for axis in self.axes)
        if self.operation in ("reorder", "arithmetic"):
            return sizes, sizes
        if self.operation == "reduce":
            return sizes, tuple(axis.size for axis in self.axes if axis.role != "summed")
        if self.operation in ATTENTIONS:
            own, rows = self.attention, self.scores_shape[:-1]
            keys = *(1 if x.role == "a" else x.size for x in self.axes), self.groups, own.keys
            sizes = own.size, own.size, own.value_size, own.value_size
            return tuple((*x, n) for x, n in zip((rows, keys, keys, rows), sizes, strict=True))
        if self.operation == "matmul":
            return self._matmul_shapes(sizes)
        x = (self.batch, self.groups * self.inputs, *(axis.inputs for axis in self.axes))
        w = (self.groups * self.outputs, self.inputs, *(axis.taps for axis in self.axes))
        y = (self.batch, self.groups * self.outputs, *sizes)
        if self.operation == "conv":
            return x, w, y
        return (y, w, x) if self.operation in TRANSPOSES else (y, x, w)

    def _matmul_shapes(self, stack: Shape) -> tuple[Shape, ...]:
        m, k, n = self.batch, self.inputs, self.outputs
        if self.option == "a":
            return (k,), (*stack, k, n), (*stack, n)
        if self.option == "b":
            return (*stack, m, k), (k,), (*stack, m)
        a, b = ([x.size if x.role in ("", side) else 1 for x in self.axes] for side in "ab")
        shared = all(axis.role == "a" for axis in self.axes)
        return (*a, m, k), (*([] if shared else b), k, n), (*stack, m, n)

    @property
    def products(self) -> int:
        """How many multiplications it makes; for one array, how many elements it reads."""
        if self.operation in ATTENTIONS:
            return math.prod(self.scores_shape) * (self.attention.size + self.attention.value_size)
        count = math.prod(axis.size * axis.taps for axis in self.axes)
        return count * self.batch * self.groups * self.inputs * self.outputs

    @property
    def has_layer(self) -> bool:
        takes_weights = self.operation != "matmul" or len(self.shapes()[1]) == 2
        return self.is_layer and self.operation in LAYERED and takes_weights

    @property
    def is_general(self) -> bool:
        return bool(self.growth) and not (self.has_layer and self.option == "a")

    @property
    def calls(self) -> list[Trial]:
        """A general kernel is first called on a larger input."""
        if not self.is_general:
            return [self]
        growth = self.growth * (self.operation != "matmul")
        axes = tuple(replace(axis, size=axis.size + growth) for axis in self.axes)
        larger = replace(self, batch=self.batch + 1, axes=axes)
        if self.operation == "matmul" and not self.has_layer:
            more = self.growth * (2 if self.b.packed_axis else 1)  # bytes hold pairs
            larger = replace(larger, inputs=self.inputs + more, outputs=self.outputs + 8)
        return [larger, self]

    @property
    def is_valid(self) -> bool:
        """Whether the sizes go together. Types that do not are for the call to refuse."""
        if self.operation not in OPERATIONS or min(self.batch, self.inputs, self.outputs) < 0:
            return False
        if self.operation in ATTENTIONS:
            has_its_out = self.operand != "out" or self.attention.has_out
            sizes = self.groups - 1, *(axis.size for axis in self.axes)
            return self.attention.is_valid and min(sizes) >= 0 and has_its_out
        if not all(min(x.size, x.taps, x.stride, x.dilation) > 0 for x in self.axes):
            return False
        if self.operation == "arithmetic":
            return len(self.axes) == 2 and bool(self.epilogue)
        if self.operation not in CONVOLUTIONS:
            return self.operation == "matmul" or bool(self.axes)
        fits = all(axis.inputs > 0 and 0 <= axis.leftover < axis.stride for axis in self.axes)
        if self.option:
            fits &= all(max(axis.before, axis.after) < axis.inputs for axis in self.axes)
        return fits and 1 <= len(self.axes) <= 3

    def to_json(self) -> str:
        """Without the fields that have their defaults."""
        return json.dumps(_brief(self), separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> Trial:
        try:
            given = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"the case is not JSON: {error}") from None
        trial: Trial = _parsed("the case", given, Trial())
        if not trial.is_valid:
            raise ArgumentError("the case's operation and sizes do not go together")
        return trial


def _brief(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_brief, value))
    if not is_dataclass(value):
        return value
    pairs = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: _brief(own) for field, own in pairs if own != field.default}


def _parsed(name: str, given: Any, default: Any) -> Any:
    if isinstance(default, tuple) and isinstance(given, list):
        return tuple(_parsed(name, each, Axis()) for each in given)
    if isinstance(default, Trial | Axis | Stored | Attention) and isinstance(given, dict):
        known = vars(default)
        if unknown := sorted(given.keys() - known.keys()):
            raise ArgumentError(f"{name} has no field {unknown[0]!r}")
        return type(default)(**{key: _parsed(key, x, known[key]) for key, x in given.items()})
    if type(given) is not type(default):
        raise ArgumentError(f"{name} cannot be {json.dumps(given)}")
    return given
