"""What every store offers, and how a file's version is written down."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from raydl.errors import FileChangedError

if TYPE_CHECKING:
    from raydl.storage.dataset_card import Subset
    from raydl.storage.stores.url_list import UrlList

CONNECTIONS = 64
FIRST_SEEN = -1  # In the place of a file's time: whatever it is at the first read.
_SECOND = 10**9

Skip = Callable[[str], bool]
Version = tuple[int | None, ...] | None  # None if it cannot be told.


class Entry(NamedTuple):
    path: str
    size: int | None  # None for a folder.
    modified: int = 0  # A time in nanoseconds, or below FIRST_SEEN the hash of an ETag.
    is_dangling: bool = False  # A link to nothing.


class Commit(NamedTuple):
    """The version of a repository that a source reads."""

    repository: str  # Its URI, without a revision.
    id: str
    # Digests of the source's files, if it has listed them.
    names: str | None = None
    contents: str | None = None


class Store(ABC):
    is_remote: bool
    is_service = False  # It shows every host the same files, and may charge for each request.
    can_list = True
    scheme = ""  # Goes before a path in messages.
    url_list: "UrlList | None" = None  # If its files are URLs, which may fail one by one.

    def __init__(self) -> None:
        self._first_seen: dict[str, int] = {}

    @abstractmethod
    def stat(self, path: str) -> Entry | None: ...

    @abstractmethod
    def walk(self, root: str, skip: Skip, deep: bool = True) -> Iterator[Entry]:
        """Files and folders below `root`, by relative path, but none under a skipped name."""

    @abstractmethod
    def read(self, file: Entry, offset: int, length: int | None) -> bytes:
        """One attempt at a range, or at a whole file. `file` is as it was listed, if it was."""

    @abstractmethod
    def version(self, file: Entry, in_parts: bool) -> Version:
        """Differs once the file has been written again. Any trouble is left for reading to find."""

    def stat_once(self, path: str) -> Entry | None:
        """Does what `stat` does, but leaves retrying to the caller."""
        return self.stat(path)

    def pin(self, path: str) -> None:
        """Fixes the commit of the repository that the path lies in, if it lies in one."""

    def require_fixed(self, path: str) -> None:
        """Raises `StorageError` if readers that each `pin` the path could get other commits."""

    def commits(self) -> list[Commit]:
        """Returns those that it has pinned."""
        return []

    def subset_at(self, path: str) -> "Subset | None":
        """Returns the files that the store itself says a path stands for, if it says."""
        return None

    def has_ranges(self, path: str) -> bool:
        """Without them, reading backwards means starting over."""
        return True

    def index_name(self, path: str) -> str:
        return self.scheme + path

    def forget(self) -> None:
        """Trust no file that was checked before."""

    def _check_size(self, path: str, listed: int | None, found: int | None) -> None:
        if listed not in (None, found):
            raise FileChangedError(
                f"{self.scheme}{path} has changed since it was listed: it had {listed} bytes and "
                f"now has {found}. Build the source again."
            )

    def _check_version(self, file: Entry, found: int) -> None:
        """For reading in parts, since offsets into the old bytes mean nothing in the new."""
        listed = file.modified
        if listed == FIRST_SEEN:
            listed = self._first_seen.setdefault(file.path, found)
        # S3 lists a time to the millisecond, and gives the same one to the second on request.
        precision = 1 if listed % _SECOND and found % _SECOND else _SECOND
        are_alike = listed and found and (listed < 0) == (found < 0)  # Two times, or two ETags.
        if are_alike and abs(listed - found) >= (precision if found > 0 else 1):
            raise FileChangedError(
                f"{self.scheme}{file.path} has changed since it was listed: it was written again. "
                "Build the source again."
            )


def as_modified(etag: object, written: object) -> int:
    """The ETag if there is one, since it also tells apart two writes in one second."""
    if tag := str(etag or "").removeprefix("W/").strip('"'):
        return FIRST_SEEN - 1 - (xxhash.xxh3_64_intdigest(tag.encode()) >> 2)
    if isinstance(written, str):
        written = _parse_time(written)
    if isinstance(written, datetime):
        written = written.replace(tzinfo=written.tzinfo or timezone.utc).timestamp()
    if not isinstance(written, int | float) or written <= 0:
        return 0
    while written >= 2**33:  # Some stores count in smaller units than seconds.
        written /= 1000
    return int(written * _SECOND)


def has_settled(changed: int) -> bool:
    """Until the file's clock has ticked, another change would get the same time."""
    return abs(time.time_ns() - changed) > (_SECOND // 50 if changed % _SECOND else 2 * _SECOND)


def complete(data: bytes, least: int) -> bytes:
    if len(data) < least:
        raise OSError(f"the read ended after {len(data)} bytes")
    return data


def _parse_iso_time(text: str) -> datetime:
    """Python 3.10 knows no "Z", and takes a fraction only if it has three or six digits."""
    text = re.sub(r"\.(\d+)", lambda digits: f".{digits[1]:0<6.6}", text)
    return datetime.fromisoformat(re.sub("Z$", "+00:00", text))


def _parse_time(text: str) -> datetime | None:
    for parse in (_parse_iso_time, parsedate_to_datetime):
        try:
            return parse(text)
        except ValueError:
            continue
    return None
