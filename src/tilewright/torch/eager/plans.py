"""A module's `forward`, traced on fake tensors for one kind of input, and rewritten."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.torch import products, reporting
from tilewright.torch.eager import purity, state
from tilewright.torch.graphs import freezing, launches, nodes, running
from tilewright.torch.graphs.nodes import aten
from tilewright.torch.graphs.rewrite import Setting, rewrite

_BATCH_NORMS = (
    aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default,
    aten._native_batch_norm_legit.default,
)


class Untraceable(Exception):
    pass


class Plan:
    """Call it with the module's tensors, and then those among the arguments.

    `pool` holds the constants of a frozen module's plans, so that they can share equal ones.
    """

    def __init__(
        self,
        module: nn.Module,
        path: str,
        weights: Sequence[Tensor],
        arguments: tuple[Sequence[Any], dict[str, Any]],
        shapes_vary: bool,
        pool: list[Tensor] | None,
    ) -> None:
        given = [*weights, *(x for x in pytree.tree_leaves(arguments) if isinstance(x, Tensor))]
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            traced = self._trace(module, given, arguments)
            graph = traced.graph
            inputs = graph.find_nodes(op="placeholder")
            _name_layers(graph, path, [layer for layer, _, _ in state.slots(module)])
            _join_batch_norms(graph)
            frozen = () if pool is None else inputs[: len(weights)]
            outputs = graph.output_node().args[0]
            setting = Setting(True, outputs, frozen=frozen, packs=True, shapes_vary=shapes_vary)
            with torch.autocast(given[-1].device.type, enabled=False):
                entries = rewrite(traced, setting)
                if not any(map(launches.is_launch, graph.nodes)):
                    raise Untraceable("it has nothing that tilewright can take")
                preparation, _ = freezing.split(graph, frozen)
                self._constants = [_pooled(x, pool or []) for x in preparation(*given)]
                running.compile_kernels(list(running.foresee(traced)))
        if pool is not None:
            pool += [x for x in self._constants if all(x is not held for held in pool)]
        self._run: Callable[..., Any] = reporting.announcing(running.as_function(traced), entries)

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if torch._C._is_any_autocast_enabled():  # its casts are in the graph
            with torch._C._DisableAutocast():
                return self(tensors)
        results = iter(self._run(*tensors, *self._constants))
        if self._structure.is_leaf():
            return next(results)
        leaves = [next(results) if leaf is Tensor else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)

    def _trace(self, module: nn.Module, given: Sequence[Tensor], arguments: Any) -> GraphModule:
        """On a copy of the modules, so that no other thread meets a fake weight."""
        scratch = state.duplicate(module, lambda _: False, {})
        for each in scratch.modules():
            attributes = vars(each)
            attributes.pop("forward", None)
            held = {k: x.copy() for k, x in attributes.items() if isinstance(x, dict | list)}
            attributes.update(held)
        slots = state.slots(scratch)

        def forward(*fakes: Tensor) -> list[Tensor]:
            for (_, holder, key), fake in zip(slots, fakes, strict=False):
                holder[key] = fake
            rest, watch = iter(fakes[len(slots) :]), state.Watch(scratch)
            met: dict[int, Tensor] = {}
            args, kwargs = pytree.tree_map_only(
                Tensor, lambda real: met.setdefault(id(real), next(rest)), arguments
            )
            before, nesting = pytree.tree_flatten((args, kwargs))
            leaves, self._structure = pytree.tree_flatten(
                scratch.forward(*args, **kwargs), lambda part: isinstance(part, torch.Size)
            )
            after, new_nesting = pytree.tree_flatten((args, kwargs))
            if not (
                watch.is_unchanged and nesting == new_nesting and state.are_same(before, after)
            ):
                raise Untraceable("it changes its attributes or its arguments")
            if not all(isinstance(leaf, Tensor) or purity.is_constant(leaf) for leaf in leaves):
                raise Untraceable("it returns something other than tensors")
            self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        with FakeTensorMode():
            fakes = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
                for x in given
            ]
        try:
            mended = {aten.native_batch_norm.default: _batch_norm_with_true_strides}
            traced = make_fx(torch.func.functionalize(forward), mended, "fake")(*fakes)
        except Untraceable:
            raise
        except Exception as error:  # a wrong argument fails again, in the module's own forward
            raise Untraceable(f"tracing it raised {type(error).__name__}") from error
        for node in traced.graph.find_nodes(op="call_function", target=aten.as_strided_.default):
            # Pooling a whole channels-last image does this to a mean that nothing else sees.
            if node.args[0].target is aten.mean.dim and len(node.args[0].users) == 1:
                node.target = aten.as_strided.default
        if any(map(nodes.mutates, traced.graph.nodes)):
            raise Untraceable("it writes to an input or a buffer")
        if any(node.meta.get("unbacked_bindings") for node in traced.graph.nodes):
            raise Untraceable("it depends on a tensor's values")
        return traced


def _batch_norm_with_true_strides(x: Tensor, *rest: Any) -> Any:
    """A fake result has its input's layout, where the CPU's own is always a standard one."""
    layout = suggest_memory_format(x)
    if x.is_cuda or x.is_contiguous(memory_format=layout):
        return NotImplemented
    return aten.native_batch_norm.default(x.contiguous(memory_format=layout), *rest)


def _pooled(constant: Tensor, pool: Sequence[Tensor]) -> Tensor:
    kind = constant.shape, constant.stride(), constant.dtype, constant.device
    for held in pool:
        if (held.shape, held.stride(), held.dtype, held.device) == kind and held.equal(constant):
            return held
    launches.allow_packing(constant := constant.clone())
    return constant


def _name_layers(graph: Graph, path: str, layers: Sequence[str]) -> None:
    """A product goes by the name of the layer that its weight comes from."""
    names = dict(zip(graph.find_nodes(op="placeholder"), layers, strict=False))
    for node in graph.nodes:
        sources, node.meta["layer"] = node.all_input_nodes, path
        if nodes.is_operator(node) and (
            found := products.products_of(node.target, nodes.values(node.args))
        ):
            inner = names.get(node.args[found[0].b], "").partition(".parametrizations")[0]
            node.meta["layer"] = ".".join(filter(None, (path, inner)))
        elif sources and all(source in names for source in sources):
            names[node] = names[sources[0]]


def _join_batch_norms(graph: Graph) -> None:
    """Makes one node, with one result, of each kind that uses running statistics."""
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        if node.target is aten._native_batch_norm_legit_no_training.default:
            args = (*node.args[:5], False, *node.args[5:])
        elif node.target in _BATCH_NORMS:
            args = node.args
            if args[5] and args[3] is not None:
                raise Untraceable("it updates a batch norm's statistics")
        else:
            continue
        results = [user for user in node.users if user.target is operator.getitem]
        if not args[5] and [user.args[1] for user in results] == [0]:
            results[0].target, results[0].args = aten.batch_norm.default, (*args, True)
            graph.erase_node(node)
