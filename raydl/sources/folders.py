from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from raydl import media
from raydl.core import arguments
from raydl.core.strings import Strings
from raydl.errors import ArgumentError, PathError, warn
from raydl.formats.class_files import EXTENSIONS, ClassFileData
from raydl.sources.base import BuiltInSource
from raydl.storage.data_files import Skipped, dangling, is_hidden
from raydl.storage.listing import Listing
from raydl.storage.stores import Entry, Locator, Store


class _Folder(BuiltInSource):
    _field: ClassVar[str]
    _extensions: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        root: str | os.PathLike[str],
        classes: Sequence[str] | None = None,
        *,
        filesystem: object = None,
    ) -> None:
        store, inside = Locator(filesystem)(root)
        self._root = store.scheme + inside
        if not store.can_list:
            raise PathError(
                f"{self._root} cannot be listed, since HTTP has no folders. Name the files with "
                "sources.Table(..., files=...)."
            )
        found = store.stat(inside)
        if found is None or found.size is not None:
            raise PathError(f"{self._root} {'is not a folder' if found else 'does not exist'}.")
        folders, images, skipped = _list(store, inside, classes, self._field, self._extensions)
        loose = images.pop("", [])
        self.classes = self._choose_classes(classes, folders, set(images))
        if self.classes and loose and classes is None:
            warn(
                f"{len(loose)} {self._field}s lie directly in {self._root}, such as "
                f"{loose[0].path}. They have no class and are left out. Move them into a class's "
                "folder to use them."
            )
        groups = [images.get(name, []) for name in self.classes] or [loose]
        files = [file for group in groups for file in sorted(group, key=_walk_order)]
        if not files:
            raise PathError(
                f"{self._root} holds no {self._field}s. Their names end in "
                f"{' '.join(self._extensions)}."
            )
        self._files = Listing.of(store, inside, files, skipped)
        self._labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        super().__init__(
            ClassFileData(self._root, self._files, self._labels, len(self.classes), self._field)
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

    def _choose_classes(
        self, wanted: Sequence[str] | None, folders: list[str], filled: set[str]
    ) -> list[str]:
        if wanted is None:
            classes = folders if filled else []
        else:
            classes = list(arguments.names("classes", wanted))
            if len(set(classes)) < len(classes):
                raise ArgumentError(f"classes names a class twice: {arguments.listed(classes)}.")
            if not filled.intersection(classes):
                raise PathError(
                    f"{self._root} has no {self._field}s of the classes "
                    f"{arguments.listed(classes)}. Its folders are: "
                    f"{arguments.listed(folders) or 'none'}."
                )
        if empty := [name for name in classes if name not in filled]:
            warn(
                f"{self._root} has no {self._field}s of the classes {arguments.listed(empty)}. "
                "They keep their numbers; classes= chooses which folders count."
            )
        return classes


class ImageFolder(_Folder):
    """A folder of images, with a subfolder for each class: `{"image": bytes, "label": int}`.

    Classes and files are numbered as torchvision numbers them. `classes` picks the subfolders to
    read and fixes their numbers. A folder without subfolders of images has no labels.

    Example:
        photos = sources.ImageFolder("photos")
        photos.classes[photos.labels[0]], photos.paths[0]
    """

    _field, _extensions = "image", EXTENSIONS


class VideoFolder(_Folder):
    """As `ImageFolder`, for videos: `{"video": bytes, "label": int}`. Needs `raydl[video]`.

    Example:
        videos = sources.VideoFolder("videos")
        raydl.Loader(videos, global_batch_size=2, transform=[T.DecodeVideo()])
    """

    _field, _extensions = "video", media.VIDEO_EXTENSIONS

    def __init__(
        self,
        root: str | os.PathLike[str],
        classes: Sequence[str] | None = None,
        *,
        filesystem: object = None,
    ) -> None:
        media.require_pyav("VideoFolder")
        super().__init__(root, classes, filesystem=filesystem)


def _list(
    store: Store, root: str, classes: Sequence[str] | None, field: str, extensions: tuple[str, ...]
) -> tuple[list[str], dict[str, list[Entry]], list[Skipped]]:
    """The subfolders, the images below each ("" for the root's own), and the other files."""
    folders, skipped = set(), []
    images: dict[str, list[Entry]] = {}
    for entry in store.walk(root, is_hidden):
        top, nested, _ = entry.path.partition("/")
        if nested or entry.size is None:
            folders.add(top)
        if entry.size is not None and entry.path.lower().endswith(extensions):
            images.setdefault(top if nested else "", []).append(entry)
        elif entry.is_dangling and _may_be_a_folder(entry) and (classes is None or top in classes):
            # It may have led to a class, whose loss would renumber the others.
            raise dangling(f"{root}/{entry.path}")
        elif entry.size is not None:
            skipped.append(
                Skipped(
                    f"{root}/{entry.path}",
                    f"not named as {'an' if field == 'image' else 'a'} {field}",
                )
            )
    return sorted(folders), images, skipped


def _may_be_a_folder(entry: Entry) -> bool:
    return re.search(r"\.[a-zA-Z]{2,4}$", entry.path) is None


def _walk_order(file: Entry) -> tuple[str, str]:
    folder, _, name = file.path.rpartition("/")
    return folder, name
