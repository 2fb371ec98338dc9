"""oneDNN's attributes, as its verbose lines and benchdnn's options spell them.

Scales, the result's zero point and post-ops all become one chain of steps after the sum. Neither
spelling gives the values of scales or zero points, so fixed ones stand in for them.

    attr-scales:src0:0+wei:1 attr-post-ops:sum+eltwise_relu, with a bias
    -> linear:0.000976562:0, mul:f32:2, add:f32:2, sum:1, relu:0
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tilewright.errors import ArgumentError
from tilewright.problems.descriptor import TYPE_NAMES, Case

# How many parameters each takes. One that is left out is 0.
ELEMENTWISE = {
    **dict.fromkeys(("tanh", "logistic", "gelu_erf", "gelu_tanh", "abs", "square"), 0),
    **dict.fromkeys(("relu", "elu", "swish"), 1),
    **dict.fromkeys(("linear", "clip", "hardsigmoid", "hardswish"), 2),
}
BINARY = ("add", "sub", "mul", "max", "min")
_INPUT_SCALE, _RESULT_SCALE, _ZERO_POINT = 2.0**-10, 0.5, 3
_MOST_POST_OPS = 32
_EVERY_AXIS = -1
_POLICIES = {"common": 0, "per_dim_0": 1, "per_dim_1": 2, "per_dim_01": 3, "per_dim_2": 4}
# These allow a library to do less, or say where its memory comes from.
_HARMLESS = ("scratchpad", "fpmath", "deterministic", "same-pd-check")


class PostOp(NamedTuple):
    """One step. A binary one has an operand of some type, along the result's axes in `mask`."""

    name: str
    parameters: tuple[float, ...] = ()
    operand_type: str = ""
    mask: int = 0

    def __str__(self) -> str:
        fields = (self.operand_type, self.mask) if self.name in BINARY else ()
        return ":".join(map(str, (self.name, *(f"{x:g}" for x in self.parameters), *fields)))


@dataclass(frozen=True)
class Attributes:
    """A primitive's post-ops, scales and zero points, each in oneDNN's spelling."""

    post_ops: str = ""
    scales: str = ""
    zero_points: str = ""

    def updated(self, name: str, text: str) -> Self:
        """After `attr-name:text`."""
        if name in ("post-ops", "scales", "zero-points"):
            return replace(self, **{name.replace("-", "_"): text.lower()})
        is_exact = name == "acc-mode" and text in ("strict", "relaxed", "any")
        if text and name not in _HARMLESS and not is_exact:
            raise ArgumentError(f"attr-{name} is not supported")
        return self

    def input_zero_point(self) -> int:
        return _ZERO_POINT * ("src" in self._masks("zero-points", self.zero_points, {}))

    def steps(
        self, case: Case, result_type: str, bias_mask: int | None
    ) -> tuple[bool, tuple[PostOp, ...]]:
        """Whether the call itself adds a bias, and the steps after that."""
        channels = channel_mask(case)
        # A convolution's weights count their groups, and then their output channels.
        per_channel = (channels,) if case.op == "matmul" else (1, 3)
        scales = self._masks("scales", self.scales, {"wei": (0, *per_channel, "per_oc")})
        zero_points = self._masks("zero-points", self.zero_points, {})
        before = [PostOp("linear", (_INPUT_SCALE, 0))] * bool(scales.keys() - {"dst"})
        before += [PostOp("mul", (), "f32", channels)] * bool(scales.get("wei"))
        if bias_mask is not None and (before or bias_mask != channels):
            before.append(PostOp("add", (), "f32", bias_mask))
            bias_mask = None
        entries = [entry for entry in self.post_ops.split("+") if entry]
        if len(entries) > _MOST_POST_OPS:
            raise ArgumentError(f"there are more than {_MOST_POST_OPS} post-ops")
        own = [_post_op(entry, result_type, channels) for entry in entries]
        last = (1 / _RESULT_SCALE if "dst" in scales else 1, _ZERO_POINT * ("dst" in zero_points))
        after = [PostOp("linear", last)] * (last != (1, 0))
        return bias_mask is not None, (*before, *own, *after)

    @staticmethod
    def _masks(name: str, text: str, others: dict[str, tuple[object, ...]]) -> dict[str, object]:
        """By argument. `src` and `dst` may have one value each; `others` lists what else may be."""
        found: dict[str, object] = {}
        for entry in filter(None, text.split("+")):
            argument, policy, *rest = f"{entry}:".split(":")
            argument, mask = argument.removesuffix("0"), _policy(policy or "0")
            allowed = {"src": (0,), "dst": (0,), **others}.get(argument, ())
            if mask not in allowed or any("x" in group for group in rest):
                raise ArgumentError(f"attr-{name} {entry} is not supported")
            found[argument] = mask
        return found


def channel_mask(case: Case) -> int:
    """The bit of the result's axis along which a bias usually lies."""
    return 1 << (len(case.y_shape) - 1 if case.op == "matmul" else 1)


def _policy(text: str) -> int | str:
    return (
        int(text)
        if text.isascii() and text.isdigit() and len(text) < 9
        else _POLICIES.get(text, text)
    )


def _post_op(entry: str, result_type: str, channels: int) -> PostOp:
    name, *fields = entry.removeprefix("eltwise_").removeprefix("binary_").split(":")
    name = name.removesuffix("_use_dst_for_bwd").removesuffix("_dst").removesuffix("_v2")
    if name in BINARY and fields and fields[0] in TYPE_NAMES:
        policy = _policy(fields[1] if fields[1:] else "0")
        mask = {"per_oc": channels, "per_tensor": _EVERY_AXIS}.get(str(policy), policy)
        if isinstance(mask, int):
            return PostOp(name, (), fields[0], mask)
    elif name == "sum" and fields[1:2] in ([], ["0"]):  # the second field is a zero point
        type_name = fields[2] if fields[2:] and fields[2] in TYPE_NAMES else result_type
        return PostOp(name, _numbers(entry, fields[:1] or ["1"]), type_name, _EVERY_AXIS)
    elif name in ELEMENTWISE and fields[2:] in ([], ["1"]):  # the third is a scale, in old logs
        return PostOp(name, _numbers(entry, [*fields, "0", "0"][: ELEMENTWISE[name]]))
    raise ArgumentError(f"the post-op {entry} is not supported")


def _numbers(entry: str, fields: list[str]) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, fields))
    except ValueError:
        numbers = (math.nan,)
    if any(map(math.isnan, numbers)):
        raise ArgumentError(f"the parameters of the post-op {entry} must be numbers")
    return numbers
