"""Tracing a graph of repeated blocks to ATen one distinct call at a time.

AOTAutograd runs all of Dynamo's graph twice, which is most of a first call when sizes are symbolic.
If the graph records no gradient and reads nothing that it has overwritten, what a call becomes
follows from its arguments' sizes and types alone. So each kind is traced once, and then copied.
AOTAutograd then sees only a stand-in, and still makes the inputs and wraps the result.
"""

from __future__ import annotations

import logging
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor, fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import (
    ProxyTorchDispatchMode,
    PythonKeyTracer,
    extract_val,
    track_tensor_tree,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright.torch import traced

_LOG = logging.getLogger("tilewright")
_LEAST_CALLS = 100  # fewer are as quick to trace whole
_MOST_DISTINCT = 0.4  # of the calls
_CHECK = torch.ops.aten._assert_tensor_metadata.default
_NAMESPACES = ("aten", "prims", "tilewright")


class Irregular(Exception):
    """The graph has to be traced whole."""


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _nodes(module: fx.GraphModule) -> list[fx.Node]:
    """All but the output, and what AOTAutograd would drop."""
    idle = torch._C._log_api_usage_once
    return [x for x in module.graph.nodes if x.op != "output" and x.target is not idle]


def _is_plain(x: Any) -> bool:
    if type(x) is FakeTensor:
        return x.layout is torch.strided and not (x.is_nested or x.is_neg() or x.is_conj())
    return isinstance(x, SymInt | int) or (isinstance(x, torch.Size) and all(map(_is_plain, x)))


def _is_regular(node: fx.Node) -> bool:
    """One with no value may set some state."""
    values = [x for x in tree_leaves(_example(node)) if x is not None]
    if not (values and all(map(_is_plain, values))) or node.meta.get("unbacked_bindings"):
        return False
    return bool(node.op != "get_attr")


def _storages(node: fx.Node) -> list[int]:
    return [traced.storage_key(x) for x in tree_leaves(_example(node)) if isinstance(x, Tensor)]


def _is_trained(node: fx.Node) -> bool:
    """A matmul is taken apart differently if its weights require a gradient."""
    return getattr(_example(node), "requires_grad", False)


def _spelled(x: Any) -> Iterator[Hashable]:
    """It differs for arguments that could be traced differently."""
    if isinstance(x, Tensor):
        yield x.dtype, x.device
        yield from _spelled((x.shape, x.stride(), x.storage_offset(), x.untyped_storage().nbytes()))
    elif isinstance(x, slice):
        yield from _spelled({slice: (x.start, x.stop, x.step)})
    elif isinstance(x, tuple | list | dict):
        yield type(x), len(x)
        for item in x.items() if isinstance(x, dict) else x:
            yield from _spelled(item)
    elif isinstance(x, SymInt):
        yield x.node.expr
    else:  # the text keeps 1 from 1.0, and 0.0 from -0.0
        yield repr(x) if isinstance(x, int | float | complex) else x


def _kind_of(node: fx.Node, given: Any) -> Hashable:
    """`given` has the values of its input nodes."""
    numbers = {x: (fx.Node, n, _is_trained(x)) for n, x in enumerate(node.all_input_nodes)}
    return node.target, *_spelled((fx.map_arg((node.args, node.kwargs), numbers.get), given))


def has_repeats(module: fx.GraphModule) -> bool:
    """Whether Dynamo's graph is worth `expanded`, and seems fit for it."""
    nodes = _nodes(module)
    calls = [x for x in nodes if x.op != "placeholder"]
    if len(calls) < _LEAST_CALLS or torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
        return False
    if [*module.children(), *module.parameters(), *module.buffers()]:
        return False
    if not (hasattr(module, "_param_name_to_source") and all(map(_is_regular, nodes))):
        return False
    results = (getattr(_example(x), "shape", ()) for x in calls)
    kinds = {(x.target, *_spelled(shape)) for x, shape in zip(calls, results, strict=True)}
    return len(kinds) <= _MOST_DISTINCT * len(calls)


def stand_in(module: fx.GraphModule) -> fx.GraphModule:
    """It has the inputs of Dynamo's graph, and outputs whose sizes are symbolic where its are."""
    graph, size = fx.Graph(), None
    for old in module.graph.find_nodes(op="placeholder"):
        new = graph.node_copy(old)
        vars(new).update((k, x) for k, x in vars(old).items() if k.startswith("_dynamo"))
        if isinstance(x := _example(old), SymInt) and not x.node.expr.is_number:
            size = new

    def blank(node: fx.Node) -> fx.Node | None:
        if not isinstance(x := _example(node), Tensor):
            return None
        shape = [1 if isinstance(n, int) or n.node.expr.is_number else size for n in x.shape]
        if None in shape:
            raise Irregular("no input is a size")
        return graph.call_function(torch.empty, (shape,), {"device": "meta"})

    graph.output(fx.map_arg(module.graph.output_node().args[0], blank))
    copy = fx.GraphModule(module, graph)
    # By these PyTorch knows a graph of Dynamo's, and finds its weights.
    copy.meta, copy._param_name_to_source = module.meta, {}
    return copy


class _Template(NamedTuple):
    """The ATen graph of one call, with a placeholder for each leaf of its inputs."""

    graph: fx.Graph
    result: Any  # a tree of its nodes, and of numbers
    is_in_place: bool  # whether the call overwrites its first input, and returns that


def _template(node: fx.Node, given: Sequence[Any], root: nn.Module) -> _Template:
    """As `make_fx`, whose set-up takes longer than most calls. Constants are put in `root`."""

    written: list[Tensor] = []

    def call(*own: Any) -> Any:
        values = dict(zip(node.all_input_nodes, own, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        function = node.target if node.op == "call_function" else getattr(Tensor, node.target)
        result = function(*args, **kwargs)
        written.extend(x for x in tree_leaves(own) if isinstance(x, Tensor) and _is_written(x.elem))
        if not all(x is result is own[0] for x in written):
            raise Irregular(f"{node.target} writes to an argument that it does not return")
        return tuple(result) if isinstance(result, torch.Size) else result

    tracer = PythonKeyTracer()
    tracer.root, tracer.graph, tracer.tensor_attrs = root, fx.Graph(), {}
    for x in tree_leaves(given):
        proxy = fx.Proxy(tracer.graph.placeholder("x"), tracer)
        track_tensor_tree(x, proxy, constant=None, tracer=tracer)
    with fx.traceback.preserve_node_meta(), ProxyTorchDispatchMode(tracer, "real"):
        values = dispatch_functionalize(call, FunctionalTensorMode())(*given)
    if written and not traced.same_sizes(values.stride(), given[0].stride()):
        raise Irregular(f"{node.target} has another layout when it is not in place")
    result = tree_map_only((Tensor, SymInt), lambda x: _node_of(tracer.unwrap_proxy(x)), values)
    tracer.graph.output(tree_leaves(result))
    for x in tracer.graph.nodes:
        if x.op == "call_function" and not _is_pure(x):
            raise Irregular(f"{x.target} may have an effect")
    tracer.graph.eliminate_dead_code()
    return _Template(tracer.graph, result, bool(written))


def _node_of(proxy: Any) -> Any:
    return proxy.node if isinstance(proxy, fx.Proxy) else int(proxy)


def _is_written(x: Tensor) -> bool:
    if torch._functionalize_has_metadata_mutation(x) or torch._functionalize_was_storage_changed(x):
        raise Irregular("a tensor's sizes or memory change")
    return bool(torch._functionalize_has_data_mutation(x))


def _is_pure(node: fx.Node) -> bool:
    if node.meta.get("unbacked_bindings") or traced.value(node) is None:
        return not node.users and node.target in (operator.getitem, _CHECK)
    if not isinstance(op := node.target, torch._ops.OperatorBase):
        return True  # arithmetic on sizes, or a part of a result
    is_ours = op.namespace == "tilewright"
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return op.namespace in _NAMESPACES and not traced.mutates(node) and (is_ours or not is_seeded)


class _Expansion:
    def __init__(self, module: fx.GraphModule, inputs: Sequence[fx.Node]) -> None:
        self.graph, self.root = fx.Graph(), nn.Module()
        self._templates: dict[Hashable, _Template] = {}
        self._sizes: dict[Any, fx.Node] = {}  # by their expressions
        self._made: dict[fx.Node, Any] = {}  # for each of Dynamo's, a tree of nodes and numbers
        self._holders = defaultdict[int, list[fx.Node]](list)  # of each storage, so far
        for old, x in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            self._made[old] = self._noted(self.graph.node_copy(x))
        for node in _nodes(module):
            if node.op != "placeholder":
                self._made[node] = self._expanded(node)
            for storage in _storages(node):
                self._holders[storage].append(node)
        self.graph.output(fx.map_arg(module.graph.output_node().args[0], self._made.__getitem__))

    def _noted(self, node: fx.Node) -> fx.Node:
        is_size = isinstance(x := traced.value(node), SymInt)
        return self._sizes.setdefault(x.node.expr, node) if is_size else node

    def _value(self, node: fx.Node) -> Any:
        """In new objects, since a tracer tells its inputs apart by identity."""
        value = tree_map_only(fx.Node, lambda x: extract_val(traced.value(x)), self._made[node])
        return value.requires_grad_() if _is_trained(node) else value

    def _expanded(self, node: fx.Node) -> Any:
        sources = [self._made[x] for x in node.all_input_nodes]
        if (
            kind := _kind_of(node, tree_map_only(fx.Node, traced.value, sources))
        ) not in self._templates:
            given = [*map(self._value, node.all_input_nodes)]
            self._templates[kind] = _template(node, given, self.root)
        graph, result, is_in_place = self._templates[kind]
        if is_in_place and self._is_read_after(node):
            raise Irregular(f"{node.target} overwrites what is read later")
        inputs = graph.find_nodes(op="placeholder")
        copies = dict(zip(inputs, tree_leaves(sources), strict=True))
        for x in graph.nodes:
            if x.op not in ("placeholder", "output"):
                copies[x] = self._copy(x, copies, node)
        return tree_map_only(fx.Node, copies.__getitem__, result)

    def _is_read_after(self, node: fx.Node) -> bool:
        """Whether anything but its own result could show that the call overwrites an input."""
        (storage,) = _storages(node.all_input_nodes[0])
        return any(
            x.op == "placeholder" or any(y is not node and y not in self._made for y in x.users)
            for x in self._holders[storage]
        )

    def _copy(self, x: fx.Node, copies: dict[fx.Node, Any], call: fx.Node) -> fx.Node:
        if isinstance(value := traced.value(x), SymInt) and value.node.expr in self._sizes:
            return self._sizes[value.node.expr]
        copy = self.graph.node_copy(x, copies.__getitem__)
        copy.meta["val"] = extract_val(value)  # the importer tells tensors apart by identity
        copy.meta["nn_module_stack"] = call.meta.get("nn_module_stack")
        return self._noted(copy)


def expanded(module: fx.GraphModule, traced_stand_in: fx.GraphModule) -> fx.GraphModule:
    """The ATen graph of Dynamo's. Call it from AOTAutograd's compiler, with what that is given."""
    inputs = traced_stand_in.graph.find_nodes(op="placeholder")
    try:
        with torch._guards.TracingContext.get().fake_mode, enable_python_dispatcher():
            expansion = _Expansion(module, inputs)
    except Exception as error:  # if the model is at fault, tracing it whole raises again
        _LOG.debug("a graph is traced whole", exc_info=True)
        raise Irregular from error
    return fx.GraphModule(expansion.root, expansion.graph)
