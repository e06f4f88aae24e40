from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from raydl import arguments, fingerprint, schema
from raydl.errors import ArgumentError, PathError, StorageError, warn
from raydl.failure import Failure
from raydl.sources.base import Source, no_such_column
from raydl.sources.storage import local
from raydl.sources.strings import Strings
from raydl.tree import Tree

_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}


class ImageFolder(Source):
    """A folder of images, with a subfolder for each class: `{"image": bytes, "label": int}`.

    Classes and files are numbered as torchvision numbers them. `classes` picks the subfolders to
    read and fixes their numbers. A folder without subfolders of images has no labels.

    Example:
        photos = sources.ImageFolder("~/data/flowers")
        photos.classes[photos.labels[0]], photos.paths[0]
    """

    def __init__(self, root: str | os.PathLike[str], classes: Sequence[str] | None = None) -> None:
        self._root = os.path.abspath(os.path.expanduser(root))
        if not os.path.isdir(self._root):
            problem = "is not a folder" if os.path.exists(self._root) else "does not exist"
            raise PathError(f"{self._root} {problem}.")
        folders, images = self._list()
        loose = images.pop("", [])
        self.classes = self._choose_classes(classes, folders, set(images))
        if self.classes and loose and classes is None:
            warn(
                f"{len(loose)} images lie directly in {self._root}, such as {loose[0][0]}. They "
                "have no class and are left out. Move them into a class's folder to use them."
            )
        groups = [images.get(name, []) for name in self.classes] or [loose]
        files = [file for group in groups for file in sorted(group, key=_walk_order)]
        if not files:
            raise PathError(
                f"{self._root} holds no images. Their names end in {' '.join(_EXTENSIONS)}."
            )
        self.paths = Strings.of((name for name, _ in files), os.path.join(self._root, ""))
        self._sizes = np.array([size for _, size in files], np.int64)
        self._labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"ImageFolder({self._root!r}, {len(self):,} images, {len(self.classes)} classes)"

    @property
    def labels(self) -> np.ndarray | None:
        """Each image's class number, or `None` for a flat folder."""
        if not self.classes:
            return None
        labels = self._labels.view()
        labels.flags.writeable = False
        return labels

    def column(self, name: str) -> np.ndarray:
        if name not in self._schema():
            raise no_such_column(name, list(self._schema()))
        return self._labels.copy() if name == "label" else super().column(name)

    def _read(self, indices: np.ndarray, keys: np.ndarray) -> list[Tree | Failure]:
        return [self._sample(index) for index in indices.tolist()]

    def _sample(self, index: int) -> Tree | Failure:
        try:
            with open(self.paths[index], "rb", buffering=0) as file:
                data = file.readall()
        except FileNotFoundError as error:
            return Failure(error)
        except OSError as error:
            raise StorageError(f"Cannot read {self.paths[index]}: {error.strerror}.") from error
        if not self.classes:
            return {"image": data}
        return {"image": data, "label": int(self._labels[index])}

    def _fingerprint(self) -> str:
        files = fingerprint.digest(self.paths.data, self.paths.offsets, self._sizes)
        return f"ImageFolder(names and sizes #{files})"

    def _file(self, index: int) -> str:
        return self.paths[index]

    def _schema(self) -> Tree:
        label = {"label": schema.Array("int64")} if self.classes else {}
        return {"image": schema.BYTES, **label}

    def _list(self) -> tuple[list[str], dict[str, list[tuple[str, int]]]]:
        """The subfolders, and the images below each with their sizes; the root's own under ""."""
        folders = []
        images: dict[str, list[tuple[str, int]]] = {}
        for path, size in local.walk(self._root, _is_stray):
            top, nested, _ = path.partition("/")
            if size is None and not nested:
                folders.append(path)
            elif size is not None and path.lower().endswith(_EXTENSIONS):
                images.setdefault(top if nested else "", []).append((path, size))
        return sorted(folders), images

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
                    f"{self._root} has no images of the classes {arguments.listed(classes)}. "
                    f"Its folders are: {arguments.listed(folders) or 'none'}."
                )
        if empty := [name for name in classes if name not in filled]:
            warn(
                f"{self._root} has no images of the classes {arguments.listed(empty)}. They keep "
                "their numbers; classes= chooses which folders count."
            )
        return classes


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def _walk_order(file: tuple[str, int]) -> tuple[str, str]:
    folder, _, name = file[0].rpartition("/")
    return folder, name
