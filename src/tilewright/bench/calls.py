"""A task as a call of the public interface: which function, on what arrays, with what keywords."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tilewright as tw
from tilewright.bench import reference
from tilewright.bench.arrays import Array, computable, is_integer, numpy_dtype, to_float64
from tilewright.bench.contract import Verdict, check
from tilewright.bench.post_ops import Chain
from tilewright.problems.attributes import PostOp
from tilewright.problems.descriptor import TYPE_NAMES, Case, Shape
from tilewright.problems.tasks import Task
from tilewright.runtime.arrays import Placeholder, dense_strides

# With fewer results than this, their own size is too noisy a measure of the terms that made them.
FEW_RESULTS = 32


@dataclass(frozen=True)
class Operand:
    shape: Shape
    dtype: str
    strides: Shape  # in elements; always dense

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_channels_last(self) -> bool:
        """Unambiguously: one channel, or one point, lies the same in either layout."""
        return self.strides[1] == 1 and self.shape[1] > 1 and math.prod(self.shape[2:]) > 1

    @property
    def size_bytes(self) -> int:
        return self.size * numpy_dtype(self.dtype).itemsize

    @property
    def placeholder(self) -> Placeholder:
        return Placeholder(self.shape, self.dtype, self.strides)


@dataclass(frozen=True)
class Call:
    function: str  # its name in `tilewright` and, but for attention, in `reference`
    inputs: tuple[Operand, ...]
    result: Operand
    geometry: dict[str, Any]
    terms: int  # how many products go into one result, on average
    takes_result_shape: bool = False
    converts_result: bool = False  # whether `out_dtype` has to be passed
    needs_out: bool = False  # whether only `out=` gives the result its layout
    epilogue: Chain | None = None
    operand_count: int = 0  # the epilogue's operands, or a mask, are the last of the `inputs`
    zero_point: int = 0  # of the first input
    further_results: tuple[Operand, ...] = ()

    @property
    def is_attention(self) -> bool:
        return self.function.startswith("attention")

    @property
    def size_bytes(self) -> int:
        """The least memory traffic: every array once."""
        return sum(x.size_bytes for x in (*self.inputs, self.result, *self.further_results))

    @property
    def operation(self) -> Callable[..., Array]:
        operation: Callable[..., Array] = getattr(tw, self.function)
        return operation

    def arguments(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        """The positional ones, from an array for each of the `inputs`."""
        first, *others = arrays[: len(arrays) - self.operand_count]
        shape = [self.result.shape] * self.takes_result_shape
        return self.first_argument(first), *others, *shape

    def first_argument(self, array: Array) -> Any:
        return tw.Quantized(array, zero_point=self.zero_point) if self.zero_point else array

    def operands(self, arrays: Sequence[Array]) -> dict[str, Any]:
        """The keyword for the last of the arrays, if the epilogue or a mask takes any."""
        if not self.operand_count:
            return {}
        last = tuple(arrays[-self.operand_count :])
        return {"mask": last[0]} if self.is_attention else {"operands": last}

    def keywords(self, target: Any, dtype_named: Callable[[str], Any]) -> dict[str, Any]:
        conversion = {"out_dtype": dtype_named(self.result.dtype)} if self.converts_result else {}
        fused = {"epilogue": self.epilogue} if self.epilogue else {}
        return {**self.geometry, **conversion, **fused, "target": target}

    def on_placeholders(self, target: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """All the arguments and keywords, for compiling with no arrays."""
        arrays = [operand.placeholder for operand in self.inputs]
        out = {"out": self.result.placeholder} if self.needs_out else {}
        keywords = self.keywords(target, numpy_dtype) | self.operands(arrays) | out
        return self.arguments(arrays), keywords


class Expectation:
    """The float64 result of a call on some arrays, to hold other results against."""

    def __init__(self, call: Call, arrays: Sequence[Array]) -> None:
        compute, arrays = getattr(reference, call.function), list(map(computable, arrays))
        self._coarse_products = call.inputs[0].dtype.startswith("float8")
        if call.zero_point:
            arrays[0], call = to_float64(arrays[0]) - call.zero_point, replace(call, zero_point=0)
        self._want = compute(*call.arguments(arrays), **call.geometry)
        self._magnitudes = None
        if call.result.size < FEW_RESULTS:
            absolute = [abs(to_float64(array)) for array in arrays]
            self._magnitudes = compute(*call.arguments(absolute), **call.geometry)
        if call.epilogue:
            operands = [to_float64(x) for x in call.operands(arrays).get("operands", ())]
            self._want = call.epilogue.reference(self._want, operands)
            if self._magnitudes is not None:
                self._magnitudes = self._magnitudes + abs(self._want)

    def judge(self, got: Array) -> Verdict:
        return check(
            got, self._want, magnitudes=self._magnitudes, coarse_products=self._coarse_products
        )

    def error(self, got: Array) -> float:
        return self.judge(got).error


def call_for(task: Task) -> Call:
    case = task.case
    if case.op == "attention":
        return _attention(task)
    names = [TYPE_NAMES[name] for name in task.types.split(":")]
    x, w, y = _operands(task, names * 3 if len(names) == 1 else names)
    function, inputs, result = {
        ("matmul", "fwd"): ("matmul", (x, w), y),
        ("conv", "fwd"): ("conv", (x, w), y),
        ("conv", "bwd_d"): ("conv_backward_data", (y, w), x),
        ("conv", "bwd_w"): ("conv_backward_weights", (y, x), w),
        # A transposed convolution is a data gradient, so x and y change places in its gradients.
        ("conv_transpose", "fwd"): ("conv_transpose", (x, w), y),
        ("conv_transpose", "bwd_d"): ("conv", (y, w), x),
        ("conv_transpose", "bwd_w"): ("conv_backward_weights", (x, y), w),
    }[case.op, task.direction]
    usual_type = _usual_result_type(inputs[0].dtype)
    if len(names) == 1:
        result = replace(result, dtype=usual_type)
    channels = case.y_shape[-1 if case.op == "matmul" else 1]
    bias = (Operand((channels,), usual_type, (1,)),) if task.bias else ()
    operands = [_post_operand(op, result) for op in task.post_ops if op.operand_type]
    inherits_layout = function != "conv_backward_weights" and inputs[0].is_channels_last
    return Call(
        function,
        (*inputs, *bias, *operands),
        result,
        _geometry(case, function),
        terms=max(1, case.flops // (2 * result.size)),
        takes_result_shape=function.startswith("conv_backward"),
        converts_result=result.dtype != usual_type or bool(task.post_ops),
        needs_out=function != "matmul" and result.is_channels_last and not inherits_layout,
        epilogue=Chain(task.post_ops) if task.post_ops else None,
        operand_count=len(operands),
        zero_point=task.zero_point,
    )


def forward_of(task: Task) -> Task:
    """The call that gives attention's backward pass its `result` and `lse`."""
    return replace(task, case=replace(task.case, returns_lse=True), direction="fwd")


def _attention(task: Task) -> Call:
    case, given = task.case, TYPE_NAMES[task.types]
    usual, order = _usual_result_type(given), (0, 2, 1, 3) if task.layout == "last" else None

    def heads(shape: Shape, dtype: str) -> Operand:
        return Operand(shape, dtype, dense_strides(shape, order))

    def row_major(shape: Shape, dtype: str) -> Operand:
        return Operand(shape, dtype, dense_strides(shape))

    shapes = case.x_shape, case.w_shape, (*case.w_shape[:3], case.y_shape[3])
    inputs, result = [heads(shape, given) for shape in shapes], heads(case.y_shape, usual)
    lse = row_major(case.y_shape[:3], "float64" if given == "float64" else "float32")
    masking = (case.mask_shape, "bool"), (case.bias_shape, usual)
    masks = [row_major(shape, dtype) for shape, dtype in masking if shape]
    function, options = "attention", {"causal": case.causal}
    if task.direction == "bwd":
        function, inputs = "attention_backward", [result, *inputs, result, lse]
        result, *further = (heads(shape, usual) for shape in shapes)
    else:
        options["return_lse"], further = case.returns_lse, [lse] * case.returns_lse
    return Call(
        function,
        (*inputs, *masks),
        result,
        options,
        terms=case.w_shape[2],
        operand_count=len(masks),
        further_results=tuple(further),
    )


def _post_operand(op: PostOp, result: Operand) -> Operand:
    """It lies as the result does, but has size 1 along the axes that are not in its mask."""
    shape = tuple(n if op.mask >> axis & 1 else 1 for axis, n in enumerate(result.shape))
    innermost = 1 if result.is_channels_last else len(shape) - 1
    return Operand(shape, TYPE_NAMES[op.operand_type], _dense_strides(shape, innermost))


def _usual_result_type(input_type: str) -> str:
    if is_integer(input_type):
        return "int32"
    return "float32" if input_type.startswith("float8") else input_type


def _operands(task: Task, dtypes: Sequence[str]) -> list[Operand]:
    """x, w and y. The layout moves channels innermost or, in a matmul, the K axis of w."""
    case = task.case
    innermost_axes = (-1, -1, -1)
    if task.layout == "last":
        innermost_axes = (-1, -2, -1) if case.op == "matmul" else (1, 1, 1)
    if task.transposes_x:
        innermost_axes = (-2, *innermost_axes[1:])
    shapes = (case.x_shape, case.w_shape, case.y_shape)
    return [
        Operand(shape, dtype, _dense_strides(shape, axis % len(shape)))
        for shape, dtype, axis in zip(shapes, dtypes, innermost_axes, strict=True)
    ]


def _dense_strides(shape: Shape, innermost: int) -> Shape:
    order = [*(axis for axis in range(len(shape)) if axis != innermost), innermost]
    return tuple(
        math.prod(shape[inner] for inner in order[order.index(axis) + 1 :])
        for axis in range(len(shape))
    )


def _geometry(case: Case, function: str) -> dict[str, Any]:
    if function == "matmul":
        return {}
    geometry: dict[str, Any] = {
        "stride": case.stride,
        "padding": case.padding,
        "dilation": case.dilation,
        "groups": case.groups,
    }
    if function == "conv_transpose":  # cropping the end by a negative amount extends it
        geometry["padding"] = tuple((before, max(after, 0)) for before, after in case.padding)
        geometry["output_padding"] = tuple(max(-after, 0) for _, after in case.padding)
    return geometry
