"""A size that depends on data ends one graph, and the next takes it as it would an argument's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from torch import fx

from tilewright.torch import traced
from tilewright.torch.aten import draws
from tilewright.torch.aten.compiled import Compiled
from tilewright.torch.aten.importing import NARROW_FORMAT
from tilewright.torch.aten.running import IS_UNGUARDED

Boxed: TypeAlias = Callable[[list[Any]], Sequence[Any]]


def _makes_a_size(node: fx.Node) -> bool:
    symbols = node.meta.get("unbacked_bindings") or ()
    return node.op == "call_function" and any(symbol.is_integer for symbol in symbols)


def _part(
    module: fx.GraphModule, given: Sequence[fx.Node], body: Sequence[fx.Node], results: Any
) -> tuple[fx.GraphModule, dict[fx.Node, fx.Node]]:
    graph, copies = fx.Graph(), {}
    for node in given:
        copies[node] = graph.placeholder(node.name)
        is_unguarded = node.op != "placeholder" or node.meta.get(IS_UNGUARDED)
        copies[node].meta.update({"val": traced.value(node), IS_UNGUARDED: is_unguarded})
        copies[node].meta[NARROW_FORMAT] = node.meta.get(NARROW_FORMAT)
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(results, copies.__getitem__))
    return fx.GraphModule(module, graph), copies


def backward(module: fx.GraphModule) -> Boxed:
    for node in filter(traced.is_tensor, module.graph.find_nodes(op="placeholder")):
        node.meta[IS_UNGUARDED] = True
    return compiled(module, ())


def compiled(module: fx.GraphModule, frozen: Collection[fx.Node]) -> Boxed:
    """`frozen` are the inputs whose packed copies it may keep."""
    module.graph.eliminate_dead_code()
    draws.trace_replays(module.graph)
    inputs, output = module.graph.find_nodes(op="placeholder"), module.graph.output_node()
    body = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    maker = next(filter(_makes_a_size, body), None)
    if maker is None:
        return Compiled(module, frozen)
    early = body[: body.index(maker) + 1]
    early += (
        []
        if traced.is_tensor(maker) or not isinstance(traced.value(maker), tuple | list)
        else [*maker.users]
    )
    done = {*early}
    passed = [*inputs, *(x for x in early if x is maker or not done.issuperset(x.users))]
    first, before = _part(module, inputs, early, passed)
    rest, after = _part(module, passed, [x for x in body if x not in done], output.args[0])
    begin = Compiled(first, [before[x] for x in frozen])
    finish = compiled(rest, [after[x] for x in frozen])

    def run(arguments: list[Any]) -> Any:
        return finish(list(begin(arguments)))

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
