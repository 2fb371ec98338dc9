"""Whether a trace of a module's `forward` can stand in for it.

A trace holds only the tensor operations. So the Python code must have no other effect, and read
nothing that can change unnoticed. This is judged from its bytecode, and in doubt the answer is no.
"""

from __future__ import annotations

import builtins
import dis
import enum
import inspect
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_BUILTINS = {
    *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "int", "isinstance"),
    *("len", "list", "max", "min", "range", "reversed", "round", "slice", "sum", "super", "tuple"),
    *("type", "zip"),
}
_TRUSTED_PACKAGES = ("torch", "math", "operator", "_operator", "typing", "tilewright")
# Through these, trusted code reads or changes the state of the process.
_STATEFUL = {
    *("_C", "backends", "cpu", "cuda", "distributed", "profiler", "random", "autograd", "grad"),
    *("manual_seed", "save", "load", "data_ptr", "enable_grad", "set_grad_enabled", "__dict__"),
    *("is_grad_enabled", "is_inference_mode_enabled", "requires_grad", "requires_grad_", "data"),
}
_WRITES = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"}
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device, enum.Enum)
_ENTRIES = frozenset(("forward", "__call__", "__getattr__"))
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in HOOKS)


def is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, _CONSTANTS)


def objection(modules: Sequence[nn.Module]) -> str | None:
    """What the modules' code does that a trace would miss.

    An attribute that any of them names counts for all, since one may reach into another.
    """
    classes: list[Any] = list(dict.fromkeys(map(type, modules)))
    names, known = _ENTRIES, frozenset[str]()
    while names != known:
        known = names
        for class_ in classes:
            methods = [method for name in sorted(known) for method in _methods(class_, name)]
            methods = [method for method in methods if not _is_trusted(method)]
            if others := [method for method in methods if not isinstance(method, FunctionType)]:
                return f"{class_.__name__} uses a {type(others[0]).__name__}"
            found, reason = _of_methods(class_, tuple(methods))
            if reason:
                return f"{class_.__name__} {reason}"
            names |= found
    for module in modules:
        for name in sorted(names.intersection(vars(module)) - _ENTRIES):
            if not _is_watched(held := vars(module)[name]):
                return f"{type(module).__name__} reads {name}, a {type(held).__name__}"
    return None


def _is_watched(value: object) -> bool:
    """Whether any change to an attribute with this value would be noticed."""
    if isinstance(value, list):
        return all(map(is_constant, value))
    return is_constant(value) or isinstance(value, Tensor) or _is_trusted(value)


def _is_trusted(value: object) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _TRUSTED_PACKAGES
    home = getattr(value, "__module__", None) or ""
    is_code = inspect.isroutine(value) or inspect.isclass(value)
    is_stateful = not _STATEFUL.isdisjoint([*home.split("."), getattr(value, "__name__", "")])
    return is_code and home.partition(".")[0] in _TRUSTED_PACKAGES and not is_stateful


@lru_cache(4096)
def _of_methods(
    class_: type, methods: tuple[FunctionType, ...]
) -> tuple[frozenset[str], str | None]:
    """The attribute names that these methods and what they call use, and what they do wrong."""
    names: set[str] = set()
    pending, seen = list(methods), set()
    while pending:
        function = pending.pop()
        if function in seen or _is_trusted(function):
            continue
        seen.add(function)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if not (is_constant(default) or _is_trusted(default)):
                return frozenset(), f"has a {type(default).__name__} as a default argument"
        outer = inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
        for step in _instructions(function.__code__):
            name = step.argval
            if step.opname in _WRITES or (step.opname == "STORE_DEREF" and name in outer):
                return frozenset(), f"sets {name}"
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                if name in _STATEFUL:
                    return frozenset(), f"uses {name}"
                names.add(name)
            elif step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and name in outer):
                scope = outer if name in outer else function.__globals__
                found = scope.get(name, getattr(builtins, name, None))
                if isinstance(found, FunctionType):
                    pending.append(found)
                elif not _is_harmless(name, found, class_):
                    return frozenset(), f"uses {name}"
    return frozenset(names), None


def _is_harmless(name: str, found: object, class_: type) -> bool:
    if found is getattr(builtins, name, None) and name in _BUILTINS:
        return True
    is_error = isinstance(found, type) and issubclass(found, Exception)
    return is_error or _is_trusted(found) or any(found is base for base in class_.__mro__)


def _methods(class_: type, name: str) -> Iterator[Any]:
    """Whatever the class and its bases hold under the name, as `super()` reaches any of them."""
    for base in class_.__mro__[:-1]:
        if name in vars(base) and not base.__module__.startswith("torch.nn"):
            found = vars(base)[name]
            found = getattr(found, "fget", None) or getattr(found, "__func__", found)
            if not is_constant(found):
                yield found


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
