"""Operations with fixed weights, which are copied once and packed once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.api import options
from tilewright.api.binding import Binding
from tilewright.api.dispatch import Dispatcher, Operation, usable
from tilewright.api.operations import CONV, CONV_TRANSPOSE, MATMUL, reorder
from tilewright.api.options import DType, Padding, PerAxis
from tilewright.api.tracing import Epilogue, check_epilogue, fixed_trace
from tilewright.build_lock import BUILD_LOCK
from tilewright.problems.factors import CODES_LAYOUT, GROUPS_LAYOUT
from tilewright.runtime.arguments import copied, framework_for, map_arrays
from tilewright.runtime.arrays import HOST, Array
from tilewright.runtime.composites import Quantized
from tilewright.runtime.frameworks import framework_of


def _snapshot(name: str, array: Array) -> Array:
    """A copy that is ready for any stream."""
    framework = framework_for(array, name)
    duplicate, device = copied(name, array), framework.facts(array, name).device
    if device is not None and not framework.is_capturing(device):
        framework.settle(device)
    return duplicate


class Layer:
    """What the layers share."""

    def __init__(
        self,
        operation: Operation,
        weights: Mapping[str, Any],
        settings: tuple[Any, ...],
        epilogue: Epilogue | None,
        dynamic: Sequence[int],
    ) -> None:
        check_epilogue(epilogue)
        count = len(operation.options)
        settings, weights = options.frozen(settings), usable(weights, None, settings[count])
        assert operation.check_weights
        with BUILD_LOCK:
            binding = Binding(weights, {}, None, options.common(*settings[count:]), to_run=False)
            operation.check_weights(binding, *settings[:count])
        self._dynamic = options.axes("dynamic", dynamic)
        constants = {name: map_arrays(name, x, _snapshot) for name, x in weights.items()}
        self._dispatcher = Dispatcher(operation, constants, settings, self._dynamic)
        self._epilogue, self._trace = epilogue, fixed_trace(epilogue)

    def __call__(self, x: Array, operands: Sequence[Array] = (), out: Array | None = None) -> Array:
        """The result for `x`, with `operands` for the epilogue, written to `out` if given."""
        if out is None and self._trace and type(operands) is tuple and not operands:
            formula, captured = self._trace
            return self._dispatcher.call_on(x, formula, captured)
        return self._dispatcher.call((), (x,), self._epilogue, operands, out)

    def _as_given(self) -> Dispatcher:
        """The one whose weights lie as the caller's did."""
        return self._dispatcher

    # A copy or a pickle takes the weights, but no address and no compiled code.
    def __getstate__(self) -> tuple[Any, ...]:
        dispatcher = self._as_given()
        own = self._epilogue, self._dynamic
        return dispatcher.operation, dispatcher.constants, dispatcher.settings, *own

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Layer.__init__(self, *state)


class Conv(Layer):
    """`conv` with its own packed copy of `w` and `bias`: call it as `layer(x, operands, out)`.

    Later changes to `w` and `bias` do not reach the layer. The arguments are those of `conv`.

    The first two shapes of `x` get kernels of their own, and later ones share general kernels.
    `dynamic` names the axes of `x` that will vary, such as `(0, 2, 3)`, so that kernels are general
    from the first call.
    """

    def __init__(
        self,
        w: Array,
        bias: Array | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        channels_last: bool = False,
        epilogue: Epilogue | None = None,
        out_dtype: DType = None,
        precision: str | None = None,
        deterministic: bool = True,
        target: str | None = None,
        dynamic: Sequence[int] = (),
    ) -> None:
        own = (stride, padding, dilation, groups, padding_mode, channels_last)
        settings = (*own, out_dtype, precision, deterministic, target)
        super().__init__(CONV, {"w": w, "bias": bias}, settings, epilogue, dynamic)


class ConvTranspose(Layer):
    """`conv_transpose` with its own packed copy of `w` and `bias`. See `Conv`."""

    def __init__(
        self,
        w: Array,
        bias: Array | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        channels_last: bool = False,
        epilogue: Epilogue | None = None,
        out_dtype: DType = None,
        precision: str | None = None,
        deterministic: bool = True,
        target: str | None = None,
        dynamic: Sequence[int] = (),
    ) -> None:
        own = (stride, padding, output_padding, dilation, groups, channels_last)
        settings = (*own, out_dtype, precision, deterministic, target)
        super().__init__(CONV_TRANSPOSE, {"w": w, "bias": bias}, settings, epilogue, dynamic)


class Matmul(Layer):
    """`matmul` with its own packed copy of `b`, which is `(K, N)`, and `bias`. See `Conv`."""

    def __init__(
        self,
        b: Array,
        bias: Array | None = None,
        *,
        epilogue: Epilogue | None = None,
        out_dtype: DType = None,
        precision: str | None = None,
        deterministic: bool = True,
        target: str | None = None,
        dynamic: Sequence[int] = (),
    ) -> None:
        settings = (out_dtype, precision, deterministic, target)
        super().__init__(MATMUL, {"b": b, "bias": bias}, settings, epilogue, dynamic)
        self._put_in_strips()

    def _reordered(self, tags: Mapping[str, str]) -> Dispatcher:
        """With some of a quantised `b`'s arrays in other layouts."""
        old = self._dispatcher
        b = old.constants["b"]
        b = replace(b, **{name: reorder(getattr(b, name), tag) for name, tag in tags.items()})
        return Dispatcher(MATMUL, {**old.constants, "b": b}, old.settings, self._dynamic)

    def _put_in_strips(self) -> None:
        """Narrow weights are kept only as kernels read them, and not beside a packed copy."""
        b, self._tags = self._dispatcher.constants["b"], dict[str, str]()
        if not isinstance(b, Quantized) or b.scale is None or b.packed_axis in (-1, 1):
            return
        wanted = {"values": CODES_LAYOUT, "scale": GROUPS_LAYOUT, "zero_point": GROUPS_LAYOUT}
        for name in wanted:
            framework = framework_of(array := getattr(b, name))
            facts = framework.facts(array, name) if framework else None
            if facts and len(facts.steps) == 2 and facts.type.bits >= 8 and facts.device == HOST:
                self._tags[name] = "".join("ab"[axis] for axis in facts.memory_order)
        if "values" in self._tags:
            self._dispatcher = self._reordered({name: wanted[name] for name in self._tags})

    def _as_given(self) -> Dispatcher:
        return self._reordered(self._tags) if "values" in self._tags else self._dispatcher

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state)
        self._put_in_strips()
