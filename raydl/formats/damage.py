"""Names the file when a format's library fails on it."""

import contextlib
from collections.abc import Iterator

from raydl.errors import DataError, RaydlError


@contextlib.contextmanager
def as_data_error(place: object, part: str | None = None) -> Iterator[None]:
    try:
        yield
    except (RaydlError, MemoryError):
        raise
    except Exception as error:  # Faults of the storage are raydl's own errors by now.
        where = f" in {part}" if part else ""
        raise DataError(f"{place} is damaged{where}: {error}") from error
