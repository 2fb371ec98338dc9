"""Dropout and uniform random numbers in our own kernels.

PyTorch's generator draws all of a graph's seeds at its start, on the device. So `torch.manual_seed`
repeats a run and each replay of a CUDA graph draws anew, but the numbers are not eager's.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch._prims import rng_prims

from tilewright.graph.nodes import Node
from tilewright.graph.ops import maps
from tilewright.graph.ops.draws import drawn
from tilewright.ir import values
from tilewright.ir.expr import Expr
from tilewright.ir.types import Kind
from tilewright.problems.arithmetic import draws
from tilewright.torch import traced
from tilewright.torch.aten.rules import Call, aten, rule
from tilewright.torch.aten.sizes import Unsupported
from tilewright.torch.operators import LIBRARY


def _kept(x: Tensor, chance: float, seeds: Tensor, number: int) -> Tensor:
    return aten.bernoulli.p(x, chance)


def _dropped(x: Tensor, chance: float, seeds: Tensor, number: int) -> Any:
    return aten.native_dropout.default(x, chance, True)


# These have PyTorch's own meaning, for a graph that is left to it.
for _schema, _function in {
    "bernoulli(Tensor x, float p, Tensor seeds, int number) -> Tensor": _kept,
    "dropout(Tensor x, float p, Tensor seeds, int number) -> (Tensor, Tensor)": _dropped,
}.items():
    LIBRARY.impl(LIBRARY.define(f"_{_schema}"), _function, "CompositeExplicitAutograd")

_SEEDED = {
    aten.bernoulli.p: torch.ops.tilewright._bernoulli.default,
    aten.native_dropout.default: torch.ops.tilewright._dropout.default,
}
# Where the draw stands among each one's arguments.
_REPLAYS = {rng_prims.run_with_rng_state: 1, rng_prims.graphsafe_run_with_rng_state: 0}


def add_seeds(graph: fx.Graph) -> None:
    """Replaces the draws on the first device that has any."""
    found = [
        node
        for node in graph.nodes
        if node.target in _SEEDED and not node.kwargs and node.args[2:] in ((), (True,))
        if node.args[1:] and isinstance(node.args[1], float)
    ]
    if not found:
        return
    first = traced.value(found[0].args[0])
    found = [node for node in found if traced.value(node.args[0]).device == first.device]
    shape, options = [len(found), 2], {"dtype": torch.int32, "device": first.device}
    with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
        seeds = graph.call_function(aten.randint.default, (2**31 - 1, shape), options)
    seeds.meta["val"] = first.new_empty(shape, dtype=torch.int32)
    for number, node in enumerate(found):
        node.target, node.args = _SEEDED[node.target], (*node.args[:2], seeds, number)


def trace_replays(graph: fx.Graph) -> None:
    """PyTorch wraps the draws that a checkpoint repeats, and loses their traced values."""
    for node in (x for x in graph.nodes if x.target in _REPLAYS and "val" not in x.meta):
        draw, *args = traced.values(node.args[_REPLAYS[node.target] :])
        options = traced.values({k: x for k, x in node.kwargs.items() if k != "rng_state"})
        with torch._guards.detect_fake_mode([*map(traced.value, graph.nodes)]):
            node.meta["val"] = draw(*args, **options)


def _is_below(call: Call, chance: float, seeds: Node, number: int) -> Node:
    """For each element, whether its draw from 0 to 1 is."""
    if not 0 <= chance <= 1:
        raise Unsupported("its probability is out of range")
    bound = round(math.ldexp(chance, draws.BITS))
    return drawn(lambda draw: draw < bound, call.shape, seeds, number)


@rule("", _SEEDED[aten.bernoulli.p])
def _bernoulli(call: Call, x: Node, chance: float, seeds: Node, number: int) -> Node:
    return maps.cast(_is_below(call, chance, seeds, number), call.type)


@rule("", _SEEDED[aten.native_dropout.default])
def _dropout(call: Call, x: Node, chance: float, seeds: Node, number: int) -> list[Node]:
    if x.type.kind is not Kind.FLOAT:
        raise Unsupported("it takes only floats")
    kept, gain = _is_below(call, 1 - chance, seeds, number), 1 / (1 - chance) if chance < 1 else 0

    def term(value: Expr, is_kept: Expr) -> Expr:  # a NaN stays one, as in PyTorch
        return value * values.select(is_kept, values.constant(gain, value.type), 0)

    return [maps.mapped(term, x, kept, type=x.type), kept]
