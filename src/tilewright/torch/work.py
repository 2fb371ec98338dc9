"""Counting the multiplying that one of PyTorch's operators does, for the report.

Sizes may be symbolic. Attention is counted in full whatever its mask hides, as PyTorch counts it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from tilewright.torch import products

Arguments = Mapping[str, Any]

ATTENTION = "attention"

_NEVER_TAKEN = "tilewright does not replace this operator"
_MULTIPLIES = re.compile(
    r"attention|attn|rnn|lstm|gru|transformer|conv(?!er)|(?<!bi)(?<!tri)linear|matmul|gemm"
    r"|(^|_|b|add)m[mv](_|$)|dot$"
)
_ONLY_SOUNDS_SO = re.compile(r"prepack|unpack|reorder|flatten|upsample|_thnn_fused|_input_mm")


class Work(NamedTuple):
    """`flops` is None if they are not known. `reason` is empty if our kernels take its kind."""

    operation: str
    flops: Any
    reason: str = ""


def work_of(op: Any, args: Sequence[Any], result: Any) -> Iterator[Work]:
    """Each product in a call of an operator, which may be another library's."""
    if found := products.products_of(op, args):
        yield from (Work(p.operation, products.flops_of(p, args)) for p in found)
        return
    name = op.name().rpartition("::")[2].partition(".")[0]
    if op.namespace == "tilewright" or _ONLY_SOUNDS_SO.search(name) or not _MULTIPLIES.search(name):
        return
    parameters = [x.name for x in op._schema.arguments] if hasattr(op, "_schema") else []
    arguments = dict(zip(parameters or ("query", "key", "value"), args, strict=False))
    full_name = f"{op.namespace}::{name}"
    count = next((count for kind, count in _COUNTS if re.search(kind, full_name)), None)
    flops = count(arguments, next(iter(tree_leaves(result)))) if count else None
    if name.startswith("_scaled_dot_product_") and count:
        yield Work(ATTENTION, flops)
        return
    if ATTENTION in name:
        name = ATTENTION
    elif op.namespace != "aten":
        name = full_name
    yield Work(name, flops, _NEVER_TAKEN if count else f"{_NEVER_TAKEN}, nor count its FLOPs")


def _rows(x: Tensor) -> Any:
    return x.numel() // x.size(-1) if x.size(-1) else 0


def _score_count(query: Tensor, key: Tensor) -> Any:
    if query.is_nested:
        return sum(map(_score_count, query.unbind(), key.unbind()))
    return math.prod(query.shape[:-1]) * key.shape[-2]


def attention_flops(tensors: Sequence[Tensor], is_backward: bool) -> Any:
    """`tensors` start with the query, key and value. A backward pass computes the scores again."""
    query, key, value = tensors[:3]
    of_query, of_value = (3, 2) if is_backward else (1, 1)
    return 2 * _score_count(query, key) * (of_query * query.size(-1) + of_value * value.size(-1))


def _attention(a: Arguments, result: Tensor) -> Any:
    return attention_flops([a["query"], a["key"], a["value"]], is_backward=False)


def _attention_backward(a: Arguments, result: Tensor) -> Any:
    return attention_flops([a["query"], a["key"], a["value"]], is_backward=True)


def _attention_layer(a: Arguments, result: Tensor) -> Any:
    query, key, width = a["query"], a["key"], a["embed_dim"]
    return 4 * width * (width * (_rows(query) + _rows(key)) + _score_count(query, key))


def _encoder_layer(a: Arguments, result: Tensor) -> Any:
    attention = _attention_layer({**a, "query": a["src"], "key": a["src"]}, result)
    return attention + 4 * _rows(a["src"]) * a["ffn_weight_1"].numel()


def _recurrent(a: Arguments, result: Tensor) -> Any:
    """Each step multiplies by every matrix."""
    weights = tree_leaves([x for name, x in a.items() if re.fullmatch(r"weight[0-2]?", name)])
    size = sum(x.numel() for x in weights if isinstance(x, Tensor) and x.ndim == 2)
    return 2 * _rows(a["input"]) * size


def _recurrent_backward(a: Arguments, result: Tensor) -> Any:
    return 2 * _recurrent(a, result)


def _rows_by_matrix(a: Arguments, result: Tensor) -> Any:
    """However the matrix is packed."""
    return 2 * result.numel() * next(iter(a.values())).shape[-1]


def _added_product(a: Arguments, result: Tensor) -> Any:
    _, first, second = list(a.values())[:3]
    return 2 * first.numel() * (second.shape[-1] if second.ndim > 1 else 1)


def _quantised_convolution(a: Arguments, result: Tensor) -> Any:
    packed = a["packed_weight" if "packed_weight" in a else "weight"]
    positions = a["qx"] if packed.transpose() else result
    return 2 * positions.numel() * packed.weight()[0].numel()


_COUNTS: list[tuple[str, Callable[[Arguments, Tensor], Any]]] = [
    (r"aten::_scaled_dot_product_.*backward$|::flex_attention_backward$", _attention_backward),
    (r"aten::_scaled_dot_product_|::flex_attention$", _attention),
    (r"aten::_native_multi_head_attention$", _attention_layer),
    (r"aten::_transformer_encoder_layer_fwd$", _encoder_layer),
    (r"aten::(_cudnn_rnn|mkldnn_rnn_layer)$", _recurrent),
    (r"aten::(_cudnn_rnn|mkldnn_rnn_layer)_backward$", _recurrent_backward),
    (r"aten::(addmv|addbmm|addmm|baddbmm)_?$", _added_product),
    (r"aten::(mv|v?dot|b?mm|_(int|scaled|grouped)_mm|_weight_int\dpack_mm.*)$", _rows_by_matrix),
    (r"aten::_dyn_quant_matmul_4bit$|(quantized|onednn)::(q?linear|matmul)", _rows_by_matrix),
    (r"quantized::conv", _quantised_convolution),
]
