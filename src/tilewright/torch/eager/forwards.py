"""The objects that take the place of a module's `forward`. Its class stays what it was."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.api.sites import Site
from tilewright.errors import ArgumentError
from tilewright.torch import functional, kernels, operators, reporting, support
from tilewright.torch.eager import state
from tilewright.torch.kernels import CONV, TRANSPOSE, Kernel
from tilewright.torch.operators import Call

# What PyTorch's own hooks for pruning and normalising compute a weight from.
_WEIGHT_SOURCES = frozenset(("weight_g", "weight_orig"))


class Forward:
    """`path` is the module's name in its model."""

    def __init__(self, module: nn.Module, path: str, is_frozen: bool) -> None:
        self.module, self.path, self.is_frozen = module, path, is_frozen
        self.forget()

    def forget(self) -> None:
        """Drops what was traced or packed."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def original(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return type(self.module).forward(self.module, *args, **kwargs)
        if self.is_frozen:
            self._refuse_training(*args, *kwargs.values())
        if not reporting.RECORDINGS:
            return self.run(*args, **kwargs)
        with reporting.scope(layer=self.path):
            return self.run(*args, **kwargs)

    def _refuse_training(self, *values: Any) -> None:
        if self.module.training:
            raise ArgumentError("a frozen model is for inference: call eval(), or do not freeze it")
        values += tuple(self.module._parameters.values())
        if support.needs_gradient(*[x for x in values if isinstance(x, Tensor)]):
            raise ArgumentError(
                "a frozen model records no gradients, but a tensor requires one: "
                "call it under torch.no_grad(), or do not freeze it"
            )

    def __getattr__(self, name: str) -> Any:
        """Libraries read the signature and the source of a model's forward."""
        if name not in ("__wrapped__", "__name__", "__code__", "__globals__", "__closure__"):
            raise AttributeError(name)
        method = type(self.module).forward.__get__(self.module)
        return method if name == "__wrapped__" else getattr(method, name)

    # A copy or a pickle takes no trace and no packed weight.
    def __getstate__(self) -> tuple[nn.Module, str, bool]:
        return self.module, self.path, self.is_frozen

    def __setstate__(self, held: tuple[nn.Module, str, bool]) -> None:
        Forward.__init__(self, *held)


class Layer(Forward):
    """For PyTorch's own convolution and linear layers."""

    def forget(self) -> None:
        self._packed: dict[Hashable, Kernel] = {}
        self._packed_from: list[Tensor | None] = []
        self._how = self._compute_packed if self.is_frozen else operators.compute

    def _compute_packed(self, call: Call, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        parameters = self.module._parameters
        is_handed_in = "weight" in vars(self.module) and _WEIGHT_SOURCES.isdisjoint(parameters)
        if is_handed_in or support.is_watched() or type(a) not in support.PLAIN:
            return operators.compute(call, a, b, bias)
        if not state.are_same(sources := [*parameters.values()], self._packed_from):
            self._packed, self._packed_from = {}, sources
        key = call, b.dtype, b.device
        if key not in self._packed:
            site = Site(call.operation, call.order, *call.window, specialised_shapes=2)
            self._packed[key] = Kernel(site, (b, bias))
        result = self._packed[key](a)
        if reporting.RECORDINGS:
            flops = kernels.flops(call.operation, a.shape, b.shape, result.shape)
            reporting.announce_kernel(call.operation, flops)
        return result


class Linear(Layer):
    def run(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            return self.original(input)
        return functional.apply_linear(input, self.module.weight, self.module.bias, self._how)


class Convolution(Layer):
    def run(self, input: Tensor) -> Tensor:
        layer, padding = self.module, self.module.padding
        if layer.padding_mode != "zeros":
            ends = layer._reversed_padding_repeated_twice
            input, padding = nn.functional.pad(input, ends, layer.padding_mode), 0
        rank = len(layer.kernel_size)
        settings = CONV, rank, layer.stride, padding, layer.dilation, 0, layer.groups
        return functional.convolve(input, layer.weight, layer.bias, settings, self._how)


class Transposed(Layer):
    def run(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        layer, rank = self.module, len(self.module.kernel_size)
        window = layer.stride, layer.padding
        extra = layer._output_padding(
            input, output_size, *window, layer.kernel_size, rank, layer.dilation
        )
        settings = TRANSPOSE, rank, *window, layer.dilation, tuple(extra), layer.groups
        return functional.convolve(input, layer.weight, layer.bias, settings, self._how)
