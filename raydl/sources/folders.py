"""A file for each image or video, with its class number."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pyarrow as pa

from raydl import media
from raydl.core import arguments, schema
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.core.schema import Leaf
from raydl.core.strings import Strings
from raydl.data.base import IndexedData, no_such_column
from raydl.data.stored_images import ImageMembers, StoredImages, chosen_field, listed_images
from raydl.data.traits import Traits
from raydl.errors import ArgumentError, DataError, PathError
from raydl.formats.options import MAX_RECORD_BYTES
from raydl.formats.zip.folder import ZipFolder, archive_at
from raydl.formats.zip.members import Packing, unpack
from raydl.sources.base import BuiltInSource
from raydl.sources.other_formats import reads
from raydl.sources.table.source import TableData
from raydl.storage.class_folders import ClassFolders, Samples, subfolders, training_split_beside
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.listing import File, Listing
from raydl.storage.media_files import IMAGES, VIDEOS, MediaKind
from raydl.storage.splits import SplitArgument, SplitChoice
from raydl.storage.stores import Locator, Store


class _Folder(BuiltInSource):
    _kind: ClassVar[MediaKind]

    @reads("zip")
    def __init__(
        self,
        root: str | os.PathLike[str],
        classes: Sequence[str] | None = None,
        *,
        split: SplitArgument = None,
        extensions: Sequence[str] | None = None,
        filesystem: object = None,
    ) -> None:
        kind = self._kind
        if kind is VIDEOS:
            media.require_pyav("VideoFolder")
        if extensions is not None:
            kind = replace(kind, extensions=_checked_extensions(extensions))
        if classes is not None:
            classes = arguments.names("classes", classes)
            if len(set(classes)) < len(classes):
                raise ArgumentError(f"classes names a class twice: {arguments.listed(classes)}.")
        choice = SplitChoice.of(split)

        store, inside = Locator(filesystem)(root)
        folders = ClassFolders(
            store, kind, classes, choice, has_stated_extensions=extensions is not None
        )
        if archive := archive_at(store, inside):
            zipped = ZipFolder(archive[0])
            found = _found_in_archive(folders, archive[0], zipped, inside)
        else:
            _require_folder(store, inside)
            found = folders.find(inside)
        self.classes = found.classes
        self._files = Listing.of(store, found.root, found.files, found.skipped)
        self._labels = np.array(found.labels, np.int64)
        place = store.scheme + found.root
        data = ClassFileData(place, self._files, self._labels, len(self.classes), kind.field)
        super().__init__(ZippedClassData(data, archive, zipped) if archive else data)

    @property
    def paths(self) -> Strings:
        """Each file's path or URI."""
        paths = self._files.paths
        return replace(paths, prefix=self._files.store.scheme + paths.prefix)

    @property
    def labels(self) -> np.ndarray | None:
        """Each file's class number, or `None` for a flat folder."""
        if not self.classes:
            return None
        labels = self._labels.view()
        labels.flags.writeable = False
        return labels


class ImageFolder(_Folder):
    """A folder of images, with a subfolder for each class: `{"image": bytes, "label": int}`.

    Classes and files are numbered as torchvision numbers them. A folder without subfolders of
    images has no labels.

    Args:
        root: A folder, a zip archive, or a folder in one, such as "data.zip/photos". An archive is
            read in place. If all its files lie in one folder, that is the root.
        classes: The subfolders to read, in the order of their numbers. `[]` reads only the images
            that lie directly in `root`.
        split: A name such as "train", a list of names, or "all". Needed for `train/<class>/` beside
            `val/<class>/`. Each split then has the class numbers of the training split.
        extensions: Those of the files to read, such as `[".jpg", ".heic"]`. `""` stands for none.

    Example:
        photos = sources.ImageFolder("photos")
        photos.classes[photos.labels[0]], photos.paths[0]
    """

    _kind = IMAGES


class VideoFolder(_Folder):
    """As `ImageFolder`, for videos: `{"video": bytes, "label": int}`. Needs `raydl[video]`.

    Example:
        videos = sources.VideoFolder("videos")
        raydl.Loader(videos, global_batch_size=2, transform=[T.DecodeVideo()])
    """

    _kind = VIDEOS


def _require_folder(store: Store, path: str) -> None:
    place = store.scheme + path
    if not store.can_list:
        raise PathError(
            f"{place} cannot be listed, since HTTP has no folders. Name the files with "
            "sources.Table(..., files=...)."
        )
    entry = store.stat(path)
    if entry is None or entry.size is not None:
        raise PathError(f"{place} {'is not a folder' if entry else 'does not exist'}.")


def _found_in_archive(
    folders: ClassFolders, archive: File, zipped: ZipFolder, root: str
) -> Samples:
    _require_folder(zipped, root)
    trained = None
    beside = training_split_beside(archive.store, archive.path, is_file=True)
    if beside and folders.classes is None and (training := archive_at(archive.store, beside)):
        other = ZipFolder(training[0])
        trained = subfolders(other, posixpath.join(beside, other.lone_folder() or "").rstrip("/"))

    if root == archive.path and (lone := zipped.lone_folder()):
        is_a_class = lone in (folders.classes or trained or ())
        is_the_split = folders.split.names and folders.split.takes(lone)
        if not (is_a_class or is_the_split):
            root = f"{root}/{lone}"
    return replace(folders, store=zipped, trained=trained).find(root)


def _checked_extensions(extensions: Sequence[str]) -> tuple[str, ...]:
    checked = []
    for given in arguments.names("extensions", extensions):
        bare = given.lower().removeprefix(".")
        if "." in bare or "*" in bare:
            raise ArgumentError(f'extensions takes last extensions such as ".jpg", not {given!r}.')
        checked.append(f".{bare}" if bare else "")
    return tuple(checked)


class ClassFileData(IndexedData):
    traits = Traits(is_fixed_by_files=True)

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

    def for_windows(self, unwanted: Collection[str | int]) -> IndexedData:
        if self._field not in unwanted:
            return self
        labels = TableData(pa.table({"label": self._labels.astype(np.int64)}))
        return labels if self._classes else labels.for_windows(["label"])

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        if context.fetcher.works_ahead(self.files.store) and self._field not in context.lazy_fields:
            context.fetcher.start(self._spans(indices))

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        return self.samples_of(indices, context.files(self._field, self._spans(indices)))

    def samples_of(self, indices: np.ndarray, contents: Iterable[object]) -> Columns:
        return Columns.of_rows(list(map(self._sample, contents, self._labels[indices].tolist())))

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        return [[span] for span in self._spans(indices)]

    def stored_images(self, indices: np.ndarray, field: str | None) -> list[StoredImages] | None:
        return listed_images(self.files, indices) if self.has_images_in(field) else None

    def has_images_in(self, field: str | None) -> bool:
        return chosen_field(field, [self._field], of_images=[]) == IMAGES.field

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

    def file_starts(self) -> np.ndarray:
        return np.arange(len(self) + 1)

    def file_of(self, index: int) -> str:
        return str(self.files[index])

    def schema(self) -> dict[str, Leaf]:
        label = {"label": schema.Array("int64")} if self._classes else {}
        return {self._field: schema.BYTES, **label}


class ZippedClassData(IndexedData):
    """Gives the samples of `folder`, whose files are members of an archive."""

    traits = ClassFileData.traits

    def __init__(self, folder: ClassFileData, archive: Listing, zipped: ZipFolder) -> None:
        self._folder = folder
        self._archive = replace(archive, skipped=folder.files.skipped)
        members = [zipped.members[path] for path in folder.files.paths]
        self._places = np.array([(each.offset, each.length) for each in members], np.int64)
        self._packings = np.array([each.packing for each in members], np.int64)

    def __len__(self) -> int:
        return len(self._folder)

    def __repr__(self) -> str:
        return repr(self._folder)

    def fingerprint(self) -> str:
        return self._folder.fingerprint()

    def listings(self) -> list[Listing]:
        return [self._archive]

    def schema(self) -> dict[str, Leaf]:
        return self._folder.schema()

    def stored_column(self, name: str) -> np.ndarray | None:
        return self._folder.stored_column(name)

    def file_of(self, index: int) -> str:
        return self._folder.file_of(index)

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        return [[span] for span in self._spans(indices)]

    def for_windows(self, unwanted: Collection[str | int]) -> IndexedData:
        view = self._folder.for_windows(unwanted)
        return self if view is self._folder else view

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        if context.fetcher.works_ahead(self._archive.store):
            context.fetcher.start(self._spans(indices))

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        stored = context.fetcher.read(self._spans(indices))
        return self._folder.samples_of(indices, map(self._content, indices.tolist(), stored))

    def stored_images(self, indices: np.ndarray, field: str | None) -> list[StoredImages] | None:
        if not self._folder.has_images_in(field):
            return None
        offsets, lengths = self._places[indices].T
        rows = np.arange(len(indices))
        return [ImageMembers(self._archive[0], rows, offsets, lengths, self._packings[indices])]

    def _spans(self, indices: np.ndarray) -> list[Span]:
        file = self._archive[0]
        return [Span(file, offset, length) for offset, length in self._places[indices].tolist()]

    def _content(self, index: int, stored: bytes) -> bytes | DataError:
        packing = Packing(*self._packings[index].tolist())
        try:
            packing.check_inflation(MAX_RECORD_BYTES)
            return unpack(stored, packing)
        except DataError as error:
            return error
