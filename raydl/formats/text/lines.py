"""Text: its lines, the JSON in them, and the format that has a row for each."""

import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from raydl.core.columns import Row
from raydl.data.traits import Traits
from raydl.errors import DataError
from raydl.formats.base import Block, Format, Record, in_blocks, one_by_one
from raydl.formats.opening import open_plain
from raydl.formats.options import Options
from raydl.formats.text.skipping import Grammar, Piece, Rest, skip_blocks
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File

MAX_JSON_DEPTH = 100
# Python takes 30 to 200 bytes for each, so a short text could fill the memory.
MAX_JSON_CONTAINERS = 4_000_000
MAX_JSON_VALUES = 16_000_000
_CHARACTERS_AT_ONCE = 1 << 20


class TextFormat(Format):
    """Every line is a row, a blank one too."""

    traits = Traits(row_noun="line")

    def _stored_blocks(self, number: int, fetcher: Fetcher) -> Iterator[Block]:
        return self._blocks_from(0, number, fetcher)

    def _blocks_from(self, start: int, number: int, fetcher: Fetcher) -> Iterator[Block]:
        file = self.files[number]
        grammar = Grammar(partial(self._records, file), self._starts)
        rest = skip_blocks(file, fetcher, self.options, grammar, start)
        rest = rest or Rest(open_plain(file, fetcher), 1, 0)
        records = grammar.records(lines(rest.plain, file, self.options, rest.line), rest.line)
        blocks = in_blocks(records, one_by_one(self._parse, self.traits.row_noun))
        return itertools.islice(blocks, start - rest.blocks, None)

    def _records(self, file: File, text: Iterator[str], first: int) -> Iterator[Record]:
        return (Record(number, len(line), line) for number, line in enumerate(text, first))

    def _starts(self, piece: Piece) -> np.ndarray:
        return np.arange(len(piece))

    def _parse(self, line: str) -> Row:
        require_utf8(line)
        return {"text": line.rstrip("\r\n")}


def parse_json(text: str | bytes) -> object:
    if len(text) > MAX_JSON_CONTAINERS:
        _check_counts(text if isinstance(text, str) else text.decode("latin-1"))
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"it is not JSON: {error.msg} at character {error.pos + 1}") from None
    except RecursionError:
        raise _too_deep() from None
    openers = ("[", "{") if isinstance(text, str) else (b"[", b"{")
    if sum(map(text.count, openers)) > MAX_JSON_DEPTH:  # type: ignore[arg-type]
        level = [value] if isinstance(value, dict | list) else []
        for _ in range(MAX_JSON_DEPTH):
            parts = (node.values() if isinstance(node, dict) else node for node in level)
            level = [each for part in parts for each in part if isinstance(each, dict | list)]
            if not level:
                return value
        raise _too_deep()
    return value


def _check_counts(text: str) -> None:
    bare = text.replace("\\\\", "").replace('\\"', "")
    if has_more_outside_quotes(bare, "[{", MAX_JSON_CONTAINERS):
        raise DataError(f"its JSON is past the limit of {MAX_JSON_CONTAINERS:,} lists and objects")
    if has_more_outside_quotes(bare, ",", MAX_JSON_VALUES):
        raise DataError(f"its JSON is past the limit of {MAX_JSON_VALUES:,} values")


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


def _too_deep() -> DataError:
    return DataError(f"its JSON is nested more than {MAX_JSON_DEPTH} levels deep")


def lines(plain: io.BufferedReader, file: File, options: Options, first: int = 1) -> Iterator[str]:
    """UTF-8 text. Bytes that are not stay as lone surrogates, to be found in their row."""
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
            check_size = partial(options.check_size, file, f"line {number}")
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
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise DataError("it is not UTF-8. Save the file as UTF-8") from None
