"""Finds the annotation files of a VOC folder, and which of them a split has."""

import posixpath
from collections.abc import Collection

from raydl.core import arguments
from raydl.errors import ArgumentError, DataError, PathError
from raydl.formats.small_files import contents_of, lines_of
from raydl.storage import splits
from raydl.storage.data_files import is_hidden
from raydl.storage.listing import File
from raydl.storage.names import extension_of
from raydl.storage.splits import SplitChoice
from raydl.storage.stores import Store


class Folder:
    """It has `Annotations/` and `JPEGImages/`, or else each XML file lies beside its image.

    An id is a file's path within its folder, without the extension.
    """

    def __init__(self, store: Store, root: str, with_masks: bool) -> None:
        self._store = store
        self._place = store.scheme + root
        if not store.can_list:
            raise PathError(f"Voc must list folders, which HTTP lacks: {self._place}.")
        found = store.stat(root)
        if found is None or found.size is not None:
            raise PathError(f"{self._place} {'is not a folder' if found else 'does not exist'}.")
        entries = store.walk(root, is_hidden, deep=False)
        children = {entry.path.lower(): f"{root}/{entry.path}" for entry in entries}
        self.images = children.get("jpegimages") or children.get("images") or root
        self.annotations = self._files(children.get("annotations", root), ".xml")
        if not self.annotations:
            raise PathError(f"{self._place} holds no XML files, as VOC's Annotations folder does.")
        self._refuse_inner_roots()
        self._lists = self._files(children["imagesets"], ".txt") if "imagesets" in children else {}
        self.masks: dict[str, File] | None = None
        if with_masks:
            if "segmentationobject" not in children:
                raise PathError(
                    f"{self._place} has no folder SegmentationObject. Leave out masks=True."
                )
            self.masks = self._files(children["segmentationobject"], ".png")

    def listed_ids(self, choice: SplitChoice) -> list[str] | None:
        """Returns the ids that `ImageSets` lists for the split, or `None` if it has no say."""
        if choice.is_all or not self._lists:
            return None
        has_own_lists = any(name.startswith("Segmentation/") for name in self._lists)
        task = "Segmentation/" if self.masks is not None and has_own_lists else "Main/"
        lists = {name.removeprefix(task): file for name, file in self._lists.items()}
        # Others, such as `cat_train`, list all images and mark those that show a class.
        whole = sorted(name for name in lists if name.isalnum() and splits.are_bare([name]))
        if choice.is_unset:
            if len(whole) > 1:
                raise splits.merged_splits_error(self._place, whole)
            return self._ids_in(lists[whole[0]]) if whole else None
        ids = []
        for name in choice.names:
            alike = [name] if name in lists else [n for n in whole if splits.is_in_split(n, name)]
            if len(alike) != 1:
                raise ArgumentError(
                    f"{self._place} has no split {name!r}. Its ImageSets are "
                    f"{arguments.listed(whole or list(lists))}."
                )
            ids += self._ids_in(lists[alike[0]])
        return list(dict.fromkeys(ids))

    def ids_by_name(self, ids: Collection[str], choice: SplitChoice) -> list[str]:
        """Returns those ids whose folders are in the split."""
        folders = set(map(posixpath.dirname, ids))
        if choice.is_unset and (found := splits.splits_among(folders)):
            raise splits.merged_splits_error(self._place, found)
        choice.require_each(self._place, folders)
        return sorted(id for id in ids if choice.takes(posixpath.dirname(id)))

    def _ids_in(self, file: File) -> list[str]:
        (content,) = contents_of([file])
        ids = [line.strip() for line in lines_of(content, file) if line.strip()]
        if not ids:
            raise DataError(f"{file} lists no images.")
        return ids

    def _files(self, folder: str, extension: str) -> dict[str, File]:
        return {
            posixpath.splitext(each.path)[0]: File(self._store, f"{folder}/{each.path}", each.size)
            for each in self._store.walk(folder, is_hidden)
            if each.size is not None and extension_of(each.path) == extension
        }

    def _refuse_inner_roots(self) -> None:
        """As `VOCdevkit` has one for each year."""
        parts = (id.partition("/Annotations/") for id in self.annotations)
        if inner := sorted({f"{self._place}/{before}" for before, found, _ in parts if found}):
            raise PathError(f"Voc takes the folder that holds Annotations: {', '.join(inner[:5])}.")
