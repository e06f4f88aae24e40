"""The local disk, and whatever is mounted on it."""

import os
from collections.abc import Iterator
from pathlib import PurePath

from raydl.storage.retries import with_short_retry
from raydl.storage.stores.base import FIRST_SEEN, Entry, Skip, Store, Version, complete, has_settled


class LocalStore(Store):
    is_remote = False

    def stat(self, path: str) -> Entry | None:
        try:
            status = with_short_retry(lambda: os.stat(path), path)
        except FileNotFoundError:
            return None
        return Entry(path, None if os.path.isdir(path) else status.st_size, status.st_mtime_ns)

    def walk(self, root: str, skip: Skip, deep: bool = True) -> Iterator[Entry]:
        """Links are followed, except back into a folder that is being walked, or above it."""
        spellings = (PurePath(root), PurePath(os.path.realpath(root)))
        above = (path for own in spellings for path in (own, *own.parents))
        pending = [("", frozenset(_identity(os.stat(path)) for path in above))]
        while pending:
            folder, ancestors = pending.pop()
            for entry in _scan(os.path.join(root, folder)):
                if skip(entry.name):
                    continue
                try:
                    status = entry.stat()
                except OSError:
                    yield Entry(folder + entry.name, 0, is_dangling=True)
                    continue
                if entry.is_file():
                    yield Entry(folder + entry.name, status.st_size, status.st_mtime_ns)
                elif entry.is_dir() and _identity(status) not in ancestors:
                    yield Entry(folder + entry.name, None)
                    if deep:
                        pending.append((f"{folder}{entry.name}/", ancestors | {_identity(status)}))

    def read(self, file: Entry, offset: int, length: int | None) -> bytes:
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            self._check_size(file.path, file.size, status.st_size)
            if length is not None:
                self._check_version(file, status.st_mtime_ns)
            wanted = status.st_size if length is None else length
            data = os.pread(descriptor, wanted, offset)
            while len(data) < wanted:  # One call stops at 2 GB.
                more = os.pread(descriptor, wanted - len(data), offset + len(data))
                data += complete(more, 1)
            return data
        finally:
            os.close(descriptor)

    def version(self, file: Entry, in_parts: bool) -> Version:
        try:
            status = os.stat(file.path)
        except OSError:
            return None
        # Copying may keep a file's time of writing, but nothing keeps its time of change.
        found = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        is_as_listed = file.modified in (FIRST_SEEN, status.st_mtime_ns)
        return found if has_settled(status.st_ctime_ns) and (is_as_listed or not in_parts) else None


LOCAL = LocalStore()


def _scan(folder: str) -> list[os.DirEntry[str]]:
    return with_short_retry(lambda: list(os.scandir(folder)), folder)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
