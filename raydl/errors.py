"""Everything that raydl raises or warns about. All errors can be imported from here."""

import sys
import warnings

from raydl.redaction import redact, redact_causes

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "BadImage",
    "BadMedia",
    "CacheError",
    "DataError",
    "FileChangedError",
    "GpuError",
    "MissingExtraError",
    "MissingFileError",
    "OutOfRangeError",
    "PathError",
    "RaydlError",
    "RaydlWarning",
    "SampleError",
    "StalledError",
    "StateMismatchError",
    "StorageError",
    "TooManyBadSamples",
]


class RaydlError(Exception):
    """The base of every error that raydl raises. Its message hides passwords and URL signatures.

    Example:
        try:
            sources.ImageFolder("no/such/folder")
        except raydl.RaydlError as error:
            print(error)
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in args))
        redact_causes(sys.exc_info()[1])


class ArgumentError(RaydlError, ValueError):
    """An argument has a value that cannot work."""


class ArgumentTypeError(RaydlError, TypeError):
    """An argument, or a call, is of the wrong kind."""


class PathError(ArgumentError, FileNotFoundError):
    """A path leads to no data."""


class OutOfRangeError(RaydlError, IndexError):
    """An index lies past the end of a source or a plan."""


class StorageError(RaydlError, OSError):
    """The disk or the network failed. The sample itself may be fine."""


class MissingFileError(StorageError, FileNotFoundError):
    """A file that a source refers to is not there."""


class FileChangedError(StorageError):
    """A file is no longer what it was when the source was built."""


class DataError(RaydlError, ValueError):
    """A file is damaged, or does not fit the others."""


class BadImage(RaydlError):
    """The bytes are no image, or a damaged one."""


class BadMedia(RaydlError):
    """The bytes are no video or audio file, or a damaged one."""


class MissingExtraError(RaydlError, ImportError):
    """A feature needs a package that is not installed."""


class TooManyBadSamples(RaydlError):
    """Replacing bad samples would leave little of the data."""


class CacheError(StorageError):
    """Shared memory is too small for the cache."""


class GpuError(RaydlError, RuntimeError):
    """There is no GPU, or it does not work."""


class StalledError(RaydlError, TimeoutError):
    """Something awaited did not come in time."""


class SampleError(RaydlError):
    """One sample could not be read or transformed.

    `index` is its place in the loader's source, `file` the file it lies in (or `None`), and
    `cause` says what went wrong. In a `Mix` of named sources, `source` is the name of its own.

    Example:
        try:
            next(iter(loader))
        except raydl.SampleError as error:
            print(error.index, error.file, error.cause)
    """

    def __init__(self, index: int, file: str | None, cause: str, source: str | None = None) -> None:
        where = f" ({file})" if file else ""
        if source:
            where += f" of source {source}"
        super().__init__(f"Sample {index}{where} is bad: {cause}")
        self.index = index
        self.file = file
        self.cause = redact(cause)
        self.source = source

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.index, self.file, self.cause, self.source), self.__dict__


class StateMismatchError(RaydlError, ValueError):
    """A saved state does not fit the loader. The message gives the saved and the current value.

    Example:
        try:
            loader.load_state_dict(state)
        except raydl.StateMismatchError:
            loader.load_state_dict(state, strict=False)
    """


class RaydlWarning(UserWarning):
    """The category of raydl's warnings.

    Example:
        warnings.filterwarnings("error", category=raydl.RaydlWarning)
    """


def warn(message: str) -> None:
    warnings.warn(redact(message), RaydlWarning, stacklevel=3)


def describe(error: BaseException) -> str:
    """An exception in one phrase. raydl's own messages need no class name in front."""
    if isinstance(error, RaydlError):
        return str(error)
    return redact(f"{type(error).__name__}: {error}")
