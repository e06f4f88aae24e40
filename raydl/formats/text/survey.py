"""JSON Lines and CSV have no schema, so rows from the start of their files stand in for one.

The rows depend on nothing but the files, so every process that builds the source finds the same.
"""

import contextlib
import itertools

import numpy as np
import pyarrow as pa

from raydl.core.variety import Picker
from raydl.data import arrow
from raydl.errors import ArgumentError, DataError
from raydl.formats.base import Format, Found, Parsed
from raydl.storage.fetcher import Fetcher
from raydl.storage.retries import RetryPolicy
from raydl.storage.threads import in_parallel

# Of all files together. Each of the chosen files gives at least one block.
_ROWS = 32_768
_BYTES = 8 << 20
_FILES = 8
_SMALL_FILES = 256  # If together they are within the bytes.
_ROWS_A_TRAIT = 16  # More than one, since `preprocess` may drop some.


def first_blocks(format: Format) -> list[Found]:
    """Parses the first blocks of some files, which are spread evenly over the listing."""
    files = format.files
    filled = np.flatnonzero(files.sizes)
    most = _SMALL_FILES if files.sizes.sum() <= _BYTES else _FILES
    places = np.linspace(0, len(filled) - 1, min(len(filled), most))
    chosen = filled[places.round().astype(int)].tolist()

    def of_file(file: int) -> list[Found]:
        found = []
        rows_left = _ROWS // len(chosen)
        bytes_left = _BYTES // len(chosen)
        with contextlib.suppress(DataError):  # The reader of that file will report it.
            for parse in format.stored_blocks(file, fetcher):
                parsed = parse()
                found.append(Found(file, parsed))
                rows_left -= len(parsed.numbers)
                bytes_left -= parsed.rough_size()
                if min(rows_left, bytes_left) <= 0:
                    break
        return found

    with contextlib.closing(Fetcher(RetryPolicy(3))) as fetcher:
        return list(itertools.chain.from_iterable(in_parallel(of_file, chosen)))


def examples(format: Format, blocks: list[Found]) -> list[Found]:
    """Keeps a few rows for each way in which the rows differ, refined as the options say."""
    picker = Picker(_ROWS_A_TRAIT)
    kept = []
    for file, stored in blocks:
        with contextlib.suppress(ArgumentError, DataError):  # The reader will report it.
            parsed = format.filtered(stored)
            places = _candidates(parsed)
            rows = parsed.take(places).rows
            if isinstance(rows, pa.Table):
                rows = arrow.to_columns(rows, format.nulls).rows()
            if chosen := list(itertools.compress(places, map(picker.accepts, rows))):
                kept.append(Found(file, format.typed(parsed.take(chosen))))
    return kept


def _candidates(parsed: Parsed) -> list[int]:
    """In a table, only a null can make a row differ from the first ones."""
    places = range(len(parsed.numbers))
    if isinstance(parsed.rows, list):
        return list(places)
    chosen = set(places[:_ROWS_A_TRAIT])
    for column in parsed.rows.columns:
        if column.null_count and not pa.types.is_floating(column.type):
            chosen.update(np.flatnonzero(column.is_null())[:_ROWS_A_TRAIT].tolist())
    return sorted(chosen)
