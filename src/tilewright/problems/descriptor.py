"""benchdnn's problem descriptors, read into plain shapes.

`mb1ic3oc16_ih8kh3sh2ph1` is a convolution of x (1, 3, 8, 8) with w (16, 3, 3, 3) at stride 2. Its
result is (1, 16, 4, 4) and its padding (1, 0) on each axis: the end is padded only as far as the
last output reads. `7x32x16:1x16x8` is a matmul whose right operand is broadcast over the batch.
`mb2h8q50k77d64` is the attention of 50 queries to 77 keys, in 8 heads of size 64.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from tilewright.errors import ArgumentError

Shape = tuple[int, ...]
Operation = Literal["conv", "conv_transpose", "matmul", "attention"]

TYPE_NAMES = {
    "f64": "float64",
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "s8": "int8",
    "u8": "uint8",
    "s32": "int32",
}

_MAX_ELEMENTS = 2**56  # so that a byte offset fits in 64 bits whatever the type
_AXIS_FIELDS = "iokspd"
_KEYS = {"g", "mb", "ic", "oc"} | {field + axis for field in _AXIS_FIELDS for axis in "dhw"}
_ENTRY = re.compile(r"([a-z]+)([0-9]{1,18})?_?")
_SIZES = r"[0-9]{1,18}(?:x[0-9]{1,18})+"
_MATMUL = re.compile(rf"({_SIZES}):({_SIZES})(?::({_SIZES}))?_?")
_QUERIES = re.compile(r"q[0-9]")  # no other descriptor has this key
_ATTENTION_ENTRY = re.compile(
    rf"(?:(causal|lse)|(mask|bias)({_SIZES})|(mb|hk|h|q|k|dv|d)([0-9]{{1,18}}))_?"
)
ATTENTION_SIZES = {
    "mb": "batch",
    "h": "heads",
    "hk": "key_heads",
    "q": "queries",
    "k": "keys",
    "d": "size",
    "dv": "value_size",
}


@dataclass(frozen=True)
class Case:
    """One problem's sizes, in PyTorch's order. A matmul is `y = x @ w`, and has no window.

    Attention has q as x, k as w and its result as y. The fields after `groups` are its own.
    """

    name: str
    op: Operation
    x_shape: Shape
    w_shape: Shape
    y_shape: Shape
    stride: Shape = ()
    padding: tuple[tuple[int, int], ...] = ()
    dilation: Shape = ()
    groups: int = 1
    causal: bool = False
    mask_shape: Shape = ()  # of a boolean mask
    bias_shape: Shape = ()  # of a float one
    returns_lse: bool = False

    def __post_init__(self) -> None:
        for shape in (self.x_shape, self.w_shape, self.y_shape, self.mask_shape, self.bias_shape):
            if math.prod(shape) > _MAX_ELEMENTS:
                raise ArgumentError(f"an array of shape {shape} is too large to address")

    @property
    def scores_shape(self) -> Shape:
        return *self.x_shape[:3], self.w_shape[2]

    @property
    def scores(self) -> int:
        """How many attention has to compute: all but those that `causal` hides."""
        if self.op != "attention":
            return 0
        batch, heads, queries, keys = self.scores_shape
        short = min(queries, keys) if self.causal else 0  # the queries that see a triangle
        return batch * heads * (short * (short + 1) // 2 + (queries - short) * keys)

    @property
    def flops(self) -> int:
        """Twice the number of the forward pass's products, those with padding included."""
        if self.op == "attention":
            return 2 * self.scores * (self.x_shape[-1] + self.y_shape[-1])
        if self.op == "matmul":
            return 2 * math.prod(self.y_shape) * self.x_shape[-1]
        one_per_window = self.y_shape if self.op == "conv" else self.x_shape
        return 2 * math.prod(one_per_window) * math.prod(self.w_shape[1:])

    def with_batch(self, size: int) -> Self:
        """This problem at another batch size. As in benchdnn, 0 and matmuls change nothing."""
        if size == 0 or self.op == "matmul":
            return self
        if self.op == "attention":
            return self._with_axis(0, size, size)
        return replace(self, x_shape=(size, *self.x_shape[1:]), y_shape=(size, *self.y_shape[1:]))

    def with_key_heads(self, count: int) -> Self:
        """This attention with so many key heads, each shared by as many query heads as before."""
        return self._with_axis(1, count * self.x_shape[1] // self.w_shape[1], count)

    def _with_axis(self, axis: int, of_queries: int, of_keys: int) -> Self:
        def resized(shape: Shape, size: int) -> Shape:
            return *shape[:axis], size, *shape[axis + 1 :]

        def masking(shape: Shape) -> Shape:
            return resized(shape, of_queries) if shape and shape[axis] > 1 else shape

        return replace(
            self,
            x_shape=resized(self.x_shape, of_queries),
            w_shape=resized(self.w_shape, of_keys),
            y_shape=resized(self.y_shape, of_queries),
            mask_shape=masking(self.mask_shape),
            bias_shape=masking(self.bias_shape),
        )


def is_attention(descriptor: str) -> bool:
    return bool(_QUERIES.search(descriptor.partition("n")[0]))


def parse_descriptor(text: str, *, transposed: bool = False) -> Case:
    """Read any problem. A convolution's descriptor cannot say that it is `transposed`."""
    sizes, _, name = text.partition("n")  # no key has an n in it
    name = name.strip('"') or sizes
    try:
        if is_attention(sizes):
            return _parse_attention(name, sizes)
        if sizes[:1].isdigit() or ":" in sizes:
            return _parse_matmul(name, sizes)
        return _parse_convolution(name, sizes, transposed)
    except ArgumentError as error:
        raise ArgumentError(f"bad problem {text!r}: {error}") from None


def parse_inner_product(text: str) -> Case:
    """`mb8ic16ih3oc4` is the matmul 8x144:144x4: the input's spatial axes join its channels."""
    sizes, _, name = text.partition("n")
    try:
        values = {"mb": 2} | _read_entries(sizes)
        if odd := values.keys() - {"mb", "ic", "oc", "id", "ih", "iw"}:
            raise ArgumentError(f"an inner product has no {min(odd)}")
        axes = _axis_letters(values) if values.keys() & {"id", "ih", "iw"} else ""
        terms = math.prod(_positive(values, f"i{axis}") for axis in f"c{axes}")
        rows, columns = _positive(values, "mb"), _positive(values, "oc")
        return matmul_case(name.strip('"') or sizes, (rows, terms), (terms, columns))
    except ArgumentError as error:
        raise ArgumentError(f"bad problem {text!r}: {error}") from None


def matmul_case(name: str, left: Shape, right: Shape) -> Case:
    """The product of two operands of one rank, whose batch axes broadcast."""
    if len(left) != len(right) or len(left) < 2:
        raise ArgumentError("both operands need the same number of axes, at least two")
    if min(left + right) < 1:
        raise ArgumentError("sizes must be at least 1")
    if left[-1] != right[-2]:
        raise ArgumentError(f"K is {left[-1]} on the left but {right[-2]} on the right")
    batches = list(zip(left[:-2], right[:-2], strict=True))
    if any(a != b and 1 not in (a, b) for a, b in batches):
        raise ArgumentError(f"batches {left[:-2]} and {right[:-2]} do not broadcast")
    return Case(name, "matmul", left, right, (*map(max, batches), left[-2], right[-1]))


def _parse_matmul(name: str, text: str) -> Case:
    match = _MATMUL.fullmatch(text)
    if not match:
        raise ArgumentError("a matmul is written MxK:KxN, such as 128x768:768x3072")
    left, right, *stated = (tuple(map(int, part.split("x"))) for part in match.groups() if part)
    case = matmul_case(name, left, right)
    if stated and stated[0] != case.y_shape:
        raise ArgumentError(f"the result is {case.y_shape}, not {stated[0]}")
    return case


def attention_case(
    name: str,
    sizes: Mapping[str, int],
    *,
    causal: bool = False,
    mask: Shape = (),
    bias: Shape = (),
    lse: bool = False,
) -> Case:
    """`sizes` has `queries`, `keys` and `size`, and may have the other `ATTENTION_SIZES`."""
    values = {"batch": 1, "heads": 1, **sizes}
    batch, heads, queries, keys, size = (
        _positive(values, key) for key in ("batch", "heads", "queries", "keys", "size")
    )
    values = {"key_heads": heads, "value_size": size} | values
    key_heads, value_size = _positive(values, "key_heads"), _positive(values, "value_size")
    if heads % key_heads:
        raise ArgumentError(f"the {key_heads} key heads must divide the {heads} heads")
    if mask and bias:
        raise ArgumentError("attention takes a mask or a bias, not both")
    scores, shape = (batch, heads, queries, keys), mask or bias
    if shape and (len(shape) != 4 or any(n not in (1, scores[i]) for i, n in enumerate(shape))):
        raise ArgumentError(f"a mask or bias needs the 4 axes of {scores}, or 1; found {shape}")
    q, k = (batch, heads, queries, size), (batch, key_heads, keys, size)
    case = Case(name, "attention", q, k, (*q[:3], value_size), causal=causal, returns_lse=lse)
    return replace(case, mask_shape=mask, bias_shape=bias)


def _parse_attention(name: str, text: str) -> Case:
    sizes: dict[str, int] = {}
    options: dict[str, Any] = {}
    position = 0
    while position < len(text):
        if not (match := _ATTENTION_ENTRY.match(text, position)):
            example = "mb2h8q50k77d64_causal_bias1x8x50x77"
            raise ArgumentError(f"cannot read {text[position:]!r} (attention looks like {example})")
        flag, masking, shape, key, digits = match.groups()
        if key:
            sizes[ATTENTION_SIZES[key]] = int(digits)
        else:
            options[flag or masking] = bool(flag) or tuple(map(int, shape.split("x")))
        position = match.end()
    return attention_case(name, sizes, **options)


class _Axis(NamedTuple):
    input: int
    output: int
    kernel: int
    stride: int
    padding: tuple[int, int]
    dilation: int


def _parse_convolution(name: str, text: str, transposed: bool) -> Case:
    values = {"g": 1, "mb": 2} | _read_entries(text)
    groups, batch, inputs, outputs = (_positive(values, key) for key in ("g", "mb", "ic", "oc"))
    if inputs % groups or outputs % groups:
        raise ArgumentError(f"ic{inputs} and oc{outputs} must both be multiples of g{groups}")
    axes = [_resolve_axis(values, letter, transposed) for letter in _axis_letters(values)]
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    return Case(
        name,
        "conv_transpose" if transposed else "conv",
        x_shape=(batch, inputs, *(axis.input for axis in axes)),
        w_shape=(*channels, *(axis.kernel for axis in axes)),
        y_shape=(batch, outputs, *(axis.output for axis in axes)),
        stride=tuple(axis.stride for axis in axes),
        padding=tuple(axis.padding for axis in axes),
        dilation=tuple(axis.dilation for axis in axes),
        groups=groups,
    )


def _read_entries(text: str) -> dict[str, int]:
    values = {}
    position = 0
    while position < len(text):
        match = _ENTRY.match(text, position)
        if not match:
            raise ArgumentError(f"expected a key such as ic or kh at {text[position:]!r}")
        key, digits = match.groups()
        if key not in _KEYS:
            raise ArgumentError(f"unknown key {key!r} (a problem looks like mb1ic64ih56oc64kh3ph1)")
        if digits is None:
            raise ArgumentError(f"{key} needs a whole number, not negative, after it")
        values[key] = int(digits)
        position = match.end()
    return values


def _positive(values: dict[str, int], key: str) -> int:
    if key not in values:
        raise ArgumentError(f"{key} is missing")
    if values[key] == 0:
        raise ArgumentError(f"{key} must be at least 1")
    return values[key]


def _axis_letters(values: dict[str, int]) -> str:
    """Whose keys each spatial axis reads: `h` alone is a square and `d` alone is a cube."""
    in_use = "".join(
        axis
        for axis in "dhw"
        if values.get("s" + axis, 1) != 1 or any(values.get(field + axis) for field in "iokpd")
    )
    letters = {"w": "w", "h": "hh", "hw": "hw", "d": "ddd", "dhw": "dhw"}
    if in_use not in letters:
        found = " and ".join(in_use) or "none"
        raise ArgumentError(f"the spatial axes must be w, h, hw, d or dhw; found {found}")
    return letters[in_use]


def _resolve_axis(values: dict[str, int], letter: str, transposed: bool) -> _Axis:
    size, kernel = _positive(values, "i" + letter), _positive(values, "k" + letter)
    stride = _positive({"s" + letter: 1} | values, "s" + letter)
    dilation = values.get("d" + letter, 0) + 1  # benchdnn counts the gaps between taps
    extent = (kernel - 1) * dilation + 1
    output, before = values.get("o" + letter), values.get("p" + letter)
    if not output:
        before = before or 0
        if transposed:
            output = (size - 1) * stride + extent - 2 * before
        else:
            output = _divide_toward_zero(size - extent + 2 * before, stride) + 1
        if output < 1:
            raise ArgumentError(f"no output is left along {letter}: o{letter} would be {output}")
    windows, covered = (size, output) if transposed else (output, size)
    both_ends = (windows - 1) * stride + extent - covered
    if before is None:
        before = _divide_toward_zero(both_ends, 2)
    return _Axis(size, output, kernel, stride, (before, both_ends - before), dilation)


def _divide_toward_zero(numerator: int, denominator: int) -> int:
    return numerator // denominator if numerator >= 0 else -(-numerator // denominator)
