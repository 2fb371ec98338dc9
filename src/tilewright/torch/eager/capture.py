"""Capturing a model's methods with Dynamo, for `optimize`. This module is slow to import."""

from __future__ import annotations

import builtins
import contextlib
import itertools
import logging
import operator
import types
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import TorchPatcher
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

from tilewright.build_lock import BUILD_LOCK
from tilewright.runtime.collecting import collector_paused
from tilewright.torch import call_stack, constants, reporting, support
from tilewright.torch.eager import backends, redirection

_FAILED: ContextVar[list[types.CodeType]] = ContextVar("failed")  # during the current call
_LOG = logging.getLogger("tilewright")
_SETTINGS = {"record_runtime_overhead": False}  # its profiler marks cost each call eight frames

_numbers = itertools.count()

# Outside a graph this leads into tilewright's own code, which is not for Dynamo.
set_code_exec_strategy(
    redirection.Redirection.__torch_function__.__code__,
    FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP),
)


def _call(model: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(model, name)(*args, **kwargs)


def _unguarded_pooling() -> contextlib.AbstractContextManager[Any]:
    """PyTorch 2.11 guards on a remainder as it rounds a pooled size down, and so would compile one
    graph for odd sizes and another for even ones, along each axis."""
    return mock.patch.object(torch._meta_registrations, "div_rtn", operator.floordiv, create=True)


class _Overtaken(Exception):
    """Another thread compiled while this one waited, so the graph may be there by now."""


class _NotWhole(Exception):
    """The call cannot be one graph. None of the model's code has run."""


class Capture:
    """Runs a model's method as one graph if it can be, or else its `forward` in parts.

    Layers between the parts need a `Redirection`. The whole is tried without one, since Dynamo
    cannot trace every method of a tensor under a function mode.
    """

    def __init__(self, model: nn.Module, name: str, freeze: bool, weights: str | None) -> None:
        self._model, self._name, self._is_frozen = model, name, freeze
        self._whole = _Dynamo(freeze, weights, is_whole=True)
        self._parts = _Dynamo(freeze, weights, is_whole=False)

    def __call__(self, redirected: Callable[[], Any], *arguments: Any) -> tuple[Any, str]:
        """The result, or else why the call has not been made."""
        owner, failed = constants.OWNER.set(self), _FAILED.set([])
        try:
            with redirection.lifted():
                return self._attempt(redirected, (self._model, self._name, *arguments))
        except BaseException:  # the arguments may have been at fault, and not the code
            for code in _FAILED.get():
                call_stack.FAILURES.pop(code, None)
            raise
        finally:
            _FAILED.reset(failed)
            constants.OWNER.reset(owner)

    def _attempt(self, redirected: Callable[[], Any], call: tuple[Any, ...]) -> tuple[Any, str]:
        fixed = self._model if self._is_frozen and torch.is_grad_enabled() else None
        try:
            return backends.without_gradients_for(fixed, self._whole, call), ""
        except backends.NeedsGradients:
            return None, support.RECORDS_GRADIENTS
        except _NotWhole:
            if reason := call_stack.limit_reached(self._whole.code):
                return None, reason
        if self._name != "forward":
            return None, f"{self._name} calls it, and is not one graph"
        if fixed is not None:  # between the parts, nothing would see who else needs a gradient
            return None, support.RECORDS_GRADIENTS
        with (
            redirected(),
            reporting.scope(why_unfused="a graph break leaves it outside the graphs"),
        ):
            return self._parts(*call), ""


class _Dynamo:
    """`_call` under Dynamo. A frame that it fails to compile runs as it is."""

    def __init__(self, freeze: bool, weights: str | None, is_whole: bool) -> None:
        # Dynamo counts recompiles by code object, and learns which sizes vary by its name.
        self.code = _call.__code__.replace(co_name=f"call_{next(_numbers)}")
        # Its patches are for the whole process: one stops `torch.distributions` checking arguments.
        with mock.patch.object(TorchPatcher, "patch"):
            context = torch._dynamo.optimize(backends.backend_for(freeze, weights, is_whole))
        if callback := getattr(context, "callback", None):  # there is none if Dynamo is disabled
            context.callback = _FrameCompiler(callback, self.code, is_whole)
        self._run = context(types.FunctionType(self.code, {"__builtins__": builtins}))
        weakref.finalize(self, torch._dynamo.reset_code, self.code).atexit = False

    def __call__(self, *call: Any) -> Any:
        while True:
            try:
                return self._run(*call)
            except _Overtaken:
                continue


class _FrameCompiler:
    """Wraps the callback that Dynamo has for a frame with no graph yet."""

    def __init__(self, callback: Any, outermost: types.CodeType, is_whole: bool) -> None:
        self._torchdynamo_orig_backend = callback
        self._outermost, self._is_whole, self._compiles = outermost, is_whole, 0

    def __call__(self, frame: Any, *rest: Any) -> Any:
        code, compiles = frame.f_code, self._compiles
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if not (is_capturing or code in call_stack.FAILURES or call_stack.limit_reached(code)):
            # In the order that `torch.compile` takes them. The second puts Ctrl-C off.
            with compile_lock, BUILD_LOCK, collector_paused():
                if code is self._outermost and compiles != self._compiles:
                    raise _Overtaken
                try:
                    # The flag is the process's, so it is set only under Dynamo's lock.
                    with (
                        torch._dynamo.error_on_graph_break(self._is_whole),
                        torch._dynamo.config.patch(_SETTINGS),
                        _unguarded_pooling(),
                    ):
                        return self._torchdynamo_orig_backend(frame, *rest)
                except Exception as error:  # if the model is at fault, its own code raises again
                    cause = getattr(error, "inner_exception", error)
                    call_stack.FAILURES[code] = str(cause).partition("\n")[0]
                    _FAILED.get([]).append(code)
                    _LOG.debug("%s was not captured", code.co_name, exc_info=True)
                finally:
                    self._compiles += 1
        if code is self._outermost and self._is_whole:
            raise _NotWhole
        return ConvertFrameReturn(apply_to_code=False)
