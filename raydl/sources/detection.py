"""What `Coco`, `Voc` and `Yolo` share: a file for each image, with the objects in it."""

import posixpath
from typing import Any

import numpy as np

from raydl.core import arguments, fingerprint, schema
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.core.schema import Leaf
from raydl.core.strings import Strings
from raydl.data.base import IndexedData, as_column, no_such_column
from raydl.data.stored_images import ImageFiles, StoredImages, chosen_field
from raydl.data.traits import Traits
from raydl.errors import BadImage, DataError, PathError
from raydl.formats.coco.annotations import Annotations
from raydl.imaging.encoded import MAX_PIXELS, LabelledUpright, check_pixel_count
from raydl.imaging.labels import label_frame
from raydl.imaging.labels.instance_files import Instances
from raydl.imaging.labels.label_frame import LabelFrame
from raydl.sources.aspect_ratios import ratios_of_sizes
from raydl.sources.base import BuiltInSource
from raydl.storage.context import ReadContext
from raydl.storage.data_files import is_hidden
from raydl.storage.fetcher import Span
from raydl.storage.listing import File, Listing
from raydl.storage.media_files import IMAGES
from raydl.storage.stores import Commit, Entry, Store

_IMAGES_LOOKED_FOR = 16


def check_labelled_on(labelled_on: str | None) -> None:
    if labelled_on is not None:
        arguments.choice("labelled_on", labelled_on, ("upright", "stored"))


def images_below(store: Store, folder: str) -> list[Entry]:
    """Returns the images at any depth, sorted by their paths within the folder."""
    images: list[Entry] = []
    others: list[Entry] = []
    for entry in sorted(each for each in store.walk(folder, is_hidden) if each.size is not None):
        (images if IMAGES.is_readable(store, folder, entry) else others).append(entry)
    if lost := IMAGES.overlooked(store, folder, images, others):
        raise DataError(
            f"{store.scheme}{folder} has images whose extensions raydl does not read: "
            f"{arguments.listed([file.path for file in lost], 3)}. Convert or rename them."
        )
    if not images:
        raise PathError(f"{store.scheme}{folder} holds no images.")
    return images


class DetectionSource(BuiltInSource):
    def __init__(self, data: "DetectionData") -> None:
        super().__init__(data)
        self._images = data
        self.classes = data.classes()

    def _ratios_at(self, indices: np.ndarray, field: str | None) -> np.ndarray:
        """Unless a field is named, it believes the sizes that the annotations state."""
        if field is not None:
            return super()._ratios_at(indices, field)
        ratios = ratios_of_sizes(self._images.stated_sizes(indices))
        is_unstated = np.isnan(ratios)
        if is_unstated.any():
            ratios[is_unstated] = super()._ratios_at(indices[is_unstated], field)
        return ratios


class DetectionData(IndexedData):
    """A subclass gives the words of its format."""

    source_name: str
    flag_field = "iscrowd"  # It tells which objects are flagged, if those are kept.
    flagged_objects = "crowds"

    traits = Traits(is_fixed_by_files=True)
    reads_unlisted_files = True

    def __init__(
        self,
        store: Store,
        root: str,
        annotations: Annotations,
        labelled_on: str | None,
        instances: Instances | None = None,  # If masks are files, and not outlines.
    ) -> None:
        self._instances = instances
        self._store = store
        self._root = root
        self._annotations = annotations
        self._labelled_on = labelled_on
        self._separator = self._find_separator()

    def __len__(self) -> int:
        return len(self._annotations.names)

    def __repr__(self) -> str:
        own = self._annotations
        left_out = f", {own.left_out:,} {self.flagged_objects} left out" if own.left_out else ""
        return (
            f"{self.source_name}({self._store.scheme + self._root!r}, {len(self):,} images, "
            f"{len(own.labels):,} objects{left_out})"
        )

    def classes(self) -> list[str]:
        return list(self._annotations.classes)

    def object_counts(self) -> np.ndarray:
        """Returns how many objects each class has."""
        return np.bincount(self._annotations.labels, minlength=len(self._annotations.classes))

    def has_some_images(self) -> bool:
        some = map(self.file, range(0, len(self), max(len(self) // _IMAGES_LOOKED_FOR, 1)))
        return any(image.store.stat(image.path) for image in some)

    def stated_sizes(self, indices: np.ndarray) -> np.ndarray:
        """Returns the height and width with which each image was labelled, or zeros."""
        return self._annotations.sizes[indices]

    def stored_images(self, indices: np.ndarray, field: str | None) -> list[StoredImages]:
        chosen_field(field, ["image"], of_images=[])
        folder = File(self._store, f"{self._root}/")
        return [ImageFiles(folder, np.arange(len(indices)), lambda row: self.file(indices[row]))]

    def stored_column(self, name: str) -> np.ndarray | None:
        if name not in self.schema():
            raise no_such_column(name, list(self.schema()))
        needs_the_size = self._annotations.is_normalized and name in ("boxes", "keypoints")
        if name in ("image", "masks") or needs_the_size:
            return None
        return as_column([self._small_fields(index)[name] for index in range(len(self))])

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        if context.fetcher.works_ahead(self._store):
            context.fetcher.start([span for own in self.files_of(indices) for span in own])

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        files = self.files_of(indices)
        found = iter(context.fetcher.read_each([span for own in files for span in own]))
        contents = [[next(found) for _ in own] for own in files]
        return Columns.of_rows(list(map(self._sample, contents, indices.tolist())))

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        """Returns each sample's image, and then the file of its masks if it has one."""
        files = [[Span(self.file(index))] for index in indices.tolist()]
        if self._instances:
            for own, index in zip(files, indices.tolist(), strict=True):
                if masks := self._instances.file(index):
                    own.append(Span(masks))
        return files

    def file(self, index: int) -> File:
        name = self._annotations.names[index].replace(self._separator, "/")
        return File(self._store, posixpath.join(self._root, name))

    def file_of(self, index: int) -> str:
        return str(self.file(index))

    def fingerprint(self) -> str:
        own = self._annotations
        parts = (own.names.data, own.names.offsets, own.bounds, own.labels, own.boxes.ravel())
        return f"{self.source_name}(names, labels and boxes #{fingerprint.digest(*parts)})"

    def commits(self) -> list[Commit]:
        return super().commits() or self._store.commits()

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
        if own.is_flagged is not None:
            fields[self.flag_field] = schema.Array("int64", (None,))
        if own.keypoints is not None:
            fields["keypoints"] = schema.Array("float32", (None, *own.keypoints.shape[1:]))
        if own.outlines or self._instances:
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

    def _sample(self, contents: list[bytes | Exception], index: int) -> Row:
        files = []
        for content in contents:
            if isinstance(content, Exception):
                return Failure(content)
            files.append(content)
        try:
            return self._labelled(index, *files)
        except (BadImage, DataError) as error:
            return Failure(error)

    def _labelled(self, index: int, data: bytes, mask_file: bytes | None = None) -> dict[str, Any]:
        own = self._annotations
        sample: dict[str, Any] = {"image": data, **self._small_fields(index)}
        height, width = own.sizes[index].tolist()
        has_objects = len(sample["labels"]) > 0
        if height:
            frame = label_frame.find(data, (height, width), has_objects, self._labelled_on)
        else:
            frame = label_frame.find_unstated(data, has_objects, self._labelled_on)
        if own.is_normalized:
            frame = frame._replace(stated=(1, 1))
        if frame.is_turned:
            sample["image"] = LabelledUpright(data)
        if frame.size != frame.stated:
            scalers = {"boxes": frame.boxes, "keypoints": frame.points}
            for name in scalers.keys() & sample.keys():
                sample[name] = scalers[name](sample[name])
        if own.outlines or self._instances:
            sample["masks"] = self._masks(index, frame, mask_file)
        return sample

    def _masks(self, index: int, frame: LabelFrame, mask_file: bytes | None) -> np.ndarray:
        objects = self._objects(index)
        outlines = self._annotations.outlines
        if objects.start == objects.stop:
            return np.zeros((0, *frame.size), np.uint8)
        if self._instances and mask_file is not None:
            return self._instances.masks(mask_file, index, objects, frame)
        assert outlines
        if outlines.is_normalized:
            check_pixel_count(frame.size, MAX_PIXELS)
            return outlines.masks(objects, *frame.size)
        masks = outlines.masks(objects, *frame.stated)
        return masks if frame.size == frame.stated else frame.masks(masks)

    def _small_fields(self, index: int) -> dict[str, object]:
        """Copies, since the arrays are shared and a transform may write to its sample."""
        own, objects = self._annotations, self._objects(index)
        id = own.image_ids[index]
        fields: dict[str, object] = {
            "boxes": own.boxes[objects].copy(),
            "labels": own.labels[objects].copy(),
            "image_id": id if isinstance(id, str) else int(id),
        }
        if own.is_flagged is not None:
            fields[self.flag_field] = own.is_flagged[objects].astype(np.int64)
        if own.keypoints is not None:
            fields["keypoints"] = own.keypoints[objects].copy()
        return fields

    def _objects(self, index: int) -> slice:
        return slice(*self._annotations.bounds[index : index + 2].tolist())


class ListedDetectionData(DetectionData):
    """Its images were listed, so that a state can tell if they have changed."""

    def __init__(
        self,
        images: Listing,
        annotations: Annotations,
        labelled_on: str | None,
        instances: Instances | None = None,
    ) -> None:
        self._images = images
        root = images.paths.prefix.removesuffix("/")
        super().__init__(images.store, root, annotations, labelled_on, instances)

    def file(self, index: int) -> File:
        return self._images[index]

    def listings(self) -> list[Listing]:
        return [self._images]

    def content(self) -> str:
        if self._instances:
            return f"{self._images.fingerprint()}, masks in {self._instances.files.fingerprint()}"
        return self._images.fingerprint()
