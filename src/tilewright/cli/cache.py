"""`tilewright cache`: what is kept on disk, and clearing it."""

from typing import Annotated

import typer

from tilewright.errors import ArgumentError
from tilewright.runtime import disk, tuning_file


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete the compiled kernels. Tuning results stay.")
    ] = False,
    clear_tuning: Annotated[
        bool, typer.Option("--clear-tuning", help="Delete the tuning results.")
    ] = False,
) -> None:
    """Show the disk cache's folder and size, or clear it."""
    try:
        if clear:
            disk.clear()
        if clear_tuning:
            tuning_file.path().unlink(missing_ok=True)
        entries, size_bytes = disk.usage()
    except OSError as error:
        raise ArgumentError(f"cannot use {error.filename}: {error.strerror}") from None
    mebibytes = f"{size_bytes / 2**20:.1f} of at most {disk.LIMIT_BYTES // 2**20} MiB"
    print(f"folder   {disk.folder()}")
    print(f"kernels  {entries} entries, {mebibytes}")
    print(f"tuning   {len(tuning_file.read(tuning_file.path()))} entries in {tuning_file.path()}")
