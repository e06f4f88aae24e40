"""Passing faults are retried for a while. Lasting ones are raised at once."""

import errno
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from raydl.errors import MissingFileError, RaydlError, StorageError, describe

T = TypeVar("T")
READING_SECONDS = 120.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_LASTING = (PermissionError, IsADirectoryError)
# Arrow reports most of an object store's answers as a plain OSError.
_MISSING = re.compile(r"NO_SUCH_(KEY|BUCKET)|RESOURCE_NOT_FOUND|NOT_FOUND|Bucket '.*' not found")
_DENIED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED|UNAUTHENTICATED"
    r"|HTTP status 40[013]|Not a regular file"
)
_jitter = random.SystemRandom()  # Not the global generator, which belongs to the user.


def retrying(
    attempt: Callable[[], T],
    name: str,
    seconds: float | None = None,
    on_retry: Callable[[], None] = lambda: None,
) -> T:
    """`name` is the file or folder that `attempt` reads."""
    pause, deadline = _FIRST_PAUSE, None
    while True:
        try:
            return attempt()
        except (RaydlError, MemoryError, ValueError, TypeError):
            raise
        except Exception as error:  # fsspec's clients raise classes of their own.
            if _is_missing(error):
                raise MissingFileError(f"{name} does not exist.") from error
            if isinstance(error, _LASTING) or _DENIED.search(str(error)):
                raise StorageError(f"Cannot read {name}: {describe(error)}") from error
            patience = READING_SECONDS if seconds is None else seconds
            deadline = deadline or time.monotonic() + patience
            if time.monotonic() > deadline:
                raise StorageError(
                    f"Cannot read {name}, after trying for {patience:g} s: {describe(error)}"
                ) from error
        on_retry()
        time.sleep(pause * _jitter.uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE)


def _is_missing(error: Exception) -> bool:
    codes = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
    by_kind = isinstance(error, FileNotFoundError) or getattr(error, "errno", None) in codes
    return by_kind or bool(_MISSING.search(str(error)))
