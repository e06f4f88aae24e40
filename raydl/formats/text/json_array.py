"""A JSON file that is one array has a row for each item. It is read in pieces, never whole."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from raydl.errors import DataError
from raydl.formats.base import LazyBlock, Record
from raydl.formats.opening import open_plain
from raydl.formats.options import Options
from raydl.formats.text.json_lines import JsonLinesFormat
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File, Listing
from raydl.storage.retries import RetryPolicy

_BYTES_AT_ONCE = 256 << 10
_BYTES_TO_TELL = 4096
_ARRAY_OF_ROWS = re.compile(rb"\s*\[\s*(\{|\]|$)")
_IS_MARK = np.isin(np.arange(256), list(b'"[]{},'))
_DEPTH_STEP = np.zeros(256, np.int8)
_DEPTH_STEP[list(b"[{")] = 1
_DEPTH_STEP[list(b"]}")] = -1


class JsonArrayFormat(JsonLinesFormat):
    """Rows are parsed as those of JSON Lines are, so an item that is no object is a bad row."""

    traits = replace(JsonLinesFormat.traits, row_noun="row")

    def stored_blocks(self, number: int, fetcher: Fetcher, start: int = 0) -> Iterator[LazyBlock]:
        file = self.files[number]
        plain = open_plain(file, fetcher, self.thinning)
        items = _items(plain, file, self.options, _BYTES_AT_ONCE // self.thinning)
        records = (
            Record(row, len(item), item.decode(errors="surrogateescape"))
            for row, item in enumerate(items)
        )
        return itertools.islice(self._in_blocks(records), start, None)

    def _grains_of(self, number: int) -> int:
        return 1  # From the middle of a file, nothing tells where an item begins.


def begins_with_an_array(files: Listing) -> bool:
    """Tells an array from JSON Lines, which are often named `.json` too."""
    file = files[int(np.argmax(files.sizes > 0))]
    with closing(Fetcher(RetryPolicy(3))) as fetcher:
        try:
            start = open_plain(file, fetcher, thinning=64).read(_BYTES_TO_TELL)
        except DataError:  # The reader of that file will report it.
            return False
    return bool(_ARRAY_OF_ROWS.match(start.removeprefix(codecs.BOM_UTF8)))


class _Scanner:
    """Finds the commas between an array's items, and its end, in the pieces that follow its `[`."""

    def __init__(self) -> None:
        self.has_ended = False
        self._depth = 0
        self._is_in_a_string = False
        self._is_escaped = False

    def ends_of_items(self, piece: bytes) -> list[int]:
        bare = b"_" + piece[1:] if self._is_escaped else piece
        bare = bare.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._is_escaped = bare.endswith(b"\\")
        codes = np.frombuffer(bare, np.uint8)
        places = np.flatnonzero(_IS_MARK.take(codes))
        if not len(places):
            return []
        marks = codes[places]
        is_quoted = (np.cumsum(marks == ord('"')) + self._is_in_a_string) % 2 == 1
        depths = self._depth + np.cumsum(_DEPTH_STEP[marks] * ~is_quoted)
        self._is_in_a_string = bool(is_quoted[-1])
        self._depth = int(depths[-1])
        commas = places[(marks == ord(",")) & ~is_quoted & (depths == 0)]
        outside = places[depths < 0]
        if not len(outside):
            return commas.tolist()
        self.has_ended = True
        return [*commas[commas < outside[0]].tolist(), int(outside[0])]


def _items(plain: io.BufferedReader, file: File, options: Options, size: int) -> Iterator[bytes]:
    """Yields the text of each item."""
    first = plain.read(_BYTES_TO_TELL).removeprefix(codecs.BOM_UTF8).lstrip()
    pieces = iter(lambda: plain.read(max(size, 1)), b"")
    if not (first := first or next(filter(None, map(bytes.lstrip, pieces)), b"")):
        return
    if not first.startswith(b"["):
        raise DataError(
            f"{file} is not one JSON array in UTF-8, as the first file is. Give files of another "
            "kind a source of their own."
        )
    scanner = _Scanner()
    begun = bytearray()
    row = 0
    for piece in itertools.chain([first[1:]], pieces):
        start = 0
        ends = scanner.ends_of_items(piece)
        for end in ends:
            item = bytes(begun) + piece[start:end]
            options.check_size(file, f"row {row}", len(item))
            is_last = scanner.has_ended and end == ends[-1]
            if item.strip() or not is_last:
                yield item
            begun.clear()
            start = end + 1
            row += 1
        if scanner.has_ended:
            if piece[start - 1 :].strip() != b"]" or any(map(bytes.strip, pieces)):
                raise DataError(
                    f"{file} is not one JSON array: after row {row - 1}, a bracket ends the array "
                    "but not the file."
                )
            return
        begun += piece[start:]
        options.check_size(file, f"row {row}", len(begun))
    raise DataError(
        f"{file} is cut off, or has a stray quote or bracket, at row {row} of its array."
    )
