"""Reads TFRecord files, whose checksummed records each hold an `Example` or `SequenceExample`."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from raydl.core.columns import Row
from raydl.data.traits import Traits
from raydl.errors import DataError
from raydl.formats.base import Format, LazyBlock, Parsed, Record, in_blocks, one_by_one
from raydl.formats.opening import open_plain
from raydl.formats.options import Options
from raydl.formats.tfrecord import proto
from raydl.formats.tfrecord.blocks import BlockParser
from raydl.formats.tfrecord.features import check_types
from raydl.formats.tfrecord.framing import FOOTER, HEADER, checksum, length_in
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File, Listing


class TFRecordFormat(Format):
    traits = Traits(row_noun="record", fields_may_differ=True)

    def __init__(self, files: Listing, options: Options) -> None:
        super().__init__(files, options)
        check_types(options.columns)
        self._parse_example = proto.Parser(options)
        self._parse_examples = BlockParser(options)

    def stored_blocks(self, number: int, fetcher: Fetcher, start: int = 0) -> Iterator[LazyBlock]:
        records = self._records(self.files[number], fetcher)
        return itertools.islice(in_blocks(records, self._parse_block, self.thinning), start, None)

    def parse(self, body: bytes) -> Row:
        """Makes a row of a record's data and footer."""
        data = body[: -FOOTER.size]
        if FOOTER.unpack_from(body, len(data))[0] != checksum(data):
            raise DataError("its checksum is wrong")
        return self._parse_example(data)

    def typed(self, parsed: Parsed) -> Parsed:
        """Only drops the filter's features, since parsing has filled and typed the others."""
        return parsed if self.options.filter is None else super().typed(parsed)

    def _refine_row(self, row: Any) -> Row:
        return {name: row[name] for name in self.options.columns or row}

    def _parse_block(self, records: list[Record]) -> Parsed:
        rows = self._parse_examples([record.raw for record in records])
        if rows is None:
            return one_by_one(self.parse, self.traits.row_noun)(records)
        return Parsed(rows, range(records[0].number, records[-1].number + 1))

    def _records(self, file: File, fetcher: Fetcher) -> Iterator[Record]:
        plain = open_plain(file, fetcher, self.thinning)
        offset = 0
        for number, header in enumerate(iter(partial(plain.read, HEADER.size), b"")):
            size = length_in(header)
            if size is not None and size > self.options.max_record_bytes:
                self.options.check_size(file, f"offset {offset}", size)
            body = b"" if size is None else plain.read(size + FOOTER.size)
            if size is None or len(body) < size + FOOTER.size:
                raise DataError(
                    f"{file} is cut off, damaged or no TFRecord file at offset {offset}."
                )
            yield Record(number, size, body)
            offset += len(header) + len(body)
