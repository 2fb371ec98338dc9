"""The forward of a module that is not one of PyTorch's layers: a trace, or else its own code."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_internals
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from tilewright.torch import functional, reporting, support
from tilewright.torch.eager import purity, state
from tilewright.torch.eager.forwards import Forward

if TYPE_CHECKING:
    from tilewright.torch.eager.plans import Plan

MAX_TRACES = 8
SPECIALISED_TRACES = 2  # later ones share general kernels

_TOO_MANY_TRACES = f"its model has been traced for {MAX_TRACES} other kinds of input"
_RECORDS_GRADIENTS = "gradients are being recorded"
_MAY_TRACE = ContextVar("may_trace", default=True)


def _addmm(*args: Any, **kwargs: Any) -> Tensor:
    if kwargs or [getattr(x, "ndim", 0) for x in args] != [1, 2, 2]:
        return torch.addmm(*args, **kwargs)
    bias, a, b = args
    return functional.linear(a, b.t(), bias)


class _Redirection(TorchFunctionMode):
    _OURS: dict[Any, Callable[..., Tensor]] = {
        getattr(nn.functional, name): getattr(functional, name)
        for name in ("linear", *(f"conv{t}{n}d" for t in ("", "_transpose") for n in (1, 2, 3)))
    } | {torch.addmm: _addmm}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._OURS.get(func, func)(*args, **(kwargs or {}))


class Block(Forward):
    """For any other module. It runs a trace where no gradient is needed, and one can be made."""

    def forget(self) -> None:
        self._plans: dict[Hashable, Plan | str] = {}
        self._slots: list[tuple[str, dict[str, Any], str]] = []
        self._watch: state.Watch | None = None
        self._pool: list[Tensor] = []
        self._frozen_weights: list[Tensor] = []
        self._traces = 0
        self._own_objection: str | None = None
        self._applies_its_weights: bool | None = None  # as no child does

    def run(self, *args: Any, **kwargs: Any) -> Any:
        found = self._planned(args, kwargs)
        if not isinstance(found, str):
            plan, tensors = found
            return plan(tensors)
        if reporting.RECORDINGS:
            with reporting.scope(why_unfused=f"not fused: {found}"):
                return self._in_parts(found, args, kwargs)
        return self._in_parts(found, args, kwargs)

    def _in_parts(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.module
        if reason is _TOO_MANY_TRACES:
            token = _MAY_TRACE.set(False)
            try:
                return self._in_parts("", args, kwargs)
            finally:
                _MAY_TRACE.reset(token)
        if self._applies_its_weights is None:
            inner = list(module.modules())[1:]
            self._applies_its_weights = not any("forward" in vars(each) for each in inner)
        if self._applies_its_weights:
            with _Redirection():
                return type(module).forward(module, *args, **kwargs)
        return type(module).forward(module, *args, **kwargs)

    def _planned(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Plan, list[Tensor]] | str:
        """The plan and its arguments, or why there is none."""
        if self._own_objection is None:
            self._own_objection = purity.objection([self.module]) or ""
        if self._own_objection:
            return self._own_objection
        if args and type(args[0]) is Tensor and support.needs_gradient(args[0]):
            return _RECORDS_GRADIENTS  # as in most of a training step, so it is asked first
        inputs: list[Tensor] = []
        try:
            signature = _signature((args, kwargs), inputs)
        except TypeError as error:
            return str(error)
        if torch.is_grad_enabled() and (
            support.needs_gradient(*inputs)
            or any(p.requires_grad for p in self.module.parameters())
        ):
            return _RECORDS_GRADIENTS
        if reason := _outside_obstacle(inputs):
            return reason
        if not (self._watch and self._watch.is_unchanged):
            if reason := self._inside_obstacle():
                return reason
            self._watch, self._slots = state.Watch(self.module), state.slots(self.module)
            self._plans, self._pool = {}, []
        weights = [holder[key] for _, holder, key in self._slots]
        if support.needs_gradient(*weights):  # a buffer or an attribute may, too
            return _RECORDS_GRADIENTS
        if self.is_frozen and not state.are_same(weights, self._frozen_weights):
            self._plans, self._pool, self._frozen_weights = {}, [], weights
        watched = weights[:1] if self.is_frozen else weights  # one shows a call of `to`
        device_type = inputs[0].device.type
        autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
        try:
            key: Any = (
                signature,
                autocast,
                torch.get_default_dtype(),
                _default_devices(),
                *[(type(w), w.dtype, w.shape, w.stride()) for w in watched],
            )
        except (AttributeError, RuntimeError):
            self._watch = None
            return "a weight is missing, or has no strides"
        plan = self._plans.get(key) or self._new_plan(key, weights, inputs, (args, kwargs))
        return plan if isinstance(plan, str) else (plan, weights + inputs)

    def _inside_obstacle(self) -> str | None:
        for each in self.module.modules():
            if each is not self.module and purity.has_hooks(each):
                return f"{type(each).__name__} has a hook"
            if isinstance(each, nn.TransformerEncoder) and each.use_nested_tensor:
                return "TransformerEncoder skips padded positions, which a trace would compute"
            if is_opaque(each):
                return f"{type(each).__name__} is scripted, or its forward has been replaced"
            if isinstance(forward := vars(each).get("forward"), Block) and forward._own_objection:
                return forward._own_objection
        return purity.objection(list(self.module.modules()))

    def _new_plan(
        self, key: Hashable, weights: list[Tensor], inputs: list[Tensor], arguments: Any
    ) -> Plan | str:
        from tilewright.torch.eager.plans import Plan, Untraceable  # slow to import

        if self._traces >= MAX_TRACES or not _MAY_TRACE.get():
            return _TOO_MANY_TRACES
        if inputs[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return "its first call is being captured in a CUDA graph"
        if any(type(weight) not in support.PLAIN for weight in weights):
            return "a weight is not a plain tensor"
        self._traces += 1
        shapes_vary = len(self._plans) >= SPECIALISED_TRACES
        pool = self._pool if self.is_frozen else None
        try:
            self._plans[key] = Plan(self.module, self.path, weights, arguments, shapes_vary, pool)
        except Untraceable as error:
            self._plans[key] = f"{type(self.module).__name__} was not traced, as {error}"
        return self._plans[key]


def is_opaque(module: nn.Module) -> bool:
    replaced = vars(module).get("forward")
    is_foreign = replaced is not None and not isinstance(replaced, Forward)
    return is_foreign or isinstance(module, torch.jit.ScriptModule)


def _outside_obstacle(inputs: list[Tensor]) -> str | None:
    if not inputs or inputs[0].device.type not in ("cpu", "cuda"):
        return "it takes no tensor on a CPU or a CUDA device"
    if module_internals._global_forward_hooks or module_internals._global_forward_pre_hooks:
        return "there is a hook on every module"
    if support.is_watched() or _default_devices().count(None):
        return "a mode is watching each operation"
    return support.transform_refusal()


def _default_devices() -> tuple[Any, ...]:
    """One for each function mode: the device of `torch.set_default_device`, or else None."""
    modes = _get_current_function_mode_stack()
    return tuple([mode.device if type(mode) is DeviceContext else None for mode in modes])


def _signature(value: Any, tensors: list[Tensor]) -> Any:
    """All that a trace depends on. The tensors are added to the list."""
    kind = type(value)
    if kind in support.PLAIN and value.layout is torch.strided and not value.is_nested:
        tensors.append(value)
        first = list(map(id, tensors)).index(id(value))  # code may ask if `query is key`
        return value.shape, value.stride(), value.dtype, value.device, first
    if kind in (tuple, list):
        return kind, *[_signature(each, tensors) for each in value]
    if kind is dict:
        return kind, *[(key, _signature(each, tensors)) for key, each in value.items()]
    if not isinstance(value, tuple) and purity.is_constant(value):
        return kind, value
    raise TypeError(f"one of its arguments is a {kind.__name__}")
