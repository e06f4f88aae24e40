from typing import Any

import numpy as np

from raydl.core.failure import Failure
from raydl.core.tree import Tree
from raydl.errors import DataError, describe
from raydl.formats import tfrecord
from raydl.formats.archive import MAX_RECORD_BYTES, Archive
from raydl.formats.compression import refuse_if_compressed
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.index_cache import Index, indexes
from raydl.storage.listing import File, list_files
from raydl.storage.range_file import RangeFile


class TFRecord(Archive):
    """Uncompressed files of `Example` or `SequenceExample` records. Checksums are verified.

    Every feature is a list, unless `columns` gives it another Arrow type.

    Example:
        sources.TFRecord("records-*", columns={"image/encoded": pa.binary(), "label": pa.int64()})
    """

    def __init__(
        self,
        paths: Any,
        columns: Any = None,
        *,
        filesystem: Any = None,
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> None:
        self._columns = tfrecord.check_columns(columns)
        files, _ = list_files(paths, filesystem, r"\.tfrec|\.record|-\d+-of-\d+$")
        found = indexes(files, "tfrecord", _scan)
        super().__init__(files, [len(index["offsets"]) for index in found], max_record_bytes)
        self._offsets = np.concatenate([index["offsets"] for index in found])
        self._sizes = np.concatenate([index["sizes"] for index in found])
        if self._columns and self._example() is None:
            self[0]  # No early record fits the columns. Raise the reason.

    def _spans(self, indices: np.ndarray) -> list[Span]:
        offsets = self._offsets[indices] + tfrecord.HEADER.size
        return self._spans_at(indices, offsets, self._sizes[indices] + tfrecord.FOOTER.size)

    def _read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> list[Tree]:
        bodies = context.fetcher.read(self._spans(indices))
        return [self._parse(index, body) for index, body in zip(indices, bodies, strict=True)]

    def _parse(self, index: int, body: bytes) -> Tree | Failure:
        if failure := self._oversized(
            self._offsets[index], self._sizes[index] + tfrecord.FOOTER.size
        ):
            return failure
        try:
            return tfrecord.parse(body, self._columns)
        except Exception as error:
            return Failure(
                DataError(f"the record at offset {self._offsets[index]}: {describe(error)}")
            )


def _scan(stored: RangeFile, file: File) -> Index:
    assert file.size is not None
    offsets, sizes, offset = [], [], 0
    while offset < file.size:
        stored.seek(offset)
        header = stored.read(tfrecord.HEADER.size)
        size = tfrecord.length_in(header)
        if size is None:
            if not offset:
                refuse_if_compressed(file, header)
            raise DataError(
                f"{file} is cut off, damaged or no TFRecord file: offset {offset} holds no header."
            )
        offsets.append(offset)
        sizes.append(size)
        offset += tfrecord.HEADER.size + size + tfrecord.FOOTER.size
        if offset > file.size:
            raise DataError(
                f"{file} is cut off: the record at offset {offsets[-1]} claims {size} bytes, and "
                f"the file ends at {file.size}."
            )
    return {"offsets": np.array(offsets, np.int64), "sizes": np.array(sizes, np.int64)}
