"""The checks that Dynamo leaves out of a graph's guards, added for our graphs alone.

By default it assumes that no hook is added to a module, that no method of a class or of `Tensor`
is replaced, and (in PyTorch 2.11) that a parameter keeps its type and strides, and that functions
with the same code have the same defaults. Each would be a
wrong result. These functions are for a backend to call, while Dynamo is compiling a frame.
"""

from __future__ import annotations

import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import AttrSource, DefaultsSource, GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import Guard, Source, TracingContext
from torch.fx import GraphModule

from tilewright.errors import ArgumentError
from tilewright.torch import patches, quick_guards, support

_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_NOTES_ON_HOOKS = ("_with_kwargs", "_always_called")  # they change only with the hooks
_KNOWN_TO_DYNAMO = frozenset({"torch", *sys.stdlib_module_names})


def complete(module: GraphModule) -> None:
    """Adds the guards. `module` is Dynamo's graph."""
    if not _guards():  # the backend was called by something else
        return
    calls = (node for node in module.graph.nodes if node.op.startswith("call_"))
    called = (getattr(node.target, "__name__", node.target) for node in calls)
    if replaced := patches.replaced_names().intersection(called):
        raise ArgumentError(
            f"PyTorch's {min(replaced)} has been replaced by another function, "
            "which a graph would apply twice"
        )
    for guard in _guards():
        source, kind = guard.originating_source, guard.create_fn_name()
        if kind == "EMPTY_NN_MODULE_HOOKS_DICT":
            is_needed = torch.is_grad_enabled() or "._backward_" not in guard.name
            if is_needed and not guard.name.endswith(_NOTES_ON_HOOKS):
                install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        elif kind == "TENSOR_MATCH" and guard.source.is_unspecialized_nn_module():
            # A tensor in an unchanged dictionary is checked only if an attribute of it is.
            install_guard(AttrSource(source, "dtype").make_guard(GuardBuilder.ID_MATCH))
    for source, function in _guarded("CLOSURE_MATCH"):
        for position, default in enumerate(getattr(function, "__defaults__", None) or ()):
            if type(default) in quick_guards.LITERALS and inspect.isfunction(function):
                defaults = DefaultsSource(source, position)
                install_guard(defaults.make_guard(GuardBuilder.CONSTANT_MATCH))
    names: dict[Any, set[str]] = {}
    for owner, name in (*_methods(), *_operators(module)):
        names.setdefault(owner, set()).add(name)
    readers: list[Any] = [operator.attrgetter(*each) for each in names.values()]
    owners = list(names)
    readers.append(operator.call)
    owners.append(nn.modules.module._has_any_global_hook)
    traced = list(map(operator.call, readers, owners))

    def is_unchanged(frame_locals: Any) -> bool:
        try:
            return list(map(operator.call, readers, owners)) == traced
        except AttributeError:
            return False

    def add(builder: Any, guard: Guard) -> None:
        builder.guard_manager.root.add_lambda_guard(
            is_unchanged, ["methods and global hooks are the same"], None
        )
        quick_guards.install(builder.guard_manager)

    install_guard(GlobalStateSource().make_guard(add))


def unless_overlapping(
    run: Callable[..., Any], module: GraphModule, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    """A graph that writes to an input assumes that inputs which were apart in memory still are.

    Where they are not, Dynamo's own graph runs. Call this once AOTAutograd has made `run`.
    """
    facts = getattr(TracingContext.try_get(), "fw_metadata", None)
    if not (facts and any(x.mutates_data for x in facts.input_info)):
        return run
    positions = [
        position
        for position, x in enumerate(example_inputs)
        if type(x) in support.PLAIN and x.layout is torch.strided
    ]

    def storages(inputs: Sequence[Any]) -> int:
        return len({id(inputs[position].untyped_storage()) for position in positions})

    traced = storages(example_inputs)
    return lambda *inputs: (run if storages(inputs) >= traced else module.forward)(*inputs)


def with_numbers_as_traced(run: Callable[..., Any], module: GraphModule) -> Callable[..., Any]:
    """PyTorch 2.14 traces `random.random()` as a float32 tensor, and then passes a float64 one."""
    numbers = {
        position
        for position, x in enumerate(module.graph.find_nodes(op="placeholder"))
        if getattr(x.meta.get("grapharg"), "pass_arg_as_tensor", False)
        and getattr(x.meta.get("example_value"), "dtype", None) is torch.float32
    }
    if not numbers:
        return run
    return lambda *inputs: run(*(x.float() if n in numbers else x for n, x in enumerate(inputs)))


def traced_code() -> list[types.CodeType]:
    """Of the frame, and of each function that was inlined into it."""
    return list(TracingContext.get().traced_code)


def is_sharded() -> bool:
    """Whether FSDP gathers the weights, which it does without counting versions."""
    return any(
        getattr(each, "_is_fsdp_managed_module", False)
        for each in _objects()
        if isinstance(each, nn.Module)
    )


def _guards() -> list[Guard]:
    context = TracingContext.try_get()
    return list(context.guards_context.dynamo_guards) if context else []


def _objects() -> list[Any]:
    """Those whose class Dynamo checks."""
    return [each for _, each in _guarded("TYPE_MATCH")]


def _guarded(kind: str) -> Iterator[tuple[Source, Any]]:
    """What the guards of that kind check: where each value was found, and the value."""
    names, known = dict[str, Any](_get_closure_vars()), dict[Any, Any]()
    for guard in _guards():
        if guard.create_fn_name() == kind:
            output, source = InstructionTranslator.current_tx().output, guard.originating_source
            scopes = {"L": output.local_scope, "G": output.global_scope}
            yield source, source.get_value(scopes, names, known)


def _methods() -> Iterator[tuple[type, str]]:
    """Those that the frame may have called, but for those that every module inherits."""
    traced = set(traced_code())
    for class_ in set(map(type, _objects())):
        for base in (x for x in class_.__mro__ if x is not nn.Module):
            # Dynamo imitates some of Python's and PyTorch's methods, and runs no code for them.
            is_known = str(base.__module__).partition(".")[0] in _KNOWN_TO_DYNAMO
            for name, x in vars(base).items():
                if isinstance(x, _METHODS) and (is_known or _may_have_run(name, x, traced)):
                    yield class_, name
        if issubclass(class_, nn.Module):
            yield class_, "__call__"


def _may_have_run(name: str, method: Any, traced: Set[types.CodeType]) -> bool:
    function = method.fget if isinstance(method, property) else getattr(method, "__func__", method)
    if name.startswith("__") or name == "forward" or not inspect.isfunction(function):
        return True
    # Dynamo may go straight to what a decorator wraps, or to a stand-in that it has been given.
    return function.__code__ in traced or bool(vars(function))


def _operators(module: GraphModule) -> Iterator[tuple[Any, str]]:
    """The names that the graph's calls look up, which Dynamo did not see being looked up."""
    for node in module.graph.nodes:
        if node.op == "call_method" and hasattr(Tensor, node.target):
            yield Tensor, node.target
        elif node.op == "call_function" and inspect.isfunction(node.target):
            for owner in filter(None, (torch, sys.modules.get(node.target.__module__))):
                names = node.target.__code__.co_names
                yield from ((owner, name) for name in names if callable(vars(owner).get(name)))
