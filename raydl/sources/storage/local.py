"""The local disk."""

import os
from collections.abc import Callable, Iterator

from raydl.errors import StorageError


def walk(root: str, skip: Callable[[str], bool]) -> Iterator[tuple[str, int | None]]:
    """Every file below `root` with its size, and every folder with `None`, by relative path.

    Links are followed, except back into a folder that is being walked.
    """
    pending = [("", frozenset([_identity(os.stat(root))]))]
    while pending:
        folder, ancestors = pending.pop()
        try:
            entries = list(os.scandir(os.path.join(root, folder)))
        except OSError as error:
            raise StorageError(f"Cannot list {error.filename}: {error.strerror}.") from error
        for entry in entries:
            if skip(entry.name):
                continue
            try:
                status = entry.stat()
            except OSError:  # A broken link. Reading it will say so, by name.
                yield folder + entry.name, 0
                continue
            if entry.is_file():
                yield folder + entry.name, status.st_size
            elif entry.is_dir() and _identity(status) not in ancestors:
                yield folder + entry.name, None
                pending.append((f"{folder}{entry.name}/", ancestors | {_identity(status)}))


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
