"""Convolution, matrix-multiply and attention kernels, generated for the problem in hand.

    import tilewright as tw

    y = tw.conv(x, w, bias, padding=1, epilogue=tw.relu)
    print(tw.explain(tw.conv, x, w, bias, padding=1))

Importing the package loads nothing: its names are those of `api.public`, with `load` and `Model`,
and are fetched on first use.
"""

import typing as _typing

__version__ = "0.1.0"

if _typing.TYPE_CHECKING:
    from tilewright.api.public import *  # noqa: F403
    from tilewright.onnx.model import Model as Model
    from tilewright.onnx.model import load as load
else:
    _OF_MODELS = ("Model", "load")  # loaded apart, as a single kernel needs none of the importer

    def _load() -> None:
        from tilewright.build_lock import BUILD_LOCK

        with BUILD_LOCK:
            from tilewright.api import public

        globals().update({name: getattr(public, name) for name in public.__all__})
        globals()["__all__"] = sorted([*public.__all__, *_OF_MODELS])

    def _load_models() -> None:
        from tilewright.build_lock import BUILD_LOCK

        with BUILD_LOCK:
            from tilewright.onnx import model

        globals().update({name: getattr(model, name) for name in _OF_MODELS})

    def __getattr__(name: str) -> object:
        if name in _OF_MODELS:
            _load_models()
        elif name == "__all__" or not name.startswith("_"):
            _load()
        try:
            return globals()[name]
        except KeyError:
            raise AttributeError(f"module 'tilewright' has no attribute {name!r}") from None

    def __dir__() -> list[str]:
        return ["__version__", *__getattr__("__all__")]
