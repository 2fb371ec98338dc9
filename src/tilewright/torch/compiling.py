"""From an ATen graph to a function that runs it with our kernels: what both routes share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node
from torch.nn import Parameter
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.torch import constants, guards, reporting
from tilewright.torch.aten import phases
from tilewright.torch.constants import Boxed
from tilewright.torch.graphs import (
    attention,
    freezing,
    nodes,
    outputs,
)
from tilewright.torch.graphs.rewrite import Setting, rewrite


def without_inductor(
    module: GraphModule, example_inputs: Sequence[Any], freeze: bool
) -> Callable[..., Any]:
    """A backend for Dynamo, under which PyTorch's eager kernels run whatever is not ours."""
    outputs.restore_contiguity(module, example_inputs)
    attention.redirect(module)
    positions = freezable(example_inputs, freeze)
    backend = aot_autograd(
        fw_compiler=lambda graph, inputs: phases.compiled(graph, weights_of(graph, positions)),
        bw_compiler=lambda graph, inputs: phases.backward(graph),
        keep_inference_input_mutations=True,
    )
    with torch._inductor.config.patch(fallback_random=True):  # an unused draw moves the later ones
        run = backend(module, example_inputs)
    return guards.unless_overlapping(run, module, example_inputs)


def freezable(example_inputs: Sequence[Any], freeze: bool) -> set[int]:
    """The positions among Dynamo's inputs of the tensors whose changes PyTorch would show.

    It does not count versions for inference tensors, under FSDP, or as it updates running
    statistics, which are buffers with one axis. Those are read on every call.
    """
    if not freeze or guards.is_sharded():
        return set()
    return {
        position
        for position, x in enumerate(example_inputs)
        if isinstance(x, Tensor) and (isinstance(x, Parameter) or x.ndim > 1)
        if not x.is_inference()
    }


def weights_of(module: GraphModule, freezable: Collection[int]) -> list[Node]:
    """The freezable inputs that are parameters or buffers, and that an ATen graph only reads."""
    if not freezable:
        return []
    inputs = module.graph.find_nodes(op="placeholder")
    facts = torch._guards.TracingContext.get().fw_metadata
    written = {position for position, x in enumerate(facts.input_info) if x.mutates_data}
    static = (inputs[p] for p in facts.static_input_indices if p not in written)
    return [x for x in static if getattr(x.meta.get("desc"), "idx", None) in freezable]


def compiled(
    module: GraphModule, setting: Setting, generate: Callable[[list[Any]], Boxed]
) -> Boxed:
    """Rewrites the graph. `generate` compiles that, given the values of the inputs that it adds."""
    inputs = module.graph.find_nodes(op="placeholder")
    with _disable_current_modes():
        with enable_python_dispatcher():
            entries = rewrite(module, setting)
            preparation, added = freezing.split(module.graph, setting.frozen)
        module.recompile()
        run = generate([nodes.value(node) for node in added])
        if added:
            positions = [p for p, node in enumerate(inputs) if node in setting.frozen]
            run = constants.Frozen(run, preparation, positions)
    announced: Any = reporting.announcing(run, entries, list(map(nodes.value, inputs)))
    announced._boxed_call = True
    return announced  # type: ignore[no-any-return]
