"""A sample that went wrong travels on as a value, so that its neighbours are not disturbed."""

import errno
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raydl.errors import (
    ArgumentError,
    BadImage,
    BadMedia,
    DataError,
    RaydlError,
    SampleError,
    StorageError,
    describe,
)
from raydl.redaction import redact_causes

_FAULTY_STORAGE = {
    errno.EIO,
    errno.ESTALE,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOSPC,
    errno.ENOTCONN,
}
_FAULTY_STORAGE |= {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
_LIBRARY_NAMES = ("ConnectionError", "Timeout", "TimeoutError")  # In requests, botocore and others.

# raydl raises these for what a sample holds. An ArgumentError means that a step does not fit it.
SAMPLE_ERRORS = (ArgumentError, BadImage, BadMedia, DataError)


class NeedsArgument(RaydlError):
    """The sample is sound, but an argument must say how to read it. So it is never replaced.

    The message goes on from "Sample 7".
    """


@dataclass(frozen=True)
class Failure:
    error: Exception
    file: str | None = None  # One that the sample refers to, and its source does not know of.

    def __post_init__(self) -> None:
        # A traceback holds the frames that hold this failure, and their whole batch. Only a full
        # garbage collection would free that cycle. For a damaged file, the message says it all.
        if not isinstance(self.error, BadImage | BadMedia):
            return
        link: BaseException | None = self.error
        while link is not None and link.__traceback__:
            link.__traceback__ = None
            link.__context__ = None
            link = link.__cause__

    def of_sample(self, index: int, file: str | None) -> SampleError:
        files = ", ".join(filter(None, (file, self.file)))
        error = SampleError(index, files or None, describe(self.error))
        redact_causes(self.error)
        error.__cause__ = self.error
        return error


def is_transient(error: Exception) -> bool:
    """Whether a user's code failed because of the disk or the network, and not the sample."""
    by_name = any(kind.__name__ in _LIBRARY_NAMES for kind in type(error).__mro__)
    by_number = isinstance(error, OSError) and error.errno in _FAULTY_STORAGE
    return (
        by_name or by_number or (isinstance(error, OSError) and "NETWORK_CONNECTION" in str(error))
    )


def is_fault_of_sample(error: Exception) -> bool:
    is_of_machine = isinstance(error, MemoryError | PermissionError | StorageError)
    return not (is_of_machine or is_transient(error))


def attempt(function: Callable[..., Any], *arguments: object) -> Any:
    """The result, or a `Failure`. What is no fault of the sample is raised."""
    try:
        return function(*arguments)
    except Exception as error:
        if not is_fault_of_sample(error):
            raise
        return Failure(error)
