"""The operator that stands for one of our kernels in a rewritten graph."""

from __future__ import annotations

import json
import weakref
from collections.abc import Sequence
from dataclasses import astuple
from functools import lru_cache

import torch
from torch import Tensor
from torch.fx import Node

from tilewright import __version__
from tilewright.api import options
from tilewright.api.sites import Site
from tilewright.runtime.arrays import Shape
from tilewright.torch import kernels
from tilewright.torch.kernels import Kernel, Window
from tilewright.torch.operators import LIBRARY

_THIN_CHANNELS = 8  # a GPU gathers fewer one by one, in any layout

# The kernels that hold packed copies of each frozen weight, by its address.
_PACKED: dict[int, dict[tuple[str, int], Kernel]] = {}


def text_of(site: Site) -> str:
    """With the version, so that Inductor's cache never serves another release's code."""
    return json.dumps([__version__, *astuple(site)])


@lru_cache(4096)
def site_of(text: str) -> Site:
    return Site(*options.frozen(json.loads(text)[1:]))


@lru_cache(4096)
def _kernel(text: str) -> Kernel:
    return kernels.kernel_for(site_of(text))


def allow_packing(frozen: Tensor) -> None:
    """For a tensor that will never change. Its packed copies last as long as it does."""
    if (address := frozen.data_ptr()) not in _PACKED:
        _PACKED[address] = {}
        weakref.finalize(frozen, _forget, address)


def _forget(address: int) -> None:
    del _PACKED[address]
    for packed in list(_PACKED.values()):  # of which it may have been the bias
        for key in [key for key in list(packed) if key[1] == address]:
            del packed[key]


def launch(
    tensors: Sequence[Tensor], shape: Shape, site: str, packs: bool, layouts: str = ""
) -> Tensor:
    """`tensors` are the inputs and then the operands. `shape` is a gradient's.

    Where a compiler guarantees all but the tensors' addresses, `layouts` is a name for that.
    """
    if packs and (packed := _PACKED.get(tensors[1].data_ptr())) is not None:
        first, weight, bias, *operands = tensors
        key = site, 0 if bias is None else bias.data_ptr()
        kernel = packed.get(key) or packed.setdefault(key, Kernel(site_of(site), (weight, bias)))
        tensors = first, *operands
    else:
        kernel = _kernel(site)
    if layouts:
        return kernel.call_trusting(layouts, tensors, shape)
    return kernel(*tensors, shape=tuple(shape))


def _fake(tensors: Sequence[Tensor], shape: Shape, text: str, packs: bool) -> Tensor:
    site, (a, b) = site_of(text), tensors[:2]
    window = Window(site.stride, site.padding, site.dilation, site.groups)
    shape = kernels.result_shape(site.operation, a, b, window, shape)
    dtype = getattr(torch, site.out_dtype) if site.out_dtype else a.dtype
    return a.new_empty_strided(shape, kernels.strides_in(site.order, shape), dtype=dtype)


LIBRARY.define("_launch(Tensor?[] tensors, SymInt[] shape, str site, bool packs) -> Tensor")
LIBRARY.impl("_launch", launch, "CompositeExplicitAutograd")
torch.library.register_fake("tilewright::_launch", _fake, lib=LIBRARY)
LAUNCH = torch.ops.tilewright._launch.default


def is_launch(node: Node) -> bool:
    return node.target is LAUNCH


def activations_of(node: Node) -> range:
    """The positions of the inputs that a convolution would rather read channels-last."""
    site, first = site_of(node.args[2]), node.args[0][0]
    if site.operation == kernels.WEIGHT_GRADIENT:
        return range(2)
    if site.operation == kernels.MATMUL or site.order != kernels.channels_last_order(
        len(site.order)
    ):
        return range(0)
    image = first.meta["val"]
    is_read_as_well = (
        first.op == "placeholder" and image.is_cuda and image.shape[1] < _THIN_CHANNELS
    )
    return range(not is_read_as_well)
