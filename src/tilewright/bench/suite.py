"""Benchmark suites: layers of real networks, one JSON object a line.

    {"name": "stem", "family": "thin", "op": "conv", "x": [1, 3, 224, 224], "w": [64, 3, 7, 7],
     "stride": [2, 2], "padding": [3, 3], "dilation": [1, 1], "groups": 1}

Shapes are in PyTorch's order. Only `op`, `x` and `w` are required. Attention is known by its
`queries`, and needs `keys` and `size` too:

    {"name": "gpt2", "batch": 8, "heads": 12, "queries": 64, "keys": 64, "size": 64, "causal": true}
"""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from tilewright.errors import ArgumentError
from tilewright.problems.batch import read_text
from tilewright.problems.descriptor import (
    ATTENTION_SIZES,
    Case,
    Operation,
    Shape,
    attention_case,
    is_attention,
    matmul_case,
    parse_descriptor,
)
from tilewright.problems.tasks import Direction, MemoryOrder, Task

BUILT_IN = {
    name: Path(__file__).parent / "suites" / f"{name}.jsonl" for name in ("cpu", "gpu", "attention")
}

_CONVOLUTION_KEYS = ("x", "w", "stride", "padding", "dilation", "groups")
_KEYS = {
    "conv": _CONVOLUTION_KEYS,
    "conv_transpose": _CONVOLUTION_KEYS,
    "matmul": ("x", "w"),
    "attention": (*ATTENTION_SIZES.values(), "causal", "mask", "bias"),
}
_FLOPS_FOR_A_THREAD = 4 * 10**9  # some tens of milliseconds


@dataclass(frozen=True)
class Entry:
    family: str
    case: Case
    direction: Direction = "fwd"
    is_cut: bool = False

    def cut_to_fit(self, threads: int) -> "Entry":
        """Attention with a smaller batch, and then fewer heads, if a CPU would take too long.

        Each thread keeps whole key heads, at least one, since those are what the peer shares out.
        """
        case, (batch, key_heads) = self.case, self.case.w_shape[:2]
        kept = threads * max(1, _FLOPS_FOR_A_THREAD * batch * key_heads // case.flops)
        if case.op != "attention" or kept >= batch * key_heads:
            return self
        case = case.with_batch(-(-kept // key_heads)).with_key_heads(min(kept, key_heads))
        return replace(self, case=case, is_cut=case != self.case)

    def task(self, types: str, layout: MemoryOrder = "last") -> Task:
        return Task(self.case, self.direction, types, layout)


def is_descriptor(text: str) -> bool:
    is_like_a_path = bool({"/", "."} & set(text.partition("n")[0])) or os.path.lexists(text)
    return is_attention(text) and not is_like_a_path


def load_suite(name_or_path: str) -> list[Entry]:
    """A built-in suite, the suite in a file, or the one problem of attention's descriptor."""
    if is_descriptor(name_or_path):
        return [Entry("attention", parse_descriptor(name_or_path))]
    path = BUILT_IN.get(name_or_path, Path(name_or_path))
    entries = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                entries.append(_entry(json.loads(line), f"line {line_number}"))
        except json.JSONDecodeError as error:
            problem = f"expected one JSON object a line ({error.msg}, column {error.colno})"
            raise ArgumentError(f"{path}:{line_number}: {problem}") from None
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"{path}:{line_number}: {error}") from None
    if not entries:
        raise ArgumentError(f"{path} holds no problems")
    return entries


def _entry(record: Any, default_name: str) -> Entry:
    if not isinstance(record, dict):
        raise ArgumentError("expected one JSON object a line")
    op: Any = record.get("op", "attention" if "queries" in record else None)
    if op not in get_args(Operation):
        raise ArgumentError(f'"op" must be one of {", ".join(get_args(Operation))}; found {op!r}')
    known = ("name", "family", "op", *_KEYS[op])
    if unknown := [key for key in record if key not in known]:
        raise ArgumentError(f"unknown key {unknown[0]!r}; {op} has {', '.join(known)}")
    name, family = record.get("name", default_name), record.get("family", op)
    if not (isinstance(name, str) and isinstance(family, str)):
        raise ArgumentError('"name" and "family" must be strings')
    if op == "attention":
        return Entry(family, _attention(name, record))
    x, w = _sizes("x", record.get("x")), _sizes("w", record.get("w"))
    case = matmul_case(name, x, w) if op == "matmul" else _convolution(name, record, x, w)
    return Entry(family, case)


def _sizes(key: str, values: Any, least: int = 1) -> Shape:
    if not isinstance(values, list) or any(type(v) is not int or v < least for v in values):
        raise ArgumentError(f'"{key}" must hold whole numbers from {least} up; found {values!r}')
    return tuple(values)


def _per_axis(record: dict[str, Any], key: str, rank: int, default: int) -> Shape:
    value = record.get(key, default)
    values = _sizes(key, value if isinstance(value, list) else [value] * rank, least=default)
    if len(values) != rank:
        raise ArgumentError(f'"{key}" needs one number for each of {rank} spatial axes')
    return values


def _attention(name: str, record: dict[str, Any]) -> Case:
    given = (key for key in ATTENTION_SIZES.values() if key in record)
    sizes = {key: _sizes(key, [record[key]])[0] for key in given}
    if not isinstance(causal := record.get("causal", False), bool):
        raise ArgumentError(f'"causal" must be true or false; found {causal!r}')
    mask, bias = (_sizes(key, record.get(key, [])) for key in ("mask", "bias"))
    return attention_case(name, sizes, causal=causal, mask=mask, bias=bias)


def _convolution(name: str, record: dict[str, Any], x: Shape, w: Shape) -> Case:
    rank = len(x) - 2
    if len(w) != len(x) or rank not in (1, 2, 3):
        raise ArgumentError('"x" and "w" need the same number of axes: 3, 4 or 5')
    stride, dilation = _per_axis(record, "stride", rank, 1), _per_axis(record, "dilation", rank, 1)
    padding = _per_axis(record, "padding", rank, 0)
    (groups,) = _sizes("groups", [record.get("groups", 1)])
    transposed = record["op"] == "conv_transpose"
    inputs, outputs = (w[0], w[1] * groups) if transposed else (w[1] * groups, w[0])
    if inputs != x[1] or w[0] % groups:
        raise ArgumentError(f"w {list(w)} in {groups} group(s) does not fit x {list(x)}")
    sizes = []
    for size, kernel, step, gap, pad in zip(x[2:], w[2:], stride, dilation, padding, strict=True):
        overhang = (kernel - 1) * gap + 1 - 2 * pad
        sizes.append((size - 1) * step + overhang if transposed else (size - overhang) // step + 1)
    if min(sizes) < 1:
        raise ArgumentError(f"no output is left: its size would be {sizes}")
    pairs = tuple((pad, pad) for pad in padding)
    return Case(name, record["op"], x, w, (x[0], outputs, *sizes), stride, pairs, dilation, groups)
