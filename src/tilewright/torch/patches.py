"""Which of PyTorch's own functions someone has replaced, by assigning to `F.relu` or `Tensor.cos`.

Under any function mode, as in tracing, the original of such a function calls whatever has its name
now. A replacement that wraps the original would so be applied twice.
"""

from __future__ import annotations

import inspect
import re
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

_PYTORCHS = str(Path(torch.__file__).parent)


def replaced_names() -> frozenset[str]:
    """Of functions in `torch.nn.functional` and methods of `Tensor`, that have that fault."""
    return _replaced((*map(id, vars(functional).values()), *map(id, vars(Tensor).values())))


@lru_cache(1)
def _replaced(identities: tuple[int, ...]) -> frozenset[str]:
    return frozenset(
        [name for name, x in vars(functional).items() if _is_foreign(x) and _has(functional, name)]
        + [
            name
            for name, x in vars(Tensor).items()
            if _is_foreign(x) and (hasattr(torch._C.TensorBase, name) or _has(torch._tensor, name))
        ]
    )


def _is_foreign(member: object) -> bool:
    if inspect.isfunction(member):
        return not member.__code__.co_filename.startswith(_PYTORCHS)
    return callable(member) and not (inspect.isroutine(member) or inspect.isclass(member))


@cache
def _has(module: ModuleType, name: str) -> bool:
    """Whether its source defines such a function."""
    return bool(re.search(rf"\bdef {re.escape(name)}\(", inspect.getsource(module)))
