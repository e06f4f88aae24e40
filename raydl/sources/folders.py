from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from raydl import media
from raydl.core import arguments
from raydl.core.strings import Strings
from raydl.errors import ArgumentError, PathError
from raydl.formats.class_files import ClassFileData
from raydl.sources.base import BuiltInSource
from raydl.storage.class_folders import ClassFolders
from raydl.storage.listing import Listing
from raydl.storage.media_files import IMAGES, VIDEOS, MediaKind
from raydl.storage.splits import SplitArgument, SplitChoice
from raydl.storage.stores import Locator


class _Folder(BuiltInSource):
    _kind: ClassVar[MediaKind]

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
        place = store.scheme + inside
        if not store.can_list:
            raise PathError(
                f"{place} cannot be listed, since HTTP has no folders. Name the files with "
                "sources.Table(..., files=...)."
            )
        entry = store.stat(inside)
        if entry is None or entry.size is not None:
            raise PathError(f"{place} {'is not a folder' if entry else 'does not exist'}.")

        folders = ClassFolders(
            store, kind, classes, choice, has_stated_extensions=extensions is not None
        )
        found = folders.find(inside)
        self.classes = found.classes
        self._files = Listing.of(store, found.root, found.files, found.skipped)
        self._labels = np.array(found.labels, np.int64)
        place = store.scheme + found.root
        super().__init__(
            ClassFileData(place, self._files, self._labels, len(self.classes), kind.field)
        )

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


def _checked_extensions(extensions: Sequence[str]) -> tuple[str, ...]:
    checked = []
    for given in arguments.names("extensions", extensions):
        bare = given.lower().removeprefix(".")
        if "." in bare or "*" in bare:
            raise ArgumentError(f'extensions takes last extensions such as ".jpg", not {given!r}.')
        checked.append(f".{bare}" if bare else "")
    return tuple(checked)
