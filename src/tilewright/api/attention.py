"""The public functions of attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from tilewright.api import options
from tilewright.api.dispatch import Dispatcher, Operation, checked_operands
from tilewright.api.options import DType
from tilewright.api.scoring import Score, trace_score
from tilewright.api.statements import attention as statements
from tilewright.api.tracing import Epilogue
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.runtime.arguments import NUMBERS
from tilewright.runtime.arrays import Array
from tilewright.runtime.composites import Several

_INPUTS = (
    "q",
    "k",
    "v",
    "mask",
    "key_lengths",
    "seed",
    "score_operands",
    "scale",
    "probability",
    "score_numbers",
)
_OPTIONS = ("causal", "window", "is_scale_positive", "score")
_LEAST_FOLDED_SCALE, _MOST_FOLDED_SCALE = 1e-30, 1e30  # so that float32 holds it, times log2(e)

_forward = Dispatcher(
    Operation(_INPUTS, (*_OPTIONS, "return_lse"), statements.attention, is_loose=True)
)
_backward = Dispatcher(
    Operation(
        (*_INPUTS, "grad", "result", "lse"),
        (*_OPTIONS, "wrt"),
        statements.attention_backward,
        is_loose=True,
    )
)


class Call(NamedTuple):
    """The arguments of `Dispatcher.call`."""

    settings: tuple[Any, ...]
    inputs: tuple[Any, ...]
    epilogue: Epilogue | None = None
    operands: Sequence[Array] = ()
    out: Array | None = None


def _number(name: str, value: Any) -> float:
    if not isinstance(value, NUMBERS) or isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def _dropout(given: Any) -> tuple[Several, Array]:
    if not isinstance(given, tuple | list) or len(given) != 2 or given[1] is None:
        raise ArgumentTypeError("dropout must be a pair: a probability, and an array of two int32")
    if not 0 <= _number("a dropout's probability", given[0]) <= 1:
        raise ArgumentError(f"a dropout's probability must be from 0 to 1, not {given[0]}")
    return Several([float(given[0])], are_numbers=True), given[1]


def _shared(given: dict[str, Any], own: Any, wrt: tuple[Any, ...] | None) -> Call:
    """`own` is the one option that the two passes do not share."""
    scale = probability = seed = trace = numbers = operands = is_positive = None
    if given["scale"] is not None:
        scale = Several([_number("scale", given["scale"])], are_numbers=True)
        is_positive = _LEAST_FOLDED_SCALE < scale.items[0] < _MOST_FOLDED_SCALE
    if given["dropout"] is not None:
        probability, seed = _dropout(given["dropout"])
    if arrays := checked_operands(given["score_operands"], "score_operands"):
        operands = Several(arrays)
    if given["score"] is not None:
        trace, captured = trace_score(given["score"], len(arrays), wrt)
        numbers = Several(captured, are_numbers=True)
    common = given["out_dtype"], given["precision"], given["deterministic"], given["target"]
    return Call(
        (given["causal"], given["window"], is_positive, trace, own, *common),
        (
            *(given["q"], given["k"], given["v"], given["mask"], given["key_lengths"], seed),
            *(operands, scale, probability, numbers),
        ),
    )


def _forward_call(given: dict[str, Any]) -> Call:
    settings, inputs, *_ = _shared(given, given["return_lse"], None)
    return Call(settings, inputs, given["epilogue"], given["operands"], given["out"])


def _backward_call(given: dict[str, Any]) -> Call:
    if not isinstance(wrt := options.frozen(given["wrt"]), tuple):
        raise ArgumentTypeError(f"wrt must be a sequence, such as ('mask', 0), not {wrt!r}")
    settings, inputs, *_ = _shared(given, wrt, wrt)
    return Call(settings, (*inputs, given["grad"], given["result"], given["lse"]))


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    causal: bool | Literal["end"] = False,
    window: tuple[int | None, int | None] | None = None,
    key_lengths: Array | None = None,
    scale: float | None = None,
    score: Score | None = None,
    score_operands: Sequence[Array] = (),
    return_lse: bool = False,
    dropout: tuple[float, Array] | None = None,
    epilogue: Epilogue | None = None,
    operands: Sequence[Array] = (),
    out: Array | None = None,
    out_dtype: DType = None,
    precision: str | None = None,
    deterministic: bool = True,
    target: str | None = None,
) -> Any:
    """`softmax(scale * q @ k.T + mask) @ v`, in memory that is linear in the lengths.

    The result's axes lie in memory as those of `q` do. A query that sees no key gives zeros.

    Args:
        q: `(..., heads, queries, size)`, with any strides and a size of up to 512.
        k: `(..., key_heads, keys, size)`, where `key_heads` divides `heads`. Its batch may
            broadcast against that of `q`.
        v: Likewise, and it may have another size.
        mask: It broadcasts against `(..., heads, queries, keys)`. A boolean one is true where a
            key is seen, and a float one is added.
        causal: Hides the keys after a query's position, which is its index. With `"end"`, as a
            cache needs, the last query stands at the last key of its own sequence.
        window: `(before, after)` keeps the keys from `position - before` to `position + after`,
            both included. None is no limit.
        key_lengths: Integers that broadcast against the batch. The keys and values from there on
            are hidden, and may hold anything. A length counts as at least 0 and at most `keys`.
        scale: By default `size ** -0.5`.
        score: `lambda s, batch, head, query, key, *operands: ...` changes each score, after scaling
            and before the masks. It is traced like an epilogue, and may index an operand with its
            positions. `batch` counts through all the batch's axes.
        score_operands: Arrays for `score`. One that is not indexed broadcasts as a mask does.
        return_lse: Whether to return `(result, lse)`, with the natural logarithm of each query's
            sum of exponentials: float32, or float64 for that input. `attention_backward` needs it.
        dropout: `(probability, seed)` drops weights, and scales up the rest. The seed is an array
            of two int32, and the same seed drops the same weights.
        epilogue: It and the other keywords are those of `conv`.
    """
    return _forward.call(*_forward_call(locals()))


def attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    result: Array,
    lse: Array,
    *,
    mask: Array | None = None,
    causal: bool | Literal["end"] = False,
    window: tuple[int | None, int | None] | None = None,
    key_lengths: Array | None = None,
    scale: float | None = None,
    score: Score | None = None,
    score_operands: Sequence[Array] = (),
    wrt: Sequence[str | int] = (),
    dropout: tuple[float, Array] | None = None,
    out_dtype: DType = None,
    precision: str | None = None,
    deterministic: bool = True,
    target: str | None = None,
) -> Any:
    """`(grad_q, grad_k, grad_v)` for `result, lse = attention(q, k, v, return_lse=True, ...)`.

    `grad` is the result's gradient, and the keywords must be those of that call. Each gradient's
    axes lie in memory as those of its array do.

    Args:
        wrt: Further gradients to return, in this order: `"mask"` for a float mask's, and a number
            for that of one of the `score_operands`.
    """
    return _backward.call(*_backward_call(locals()))


CALLS: dict[Callable[..., Any], tuple[Dispatcher, Callable[[dict[str, Any]], Call]]] = {
    attention: (_forward, _forward_call),
    attention_backward: (_backward, _backward_call),
}
