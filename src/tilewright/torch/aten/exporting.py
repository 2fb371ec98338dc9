"""A call of a PyTorch model as a graph to export, if that one graph is all that the call did.

The call's tensors are the inputs, and the tensors that it returned are the results. Whatever else
the graph read is a weight, running statistics included.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import keystr, tree_flatten_with_path

from tilewright.export.graphs import Graph, Sizing, refusal
from tilewright.graph.nodes import Input, Node, in_order
from tilewright.graph.partition.launches import strides_in
from tilewright.runtime.graph_runners import ALIGNMENT_BYTES, Given, Wanted
from tilewright.torch import kernels, traced
from tilewright.torch.aten.rules import TYPES
from tilewright.torch.aten.terms import axis_for, guards_of, term_for
from tilewright.torch.aten.watching import GraphCall, Seen

_SETTINGS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class ModelCall(NamedTuple):
    """`outside` are the operators that it ran in no graph."""

    model: nn.Module
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any
    outside: Sequence[Any]


def _identity(x: Tensor) -> Hashable:
    """PyTorch's wrappers may pass a tensor on as another object."""
    steps = (step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1)
    return x.data_ptr(), x.dtype, x.shape, *steps


def _tensors(name: str, tree: Any, others: tuple[type, ...]) -> Iterator[tuple[str, Tensor]]:
    """With their names. An object of an unknown class could hide some."""
    for path, leaf in tree_flatten_with_path(tree)[0]:
        if isinstance(leaf, Tensor):
            if leaf.layout is not torch.strided or leaf.dtype not in TYPES or not leaf.numel():
                raise refusal(f"{name}{keystr(path)} is empty, sparse or of an unsupported type")
            yield f"{name}{keystr(path)}", leaf
        elif not isinstance(leaf, others):
            raise refusal(f"{name}{keystr(path)} is a {type(leaf).__name__}, and not a tensor")


def _arguments(call: ModelCall) -> list[tuple[str, Tensor]]:
    bound = inspect.signature(call.model.forward).bind(*call.args, **call.kwargs).arguments
    found = [x for name, tree in bound.items() for x in _tensors(name, tree, _SETTINGS)]
    if len({_identity(x) for _, x in found}) < len(found):
        raise refusal("one tensor was passed twice, so the graph takes the two to be the same")
    return found


def _sizing(run: GraphCall, inputs: Sequence[tuple[str, fx.Node]]) -> Sizing:
    """The axes are in the order in which the inputs first have them."""
    names: dict[sympy.Symbol, str] = {}
    for name, node in inputs:
        for axis, size in enumerate(traced.value(node).shape):
            if isinstance(size, torch.SymInt) and size.node.expr in run.symbols:
                names.setdefault(size.node.expr, f"axis {axis} of {name}")
    names |= {x: f"PyTorch's {x}" for x in run.symbols if x not in names}
    variables = {x: term_for(term, names) for x, term in run.imported.sizes.variables.items()}
    if not variables:
        return Sizing({}, {})
    fakes = map(traced.value, run.module.graph.find_nodes(op="placeholder"))
    shape_env = torch._guards.detect_fake_mode([*fakes]).shape_env
    axes = {name: axis_for(shape_env, x, run.symbols[x]) for x, name in names.items()}
    return Sizing(axes, variables, [*guards_of(shape_env, names)])


class _Sources:
    """The tensors that a graph was given or holds, and the nodes that stand for them."""

    def __init__(self, run: GraphCall) -> None:
        self._imported, graph = run.imported, run.module.graph
        values = dict(zip(graph.find_nodes(op="placeholder"), run.arguments, strict=True))
        for x in graph.find_nodes(op="get_attr"):
            values[x] = operator.attrgetter(x.target)(run.module)
        self._values = {x: value for x, value in values.items() if x in run.imported.nodes}
        self.by_identity = {_identity(value): x for x, value in self._values.items()}
        made = reversed(run.imported.nodes.items())  # an alias may be the same node
        self._by_node = {x: own for own, x in made if isinstance(x, Input)}

    def given(self, name: str, x: Tensor) -> Given:
        if (own := self.by_identity.get(_identity(x))) is None:  # the model does not read it
            return Given(Input(tuple(x.shape), TYPES[x.dtype], ()), x.stride(), name=name)
        strides = self._imported.strides_of(traced.value(own))
        return Given(self._imported.nodes[own], strides, name=name)

    def weight(self, node: Input) -> tuple[Given, Tensor]:
        own = self._by_node[node]
        if own not in self._values:
            raise refusal(f"PyTorch runs its {traced.name_of(own)}")
        if not all(isinstance(size, int) for size in node.shape):
            raise refusal(f"the sizes of its tensor {own.name} are dynamic, but it is no argument")
        x = self._values[own]
        return Given(node, x.stride(), True, not x.data_ptr() % ALIGNMENT_BYTES), x


def _only_run(call: ModelCall, seen: Seen) -> GraphCall:
    computing = (x.__name__ for x in call.outside if not getattr(x, "is_view", False))
    if names := dict.fromkeys(name.partition(".")[0].strip("_") for name in computing):
        raise refusal(f"PyTorch runs {', '.join(names)} outside its graph")
    if seen.has_break or len(seen.calls) > 1 or len(seen.graphs) > 1:
        raise refusal("it is not one graph; torch.compile(fullgraph=True) shows the break")
    return seen.calls[0]


def _results(call: ModelCall, run: GraphCall, arguments: Mapping[Node, Tensor]) -> Iterator[Wanted]:
    """A tensor that shares an argument's memory shows what the graph wrote there."""
    known = {_identity(x): node for node, x in arguments.items()}
    for output, x in zip(run.module.graph.output_node().args[0], run.outputs, strict=True):
        if isinstance(x, Tensor) and output in run.imported.nodes:
            known[_identity(x)] = run.imported.nodes[output]
    for new, old in (update for segment in run.segments for update in segment.updates):
        if old not in arguments:
            raise refusal("it updates a tensor of its own, as a batch norm does in training")
        known[_identity(arguments[old])] = new
    for name, x in _tensors("result", call.result, (type(None),)):
        if (made := known.get(_identity(x))) is None:
            raise refusal(f"its graph did not compute {name}")
        yield Wanted(made, strides_in(kernels.order_of(x), made.shape), name)


def graph_of(call: ModelCall, seen: Seen) -> Graph:
    run = _only_run(call, seen)
    imported, sources, arguments = run.imported, _Sources(run), _arguments(call)
    inputs = [sources.given(name, x) for name, x in arguments]
    own = {given.node: x for given, (_, x) in zip(inputs, arguments, strict=True)}
    results, (segment,) = [*_results(call, run, own)], run.segments
    roots: list[Node] = [*(x.node for x in results), *(new for new, _ in segment.updates)]
    reached = in_order([*roots, *filter(None, [segment.check])], own.__contains__)
    weights = [sources.weight(x) for x in reached if isinstance(x, Input) and x not in own]
    shared = {x.untyped_storage().data_ptr() for _, x in arguments}
    if any(x.untyped_storage().data_ptr() in shared for _, x in weights):
        raise refusal("its graph reads an argument's memory through another tensor")
    read = [(name, sources.by_identity.get(_identity(x))) for name, x in arguments]
    return Graph(
        [*inputs, *(x for x, _ in weights)],
        results,
        _sizing(run, [(name, node) for name, node in read if node]),
        [*[0] * len(inputs), *(x.data_ptr() for _, x in weights)],
        kernels.device_named(imported.device),
        weights,
        segment.updates,
        segment.check,
    )
