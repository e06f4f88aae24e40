"""`TFRecord` reads records by index, at the offsets that a scan of the files has found."""

import re

import numpy as np

from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.data.archive import ArchiveData
from raydl.errors import DataError, describe
from raydl.formats.options import MAX_RECORD_BYTES, ColumnsArgument, Options, column_types
from raydl.formats.tfrecord.format import TFRecordFormat
from raydl.formats.tfrecord.framing import FOOTER, HEADER
from raydl.formats.tfrecord.index import scan
from raydl.sources.base import BuiltInSource
from raydl.sources.other_formats import reads
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.index_cache import indexes
from raydl.storage.listing import File, Paths, list_files
from raydl.storage.names import format_of
from raydl.storage.splits import SplitArgument


class TFRecord(BuiltInSource):
    """Uncompressed files of `Example` or `SequenceExample` records. Checksums are verified.

    Every feature is a list, unless `columns` gives it another Arrow type. If the files hold
    several splits, `split` chooses: a name such as "train", a list of names, or "all".

    Example:
        sources.TFRecord("records-*", columns={"image/encoded": pa.binary(), "label": pa.int64()})
    """

    @reads()
    def __init__(
        self,
        paths: Paths,
        columns: ColumnsArgument = None,
        *,
        split: SplitArgument = None,
        filesystem: object = None,
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> None:
        options = Options(column_types(columns), max_record_bytes)
        format = TFRecordFormat(list_files(paths, filesystem, _is_usual, split), options)
        super().__init__(TFRecordData(type(self).__name__, format))
        if options.columns and self._data.example() is None:
            self[0]  # No early record fits the columns. Raise the reason.


def _is_usual(file: File) -> bool:
    return format_of(file.path) == "tfrecord" or bool(re.search(r"-\d+-of-\d+$", file.path))


class TFRecordData(ArchiveData):
    def __init__(self, name: str, format: TFRecordFormat) -> None:
        format.files.require_ranges()
        found = indexes(format.files, "tfrecord", scan)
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
