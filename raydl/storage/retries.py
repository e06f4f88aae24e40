"""Transient errors are retried for a while. Permanent ones are raised at once."""

import errno
import logging
import random
import re
import time
from collections.abc import Callable, Mapping
from datetime import timezone
from email.utils import parsedate_to_datetime
from typing import TypeVar

from raydl.errors import MissingFileError, RaydlError, StorageError, describe
from raydl.redaction import redact

T = TypeVar("T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_PATIENCE = 600.0  # Seconds. The Hugging Face Hub counts requests in windows of five minutes.
_NOTICEABLE_PAUSE = 5.0
_USED_UP_LIMIT = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)")  # In a RateLimit header.
# Arrow reports most of an object store's answers as a plain OSError.
_MISSING = re.compile(r"(Error |Status\()(NO_SUCH_(KEY|BUCKET)|\w*NOT_FOUND)|Bucket '.*' not found")
_DENIED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED|UNAUTHENTICATED"
    r"|HTTP status 40[013]"
)
# A HEAD's answer has no body and Arrow drops a GET's, so a bare 400 may be all that shows.
_EXPIRED = re.compile(
    r"ExpiredToken|EXPIRED_TOKEN|TokenRefreshRequired|(?i:token has expired)"
    r"|HTTP status 400\) during (Head|GetObject)|\[Errno 22\] Bad Request"
)
_FOLDER = re.compile(r"Not a regular file|is a directory")
_jitter = random.SystemRandom()  # Not the global generator, which belongs to the user.
_announced_until = 0.0

logger = logging.getLogger("raydl")


class TransientError(ConnectionError):
    """A store knows that this may pass, whatever its text says."""

    pause = 0.0  # The least seconds before another attempt.


class RetryPolicy:
    """Retries with growing pauses, for at most `seconds` a fault.

    Pauses that a server asks for come on top of that, up to `patience` seconds in all.
    """

    def __init__(self, seconds: float, patience: float = _PATIENCE) -> None:
        self.seconds = seconds
        self.patience = patience
        self.count = 0

    @classmethod
    def within(cls, timeout: float) -> "RetryPolicy":
        """Gives up before the consumer does, since its error can name the file."""
        return cls(0.8 * timeout, patience=0)

    def stop(self) -> None:
        """Ends any retrying that is under way."""
        self.seconds = 0
        self.patience = 0

    def retrying(
        self, attempt: Callable[[], T], name: str, only: Callable[[Exception], bool] | None = None
    ) -> T:
        """`name` is what `attempt` reads. With `only`, other errors are none of the storage's."""
        backoff = _FIRST_PAUSE
        first_fault = None
        granted = 0.0
        while True:
            try:
                return attempt()
            except (RaydlError, MemoryError):
                raise
            except Exception as error:  # fsspec's clients raise classes of their own.
                asked = 0.0
                if isinstance(error, TransientError):
                    asked = error.pause
                elif not has_expired(error):
                    _raise_if_permanent(error, name, only)
                pause = asked + backoff * _jitter.uniform(0.5, 1)
                if asked:
                    granted = min(granted + pause, self.patience)
                first_fault = first_fault or time.monotonic()
                left = first_fault + self.seconds + granted - time.monotonic()
                if asked and left < asked:
                    advice = "" if self.patience else ", or raise Readers(timeout=...)"
                    raise StorageError(
                        f"Cannot read {name}: {describe(error)}. The server asks for a pause of "
                        f"{asked:.0f} s, and there is no time left for it. Try later{advice}."
                    ) from error
                if left <= 0:
                    raise StorageError(
                        f"Cannot read {name}, after trying for {self.seconds:g} s: "
                        f"{describe(error)}"
                    ) from error
            self.count += 1
            _announce(name, asked)
            time.sleep(min(pause, left))
            backoff = min(2 * backoff, _LONGEST_PAUSE)


def with_short_retry(attempt: Callable[[], T], name: str) -> T:
    """For listing: a person is waiting, and a wrong address is likelier than an outage."""
    return RetryPolicy(3).retrying(attempt, name)


def error_for_status(status: int, headers: Mapping[str, str]) -> OSError:
    """For an HTTP status other than success."""
    message = f"HTTP status {status}"
    if status in (404, 410):
        return FileNotFoundError(message)
    if 400 <= status < 500 and status not in (408, 425, 429):
        return PermissionError(message)
    error = TransientError(message)
    error.pause = _pause_asked_for({name.lower(): value for name, value in headers.items()})
    return error


def _pause_asked_for(headers: Mapping[str, str]) -> float:
    retry_after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        return float(retry_after)
    if until := _time_of(retry_after):
        now = _time_of(headers.get("date", "")) or time.time()  # The server's clock may differ.
        return max(until - now, 0)
    limit = _USED_UP_LIMIT.search(headers.get("ratelimit", ""))
    return float(limit[1]) if limit else 0


def _time_of(date: str) -> float | None:
    try:
        parsed = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return parsed.replace(tzinfo=parsed.tzinfo or timezone.utc).timestamp()


def _announce(name: str, pause: float) -> None:
    """Explains a long pause, once for all the threads that share it."""
    global _announced_until
    if pause >= _NOTICEABLE_PAUSE and time.monotonic() >= _announced_until:
        _announced_until = time.monotonic() + pause
        logger.warning("The server of %s asks for a pause of %.0f s. Waiting.", redact(name), pause)


def has_expired(error: Exception) -> bool:
    """Whether the credentials have, which their provider may renew."""
    return isinstance(error, OSError) and bool(_EXPIRED.search(str(error)))


def is_denied(error: BaseException) -> bool:
    """Whether the error, or the one that caused it, says that access is forbidden."""
    by_type = isinstance(error, PermissionError) or isinstance(error.__cause__, PermissionError)
    return by_type or bool(_DENIED.search(str(error)))


def is_missing(error: Exception) -> bool:
    codes = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
    # Other libraries, such as ssl, give `errno` numbers of their own.
    by_code = type(error).__module__ == "builtins" and getattr(error, "errno", None) in codes
    return isinstance(error, FileNotFoundError) or by_code or bool(_MISSING.search(str(error)))


def _raise_if_permanent(
    error: Exception, name: str, only: Callable[[Exception], bool] | None
) -> None:
    if not only and (isinstance(error, IsADirectoryError) or _FOLDER.search(str(error))):
        raise MissingFileError(f"{name} is a folder, not a file.") from error
    if is_denied(error):
        raise StorageError(f"Cannot read {name}: {describe(error)}") from error
    if not only(error) if only else isinstance(error, ValueError | TypeError):
        raise error
    if is_missing(error):
        raise MissingFileError(f"{name} does not exist.") from error
