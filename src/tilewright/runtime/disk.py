"""The disk cache: bytes under keys, for one user and any number of processes.

An entry is a file that starts with the SHA-256 of its key and its contents. It is written under
another name and then renamed, so no process needs a lock. The first digit of a key picks one of
sixteen folders, each with its share of the size limit, so that a write has few files to look at.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

FOLDER_VARIABLE = "TILEWRIGHT_CACHE_DIR"
LIMIT_BYTES = 512 * 2**20

_SHARDS = "0123456789abcdef"
_ENTRY, _UNFINISHED = ".kernel", ".unfinished"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OTHERS_MAY_WRITE = 0o022

_warned_of: set[Path] = set()


def folder() -> Path:
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}
    caches = usual.get(sys.platform) or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get(FOLDER_VARIABLE) or Path(caches, "tilewright")
    # Unlike `Path.expanduser`, this does not raise for a user who has no home.
    return Path(os.path.expanduser(chosen))  # noqa: PTH111


def read(key: str) -> bytes | None:
    """None if the entry is missing or damaged, or if another user could have written it."""
    path = _path(key)
    try:
        with path.open("rb") as file:
            status, stored = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if not _is_private(status) or checksum != _checksum(key, contents):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return contents


def write(key: str, contents: bytes) -> None:
    path = _path(key)
    try:
        for level in reversed(path.parents[:3]):
            level.mkdir(0o700, parents=True, exist_ok=True)
        replace_file(path, _checksum(key, contents) + contents)
        _trim(path.parent)
    except OSError as error:
        if folder() not in _warned_of:
            _warned_of.add(folder())
            warnings.warn(
                f"tilewright cannot keep kernels in {folder()} ({error.strerror}), so each process "
                f"will compile its own; {FOLDER_VARIABLE} names another folder",
                RuntimeWarning,
                stacklevel=2,
            )


def replace_file(path: Path, contents: bytes) -> None:
    """Readers see the old contents or the new. Only the user may read or write the file."""
    unfinished = path.with_name(os.urandom(8).hex() + _UNFINISHED)
    try:
        unfinished.touch(0o600, exist_ok=False)
        unfinished.write_bytes(contents)
        unfinished.replace(path)
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


def usage() -> tuple[int, int]:
    """The number of entries, and their bytes."""
    sizes = [status.st_size for shard in _shards() for _, status in _files(shard)]
    return len(sizes), sum(sizes)


def clear() -> None:
    for shard in _shards():
        for path, _ in _files(shard):
            path.unlink(missing_ok=True)


def _shards() -> list[Path]:
    return [folder() / "kernels" / digit for digit in _SHARDS]


def _path(key: str) -> Path:
    return folder() / "kernels" / key[0] / (key + _ENTRY)


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows keeps a user's folders private by other means
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & _OTHERS_MAY_WRITE


def _files(shard: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Ours only, with what a killed process left unfinished."""
    for path in shard.glob("*"):
        if path.suffix in (_ENTRY, _UNFINISHED):
            with contextlib.suppress(FileNotFoundError):  # another process has removed it
                yield path, path.stat()


def _trim(shard: Path) -> None:
    room = LIMIT_BYTES // len(_SHARDS)
    for path, status in sorted(_files(shard), key=lambda file: -file[1].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
