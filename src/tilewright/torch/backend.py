"""`torch.compile(model, backend="tilewright")`.

Inductor does all that it usually does, but each forward and backward graph is rewritten just before
it generates code. Where it cannot generate any, the rewritten graph runs node by node.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import compile_fx, cpp_builder, exc
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._triton import has_triton

from tilewright.api.ahead import Foreseen
from tilewright.api.options import flag
from tilewright.errors import ArgumentError
from tilewright.torch import lowering, reporting
from tilewright.torch.graphs import freezing, launches, nodes, running
from tilewright.torch.graphs.rewrite import Setting, rewrite

Boxed: TypeAlias = Callable[[list[Any]], Sequence[Any]]  # it empties the list

# Padding a matmul would be decided by timing PyTorch's kernels.
_INDUCTOR_SETTINGS = {"shape_padding": False}
_NO_INDUCTOR = (
    "Inductor needs a C++ compiler for the CPU and Triton for a GPU, and one is missing. "
    "Convolutions and matmuls run in tilewright, and the other operators one by one."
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
    if freeze and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise ArgumentError(
            "freeze is for inference, but this call records gradients: "
            "make it under torch.no_grad(), or compile without freeze"
        )
    if not all(map(_inductor_works, {x.device.type for x in tensors} or {"cpu"})):
        warnings.warn(_NO_INDUCTOR, RuntimeWarning, stacklevel=1)
        compile_graph = partial(_without_inductor, freeze=freeze)
        return aot_autograd(fw_compiler=compile_graph)(module, example_inputs)  # type: ignore[no-any-return]
    # That cache's key would not tell our graphs from plain Inductor's. The one for code does.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx.compile_fx(  # type: ignore[no-any-return]
            module,
            example_inputs,
            inner_compile=partial(_with_inductor, freeze=freeze),
            config_patches={**_INDUCTOR_SETTINGS, **settings, "freezing": False},
        )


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
    module: GraphModule, example_inputs: Sequence[Any], *, freeze: bool, **keywords: Any
) -> Boxed:
    output, inputs = module.graph.output_node(), module.graph.find_nodes(op="placeholder")
    seen = output.args[0]
    is_static = all(nodes.is_static(n) for x in inputs if nodes.is_tensor(x) for n in _sizes(x))
    # PyTorch tells a backward graph the strides of what was saved, but only as numbers.
    if is_static and not keywords.get("is_inference") and not keywords.get("is_backward"):
        seen = [seen[position] for position in output.meta["user_visible_output_idxs"]]
    setting = Setting(
        is_eager=False,
        seen_outputs=seen,
        restrided_inputs=[
            node
            for node, example in zip(inputs, example_inputs, strict=True)
            if is_static
            and nodes.is_tensor(node)
            and nodes.value(node).stride() != example.stride()
        ],
        frozen=_parameters(inputs) if freeze else (),
        packs=_can_pack(example_inputs),
        is_backward=bool(keywords.get("is_backward")),
    )

    def generate(extra: list[Any]) -> Boxed:
        added = range(len(inputs), len(inputs) + len(extra))
        keywords["static_input_idxs"] = [*keywords.get("static_input_idxs", ()), *added]
        calls: list[Foreseen] = []
        token = lowering.FORESEEN.set(calls)
        try:
            compiled: Boxed = compile_fx.compile_fx_inner(
                module, [*example_inputs, *extra], **keywords
            )
        finally:
            lowering.FORESEEN.reset(token)
        running.compile_kernels(calls)
        return compiled

    return _compiled(module, setting, generate)


def _without_inductor(module: GraphModule, example_inputs: Sequence[Any], freeze: bool) -> Boxed:
    inputs = module.graph.find_nodes(op="placeholder")
    frozen = _parameters(inputs) if freeze else ()
    setting = Setting(True, module.graph.output_node().args[0], frozen=frozen, packs=True)

    def generate(extra: list[Any]) -> Boxed:
        running.compile_kernels(list(running.foresee(module)))
        function = running.as_function(module)
        return lambda arguments: function(*arguments)

    return _compiled(module, setting, generate)


def _sizes(node: Node) -> Sequence[Any]:
    return tuple(nodes.value(node).shape)


def _can_pack(inputs: Sequence[Any]) -> bool:
    """A first call packs, and Inductor's CUDA graphs let no call keep memory for itself."""
    is_on_gpu = any(isinstance(x, Tensor) and x.is_cuda for x in inputs)
    return not (is_on_gpu and torch._inductor.config.triton.cudagraphs)


def _parameters(inputs: Sequence[Node]) -> list[Node]:
    """The inputs that are a module's parameters and buffers, and that the graph only reads."""
    facts = torch._guards.TracingContext.get().fw_metadata
    written = {position for position, x in enumerate(facts.input_info) if x.mutates_data}
    return [inputs[p] for p in facts.static_input_indices if p not in written]


def _compiled(
    module: GraphModule, setting: Setting, generate: Callable[[list[Any]], Boxed]
) -> Boxed:
    """`generate` takes the values of the inputs that freezing adds."""
    inputs = module.graph.find_nodes(op="placeholder")
    with _disable_current_modes():
        with enable_python_dispatcher():
            entries = rewrite(module, setting)
            preparation, added = freezing.split(module.graph, setting.frozen)
        module.recompile()
        run = generate([nodes.value(node) for node in added])
    if added:
        positions = [p for p, node in enumerate(inputs) if node in setting.frozen]
        run = _Frozen(run, preparation, positions)
    announced: Any = reporting.announcing(run, entries)
    announced._boxed_call = True
    return announced  # type: ignore[no-any-return]


class _Constants(NamedTuple):
    tensors: list[Tensor]
    counted: list[int]  # the positions of their sources that have version counters
    versions: list[int]


class _Frozen:
    """Models of one class share a compiled graph, so each has constants of its own here.

    Version counters miss some writes, but not a model's own to its state in another graph.
    """

    def __init__(self, run: Boxed, preparation: GraphModule, positions: list[int]) -> None:
        self._run, self._preparation = run, preparation
        inputs = preparation.graph.find_nodes(op="placeholder")
        self._copied = [position for position in positions if inputs[position].users]
        self._held: dict[tuple[int, ...], _Constants] = {}

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        key = tuple([id(arguments[position]) for position in self._copied])
        held = self._held.get(key)
        if held is None:
            for position in self._copied:
                weakref.finalize(arguments[position], self._held.pop, key, None)
        if held is None or [arguments[p]._version for p in held.counted] != held.versions:
            held = self._held[key] = self._prepared(arguments)
        arguments += held.tensors
        return self._run(arguments)

    def _prepared(self, arguments: list[Any]) -> _Constants:
        with torch.no_grad(), _disable_current_modes():
            tensors = [x.clone() for x in self._preparation(*arguments)]
        for constant in tensors:
            launches.allow_packing(constant)
        counted = [p for p in self._copied if not arguments[p].is_inference()]
        return _Constants(tensors, counted, [arguments[p]._version for p in counted])
