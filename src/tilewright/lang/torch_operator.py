"""A kernel's call inside `torch.compile`: one opaque operator that says which tensors it writes."""

import ast
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.lang.registry import KERNELS


def _run(
    written: list[torch.Tensor],
    read: list[torch.Tensor],
    floats: list[float],
    ints: list[int],
    kernel: int,
    form: str,
) -> None:
    """`form` lists each argument's name, and either which list it is in or its value."""
    lists: dict[str, Sequence[Any]] = {"w": written, "r": read, "f": floats, "i": ints}
    given = {
        name: lists[kind][value] if kind in lists else value
        for name, kind, value in ast.literal_eval(form)
    }
    target = given.pop("target")
    KERNELS[kernel]._launch((), given, target)


_operator = torch.library.custom_op("tilewright::_kernel", _run, mutates_args=("written",))


def added_to_graph(
    kernel: int,
    names: Sequence[str],
    writes: Sequence[str] | None,
    given: dict[str, Any],
    target: str | None,
) -> bool:
    """A call that would lose a gradient is left to run outside the graph, which refuses it."""
    tensors = [name for name in names if isinstance(given.get(name), torch.Tensor)]
    needs_gradient = torch.is_grad_enabled() and any(given[name].requires_grad for name in tensors)
    if needs_gradient or not tensors or any(map(callable, given.values())):
        return False
    written = tensors[-1:] if writes is None else writes
    lists: dict[str, list[Any]] = {"w": [], "r": [], "f": [], "i": []}
    form: list[tuple[str, str, Any]] = [("target", "", target)]
    for name, value in given.items():
        if name in tensors:
            kind = "w" if name in written else "r"
        elif isinstance(value, bool) or not isinstance(value, int | float):
            form.append((name, "", value))
            continue
        else:
            kind = "f" if isinstance(value, float) else "i"
        form.append((name, kind, len(lists[kind])))
        lists[kind].append(value)
    _operator(lists["w"], lists["r"], lists["f"], lists["i"], kernel, repr(form))
    return True
