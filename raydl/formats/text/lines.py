"""Reads the lines of a UTF-8 file, within the limit on the size of a record."""

import io
import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial

from raydl.errors import DataError
from raydl.formats.base import BY_OFFSET
from raydl.formats.options import Options
from raydl.storage.listing import File

_CHARACTERS_AT_ONCE = 1 << 20


def has_more_outside_quotes(text: str, marks: str, most: int) -> bool:
    """Tells whether the text has more than `most` of these characters outside double quotes."""
    if sum(map(text.count, marks)) <= most:
        return False
    quotes = 0
    for start in range(0, len(text), _CHARACTERS_AT_ONCE):
        parts = text[start : start + _CHARACTERS_AT_ONCE].split('"')
        outside = "".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        most -= sum(map(outside.count, marks))
        if most < 0:
            return True
    return False


def lines(plain: io.BufferedReader, file: File, options: Options, first: int = 1) -> Iterator[str]:
    """Yields the lines. Bytes that are not UTF-8 become lone surrogates, to be found by row."""
    encoding = "utf-8-sig" if first == 1 else "utf-8"
    text = io.TextIOWrapper(plain, encoding, "surrogateescape", newline="")
    most = min(_CHARACTERS_AT_ONCE, options.max_record_bytes + 1)
    read = partial(text.readline, most)
    following = ""
    for number in itertools.count(first):
        line = following or read()
        following = ""
        if not line:
            return
        if number == 1 and _is_binary(line):
            raise DataError(f"{file} is not UTF-8 text; perhaps it is UTF-16. Save it as UTF-8.")
        if len(line) == most:
            place = f"line {number}" if first < BY_OFFSET else "a line"
            check_size = partial(options.check_size, file, place)
            line, following = _long_line(line, read, check_size)
        yield line


def _is_binary(line: str) -> bool:
    """Text may hold a stray NUL. In UTF-16 they are frequent, or follow bytes that are no UTF-8."""
    nuls = line.count("\0")
    return nuls > 0 and (4 * nuls > len(line) or re.search("[\udc80-\udcff]", line) is not None)


def _long_line(
    piece: str, read: Callable[[], str], check_size: Callable[[int], None]
) -> tuple[str, str]:
    """Reads on to the line's end. Returns the line, and any start of the next that was read."""
    pieces = []
    size = 0
    while True:
        pieces.append(piece)
        size += len(piece) if piece.isascii() else len(piece.encode(errors="surrogateescape"))
        check_size(size)
        last = piece[-1]
        piece = "" if last == "\n" else read()
        if not piece or (last == "\r" and piece != "\n"):
            return "".join(pieces), piece


def require_utf8(text: str) -> None:
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError:
        raise DataError("it is not UTF-8. Save the file as UTF-8") from None
