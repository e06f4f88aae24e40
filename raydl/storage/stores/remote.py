"""What all remote stores share: asking whether a file has changed costs a request."""

import time
from abc import abstractmethod
from typing import Any

from raydl.storage.retries import with_short_retry
from raydl.storage.stores.base import FIRST_SEEN, Entry, Store, Version, has_settled

_QUICK_STAT = 0.002
_MOST_TRUSTED = 1 << 16


class RemoteStore(Store):
    is_remote = True

    def __init__(self, scheme: str, seconds_between_stats: float) -> None:
        super().__init__()
        self.scheme = scheme
        self._seconds_between_stats = seconds_between_stats
        self._trusted_until: dict[Entry, float] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trusted_until": {}}

    @abstractmethod
    def address(self, path: str) -> str:
        """Tells a file from those of every other store, whatever the credentials."""

    @abstractmethod
    def stat_once(self, path: str) -> Entry | None: ...

    def stat(self, path: str) -> Entry | None:
        return with_short_retry(lambda: self.stat_once(path), self.scheme + path)

    def version(self, file: Entry, in_parts: bool) -> Version:
        try:
            if in_parts:
                self._check_now_and_then(file)
                return (file.size, file.modified) if file.modified else None
            found = self._stat_file(file.path)
        except Exception:
            return None
        is_known = found.modified and has_settled(found.modified)
        return (found.size, found.modified) if is_known else None

    def with_version(self, file: Entry) -> Entry:
        """One attempt to fill in what no listing has said of a file."""
        if file.size is None:
            return self._stat_file(file.path)
        if file.modified not in (0, FIRST_SEEN):
            return file
        if file.path not in self._first_seen:
            self._check_now_and_then(file._replace(modified=FIRST_SEEN))
        return file._replace(modified=self._first_seen[file.path])

    def forget(self) -> None:
        self._trusted_until.clear()

    def _stat_file(self, path: str) -> Entry:
        if (found := self.stat_once(path)) is None:
            raise FileNotFoundError(path)
        if found.size is None:
            raise IsADirectoryError(path)
        return found

    def _check_now_and_then(self, file: Entry) -> None:
        if (started := time.monotonic()) < self._trusted_until.get(file, 0):
            return
        found = self._stat_file(file.path)
        self._check_size(file.path, file.size, found.size)
        self._check_version(file, found.modified)
        # Where asking is quick and free, it is done at every read.
        if self.is_service or time.monotonic() - started > _QUICK_STAT:
            if len(self._trusted_until) >= _MOST_TRUSTED:
                self.forget()
            self._trusted_until[file] = started + self._seconds_between_stats
