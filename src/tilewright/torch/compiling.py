"""From Dynamo's graph to a function that runs it in our kernels: what both routes share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import SubclassGetAttrAOTInput
from torch.fx import GraphModule, Node
from torch.nn import Parameter
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tilewright.runtime.collecting import collector_paused
from tilewright.torch import constants, guards, outputs, recomputing, repeats
from tilewright.torch.aten import draws, phases
from tilewright.torch.aten.importing import NARROW_FORMAT
from tilewright.torch.attention import redirection

_DRAWS = {
    "fallback_random": True,  # an unused draw stays, since it moves the later ones
    # Otherwise a CUDA graph cannot capture the draws that a checkpoint repeats.
    "test_configs.graphsafe_rng_func_ignores_fallback_random": True,
}


@collector_paused()
def compiled(
    module: GraphModule,
    example_inputs: Sequence[Any],
    freeze: bool,
    weights: str | None,
    draws_as_eager: bool,
) -> Callable[..., Any]:
    outputs.restore_contiguity(module, example_inputs)
    redirection.redirect(module)
    positions = _freezable(example_inputs, freeze)
    parameters = {p for p in positions if isinstance(example_inputs[p], Parameter)}

    def forward(graph: GraphModule) -> phases.Boxed:
        # No saved tensor is overwritten, so PyTorch need never refuse `retain_graph`.
        torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs = []
        if not draws_as_eager:
            draws.add_seeds(graph.graph)
        frozen = _weights_of(graph, positions)
        for x in (x for x in frozen if getattr(x.meta["desc"], "idx", None) in parameters):
            x.meta[NARROW_FORMAT] = weights
        return phases.compiled(graph, frozen)

    with torch._inductor.config.patch(_DRAWS):
        run = _through_aten(module, example_inputs, forward)
    wrappers = [p for p in sorted(positions) if is_traceable_wrapper_subclass(example_inputs[p])]
    run = constants.following_wrappers(run, wrappers) if wrappers else run
    run = guards.with_numbers_as_traced(run, module)
    return guards.unless_overlapping(run, module, example_inputs)


def _through_aten(
    module: GraphModule,
    example_inputs: Sequence[Any],
    forward: Callable[[GraphModule], phases.Boxed],
) -> Callable[..., Any]:
    def traced(
        source: GraphModule, compiler: Callable[[GraphModule], phases.Boxed]
    ) -> Callable[..., Any]:
        run: Callable[..., Any] = aot_autograd(
            fw_compiler=lambda graph, inputs: compiler(graph),
            bw_compiler=lambda graph, inputs: phases.backward(graph),
            partition_fn=recomputing.partition,
            keep_inference_input_mutations=True,
        )(source, example_inputs)
        return getattr(run, "__wrapped__", run)  # Dynamo disables itself around a graph anyway

    run = None
    if repeats.has_repeats(module):
        with contextlib.suppress(repeats.Irregular):
            run = traced(repeats.stand_in(module), lambda x: forward(repeats.expanded(module, x)))
    return run or traced(module, forward)


def _freezable(example_inputs: Sequence[Any], freeze: bool) -> set[int]:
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


def _weights_of(module: GraphModule, freezable: Collection[int]) -> list[Node]:
    """The freezable inputs that are parameters or buffers, and that an ATen graph only reads."""
    if not freezable:
        return []
    inputs = module.graph.find_nodes(op="placeholder")
    facts = torch._guards.TracingContext.get().fw_metadata
    written = {position for position, x in enumerate(facts.input_info) if x.mutates_data}
    static = (inputs[p] for p in facts.static_input_indices if p not in written)
    return [x for x in static if _position(x.meta.get("desc")) in freezable]


def _position(description: Any) -> int | None:
    """Among Dynamo's inputs, of a tensor or of the subclass that wraps it."""
    if isinstance(description, SubclassGetAttrAOTInput):
        description = description.base
    return getattr(description, "idx", None)
