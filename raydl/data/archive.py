"""What `WebDataset` and `TFRecord` share: samples in large files, found by an offset index."""

from abc import abstractmethod
from typing import Any

import numpy as np

from raydl.core import arguments
from raydl.core.failure import Failure
from raydl.data.base import IndexedData
from raydl.data.chunks import Chunks
from raydl.data.traits import Traits
from raydl.errors import DataError
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span, parts_of
from raydl.storage.listing import Listing


class ArchiveData(IndexedData):
    traits = Traits(fields_may_differ=True, is_fixed_by_files=True)

    def __init__(self, name: str, files: Listing, counts: list[int], max_record_bytes: int) -> None:
        self._name = name
        self._max_record_bytes = arguments.integer("max_record_bytes", max_record_bytes, 1)
        self.files = files
        self._starts = np.cumsum([0, *counts], dtype=np.int64)
        if not len(self):
            raise DataError(f"There are no samples in {files}.")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"{self._name}({self.files}, {len(self):,} samples)"

    @abstractmethod
    def _spans(self, indices: np.ndarray) -> list[Span]:
        """Returns the ranges of bytes that hold these samples."""

    def fingerprint(self) -> str:
        return f"{self._name}({self.files.fingerprint()})"

    def listings(self) -> list[Listing]:
        return [self.files]

    def file_starts(self) -> np.ndarray:
        return self._starts

    def file_of(self, index: int) -> str:
        return str(self.files[self._file_numbers(index)])

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        return parts_of(self.files, self._file_numbers(indices))

    def chunks(self) -> Chunks:
        return Chunks(np.diff(self._starts))

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        if context.fetcher.works_ahead(self.files.store):
            context.fetcher.start(self._spans(indices))

    def _spans_at(self, indices: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> list[Span]:
        numbers = self._file_numbers(indices).tolist()
        files = {number: self.files[number] for number in set(numbers)}
        # Nothing of an oversized record is fetched; `_oversized` makes it a bad sample.
        sizes = np.where(sizes <= self._max_record_bytes, sizes, 0)
        places = zip(numbers, offsets.tolist(), sizes.tolist(), strict=True)
        return [Span(files[number], offset, size) for number, offset, size in places]

    def _oversized(self, offset: int, size: int) -> Failure | None:
        if size <= self._max_record_bytes:
            return None
        limit = f"max_record_bytes={self._max_record_bytes:,}"
        return Failure(DataError(f"the record at offset {offset} has {size:,} bytes, over {limit}"))

    def _file_numbers(self, indices: int | np.ndarray) -> Any:
        return np.searchsorted(self._starts, indices, side="right") - 1
