"""A file for each image, with the objects that a COCO annotation file gives it."""

import os
import posixpath
from contextlib import closing
from typing import Any

import numpy as np

from raydl.core import arguments, fingerprint, schema
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.core.schema import Leaf
from raydl.core.strings import Strings
from raydl.data.base import IndexedData, as_column, no_such_column
from raydl.data.traits import Traits
from raydl.errors import DataError, PathError
from raydl.formats.coco import annotations as coco_annotations
from raydl.formats.coco.annotations import Annotations
from raydl.formats.opening import open_plain
from raydl.imaging.encoded import LabelledUpright
from raydl.imaging.labels import label_frame
from raydl.sources.base import BuiltInSource
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File
from raydl.storage.stores import Locator, Store

_IMAGES_LOOKED_FOR = 16


class Coco(BuiltInSource):
    """A folder of images and a COCO annotation file, in the order of the images' ids.

    A sample has `image` (the file's bytes), `boxes` (float32, (N, 4), xyxy), `labels` (int64) and
    `image_id`. A label is the file's `category_id`, and `classes[label]` is its name. Images
    without objects stay. The stated width and height tell whether a photo was labelled before or
    after its EXIF turn, and whether it has been resized since. The labels fit it in each case.

    Args:
        masks: Adds `masks`, uint8 of shape (N, H, W), with the pixels that pycocotools gives.
        keypoints: Adds `keypoints`, float32 of shape (N, K, 3): x, y and visibility.
        crowds: Whether to keep the objects that have `iscrowd=1`, and add the field `iscrowd`. By
            default they are left out, unless they are the majority, which is an error.
        missing_masks: What `masks=True` does if some objects have no segmentation: "error",
            "drop" those objects, or give them "empty" masks.
        labelled_on: "upright" or "stored": how the labelling tool showed photos with an EXIF
            orientation. It is used only where the size cannot tell, as for one that is upside down.

    Example:
        coco = sources.Coco("coco/images", "coco/annotations.json", masks=True)
        raydl.Loader(
            coco,
            global_batch_size=16,
            sampler=samplers.Bucketed(coco.aspect_ratios),
            transform=[T.Decode(boxes="boxes", per_box=["labels", "masks"], masks="masks")],
            collate=dict.fromkeys(["image", "boxes", "labels", "masks"], collate.List()),
        )
    """

    def __init__(
        self,
        images: str | os.PathLike[str],
        annotations: str | os.PathLike[str],
        masks: bool = False,
        keypoints: bool = False,
        *,
        crowds: bool | None = None,
        missing_masks: str = "error",
        labelled_on: str | None = None,
        filesystem: object = None,
    ) -> None:
        options = coco_annotations.Options(
            arguments.flag("masks", masks),
            arguments.flag("keypoints", keypoints),
            None if crowds is None else arguments.flag("crowds", crowds),
            arguments.choice("missing_masks", missing_masks, ("error", "drop", "empty")),
        )
        if labelled_on is not None:
            arguments.choice("labelled_on", labelled_on, ("upright", "stored"))
        locate = Locator(filesystem)
        folder, file = _existing(locate, images, "folder"), _existing(locate, annotations, "file")
        with closing(Fetcher()) as fetcher, open_plain(file, fetcher) as opened:
            parsed = coco_annotations.parse(opened.read(), str(file), options)
        data = CocoData(folder.store, folder.path, parsed, labelled_on)
        some = map(data.file, range(0, len(data), max(len(data) // _IMAGES_LOOKED_FOR, 1)))
        if not any(image.store.stat(image.path) for image in some):
            raise PathError(
                f"The images that {file} names are not in {folder}: {data.file(0)} does not "
                "exist. Pass the folder that each file_name starts from."
            )
        super().__init__(data)
        self.classes = list(parsed.classes)
        self._sizes = parsed.sizes

    @property
    def aspect_ratios(self) -> np.ndarray:
        """Each image's width divided by its height, as the annotations state them."""
        return self._sizes[:, 1] / self._sizes[:, 0]


def _existing(locate: Locator, path: object, kind: str) -> File:
    store, inside = locate(path)
    if kind == "folder" and not store.can_list:  # Its images are looked for next.
        return File(store, inside)
    found = store.stat(inside)
    if found is None:
        raise PathError(f"{store.scheme}{inside} does not exist.")
    if (found.size is None) != (kind == "folder"):
        raise PathError(
            f"{store.scheme}{inside} is not a {kind}. Coco takes the folder of images, and then "
            "the annotation file."
        )
    return File(store, inside, found.size, found.modified)


class CocoData(IndexedData):
    traits = Traits(is_fixed_by_files=True)

    def __init__(
        self, store: Store, root: str, annotations: Annotations, labelled_on: str | None
    ) -> None:
        self._store = store
        self._root = root
        self._annotations = annotations
        self._labelled_on = labelled_on
        self._separator = self._find_separator()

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
        name = self._annotations.names[index].replace(self._separator, "/")
        return File(self._store, posixpath.join(self._root, name))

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
        if own.is_crowd is not None:
            fields["iscrowd"] = schema.Array("int64", (None,))
        if own.keypoints is not None:
            fields["keypoints"] = schema.Array("float32", (None, *own.keypoints.shape[1:]))
        if own.outlines:
            fields["masks"] = schema.Array("uint8", (None, None, None))
        return fields

    def _find_separator(self) -> str:
        """Tools on Windows write backslashes, which some unzip programs keep in a file's name."""
        names = self._annotations.names
        if ord("\\") not in names.data:
            return "/"
        name = next(name for name in names if "\\" in name)
        is_literal = self._store.stat(posixpath.join(self._root, name)) is not None
        return "/" if is_literal else "\\"

    def _spans(self, indices: np.ndarray) -> list[Span]:
        return [Span(self.file(index)) for index in indices.tolist()]

    def _sample(self, data: bytes | Exception, index: int) -> Row:
        if isinstance(data, Exception):
            return Failure(data)
        try:
            return self._labelled(data, index)
        except DataError as error:
            return Failure(error)

    def _labelled(self, data: bytes, index: int) -> dict[str, Any]:
        own = self._annotations
        sample: dict[str, Any] = {"image": data, **self._small_fields(index)}
        height, width = own.sizes[index].tolist()
        has_objects = len(sample["labels"]) > 0
        frame = label_frame.find(data, (height, width), has_objects, self._labelled_on)
        if frame.is_turned:
            sample["image"] = LabelledUpright(data)
        if own.outlines:
            sample["masks"] = own.outlines.masks(self._objects(index), height, width)
        if frame.size != frame.stated:
            scalers = {"boxes": frame.boxes, "keypoints": frame.points, "masks": frame.masks}
            for name in scalers.keys() & sample.keys():
                sample[name] = scalers[name](sample[name])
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
        if own.is_crowd is not None:
            fields["iscrowd"] = own.is_crowd[objects].astype(np.int64)
        if own.keypoints is not None:
            fields["keypoints"] = own.keypoints[objects].copy()
        return fields

    def _objects(self, index: int) -> slice:
        return slice(*self._annotations.bounds[index : index + 2].tolist())
