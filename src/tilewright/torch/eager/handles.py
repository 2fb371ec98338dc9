"""`optimize`, which returns a second handle on a model.

A handle is an object of the model's class with the model's attributes. Its `forward`, and the
class's other public methods, run the model's own code: captured by Dynamo where no gradient is
needed, and otherwise as it is, with each convolution and matmul redirected to our kernels.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tilewright.api.options import flag
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.runtime.collecting import collector_paused
from tilewright.torch import releasing, reporting, support
from tilewright.torch.eager import redirection
from tilewright.torch.eager.attributes import SharedAttributes

if TYPE_CHECKING:
    from tilewright.torch.eager.capture import Capture

Model = TypeVar("Model", bound=nn.Module)

# Whether a method such as `generate` is running, which calls the model again and again.
_IN_LOOP = ContextVar("in_loop", default=False)


def optimize(
    model: Model, freeze: bool = False, keep_parameters: bool = True, weights: str | None = None
) -> Model:
    """A second handle on this model, which runs in tilewright's kernels.

    It has the same class, submodules, parameters, hooks and `state_dict`, so `train()` and `eval()`
    reach both. Calling `model` itself still runs PyTorch's kernels.

    Args:
        model: Any module. Wrap the result, and not `model`, in DistributedDataParallel or FSDP.
        freeze: Packs the weights once, and again only when they change. It is for inference: the
            model must be in `eval()` mode, and no gradient is recorded.
        keep_parameters: If false, a frozen model frees the weights that it has packed.
            Calling `model` itself is then an error, and so is `state_dict`.
        weights: `"int8"`, `"int4"` or `"float8"` rounds the packed weights of a frozen model's
            linear layers, as `tw.quantize` does. The parameters stay as they are.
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
    weights = support.narrow_format(weights, freeze, model.parameters())
    if isinstance(forward := vars(model).get("forward"), _Method):
        forward.route.merge()
        model = forward.route.model
    if releasing.is_asked(freeze, keep_parameters) and releasing.release(model.parameters()):
        model._compiled_call_impl = releasing.refuse  # a handle has its own
    handle: Model = restore(model, freeze, weights)
    return handle


def restore(model: nn.Module, freeze: bool, weights: str | None = None) -> nn.Module:
    """A new handle. A pickled one names this function, so its name and arguments must stay."""
    return Route(model, freeze, weights).attach(object.__new__(type(model)))


class Route:
    """All that a handle adds to its model. It refers weakly to the handle, so there is no cycle."""

    def __init__(self, model: nn.Module, is_frozen: bool, weights: str | None = None) -> None:
        self.model, self.is_frozen, self.weights = model, is_frozen, weights
        self._captures: dict[str, Capture] = {}

    def attach(self, handle: nn.Module) -> nn.Module:
        """Makes an empty object of the model's class its handle."""
        self.handle, class_ = weakref.ref(handle), type(handle)
        own = [
            name
            for name in dir(class_)
            if not (name.startswith("_") or hasattr(nn.Module, name))
            and inspect.isfunction(inspect.getattr_static(class_, name))
        ]
        methods: dict[str, Any] = {name: _Method(self, name) for name in ("forward", *own)}
        methods |= {name: _Method(self, name, computes=False) for name in ("_call_impl", "train")}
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

    def compute(self, name: str, own_code: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls one of the model's methods. `own_code` is that method, to run uncaptured."""
        if self.is_frozen and name == "forward":
            self._refuse_training(args, kwargs)
        reason = self._obstacle(args, kwargs)
        if not reason and name != "forward" and not _tensors_in(args, kwargs):
            reason = f"{name} takes no tensor"
        if not reason:
            if name not in self._captures:
                with BUILD_LOCK, collector_paused():  # Ctrl-C would leave Dynamo half imported
                    from tilewright.torch.eager.capture import Capture

                    capture = Capture(self.model, name, self.is_frozen, self.weights)
                    self._captures.setdefault(name, capture)
            if _IN_LOOP.get():
                args = tuple(map(_of_any_length, args))
                kwargs = {key: _of_any_length(x) for key, x in kwargs.items()}
            result, reason = self._captures[name](self._redirected, args, kwargs)
            if not reason:
                return result
        token = _IN_LOOP.set(name != "forward" or _IN_LOOP.get())
        try:
            with self._redirected(), reporting.scope(why_unfused=reason):
                return own_code(*args, **kwargs)
        finally:
            _IN_LOOP.reset(token)

    def _obstacle(self, args: Any, kwargs: Any) -> str:
        """Why this call is not to be captured."""
        if torch.is_grad_enabled() and not self.is_frozen:
            tensors = itertools.chain(self.model.parameters(), _tensors_in(args, kwargs))
            if any(x.requires_grad for x in tensors):
                return support.RECORDS_GRADIENTS
        if nn.modules.module._has_any_global_hook():
            return "there is a hook on every module"
        if support.is_watched() or redirection.has_foreign_mode():
            return "a mode is watching each operation"
        if any(isinstance(x, torch.fx.Proxy) for x in args):
            return "it runs under torch.fx.symbolic_trace"
        return support.transform_refusal() or ""

    def _refuse_training(self, args: Any, kwargs: Any) -> None:
        if self.model.training:
            raise ArgumentError("a frozen model is for inference: call eval(), or do not freeze it")
        if torch.is_grad_enabled() and any(x.requires_grad for x in _tensors_in(args, kwargs)):
            raise ArgumentError(
                "a frozen model records no gradients, but a tensor requires one: "
                "call it under torch.no_grad(), or do not freeze it"
            )

    @cached_property
    def _encoders(self) -> list[nn.Module]:
        return [x for x in self.model.modules() if isinstance(x, nn.TransformerEncoder)]

    def _redirected(self) -> contextlib.AbstractContextManager[Any]:
        is_wanted = redirection.can_enter(self._encoders)
        return (
            redirection.Redirection(torch.is_grad_enabled())
            if is_wanted
            else contextlib.nullcontext()
        )

    # A copy or a pickle takes no graph and no packed weight, but does take a wrapped `forward`.
    def _reduce(self, protocol: int) -> tuple[Any, ...]:
        self.merge()
        forward = vars(self.live_handle()).get("forward")
        state = None if forward is None or isinstance(forward, _Method) else {"forward": forward}
        return restore, (self.model, self.is_frozen, self.weights), state

    def _deepcopy(self, memo: dict[int, Any]) -> nn.Module:
        _, arguments, state = self._reduce(0)
        handle = memo[id(self.live_handle())] = restore(*copy.deepcopy(arguments, memo))
        vars(handle).update(copy.deepcopy(state or {}, memo))
        return handle


def _of_any_length(x: Any) -> Any:
    """Tokens, or their mask or positions, for a graph that serves other lengths from the start.

    So does the next step's, as Dynamo follows the length into the cache that this one returns.
    """
    if type(x) is not Tensor or x.ndim != 2 or x.is_floating_point() or x.is_nested:
        return x
    torch._dynamo.maybe_mark_dynamic(alias := x.detach(), 1)
    return alias


def _tensors_in(*arguments: Any) -> list[Tensor]:
    return [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]


class _Method:
    """A handle's method, before and after which the handle and the model agree.

    One that `computes` is the class's own, and may run layers. The others are `nn.Module`'s.
    """

    def __init__(self, route: Route, name: str, computes: bool = True) -> None:
        self.route, self.name, self._computes = route, name, computes

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        route, name = self.route, self.name
        if torch.compiler.is_dynamo_compiling():  # someone else's graph gets the plain model
            if self._computes:
                return getattr(route.model, name)(*args, **kwargs)
            return getattr(type(route.handle()), name)(route.handle(), *args, **kwargs)
        handle = route.live_handle()
        (attributes := handle.__dict__).merge()
        try:
            if not self._computes:
                return getattr(type(handle), name)(handle, *args, **kwargs)
            if name == "forward":
                return route.compute(name, route.model.forward, args, kwargs)
            # On the handle, `generate` and the like reach our `forward` when they call `self`.
            return route.compute(name, partial(getattr(type(handle), name), handle), args, kwargs)
        finally:
            attributes.merge()

    def __reduce__(self) -> tuple[Any, ...]:
        route = self.route
        return _method_of, (route.model, route.is_frozen, self.name, route.weights)

    def __getattr__(self, name: str) -> Any:
        """Libraries read the signature and the source of a model's methods."""
        if name not in ("__wrapped__", "__name__", "__code__", "__globals__", "__closure__"):
            raise AttributeError(name)
        method = getattr(self.route.model, self.name)
        return method if name == "__wrapped__" else getattr(method, name)


def _method_of(model: nn.Module, freeze: bool, name: str, weights: str | None = None) -> Any:
    return getattr(restore(model, freeze, weights), name)
