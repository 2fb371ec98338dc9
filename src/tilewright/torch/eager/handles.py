"""`optimize`, which returns a second handle on a model.

A handle is an object of the model's class with the model's attributes. Its `forward` runs the
model's own code: captured by Dynamo where no gradient is needed, and otherwise as it is, with each
convolution and matmul redirected to our kernels.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
import weakref
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tilewright.api.options import flag
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.torch import reporting, support
from tilewright.torch.eager import redirection
from tilewright.torch.eager.attributes import SharedAttributes

if TYPE_CHECKING:
    from tilewright.torch.eager.capture import Capture

Model = TypeVar("Model", bound=nn.Module)

_GRAPH_BREAK = "a graph break leaves it outside Dynamo's graphs"


def optimize(model: Model, freeze: bool = False) -> Model:
    """A second handle on this model, whose calls run convolutions and matmuls in tilewright.

    It has the same class, submodules, parameters, hooks and `state_dict`, so `train()` and `eval()`
    reach both. Calling `model` itself still runs PyTorch's kernels.

    Args:
        model: Any module. Wrap the result, and not `model`, in DistributedDataParallel or FSDP.
        freeze: Packs the weights once, and again only when they change. It is for inference: the
            model must be in `eval()` mode, and no gradient is recorded.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    dynamo = sys.modules.get("torch._dynamo")
    if isinstance(model, torch.jit.ScriptModule) or (
        dynamo and isinstance(model, dynamo.OptimizedModule)
    ):
        raise ArgumentError("model is scripted or compiled: pass the module that it was made from")
    if flag("freeze", freeze) and model.training:
        raise ArgumentError("freeze is for inference, but model is training: call model.eval()")
    if isinstance(forward := vars(model).get("forward"), _Forward):
        forward.route.merge()
        model = forward.route.model
    handle: Model = restore(model, freeze)
    return handle


def restore(model: nn.Module, freeze: bool) -> nn.Module:
    """A new handle. A pickled one names this function, so its name and arguments must stay."""
    return Route(model, freeze).attach(object.__new__(type(model)))


class Route:
    """All that a handle adds to its model. It refers weakly to the handle, so there is no cycle."""

    def __init__(self, model: nn.Module, is_frozen: bool) -> None:
        self.model, self.is_frozen = model, is_frozen
        self._capture: Capture | None = None

    def attach(self, handle: nn.Module) -> nn.Module:
        """Makes an empty object of the model's class its handle."""
        self.handle = weakref.ref(handle)
        methods: dict[str, Any] = {
            name: _Method(self, name)
            for name in dir(type(handle))
            if not (name.startswith("_") or hasattr(nn.Module, name))
            and inspect.isfunction(inspect.getattr_static(type(handle), name))
        }
        methods |= {name: _Merging(self, name) for name in ("_call_impl", "train")}
        methods |= {"forward": _Forward(self, "forward")}
        methods |= {"__reduce_ex__": self._reduce, "__deepcopy__": self._deepcopy}
        object.__setattr__(handle, "__dict__", SharedAttributes(handle, self.model, methods))
        return handle

    def live_handle(self) -> nn.Module:
        """A new one if a method has outlived it, as in `optimize(model).generate(...)`."""
        handle = self.handle()
        return self.attach(object.__new__(type(self.model))) if handle is None else handle

    def merge(self) -> None:
        if (handle := self.handle()) is not None:
            vars(handle).merge()

    @cached_property
    def _redirects(self) -> bool:
        return redirection.is_harmless_to(self.model)

    def redirected(self) -> contextlib.AbstractContextManager[Any]:
        is_wanted = self._redirects and redirection.can_enter()
        return redirection.Redirection() if is_wanted else contextlib.nullcontext()

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_frozen:
            self._refuse_training(args, kwargs)
            if torch.is_grad_enabled():
                with torch.no_grad():
                    return self.forward(args, kwargs)
        if reason := self._obstacle(args, kwargs):
            with self.redirected(), reporting.scope(why_unfused=reason):
                return self.model.forward(*args, **kwargs)
        if self._capture is None:
            with BUILD_LOCK:  # Ctrl-C would leave Dynamo half imported
                from tilewright.torch.eager.capture import Capture

                self._capture = self._capture or Capture(self.is_frozen)
        with redirection.lifted(), reporting.scope(why_unfused=_GRAPH_BREAK):
            return self._capture(self.redirected, self.model, args, kwargs)

    def _obstacle(self, *arguments: Any) -> str:
        """Why this call is not to be captured."""
        if torch.is_grad_enabled() and (
            any(p.requires_grad for p in self.model.parameters()) or _needs_gradient(arguments)
        ):
            return "gradients are being recorded"
        if nn.modules.module._has_any_global_hook():
            return "there is a hook on every module"
        if support.is_watched() or redirection.has_foreign_mode():
            return "a mode is watching each operation"
        if any(isinstance(x, torch.fx.Proxy) for x in arguments[0]):
            return "it runs under torch.fx.symbolic_trace"
        return support.transform_refusal() or ""

    def _refuse_training(self, *arguments: Any) -> None:
        if self.model.training:
            raise ArgumentError("a frozen model is for inference: call eval(), or do not freeze it")
        if torch.is_grad_enabled() and _needs_gradient(arguments):
            raise ArgumentError(
                "a frozen model records no gradients, but a tensor requires one: "
                "call it under torch.no_grad(), or do not freeze it"
            )

    # A copy or a pickle takes no graph and no packed weight.
    def _reduce(self, protocol: int) -> tuple[Any, ...]:
        self.merge()
        return restore, (self.model, self.is_frozen)

    def _deepcopy(self, memo: dict[int, Any]) -> nn.Module:
        self.merge()
        return restore(copy.deepcopy(self.model, memo), self.is_frozen)


def _needs_gradient(arguments: Any) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(arguments))


class _Merging:
    """A handle's method, before and after which the handle and the model agree."""

    def __init__(self, route: Route, name: str) -> None:
        self.route, self.name = route, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        route = self.route
        if torch.compiler.is_dynamo_compiling():
            return self.traced(args, kwargs)
        handle = route.live_handle()
        route.merge()
        try:
            return self.run(handle, args, kwargs)
        finally:
            route.merge()

    def run(self, handle: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return getattr(type(handle), self.name)(handle, *args, **kwargs)

    def traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What `torch.compile` and `torch.export` see."""
        handle = self.route.handle()
        return getattr(type(handle), self.name)(handle, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.route.live_handle(), self.name)

    def __getattr__(self, name: str) -> Any:
        """Libraries read the signature and the source of a model's methods."""
        if name not in ("__wrapped__", "__name__", "__code__", "__globals__", "__closure__"):
            raise AttributeError(name)
        method = getattr(self.route.model, self.name)
        return method if name == "__wrapped__" else getattr(method, name)


class _Method(_Merging):
    """One of the class's own, such as `generate` or `decode`, which may call layers directly."""

    def run(self, handle: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reason = f"{self.name} calls it, and only forward is captured"
        with self.route.redirected(), reporting.scope(why_unfused=reason):
            return super().run(handle, args, kwargs)

    def traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return getattr(self.route.model, self.name)(*args, **kwargs)


class _Forward(_Method):
    def run(self, handle: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.route.forward(args, kwargs)
