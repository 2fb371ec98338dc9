"""Attention and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.api import limits, options
from tilewright.api.binding import Binding, check_broadcasts, shape_of
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.expr import MAX_SIZE
from tilewright.ir.types import BOOL, F32, F64, S32, U64, Kind, Type
from tilewright.problems import attention as problems
from tilewright.problems.score_function import ScoreFunction, Trace
from tilewright.problems.scores import MAX_HEAD_SIZE, Band, Dropout, Scores
from tilewright.problems.stored import Stored
from tilewright.runtime.arrays import Shape
from tilewright.runtime.recipes import Recipe, Varying

_DECODED_QUERIES = 8  # up to so many, the keys are taken to be a cache that grows
_USUAL_LENGTH, _USUAL_CACHE = 384, 1024
_SHAPES = {"q": "heads, queries", "k": "key_heads, keys", "v": "key_heads, keys"}


def _float_tensor(binding: Binding, name: str) -> Stored:
    tensor = binding.tensor(name)
    if tensor.type.kind is not Kind.FLOAT:
        raise ArgumentTypeError(f"{name} must hold floats, not {binding.type_of(name).numpy_name}")
    return tensor


def _inputs(binding: Binding) -> tuple[Stored, Stored, Stored]:
    q, k, v = tensors = [_float_tensor(binding, name) for name in _SHAPES]
    for name, tensor in zip(_SHAPES, tensors, strict=True):
        shape = shape_of(tensor)
        if tensor.rank < 3:
            raise ArgumentError(f"{name} must have shape (..., {_SHAPES[name]}, size), not {shape}")
        if not 1 <= shape[-1] <= MAX_HEAD_SIZE:
            raise ArgumentError(
                f"{name} has shape {shape}, but a head's size must be from 1 to {MAX_HEAD_SIZE}"
            )
        if tensor.type is not q.type:
            raise ArgumentTypeError(
                f"the inputs must have one type: q is {q.type.numpy_name} "
                f"but {name} is {tensor.type.numpy_name}"
            )
        check_broadcasts(f"the batch of {name}", shape[:-3], "q", shape_of(q)[:-3])
    if k.shape[-1] != q.shape[-1]:
        raise ArgumentError(f"q of shape {q.shape} and k of shape {k.shape} differ in head size")
    if k.shape[-3:-1] != v.shape[-3:-1]:
        raise ArgumentError(
            f"k of shape {k.shape} and v of shape {v.shape} differ in heads or keys"
        )
    heads, key_heads = int(q.shape[-3]), int(k.shape[-3])
    if heads and (key_heads == 0 or heads % key_heads):
        raise ArgumentError(f"the {key_heads} heads of k must divide the {heads} of q")
    return q, k, v


def _band(causal: object, window: object) -> Band:
    if isinstance(causal, str):
        options.choice("causal", causal, ("end",))
    is_causal = isinstance(causal, str) or options.flag("causal", causal)
    window = (None, None) if window is None else window
    if not isinstance(window, tuple) or len(window) != 2:
        raise ArgumentTypeError(f"window must be a pair (before, after), not {window!r}")
    reaches = (
        x if x is None else options.integer("each side of window", x, 0, 2**63) for x in window
    )
    before, after = (None if x is None or x >= MAX_SIZE else x for x in reaches)
    return Band(before, 0 if is_causal else after, isinstance(causal, str))


def _key_lengths(binding: Binding, batch: Shape) -> Stored | None:
    if lengths := binding.optional_tensor("key_lengths"):
        type_ = binding.type_of("key_lengths")
        if not type_.is_integer or type_ is U64:
            raise ArgumentTypeError(
                f"key_lengths must hold integers that fit int64, not {type_.numpy_name}"
            )
        check_broadcasts("key_lengths", shape_of(lengths), "the batch", batch)
    return lengths


def _function(binding: Binding, trace: Trace | None, shape: Shape) -> ScoreFunction | None:
    names = binding.names_in("score_operands")
    if trace is None:
        if names:
            raise ArgumentError("score_operands were given, but there is no score to take them")
        return None
    limits.check_epilogue_size(trace.formula[: trace.value + 1], len(names), "score")
    operands = tuple(map(binding.tensor, names))
    numbers = tuple(map(binding.scalar, binding.names_in("score_numbers")))
    booleans = frozenset(n for n, name in enumerate(names) if binding.type_of(name) is BOOL)
    function = ScoreFunction(trace, operands, numbers, booleans)
    for lookup in function.lookups:
        if len(trace.formula[lookup]) == 2:
            number = function.operand_of(lookup)
            check_broadcasts(names[number], shape_of(operands[number]), "the scores", shape)
    return function


def _scores(
    binding: Binding, causal: object, window: object, is_positive: bool | None, trace: Trace | None
) -> tuple[Scores, Stored]:
    """`is_positive` is said of the scale, and is None if there is none."""
    q, k, v = _inputs(binding)
    shape = (*shape_of(q)[:-1], int(k.shape[-2]))
    mask = binding.optional_tensor("mask")
    is_boolean = mask is not None and binding.type_of("mask") is BOOL
    if mask is not None:
        if not is_boolean and mask.type.kind is not Kind.FLOAT:
            raise ArgumentTypeError(f"mask must hold bools or floats, not {mask.type.numpy_name}")
        check_broadcasts("mask", shape_of(mask), "the scores", shape)
    dropout = None
    if seed := binding.optional_tensor("seed"):
        if seed.shape != (2,) or seed.type is not S32:
            raise ArgumentError("a dropout's seed must be two int32")
        dropout = Dropout(binding.scalar("probability[0]"), seed)
    scores = Scores(
        q,
        k,
        scale=None if is_positive is None else binding.scalar("scale[0]"),
        is_scale_positive=is_positive is not False,
        band=_band(causal, window),
        key_lengths=_key_lengths(binding, shape[:-3]),
        bias=None if is_boolean else mask,
        seen=mask if is_boolean else None,
        function=_function(binding, trace, shape),
        dropout=dropout,
    )
    if scores.function and 0 not in shape:
        indices = problems.score_indices(scores)
        for lookup in scores.function.lookups:
            indices.check(lookup)
    return scores, v


def _usual_type(v: Stored) -> Type:
    return F32 if v.type.bits == 8 else v.type


def _order_of(tensor: Stored) -> list[int] | None:
    """An axis that does not change has no place in memory, and keeps its own."""
    changing = iter(axis for axis in tensor.memory_order if tensor.axes[axis].varies)
    order = [next(changing) if axis.varies else n for n, axis in enumerate(tensor.axes)]
    return None if tensor.is_blocked else order


def _with_varying(
    recipe: Recipe,
    scores: Scores,
    rows: Sequence[Stored],
    keys: Sequence[Stored],
    lse: Stored | None,
    grad_mask: Stored | None = None,
) -> Recipe:
    """`rows` are shaped as `q` is and `keys` as `k` is, but for the last axis."""
    *batch, _, queries, _ = map(int, scores.shape)
    start = [f"batch{axis}" for axis in range(len(batch))]
    roles = [
        *((x, [*start, "", "queries", ""]) for x in (scores.q, *rows)),
        *((x, [*start, "", "keys", ""]) for x in (scores.k, *keys)),
        *((x, [*start, "", "queries", "keys"]) for x in (scores.bias, scores.seen, grad_mask)),
        (lse, [*start, "", "queries"]),
        (scores.key_lengths, start),
    ]

    def axes(size: str) -> tuple[tuple[str, int], ...]:
        found = (
            (x, x.rank - len(names) + names.index(size))
            for x, names in roles
            if x and size in names
        )
        return tuple((x.name, axis) for x, axis in found if axis >= 0 and x.shape[axis] != 1)

    is_decoding = queries <= _DECODED_QUERIES
    most = _DECODED_QUERIES if is_decoding else None
    varying = [Varying(name, axes(name)) for name in start]
    varying += [
        Varying("queries", axes("queries"), 1 if is_decoding else _USUAL_LENGTH, most),
        Varying(
            "keys", axes("keys"), _USUAL_CACHE if is_decoding else _USUAL_LENGTH, None, is_decoding
        ),
    ]
    return replace(recipe, varying=tuple(varying))


def attention(
    binding: Binding,
    causal: Any,
    window: Any,
    is_positive: bool | None,
    trace: Any,
    return_lse: object,
) -> Recipe:
    scores, v = _scores(binding, causal, window, is_positive, trace)
    rows = shape_of(scores.q)[:-1]
    result = binding.result((*rows, int(v.shape[-1])), _usual_type(v), None, _order_of(scores.q))
    lse = None
    if options.flag("return_lse", return_lse):
        lse = binding.further_result("lse", rows, F64 if v.type is F64 else F32)
    arguments = scores, v, result, lse, binding.common.reduced_precision
    recipe = binding.recipe(problems.attention, *arguments)
    return _with_varying(recipe, scores, [result.output, *result.inputs], [v], lse)


def _differentiated(binding: Binding, key: object) -> Stored:
    names = binding.names_in("score_operands")
    if key == problems.MASK and binding.values["mask"] is not None:
        return _float_tensor(binding, "mask")
    if type(key) is int and 0 <= key < len(names):
        return _float_tensor(binding, names[key])
    raise ArgumentError(
        f"wrt names {key!r}, but it can name only 'mask', if there is one, "
        f"and the numbers of the {len(names)} score_operands"
    )


def attention_backward(
    binding: Binding,
    causal: Any,
    window: Any,
    is_positive: bool | None,
    trace: Any,
    wrt: tuple[Any, ...],
) -> Recipe:
    scores, v = _scores(binding, causal, window, is_positive, trace)
    q, k, rows = scores.q, scores.k, shape_of(scores.q)[:-1]
    if not k.shape[:-3] == v.shape[:-3] == q.shape[:-3]:
        raise ArgumentError("for their gradients, k and v must have the whole batch of q")
    grad, result, lse = (_float_tensor(binding, name) for name in ("grad", "result", "lse"))
    whole = (*rows, v.shape[-1])
    for tensor, shape in ((grad, whole), (result, whole), (lse, rows)):
        if tensor.shape != shape:
            raise ArgumentError(f"{tensor.name} must have shape {shape}, not {tensor.shape}")
    if lse.type.bits < 32:
        raise ArgumentTypeError(f"lse must be float32 or float64, not {lse.type.numpy_name}")
    if any(wrt.count(key) > 1 for key in wrt):
        raise ArgumentError(f"wrt names something twice: {wrt}")
    first = binding.result(shape_of(q), _usual_type(v), None, _order_of(q)).output
    if first.type.kind is not Kind.FLOAT:
        raise ArgumentTypeError(f"out_dtype must be a float here, not {first.type.numpy_name}")
    others = [(x, first.type) for x in (k, v)]
    others += [(x, _usual_type(x)) for x in (_differentiated(binding, key) for key in wrt)]
    gradients = [
        binding.further_result(f"grad_{x.name}", shape_of(x), type_, _order_of(x))
        for x, type_ in others
    ]
    arguments = scores, v, (grad, result, lse), (first, *gradients), wrt
    recipe = binding.recipe(
        problems.attention_backward, *arguments, binding.common.reduced_precision
    )
    grad_mask = dict(zip(wrt, gradients[2:], strict=True)).get(problems.MASK)
    return _with_varying(recipe, scores, [grad, result, first], [v, *gradients[:2]], lse, grad_mask)
