"""From an ATen graph to nodes. An operator with no rule is first taken apart by PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tilewright.errors import KernelError
from tilewright.graph.nodes import Input, Node, Shape, Weight, in_order
from tilewright.graph.ops import maps
from tilewright.ir import arith
from tilewright.ir.types import Kind
from tilewright.torch import traced
from tilewright.torch.aten import draws, pointwise, products, reductions, scatters, views  # noqa: F401 (their rules)
from tilewright.torch.aten.rules import RULES, TYPES, Call, aten, overloads
from tilewright.torch.aten.sizes import Sizes, Unsupported

_ALSO_DECOMPOSED = (
    "isinf native_layer_norm_backward "
    "std.correction dot upsample_nearest1d upsample_nearest2d "
    "upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d glu"
)
# Their results may have gaps or an offset, like the tensors that they update.
_UPDATES = frozenset(overloads("copy slice_scatter select_scatter new_empty_strided"))
NARROW_FORMAT = "tilewright_narrow_format"  # marks an argument that matmuls are to round
_MOST_VIEWS = 8  # and casts, between a softmax and its matmul


class Step(NamedTuple):
    op: Any
    args: Any
    kwargs: Any
    result: Any


@cache
def _decompositions() -> dict[Any, Any]:
    return {**core_aten_decompositions(), **get_decompositions(overloads(_ALSO_DECOMPOSED))}


class _Decomposing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in RULES:
            self.steps.append(Step(op, args, kwargs, op(*args, **kwargs)))
            return self.steps[-1].result
        if op.namespace == "prim":  # a question about a tensor
            return op(*args, **kwargs)
        result = NotImplemented
        if _is_pure(op):
            with self:
                result = _decompositions().get(op, op.decompose)(*args, **kwargs)
        if result is NotImplemented:
            raise Unsupported("tilewright has no kernel for it")
        return result


def _is_pure(op: Any) -> bool:
    is_ours = isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"
    return (
        is_ours and not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
    )


def _steps_of(node: fx.Node) -> tuple[list[Step], Any]:
    """And its result, which is one of theirs. They are kept, as only a tracer may add guards."""
    args, kwargs = traced.values(node.args), traced.values(node.kwargs)
    if node.target in RULES:
        return [Step(node.target, args, kwargs, traced.value(node))], traced.value(node)
    if "linspace" in str(node.target) and not traced.value(node).is_floating_point():
        raise Unsupported("PyTorch's decomposition of it rounds otherwise")
    if "steps" not in node.meta:
        node.meta["steps"] = "tilewright has no kernel for it"
        mode = torch._guards.detect_fake_mode([*tree_leaves(args), traced.value(node)])
        if mode and _is_pure(node.target) and node.target in _decompositions():
            try:
                with torch.no_grad(), mode, enable_python_dispatcher(), _Decomposing() as parts:
                    node.meta["steps"] = parts.steps, node.target(*args, **kwargs)
            except (Unsupported, RuntimeError, NotImplementedError):
                pass
    if isinstance(node.meta["steps"], str):
        raise Unsupported(node.meta["steps"])
    return node.meta["steps"]  # type: ignore[no-any-return]


class Imported:
    """`nodes` has what each of the graph's tensors became: an `Input`, if PyTorch makes it.

    `left` has why it makes those that are no arguments, and `outside` each one's checks of indices.
    `origins` has the operator that each node is a part of.
    """

    def __init__(self, graph: fx.Graph, sizes: Sizes, device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.nodes: dict[fx.Node, Any] = {}
        self.left: dict[fx.Node, str] = {}
        self.outside: dict[fx.Node, list[Node]] = {}
        self.orders: dict[fx.Node, Sequence[int]] = {}  # of arguments that do not lie as traced
        self.origins: dict[Node, fx.Node] = {}
        self._joins: dict[tuple[Any, ...], Node] = {}
        self._seen: dict[Hashable, Any] = {}
        for node in graph.nodes:
            if node.target is operator.getitem and node.args[0] in self.nodes:
                self.nodes[node] = self.nodes[node.args[0]][node.args[1]]
                continue
            try:
                if node.op == "call_function":
                    self.nodes[node] = self._translated(node)
                    continue
            except (Unsupported, KernelError) as error:
                self.left[node] = str(error)
            if traced.is_tensor(node) and not self.refusal(value := traced.value(node)):
                given = self.shape_of(value), TYPES[value.dtype], ()
                narrow = node.meta.get(NARROW_FORMAT)
                self.nodes[node] = Weight(*given, narrow) if narrow else Input(*given)

    def shape_of(self, x: Tensor) -> Shape:
        return tuple(map(self.sizes.index, x.shape))

    def strides_of(self, x: Tensor) -> Shape:
        return tuple(map(self.sizes.index, x.stride()))

    def refusal(self, x: Tensor) -> str:
        if x.layout is not torch.strided or x.is_nested:
            return "a tensor is sparse or nested"
        if x.dtype not in TYPES:
            return f"{x.dtype} is not supported"
        if x.device != self.device:
            return "the tensors differ in type or device"
        if x.is_neg() or x._is_zerotensor():
            return "a tensor's values are not those in its memory"
        try:
            self.strides_of(x)
            return "a tensor is empty" * any(arith.as_index(n).low < 1 for n in self.shape_of(x))
        except Unsupported as error:
            return str(error)

    def _translated(self, node: fx.Node) -> Any:
        if any("val" not in x.meta for x in node.all_input_nodes):  # it would pass for None
            raise Unsupported("PyTorch has not traced one of its inputs")
        steps, result = _steps_of(node)
        if not isinstance(result, Tensor | tuple | list):  # a size has a decomposition too
            raise Unsupported("it is no tensor")
        is_a_source = all(x.target in _UPDATES and x.args[1:2] == (node,) for x in node.users)
        if node.target in _UPDATES and not (is_a_source or traced.fills_its_memory(result)):
            raise Unsupported("its result lies in part of a larger tensor")
        known = {id(traced.value(x)): self.nodes.get(x) for x in node.all_input_nodes}
        outside: list[Node] = []
        for step in steps:
            made = self._applied(step, known, outside, _feeds_a_matmul(node))
            known.update(zip(map(id, _listed(step.result)), _listed(made), strict=True))
        found = [known.get(id(x)) for x in _listed(result)]
        read = [0] if traced.is_tensor(node) else [user.args[1] for user in node.users]
        if not all(isinstance(n, int) and found[n] for n in read):
            raise Unsupported("a result that it has no kernel for is read")
        self.outside[node] = outside
        for made in in_order(filter(None, found), self.origins.__contains__):
            self.origins.setdefault(made, node)
        return found[0] if traced.is_tensor(node) else found

    def _applied(self, step: Step, known: dict[int, Any], outside: list[Node], is_fed: bool) -> Any:
        results = _listed(step.result)
        first = next((x for x in results if x is not None), None)
        if not isinstance(first, Tensor) or self.refusal(first):
            raise Unsupported(
                self.refusal(first) if isinstance(first, Tensor) else "it is no tensor"
            )

        def argument(x: Any) -> Any:
            if isinstance(x, Tensor):
                if step.op is aten.cat.default and 0 in [n for n in x.shape if isinstance(n, int)]:
                    return None
                return known.get(id(x)) or self._literal(x)
            if isinstance(x, torch.SymFloat | torch.SymBool):
                return self.sizes.number(x)
            return self.sizes.index(x) if isinstance(x, torch.SymInt) else x

        args, kwargs = map_aggregate(step.args, argument), map_aggregate(step.kwargs, argument)
        shapes = [() if x is None else self.shape_of(x) for x in results]
        key = step.op, first.dtype, *shapes, *_hashable((args, kwargs))
        if key not in self._seen:
            fakes = tuple(step.args)
            call = Call(shapes, TYPES[first.dtype], fakes, self.device, self._joins, is_fed)
            made = _listed(RULES[step.op](call, *args, **kwargs))
            typed = [
                None if x is None or fake is None else _as_traced(x, fake)
                for x, fake in zip(made, results, strict=True)
            ]
            self._seen[key] = typed[0] if isinstance(step.result, Tensor) else typed
            outside += call.outside
        return self._seen[key]

    def _literal(self, x: Tensor) -> Node:
        """A number that a decomposition has made a tensor of."""
        constant = getattr(x, "constant", None)
        if constant is None or constant.ndim or x.dtype not in TYPES:
            raise Unsupported(self.refusal(x) or "an input's sizes are not known")
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            term = pointwise.scalar(constant.item(), TYPES[x.dtype], True)
        return maps.mapped(lambda: term, type=TYPES[x.dtype], shape=())


def _feeds_a_matmul(node: fx.Node) -> bool:
    for _ in range(_MOST_VIEWS):
        if len(node.users) != 1:
            return False
        if (node := next(iter(node.users))).target in (aten.bmm.default, aten.mm.default):
            return True
    return False


def _as_traced(x: Node, fake: Tensor) -> Node:
    type_ = TYPES[fake.dtype]
    assert x.rank == fake.ndim, (x, fake)
    assert x.type is type_ or x.type.kind is type_.kind is Kind.FLOAT, (x, fake)
    return maps.retyped(x, type_)


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _hashable(value: Any) -> Iterator[Hashable]:
    if isinstance(value, tuple | list | dict):
        yield len(value)
        for item in value.items() if isinstance(value, dict) else value:
            yield from _hashable(item)
    else:  # the text keeps 1 from 1.0, and 0.0 from -0.0
        yield repr(value) if isinstance(value, int | float) else value
