"""What the report reads from Python's stack: the layer that is running, and why no graph is."""

from __future__ import annotations

import sys
import traceback
from types import CodeType, FrameType

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

# The error with which Dynamo has failed to capture a function for `optimize`.
FAILURES: dict[CodeType, str] = WeakIdKeyDictionary()


def _frames() -> list[FrameType]:
    """Innermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]


def running_layer() -> str:
    """The path of the innermost module that is being called, within the outermost."""
    found = [f.f_locals.get("self") for f in _frames() if f.f_code.co_varnames[:1] == ("self",)]
    modules = [each for each in found if isinstance(each, nn.Module)]
    paths = {id(each): path for path, each in modules[-1].named_modules()} if modules else {}
    path = next((paths[id(each)] for each in modules if id(each) in paths), "")
    return ".".join(word for word in path.split(".") if word != "_orig_mod")


def limit_reached(code: CodeType) -> str:
    """Words that say so, if Dynamo will compile no more versions of a function."""
    dynamo = sys.modules.get("torch._dynamo")
    count = len(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)) if dynamo else 0
    if dynamo and count >= dynamo.config.recompile_limit:
        return f"Dynamo has compiled {count} versions of its code, which is the recompile limit"
    return ""


def why_uncaptured() -> str:
    """Why Dynamo is running one of the callers as it is, where that is known."""
    for frame in _frames():
        if reason := limit_reached(frame.f_code):
            return reason
        if frame.f_code in FAILURES:
            return f"Dynamo could not capture it: {FAILURES[frame.f_code]}"
    return ""
