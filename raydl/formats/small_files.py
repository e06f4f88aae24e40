"""Reads the many small files that hold a dataset's labels, while its source is built."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing

from raydl.errors import DataError
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File

_FILES_AT_ONCE = 1024


def contents_of(files: Sequence[File]) -> Iterator[bytes]:
    with closing(Fetcher()) as fetcher:
        for start in range(0, len(files), _FILES_AT_ONCE):
            yield from fetcher.read([Span(file) for file in files[start : start + _FILES_AT_ONCE]])


def lines_of(content: bytes, file: File) -> list[str]:
    try:
        return content.decode(json.detect_encoding(content)).splitlines()
    except UnicodeError as error:
        raise DataError(f"{file} is not text in UTF-8: {error}.") from None
