"""The lock that is held while IR is made, LLVM runs or a table changes.

None of those is thread-safe, nor survives being stopped at an arbitrary line: an import that is
cut short leaves two classes of one name. So a fork waits for the lock, and so does a first Ctrl-C.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from typing import Any


class _PutOffInterrupt:
    """Stands in for the handler of SIGINT. A second signal does not wait."""

    def __init__(self, handler: Any) -> None:
        self.handler, self.is_pending = handler, False

    def __call__(self, number: int, frame: Any) -> None:
        self.is_pending = not self.is_pending
        if not self.is_pending:
            self.handler(number, frame)

    def deliver(self) -> None:
        if self.is_pending:
            self(signal.SIGINT, None)


class _Holder(threading.local):
    depth = 0
    put_off: _PutOffInterrupt | None = None

    def enter(self) -> None:
        if not self.depth and callable(handler := signal.getsignal(signal.SIGINT)):
            with contextlib.suppress(ValueError):  # only the main thread handles signals
                signal.signal(signal.SIGINT, put_off := _PutOffInterrupt(handler))
                self.put_off = put_off
        self.depth += 1

    def leave(self) -> None:
        self.depth -= 1
        if not self.depth and (put_off := self.put_off):
            self.put_off = None
            signal.signal(signal.SIGINT, put_off.handler)
            put_off.deliver()


class _BuildLock:
    """Re-entrant."""

    def __init__(self) -> None:
        self._lock, self._holder = threading.RLock(), _Holder()
        self.take_first_at_forks()

    def take_first_at_forks(self) -> None:
        """Before any lock that a module imported by now takes there, which a holder may need."""
        if hasattr(os, "register_at_fork"):
            take, release = self._lock.acquire, self._lock.release
            os.register_at_fork(before=take, after_in_parent=release, after_in_child=release)

    def __enter__(self) -> None:
        self._holder.enter()
        try:
            self._lock.acquire()
        except BaseException:
            self._holder.leave()
            raise

    def __exit__(self, *error: object) -> None:
        self._lock.release()
        self._holder.leave()

    def allow_interrupt(self) -> None:
        """For a long holder, where it is safe to stop."""
        if put_off := self._holder.put_off:
            put_off.deliver()


BUILD_LOCK = _BuildLock()
