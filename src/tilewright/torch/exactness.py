"""Keeping eager PyTorch's results where Inductor, left to itself, would change them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch._inductor.codegen.cpp import CppKernel
from torch.fx import Graph

from tilewright.torch import support
from tilewright.torch.graphs import nodes, pointwise

_EARLY_PASS = "joint_custom_pre_pass"
_SETTINGS = {
    "emulate_precision_casts": True,  # a rounding before a comparison, or a cast down and up
    "eager_numerics.division_rounding": True,
    "joint_graph_constant_folding": False,  # `y * 1` would be `y` itself, and not a new tensor
}


def with_settings(users: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's settings, in which the user's own come first."""
    own_pass = users.get(_EARLY_PASS, getattr(torch._inductor.config, _EARLY_PASS))
    return {**_SETTINGS, **users, _EARLY_PASS: partial(_separate_casts, then=own_pass)}


@contextlib.contextmanager
def generating_code() -> Iterator[None]:
    with (
        torch._inductor.config.patch({_EARLY_PASS: None}),  # it has run, and would stop all caching
        # With this, PyTorch 2.11's C++ reuses a value from before it was rounded.
        mock.patch.object(CppKernel, "cache_dtype_convert", create=True),
    ):
        yield


def _separate_casts(graph: Graph, then: Callable[[Graph], None] | None) -> None:
    """PyTorch 2.11 takes two casts in a row for one, even a cast down and up again."""
    for node in filter(pointwise.is_cast, list(graph.nodes)):
        source = node.args[0]
        if source.target in pointwise.CONVERSIONS:
            wide, narrow = nodes.value(source.args[0]).dtype, nodes.value(source).dtype
            if narrow in support.FLOATS and narrow.itemsize <= wide.itemsize:
                with graph.inserting_before(node):
                    between = graph.call_function(nodes.aten.mul.Tensor, (source, 1))
                between.meta.update(source.meta)
                node.update_arg(0, between)
    if then:
        then(graph)
