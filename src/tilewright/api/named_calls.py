"""The call that `explain` or `tune` is asked about: a function or a layer, and its arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.api import attention
from tilewright.api.binding import OUT, Binding
from tilewright.api.dispatch import Dispatcher, checked_operands, usable
from tilewright.api.layers import Layer
from tilewright.api.operations import DISPATCHERS
from tilewright.api.tracing import trace
from tilewright.errors import ArgumentTypeError
from tilewright.runtime.recipes import Recipe


class NamedCall(NamedTuple):
    dispatcher: Dispatcher
    binding: Binding
    recipe: Recipe
    captured: list[float]  # by the epilogue


def named_call(
    asker: str,
    operation: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    to_run: bool,
) -> NamedCall:
    """Makes the call's checks. The caller holds the build lock."""
    if inspect.isfunction(operation) and operation in attention.CALLS:
        dispatcher, arranged = attention.CALLS[operation]
        given = {"operands": (), OUT: None} | _arguments_by_name(operation, args, kwargs)
        settings, inputs, epilogue, *_ = arranged(given)
    elif isinstance(operation, Layer):
        # An export takes the weights as its caller has them.
        dispatcher = operation._dispatcher if to_run else operation._as_given()
        epilogue = operation._epilogue
        target = kwargs.pop("target", dispatcher.settings[-1])
        given = _arguments_by_name(operation, args, kwargs)
        settings, inputs = (*dispatcher.settings[:-1], target), (given["x"],)
    elif inspect.isfunction(operation) and operation in DISPATCHERS:
        dispatcher, given = DISPATCHERS[operation], _arguments_by_name(operation, args, kwargs)
        settings = tuple(given[name] for name in dispatcher.operation.setting_names)
        inputs = tuple(given[name] for name in dispatcher.operation.inputs)
        epilogue = given["epilogue"]
    else:
        raise ArgumentTypeError(
            f"{asker} takes an operation such as tw.conv, or a layer, not {operation!r}"
        )
    operands = checked_operands(given["operands"])
    formula, captured = (None, []) if epilogue is None else trace(epilogue, len(operands))
    values = usable(dispatcher.named(inputs, operands, given[OUT]))
    return NamedCall(dispatcher, *dispatcher.bind(settings, values, formula, to_run), captured)


def _arguments_by_name(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentTypeError(str(error)) from None
    bound.apply_defaults()
    return bound.arguments
