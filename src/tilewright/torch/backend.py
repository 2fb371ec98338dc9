"""`torch.compile(model, backend="tilewright")`.

Inductor does all that it usually does, but each forward and backward graph is rewritten just before
it generates code. Where it cannot generate any, the rewritten graph runs node by node.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor import compile_fx, cpp_builder, exc
from torch.fx import GraphModule, Node
from torch.utils._triton import has_triton

from tilewright.api.ahead import Precompiled, precompile
from tilewright.api.options import flag
from tilewright.errors import ArgumentError
from tilewright.torch import compiling, exactness, guards, lowering
from tilewright.torch.constants import Boxed
from tilewright.torch.graphs import attention, nodes
from tilewright.torch.graphs.rewrite import Setting

# Padding a matmul would be decided by timing PyTorch's kernels.
_INDUCTOR_SETTINGS = {"shape_padding": False}
_NO_INDUCTOR = (
    "Inductor needs a C++ compiler for the CPU and Triton for a GPU, and one is missing. "
    "Convolutions, matmuls and attention run in tilewright, and the other operators one by one."
)


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` has `freeze`, and any of Inductor's. `mode` is Inductor's."""
    settings = dict(options or {})
    freeze = flag("freeze", settings.pop("freeze", False))
    # Inductor's own freezing would turn convolutions into oneDNN's before we saw them.
    freeze |= (
        settings.pop("freezing", torch._inductor.config.freezing) and not torch.is_grad_enabled()
    )
    settings = torch._TorchCompileInductorWrapper(mode, settings, None).config
    if settings.get("cpp_wrapper", torch._inductor.config.cpp_wrapper):
        raise ArgumentError("cpp_wrapper must be off, as tilewright's kernels are called in Python")
    tensors = [x for x in example_inputs if isinstance(x, Tensor)]
    is_training = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if freeze and is_training:
        raise ArgumentError(
            "freeze is for inference, but this call records gradients: "
            "make it under torch.no_grad(), or compile without freeze"
        )
    guards.complete(module)
    is_on_host = all(x.device.type == "cpu" for x in tensors)
    # Inductor would read past a lazy sign.
    if (is_on_host and not is_training) or any(x.is_neg() or x.is_conj() for x in tensors):
        return compiling.without_inductor(module, example_inputs, freeze)
    if not all(map(_inductor_works, {x.device.type for x in tensors} or {"cpu"})):
        warnings.warn(_NO_INDUCTOR, RuntimeWarning, stacklevel=1)
        return compiling.without_inductor(module, example_inputs, freeze)
    attention.redirect(module)
    freezable = compiling.freezable(example_inputs, freeze)
    # That cache's key would not tell our graphs from plain Inductor's. The one for code does.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        run = compile_fx.compile_fx(
            module,
            example_inputs,
            inner_compile=partial(_with_inductor, freezable=freezable),
            config_patches=exactness.with_settings(
                {**_INDUCTOR_SETTINGS, **settings, "freezing": False}
            ),
        )
    return guards.unless_overlapping(run, module, example_inputs)


def _reset() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


backend.reset = _reset  # type: ignore[attr-defined]


def _inductor_works(device_type: str) -> bool:
    if device_type != "cpu":
        return device_type != "cuda" or bool(has_triton())
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def _with_inductor(
    module: GraphModule, example_inputs: Sequence[Any], *, freezable: set[int], **keywords: Any
) -> Boxed:
    output, inputs = module.graph.output_node(), module.graph.find_nodes(op="placeholder")
    seen = output.args[0]
    is_static = all(nodes.is_static(n) for x in inputs if nodes.is_tensor(x) for n in _sizes(x))
    # PyTorch tells a backward graph the strides of what was saved, but only as numbers.
    if is_static and not keywords.get("is_inference") and not keywords.get("is_backward"):
        seen = [seen[position] for position in output.meta["user_visible_output_idxs"]]
    setting = Setting(
        seen_outputs=seen,
        restrided_inputs=[
            node
            for node, example in zip(inputs, example_inputs, strict=True)
            if is_static
            and nodes.is_tensor(node)
            and nodes.value(node).stride() != example.stride()
        ],
        frozen=compiling.weights_of(module, freezable),
        packs=_can_pack(example_inputs),
        is_backward=bool(keywords.get("is_backward")),
    )

    def generate(extra: list[Any]) -> Boxed:
        added = range(len(inputs), len(inputs) + len(extra))
        keywords["static_input_idxs"] = [*keywords.get("static_input_idxs", ()), *added]
        calls: list[Precompiled] = []
        token = lowering.TO_PRECOMPILE.set(calls)
        try:
            with exactness.generating_code():
                compiled: Boxed = compile_fx.compile_fx_inner(
                    module, [*example_inputs, *extra], **keywords
                )
        finally:
            lowering.TO_PRECOMPILE.reset(token)
        precompile(calls, torch.get_num_threads())
        return compiled

    return compiling.compiled(module, setting, generate)


def _sizes(node: Node) -> Sequence[Any]:
    return tuple(nodes.value(node).shape)


def _can_pack(inputs: Sequence[Any]) -> bool:
    """A first call packs, and Inductor's CUDA graphs let no call keep memory for itself."""
    is_on_gpu = any(isinstance(x, Tensor) and x.is_cuda for x in inputs)
    return not (is_on_gpu and torch._inductor.config.triton.cudagraphs)
