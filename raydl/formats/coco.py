"""A file for each image, with the objects that a COCO annotation file gives it."""

import posixpath

import numpy as np

from raydl.core import fingerprint, schema
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.core.schema import Leaf
from raydl.core.strings import Strings
from raydl.formats.coco_annotations import Annotations
from raydl.formats.data import IndexedData, as_column, no_such_column
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.listing import File
from raydl.storage.stores import Store


class CocoData(IndexedData):
    is_stored = True

    def __init__(self, store: Store, root: str, annotations: Annotations) -> None:
        self._store, self._root, self._annotations = store, root, annotations

    def __len__(self) -> int:
        return len(self._annotations.names)

    def __repr__(self) -> str:
        objects, crowds = len(self._annotations.labels), self._annotations.crowds
        return (
            f"Coco({self._store.scheme + self._root!r}, {len(self):,} images, {objects:,} objects"
            + (f", {crowds:,} crowds left out)" if crowds else ")")
        )

    def stored_column(self, name: str) -> np.ndarray | None:
        if name not in self.schema():
            raise no_such_column(name, list(self.schema()))
        if name in ("image", "masks"):
            return None
        return as_column([self._small_fields(index)[name] for index in range(len(self))])

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        if context.fetcher.works_ahead(self._store):
            context.fetcher.start(self._spans(indices))

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        contents = context.fetcher.read_each(self._spans(indices))
        return Columns.of_rows(list(map(self._sample, contents, indices.tolist())))

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        return [[span] for span in self._spans(indices)]

    def file(self, index: int) -> File:
        return File(self._store, posixpath.join(self._root, self._annotations.names[index]))

    def file_of(self, index: int) -> str:
        return str(self.file(index))

    def fingerprint(self) -> str:
        own = self._annotations
        parts = (own.names.data, own.names.offsets, own.bounds, own.labels, own.boxes.ravel())
        return f"Coco(names, labels and boxes #{fingerprint.digest(*parts)})"

    def local_paths(self) -> list[str]:
        return [] if self._store.is_remote else [self._root]

    def schema(self) -> dict[str, Leaf]:
        own = self._annotations
        fields: dict[str, Leaf] = {
            "image": schema.BYTES,
            "boxes": schema.Array("float32", (None, 4)),
            "labels": schema.Array("int64", (None,)),
            "image_id": schema.TEXT if isinstance(own.image_ids, Strings) else schema.Array(int),
        }
        if own.keypoints is not None:
            fields["keypoints"] = schema.Array("float32", (None, *own.keypoints.shape[1:]))
        if own.outlines:
            fields["masks"] = schema.Array("uint8", (None, None, None))
        return fields

    def _spans(self, indices: np.ndarray) -> list[Span]:
        return [Span(self.file(index)) for index in indices.tolist()]

    def _sample(self, data: bytes | Exception, index: int) -> Row:
        if isinstance(data, Exception):
            return Failure(data)
        own, sample = self._annotations, {"image": data, **self._small_fields(index)}
        if own.outlines:
            sample["masks"] = own.outlines.masks(self._objects(index), *own.sizes[index].tolist())
        return sample

    def _small_fields(self, index: int) -> dict[str, object]:
        """Copies, since the arrays are shared and a transform may write to its sample."""
        own, objects = self._annotations, self._objects(index)
        id = own.image_ids[index]
        fields: dict[str, object] = {
            "boxes": own.boxes[objects].copy(),
            "labels": own.labels[objects].copy(),
            "image_id": id if isinstance(id, str) else int(id),
        }
        if own.keypoints is not None:
            fields["keypoints"] = own.keypoints[objects].copy()
        return fields

    def _objects(self, index: int) -> slice:
        return slice(*self._annotations.bounds[index : index + 2].tolist())
