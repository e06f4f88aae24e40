"""A file for each image or video, with its class number."""

import numpy as np

from raydl.core import schema
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.core.schema import Leaf
from raydl.formats.data import IndexedData, no_such_column
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.listing import Listing


class ClassFileData(IndexedData):
    is_stored = True

    def __init__(
        self, root: str, files: Listing, labels: np.ndarray, classes: int, field: str = "image"
    ) -> None:
        self._field, self._name = field, f"{field.title()}Folder"
        self._root, self.files = root, files
        self._labels, self._classes = labels, classes

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        return (
            f"{self._name}({self._root!r}, {len(self):,} {self._field}s, {self._classes} classes)"
        )

    def stored_column(self, name: str) -> np.ndarray | None:
        if name not in self.schema():
            raise no_such_column(name, list(self.schema()))
        return self._labels.copy() if name == "label" else None

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        if context.fetcher.works_ahead(self.files.store) and self._field not in context.lazy_fields:
            context.fetcher.start(self._spans(indices))

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        contents = context.files(self._field, self._spans(indices))
        return Columns.of_rows(list(map(self._sample, contents, self._labels[indices].tolist())))

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        return [[span] for span in self._spans(indices)]

    def _spans(self, indices: np.ndarray) -> list[Span]:
        return [Span(self.files[index]) for index in indices.tolist()]

    def _sample(self, data: object, label: int) -> Row:
        if isinstance(data, Exception):
            return Failure(data)
        return {self._field: data, "label": label} if self._classes else {self._field: data}

    def fingerprint(self) -> str:
        return f"{self._name}({self.files.fingerprint()})"

    def listings(self) -> list[Listing]:
        return [self.files]

    def file_of(self, index: int) -> str:
        return str(self.files[index])

    def schema(self) -> dict[str, Leaf]:
        label = {"label": schema.Array("int64")} if self._classes else {}
        return {self._field: schema.BYTES, **label}
