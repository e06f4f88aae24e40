"""A user's own format is a function of a binary file, which yields rows or Arrow batches."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import pyarrow as pa

from raydl.core import tree
from raydl.core.columns import Row
from raydl.formats.base import BYTES_A_BLOCK, Format, LazyBlock, Parsed
from raydl.formats.opening import open_plain
from raydl.formats.options import Options
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import Listing

_ROWS_A_BLOCK = 64  # Few, since they may be of any size.

Parse = Callable[[io.BufferedReader], Iterable[object]]


class CustomFormat(Format):
    runs_user_code = True

    def __init__(self, files: Listing, options: Options, parse: Parse) -> None:
        super().__init__(files, options)
        self.parse = parse

    def held_bytes(self) -> int:
        return min(int(self.files.sizes.max()), BYTES_A_BLOCK)

    def stored_blocks(self, number: int, fetcher: Fetcher, start: int = 0) -> Iterator[LazyBlock]:
        return itertools.islice(self._all_blocks(number, fetcher), start, None)

    def _all_blocks(self, number: int, fetcher: Fetcher) -> Iterator[LazyBlock]:
        count = 0
        for rows in _cut(self.parse(open_plain(self.files[number], fetcher))):
            yield partial(Parsed, rows, range(count, count + len(rows)))
            count += len(rows)


def _cut(parsed: Iterable[object]) -> Iterator[pa.Table | list[Row]]:
    """Each Arrow batch is a block of its own, and single rows are put together."""
    for are_tables, items in itertools.groupby(parsed, _is_table):
        if are_tables:
            yield from map(pa.table, items)
            continue
        while rows := list(itertools.islice(items, _ROWS_A_BLOCK)):
            yield [tree.as_sample(row) for row in rows]


def _is_table(item: object) -> bool:
    return isinstance(item, pa.Table | pa.RecordBatch)
