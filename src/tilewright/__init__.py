"""Convolution, matrix-multiply and attention kernels, generated for the problem in hand.

    import tilewright as tw

    y = tw.conv(x, w, bias, padding=1, epilogue=tw.relu)
    print(tw.explain(tw.conv, x, w, bias, padding=1))

Importing the package loads nothing: its names are those of `api.public`, fetched on first use.
"""

import typing as _typing

__version__ = "0.1.0"

if _typing.TYPE_CHECKING:
    from tilewright.api.public import *  # noqa: F403
else:

    def _load() -> None:
        from tilewright.build_lock import BUILD_LOCK

        with BUILD_LOCK:
            from tilewright.api import public

        globals().update({name: getattr(public, name) for name in ("__all__", *public.__all__)})

    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            _load()
        try:
            return globals()[name]
        except KeyError:
            raise AttributeError(f"module 'tilewright' has no attribute {name!r}") from None

    def __dir__() -> list[str]:
        return ["__version__", *__getattr__("__all__")]
