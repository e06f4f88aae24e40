"""TFRecord files: checksummed records, each an `Example` or a `SequenceExample`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.data.traits import Traits
from raydl.errors import DataError, describe
from raydl.formats.archive import ArchiveData
from raydl.formats.base import LazyBlock, Format, Record, in_blocks, one_by_one
from raydl.formats.compression import refuse_if_compressed
from raydl.formats.opening import open_plain
from raydl.formats.options import Options
from raydl.formats.tfrecord import proto
from raydl.formats.tfrecord.framing import FOOTER, HEADER, checksum, length_in
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.index_cache import Index, indexes, open_for_scan
from raydl.storage.listing import File, Listing


class TFRecordFormat(Format):
    traits = Traits(row_noun="record", fields_may_differ=True)

    def __init__(self, files: Listing, options: Options) -> None:
        super().__init__(files, options)
        proto.check_types(options.columns)
        self._parse_example = proto.Parser(options)

    def _stored_blocks(self, number: int, fetcher: Fetcher) -> Iterator[LazyBlock]:
        records = self._records(self.files[number], fetcher)
        return in_blocks(records, one_by_one(self.parse, self.traits.row_noun))

    def parse(self, body: bytes) -> Row:
        """From a record's data and footer."""
        data = body[: -FOOTER.size]
        if FOOTER.unpack_from(body, len(data))[0] != checksum(data):
            raise DataError("its checksum is wrong")
        return self._parse_example(data)

    def _refine_row(self, row: Any) -> Row:
        """Parsing has filled and typed it."""
        if self.options.filter is None:
            return row
        return {name: row[name] for name in self.options.columns or row}

    def _records(self, file: File, fetcher: Fetcher) -> Iterator[Record]:
        plain, offset = open_plain(file, fetcher), 0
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


class TFRecordData(ArchiveData):
    def __init__(self, name: str, format: TFRecordFormat) -> None:
        format.files.require_ranges()
        found = indexes(format.files, "tfrecord", _scan)
        counts = [len(index["offsets"]) for index in found]
        super().__init__(name, format.files, counts, format.options.max_record_bytes)
        self._format = format
        self._offsets = np.concatenate([index["offsets"] for index in found])
        self._sizes = np.concatenate([index["sizes"] for index in found]) + FOOTER.size

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        bodies = context.fetcher.read(self._spans(indices))
        return Columns.of_rows(list(map(self._parse, indices, bodies)))

    def _spans(self, indices: np.ndarray) -> list[Span]:
        return self._spans_at(indices, self._offsets[indices] + HEADER.size, self._sizes[indices])

    def _parse(self, index: int, body: bytes) -> Row:
        offset = self._offsets[index]
        if failure := self._oversized(offset, self._sizes[index]):
            return failure
        try:
            return self._format.parse(body)
        except Exception as error:
            return Failure(DataError(f"the record at offset {offset}: {describe(error)}"))


def _scan(file: File, fetcher: Fetcher) -> Index:
    assert file.size is not None
    stored = open_for_scan(file, fetcher)
    offsets, sizes, offset = [], [], 0
    while offset < file.size:
        stored.seek(offset)
        header = stored.read(HEADER.size)
        size = length_in(header)
        if size is None:
            if not offset:
                refuse_if_compressed(file, header)
            raise DataError(
                f"{file} is cut off, damaged or no TFRecord file: offset {offset} holds no header."
            )
        offsets.append(offset)
        sizes.append(size)
        offset += HEADER.size + size + FOOTER.size
        if offset > file.size:
            raise DataError(
                f"{file} is cut off: the record at offset {offsets[-1]} claims {size} bytes, and "
                f"the file ends at {file.size}."
            )
    return {"offsets": np.array(offsets, np.int64), "sizes": np.array(sizes, np.int64)}
