"""A Hugging Face model hooks its own layers at the first call that asks for their outputs.

It notes that in an attribute. A twin shares the hooks, so it has to share the note, or each of the
two would add a set, and every hidden state would then be returned twice.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from tilewright.torch.eager.blocks import Block

_NOTE = "_output_capturing_hooks_installed"


def hooks_itself(module: nn.Module) -> bool:
    return hasattr(type(module), "_can_record_outputs")


class SelfHooking(Block):
    """`pairs` has every such module's twin and original. A copy has no original, and needs none."""

    pairs: Sequence[tuple[nn.Module, weakref.ref[nn.Module]]] = ()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self._share_notes()
        try:
            return super().run(*args, **kwargs)
        finally:
            self._share_notes()

    def _share_notes(self) -> None:
        for twin, reference in self.pairs:
            original = reference()
            if original is not None and (vars(twin).get(_NOTE) or vars(original).get(_NOTE)):
                vars(twin)[_NOTE] = vars(original)[_NOTE] = True
