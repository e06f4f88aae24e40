"""Finds the samples and classes of a folder that has a subfolder for each class.

These layouts are understood:

    1.jpg                                   No classes.
    cat/1.jpg, dog/2.jpg                    Classes.
    train/cat/1.jpg, val/cat/2.jpg          Splits of classes, perhaps inside further folders.
    train2017/1.jpg, val2017/2.jpg          Splits without classes.
    cat/train/1.jpg, cat/test/2.jpg         Classes of splits.
"""

import difflib
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raydl.core import arguments
from raydl.errors import ArgumentError, PathError, StorageError
from raydl.storage import kinds, splits
from raydl.storage.data_files import Skipped, dangling, is_hidden
from raydl.storage.media_files import MediaKind
from raydl.storage.names import extension_of
from raydl.storage.splits import SplitChoice
from raydl.storage.stores import Entry, Store

_NO_CLASS = ""


class Samples(NamedTuple):
    root: str  # The paths of `files` are relative to it.
    files: list[Entry]
    labels: list[int]
    classes: list[str]
    skipped: list[Skipped]


@dataclass
class _Tree:
    """What lies below one folder, by relative path."""

    path: str
    folders: set[str]
    samples: list[Entry]
    other_files: list[Entry]

    def below(self, folder: str) -> "_Tree":
        prefix = folder + "/"

        def inside(files: list[Entry]) -> list[Entry]:
            own = (file for file in files if file.path.startswith(prefix))
            return [file._replace(path=file.path.removeprefix(prefix)) for file in own]

        folders = {each.removeprefix(prefix) for each in self.folders if each.startswith(prefix)}
        path = posixpath.join(self.path, folder)
        return _Tree(path, folders, inside(self.samples), inside(self.other_files))

    def subfolders(self) -> list[str]:
        return sorted({folder.partition("/")[0] for folder in self.folders})

    def filled_subfolders(self) -> set[str]:
        return {_top_folder(file) for file in self.samples} - {_NO_CLASS}


@dataclass
class ClassFolders:
    store: Store
    kind: MediaKind
    classes: Sequence[str] | None
    split: SplitChoice
    has_stated_extensions: bool
    trained: list[str] | None = None  # The classes of the training split, if it lies elsewhere.

    def find(self, root: str) -> Samples:
        tree = self._walk(root)
        if not tree.samples:
            self._refuse_overlooked(tree, [], tree.other_files)
            raise PathError(
                f"{self._place(tree)} holds no {self.kind.field}s. Their names end in "
                f"{' '.join(self.kind.extensions)}."
            )
        if found := self._split_folders(tree):
            return self._of_split_folders(tree, *found)

        filled = tree.filled_subfolders()  # A class keeps its number in a split that lacks it.
        tree = self._with_splits_inside_classes(tree)
        groups = self._by_class(tree)
        trained = self._training_classes(root)
        self._refuse_false_class(tree, filled, trained)
        classes = self._choose_classes(tree, filled, trained)
        self._check_left_out(tree, classes)
        files = [file for name in classes or [_NO_CLASS] for file in groups.get(name, [])]
        if not files:
            raise PathError(f"{self._place(tree)} has nothing of these classes in this split.")
        labels = _numbered(map(_top_folder, files), classes)
        return Samples(root, files, labels, classes, self._skipped(tree))

    def _walk(self, root: str) -> _Tree:
        tree = _Tree(root, set(), [], [])
        for entry in self.store.walk(root, is_hidden):
            if entry.size is None:
                tree.folders.add(entry.path)
                continue
            tree.folders.add(entry.path.rpartition("/")[0])  # Object stores may list only files.
            if self.kind.is_readable(self.store, root, entry):
                tree.samples.append(entry)
            elif entry.is_dangling and self._may_be_a_class(entry):
                raise dangling(f"{root}/{entry.path}")  # Its loss would renumber the others.
            else:
                tree.other_files.append(entry)
        tree.folders.discard("")
        return tree

    def _may_be_a_class(self, link: Entry) -> bool:
        is_wanted = self.classes is None or link.path.partition("/")[0] in self.classes
        return is_wanted and not re.search(r"\.[a-zA-Z]{2,4}$", link.path)

    # Splits

    def _split_folders(self, tree: _Tree) -> tuple[str, list[str]] | None:
        """Returns the folder whose subfolders are splits, and those subfolders."""
        folders = _folders_of(tree.samples) - {""}
        if not folders:
            return None
        tops = {folder.partition("/")[0] for folder in folders}
        if self.classes is not None and tops.intersection(self.classes):
            return None

        # Archives often unpack into a folder of their own, so look inside lone folders too.
        shared = posixpath.commonpath(list(folders))
        for parent in dict.fromkeys([shared, ""]):
            below = {folder[len(parent) :].lstrip("/") for folder in folders} - {""}
            names = sorted({folder.partition("/")[0] for folder in below})
            nested = {folder.partition("/")[0] for folder in below if "/" in folder}
            if self._are_splits(names, nested):
                return parent, names
        return None

    def _are_splits(self, names: list[str], nested: set[str]) -> bool:
        """Tells splits from classes, among which `train` and even `test` may well be."""
        marked = {name for name in names if splits.split_of(name)}
        if splits.splits_among(names):
            are_many = 2 * len(marked) >= len(names)
            if (are_many or self.split.names) and splits.belong_together(marked):
                return True
            if 0 < len(nested) <= 2 * len(marked & nested):  # Splits hold folders of classes.
                return True
        if self.split.names:
            chosen = list(filter(self.split.takes, names))
            return bool(chosen) and 2 * len(chosen) >= len(names)
        # With nothing but `train/<class>/`, every sample would get the label "train".
        return bool(marked) and set(names) == marked == nested and splits.are_bare(names)

    def _of_split_folders(self, tree: _Tree, parent: str, names: list[str]) -> Samples:
        if self.split.is_unset:
            found = sorted({splits.split_of(name) or name for name in names})
            error = splits.merged_splits_error(self._place(tree), found)
            raise ArgumentError(f"{error} If these folders are classes, name them in classes=.")
        self.split.require_each(self._place(tree), names)
        if self.split.is_all and self.classes is None:
            self._refuse_loose(tree)

        parts = []
        trained: set[str] = set()
        for name in names:
            is_training = splits.split_of(name) == "train"
            if not (is_training or self.split.takes(name)):
                continue
            part = tree.below(posixpath.join(parent, name))
            if part.subfolders() == [name] and all(map(_top_folder, part.samples)):
                part = part.below(name)  # As `train.zip` often unpacks into `train/train/`.
            if is_training:
                trained |= part.filled_subfolders()
            if self.split.takes(name):
                parts.append(part)
        merged = _Tree(
            parts[0].path if len(parts) == 1 else tree.path,
            {folder for part in parts for folder in part.folders},
            [file for part in parts for file in part.samples],
            other_files=[],
        )
        groups = self._by_class(merged)
        filled = groups.keys() - {_NO_CLASS}
        for part in parts:
            self._refuse_false_class(part, part.filled_subfolders(), trained)
        classes = self._classes_of_splits(merged, filled, trained)
        for part in parts:
            self._check_left_out(part, classes)

        if len(parts) == 1:  # It is the same source as that of the split's own folder.
            files = [file for name in classes or [_NO_CLASS] for file in groups.get(name, [])]
            labels = _numbered(map(_top_folder, files), classes)
            return Samples(merged.path, files, labels, classes, self._skipped(parts[0]))

        wanted = set(classes or [_NO_CLASS])
        class_by_file = {}
        for part in parts:
            folder = posixpath.relpath(part.path, tree.path)
            for file in part.samples:
                if (name := _top_folder(file)) in wanted:
                    class_by_file[file._replace(path=f"{folder}/{file.path}")] = name
        files = sorted(class_by_file, key=lambda file: (_top_folder(file), _walk_order(file)))
        labels = _numbered(map(class_by_file.__getitem__, files), classes)
        return Samples(tree.path, files, labels, classes, self._skipped(tree))

    def _classes_of_splits(self, tree: _Tree, filled: set[str], trained: set[str]) -> list[str]:
        """A split that lacks some classes still numbers the others as the training split does."""
        if self.classes is None and filled and filled < trained:
            return sorted(trained)
        if self.split.takes("train"):
            return self._choose_classes(tree, filled, trained=[])
        return self._choose_classes(tree, filled, sorted(trained))

    def _with_splits_inside_classes(self, tree: _Tree) -> _Tree:
        """Chooses among splits that are folders within each class, or words in the files' names."""
        if self.split.is_all:
            return tree

        def within_class(file: Entry) -> str:
            return file.path.partition("/")[2] or file.path

        place = self._place(tree)
        if self.split.names:
            self.split.require_each(place, list(map(within_class, tree.samples)))
            samples = [file for file in tree.samples if self.split.takes(within_class(file))]
            others = [file for file in tree.other_files if self.split.takes(within_class(file))]
            return _Tree(tree.path, tree.folders, samples, others)

        inner_folders = {folder.partition("/")[2] for folder in _folders_of(tree.samples)}
        found = splits.splits_among(inner_folders - {""})
        # Among many photos one is called train.jpg and one test.jpg, so every name must tell.
        # And whoever has filled a folder called `train` has already divided the files anew.
        every_name_tells = all(splits.split_of(within_class(file)) for file in tree.samples)
        if not found and every_name_tells and not splits.split_of(posixpath.basename(tree.path)):
            found = splits.splits_among(list(map(within_class, tree.samples)))
        if found:
            raise splits.merged_splits_error(place, found)
        return tree

    def _training_classes(self, root: str) -> list[str]:
        """If `root` is a held-out split, returns the classes of the training split beside it."""
        if self.classes is not None:
            return []
        if self.trained is not None:
            return self.trained
        training = training_split_beside(self.store, root)
        try:
            return subfolders(self.store, training) if training else []
        except StorageError:
            return []

    # Classes

    def _by_class(self, tree: _Tree) -> dict[str, list[Entry]]:
        groups = defaultdict(list)
        for file in tree.samples:
            groups[_top_folder(file)].append(file)
        return {name: sorted(files, key=_walk_order) for name, files in groups.items()}

    def _choose_classes(self, tree: _Tree, filled: set[str], trained: list[str]) -> list[str]:
        if self.classes is not None:
            return self._stated_classes(tree, list(self.classes), filled)
        if not filled:
            return []

        classes = tree.subfolders()
        if len(kinds.paired_folders(classes)) == len(classes):
            raise ArgumentError(
                f"The folders {arguments.listed(classes)} in {self._place(tree)} seem to be the "
                "parts of each sample: use sources.PairedFiles. If they are classes, name them in "
                "classes=."
            )
        trained_numbers = {name: number for number, name in enumerate(trained)}
        for number, name in enumerate(classes):
            if trained_numbers.get(name, number) != number:
                differing = sorted(set(classes).symmetric_difference(trained))
                advised = "train.classes"
                if new := sorted(filled.difference(trained)):  # Or their samples would be lost.
                    advised = f"[*train.classes, {arguments.listed(new, 5)}]"
                raise ArgumentError(
                    f"{self._place(tree)} and the training split beside it differ in the classes "
                    f"{arguments.listed(differing, 5)}, so {name!r} would have the label {number} "
                    f"here and {trained_numbers[name]} there. Give both the same classes=, as in "
                    f"classes={advised}."
                )
        if empty := [
            name for name in classes if name not in filled and name not in trained_numbers
        ]:
            self._refuse_overlooked(tree, tree.samples, tree.other_files)
            raise ArgumentError(
                f"{self._place(tree)} has no {self.kind.field}s in the folders "
                f"{arguments.listed(empty)}. Whether they count as classes changes the labels, so "
                "name the classes in classes=, with or without them."
            )
        return classes

    def _refuse_false_class(self, tree: _Tree, filled: set[str], trained: Collection[str]) -> None:
        """Refuses a lone folder that would give one label to samples of many classes."""
        if self.classes is not None or len(filled) != 1:
            return
        (name,) = filled
        if name in trained and len(trained) > 1:
            return
        inner = {_top_folder(file) for file in tree.below(name).samples}
        if len(inner - {_NO_CLASS}) > 1:
            doubt = "its subfolders may be the classes"
        elif len(trained) > 1:
            doubt = "the training split has no such class"
        else:
            return
        place = self._place(tree)
        raise ArgumentError(
            f"The only class in {place} would be {name!r}, but {doubt}. Give the folder "
            f"{place}/{name} itself, or pass classes={[name]} for one label throughout."
        )

    def _stated_classes(self, tree: _Tree, classes: list[str], filled: set[str]) -> list[str]:
        folders = tree.subfolders()
        if not classes:
            if all(map(_top_folder, tree.samples)):
                raise PathError(
                    f"classes is empty, but no {self.kind.field}s lie directly in "
                    f"{self._place(tree)}."
                )
            return []
        if not filled.intersection(classes):
            raise PathError(
                f"{self._place(tree)} has no {self.kind.field}s of the classes "
                f"{arguments.listed(classes)}. Its folders are: "
                f"{arguments.listed(folders) or 'none'}."
            )
        missing = sorted(set(classes).difference(folders))
        unnamed = sorted(filled.difference(classes))
        if misspelt := _alike(missing, unnamed):
            name, folder = misspelt
            raise ArgumentError(
                f"classes has {name!r}, but the folder in {self._place(tree)} is called "
                f"{folder!r}. Correct the name. If they are two classes, make an empty folder "
                f"{name!r}."
            )
        return classes

    # Files that would be lost

    def _check_left_out(self, tree: _Tree, classes: list[str]) -> None:
        if classes and self.classes is None:
            self._refuse_loose(tree)
        wanted = set(classes or [_NO_CLASS])
        if self.classes is None and not classes:  # Its folders may be classes in another format.
            wanted.update(tree.subfolders())
        others = [file for file in tree.other_files if _top_folder(file) in wanted]
        self._refuse_overlooked(tree, tree.samples, others)

    def _refuse_loose(self, tree: _Tree) -> None:
        if loose := sorted(file.path for file in tree.samples if not _top_folder(file)):
            raise ArgumentError(
                f"Some {self.kind.field}s lie directly in {self._place(tree)} and have no class, "
                f"while others lie in folders: {arguments.listed(loose, 3)}. Move them into a "
                "class's folder, or name the classes in classes= to leave them out. classes=[] "
                "reads only them."
            )

    def _refuse_overlooked(self, tree: _Tree, taken: list[Entry], others: list[Entry]) -> None:
        if self.has_stated_extensions:
            return
        if lost := self.kind.overlooked(self.store, tree.path, taken, others):
            present = sorted({extension_of(file.path) for file in taken})
            missed = sorted({extension_of(file.path) for file in lost})
            names = sorted(file.path for file in lost)
            leave_out = f" To leave them out, pass extensions={present}." if present else ""
            raise ArgumentError(
                f"{self._place(tree)} has {self.kind.field}s whose extensions raydl does not "
                f"read: {arguments.listed(names, 3)}. Convert or rename them.{leave_out} To get "
                f"their bytes, pass extensions={present + missed}."
            )

    def _skipped(self, tree: _Tree) -> list[Skipped]:
        reason = f"not named like the {self.kind.field}s"
        return [Skipped(f"{tree.path}/{file.path}", reason) for file in tree.other_files]

    def _place(self, tree: _Tree) -> str:
        return self.store.scheme + tree.path


def training_split_beside(store: Store, path: str, is_file: bool = False) -> str | None:
    """If a folder or file is a held-out split, returns the path of the training split."""
    parent, name = posixpath.split(path)
    if not (parent and store.can_list) or splits.split_of(name) in (None, "train"):
        return None
    try:
        entries = list(store.walk(parent, is_hidden, deep=False))
    except StorageError:  # The user may have access to nothing but `path`.
        return None
    if is_file:
        alike = [each.path for each in entries if extension_of(each.path) == extension_of(name)]
    else:
        alike = [each.path for each in entries if each.size is None]
    training = splits.sibling_name(name, alike, "train")
    return f"{parent}/{training}" if training else None


def subfolders(store: Store, path: str) -> list[str]:
    entries = store.walk(path, is_hidden, deep=False)
    return sorted(entry.path for entry in entries if entry.size is None)


def _alike(names: list[str], folders: list[str]) -> tuple[str, str] | None:
    """Returns a name and a folder that differ only by a slip. Different numbers are no slip."""
    by_spelling = {folder.casefold(): folder for folder in folders}
    for name in names:
        digits = re.findall(r"\d", name)
        candidates = [each for each in by_spelling if re.findall(r"\d", each) == digits]
        if close := difflib.get_close_matches(name.casefold(), candidates, n=1, cutoff=0.8):
            return name, by_spelling[close[0]]
    return None


def _numbered(names: Iterable[str], classes: list[str]) -> list[int]:
    numbers = {name: number for number, name in enumerate(classes or [_NO_CLASS])}
    return [numbers[name] for name in names]


def _folders_of(files: Collection[Entry]) -> set[str]:
    return {file.path.rpartition("/")[0] for file in files}


def _top_folder(file: Entry) -> str:
    folder, is_nested, _ = file.path.partition("/")
    return folder if is_nested else _NO_CLASS


def _walk_order(file: Entry) -> tuple[str, str]:
    folder, _, name = file.path.rpartition("/")
    return folder, name
