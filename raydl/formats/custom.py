"""A user's own format: a function of a binary file, which yields rows or Arrow batches."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import pyarrow as pa

from raydl.core import tree
from raydl.formats.base import Block, Format, Parsed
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

    def _stored_blocks(self, number: int, fetcher: Fetcher) -> Iterator[Block]:
        count = 0
        parsed = self.parse(open_plain(self.files[number], fetcher))
        for is_table, run in itertools.groupby(parsed, _is_table):
            while items := list(itertools.islice(run, 1 if is_table else _ROWS_A_BLOCK)):
                rows = pa.table(items[0]) if is_table else list(map(tree.as_sample, items))
                yield partial(Parsed, rows, range(count, count + len(rows)))
                count += len(rows)


def _is_table(item: object) -> bool:
    return isinstance(item, pa.Table | pa.RecordBatch)
