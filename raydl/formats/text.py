"""The lines of a text file."""

import io
from collections.abc import Iterator
from functools import partial

from raydl.errors import DataError
from raydl.formats.blocks import Options
from raydl.storage.listing import File


def lines(plain: io.BufferedReader, file: File, options: Options) -> Iterator[str]:
    """UTF-8 text. Bytes that are not stay as lone surrogates, to be found in their row."""
    text = io.TextIOWrapper(plain, "utf-8-sig", "surrogateescape", newline="")
    for number, line in enumerate(
        iter(partial(text.readline, options.max_record_bytes + 1), ""), 1
    ):
        if number == 1 and "\0" in line:
            raise DataError(f"{file} is not UTF-8 text; perhaps it is UTF-16. Save it as UTF-8.")
        if len(line) > options.max_record_bytes:
            options.check_size(file, f"line {number}", len(line))
        yield line


def require_utf8(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise DataError("it is not UTF-8. Save the file as UTF-8") from None
