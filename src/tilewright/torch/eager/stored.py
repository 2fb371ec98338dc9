"""Opens an optimized model that release 0.1.0 pickled.

Such a pickle has an object of ours as the `forward` of many of its modules, and a hook if it is
frozen. These load as stand-ins, and the first call makes the model an ordinary handle.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from torch import nn

from tilewright.torch.eager.handles import Route


class StoredForward:
    def __setstate__(self, state: tuple[nn.Module, str, bool]) -> None:
        self._module, self._path, self._is_frozen = state

    def __getstate__(self) -> tuple[nn.Module, str, bool]:
        return self._module, self._path, self._is_frozen

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if vars(module).get("forward") is self:
            for each in module.modules():
                if isinstance(vars(each).get("forward"), StoredForward):
                    del vars(each)["forward"]
            model = object.__new__(type(module))
            vars(model).update(vars(module))
            Route(model, self._is_frozen).attach(module)
        return module.forward(*args, **kwargs)


def stored_hook(module: nn.Module, incompatible_keys: Any) -> None:
    """Frozen weights are now followed with no hook."""


def register_names() -> None:
    """Under the names that those pickles have."""
    modules: dict[str, dict[str, Any]] = {
        "blocks": {"Block": StoredForward},
        "forwards": dict.fromkeys(("Linear", "Convolution", "Transposed"), StoredForward),
        "hugging_face": {"SelfHooking": StoredForward},
        "twins": {"_forget": stored_hook},
    }
    for name, members in modules.items():
        module = ModuleType(f"{__package__}.{name}")
        vars(module).update(members)
        sys.modules[module.__name__] = module
