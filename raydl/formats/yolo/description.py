"""Reads a `data.yaml`, which names the classes and says where each split's images are."""

import os
import posixpath
from dataclasses import dataclass
from typing import Any

import yaml

from raydl.core import arguments
from raydl.errors import ArgumentError, DataError, PathError
from raydl.formats.coco.annotations import UNUSED_CLASS
from raydl.storage import splits
from raydl.storage.listing import File
from raydl.storage.splits import SplitChoice
from raydl.storage.stores import LOCAL

_LARGEST_CLASS = 1_000_000


@dataclass(frozen=True)
class Description:
    file: File
    classes: list[str]
    keypoint_shape: tuple[int, int] | None  # How many points, and how many numbers each has.
    stated_root: str
    places: dict[str, list[str]]  # By split: folders of images, or files that list images.

    def chosen_places(self, choice: SplitChoice) -> list[list[str]]:
        """Returns the places of each chosen split, as they are written."""
        if choice.is_unset and len(self.places) > 1:
            raise splits.merged_splits_error(str(self.file), list(self.places))
        chosen = [] if choice.names else list(self.places)
        for name in choice.names:
            alike = [split for split in self.places if splits.is_in_split(split, name)]
            if not alike:
                raise ArgumentError(
                    f"{self.file} has no split {name!r}. Its splits are "
                    f"{arguments.listed(self.places)}."
                )
            chosen += [name] if name in self.places else alike[:1]
        return [self.places[split] for split in dict.fromkeys(chosen)]

    def roots(self) -> list[str]:
        """Returns the folders that a relative path may start from, the likeliest first.

        `path` is often relative to a setting of the trainer, or names a folder of another machine.
        """
        folder = posixpath.dirname(self.file.path)
        starts = [folder, posixpath.dirname(folder)] if self.stated_root else []
        stated = [posixpath.normpath(posixpath.join(each, self.stated_root)) for each in starts]
        roots = [*stated, folder]
        if self.stated_root not in ("", ".") and self.file.store is LOCAL:
            roots.append(os.path.abspath(self.stated_root))
        return list(dict.fromkeys(roots))

    def locate(self, place: str) -> File:
        store = self.file.store
        # Roboflow writes `../train/images` for a folder beside the file.
        spellings = dict.fromkeys([place.removeprefix("../"), place])
        if self.stated_root:
            spellings = dict.fromkeys(reversed(spellings))
        elif len(spellings) > 1:
            self._refuse_two_meanings(place)
        tried = [
            posixpath.normpath(posixpath.join(root, spelling))
            for root in self.roots()
            for spelling in spellings
        ]
        for path in dict.fromkeys(tried):
            if found := store.stat(path):
                return File(store, path, found.size, found.modified)
        raise PathError(
            f"{self.file} names {place!r}, but {store.scheme}{tried[0]} does not exist. Correct "
            "that entry, or `path`."
        )

    def _refuse_two_meanings(self, place: str) -> None:
        folder = posixpath.dirname(self.file.path)
        inner = place.removeprefix("../")
        paths = [posixpath.normpath(posixpath.join(folder, each)) for each in (inner, place)]
        if paths[0] != paths[1] and all(map(self.file.store.stat, paths)):
            raise PathError(
                f"{self.file} names {place!r}, which may mean {paths[0]}, as Roboflow writes it, "
                f"or {paths[1]}. Write {inner!r} for the first, or add `path: .` for the second."
            )


def parse(content: bytes, file: File) -> Description:
    try:
        # This loader leaves all values as text, so a class called `no` or `007` keeps its name.
        document = yaml.load(content, yaml.BaseLoader)
        if not isinstance(document, dict):
            raise DataError("it has no entries such as `train:` and `names:`")
        stated = {key: value for key, value in document.items() if value not in ("", "null", "~")}
        root = _path("path", stated.get("path", ""))
        return Description(file, _classes(stated), _keypoint_shape(stated), root, _places(stated))
    except (yaml.YAMLError, ValueError) as error:
        raise DataError(f"Cannot use {file} as the data.yaml of YOLO: {error}.") from None


def _classes(document: dict[str, Any]) -> list[str]:
    names = document.get("names")
    count = _whole("nc", document["nc"]) if "nc" in document else None
    if names is None and count:
        return [f"class_{number}" for number in range(count)]
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not (names and isinstance(names, dict) and all(isinstance(n, str) for n in names.values())):
        raise DataError("`names` must list the classes, or give each number its name")
    if count not in (None, len(names)):
        raise DataError(f"`nc` is {count}, but `names` has {len(names)} classes")
    by_number = {_whole("a key of names", key): name for key, name in names.items()}
    return [by_number.get(number, UNUSED_CLASS) for number in range(max(by_number) + 1)]


def _keypoint_shape(document: dict[str, Any]) -> tuple[int, int] | None:
    shape = document.get("kpt_shape")
    if shape is None:
        return None
    if not isinstance(shape, list) or len(shape) != 2 or shape[1] not in ("2", "3"):
        raise DataError(f"`kpt_shape` must be the number of points and 2 or 3, not {shape!r:.60}")
    return _whole("kpt_shape", shape[0]), int(shape[1])


def _places(document: dict[str, Any]) -> dict[str, list[str]]:
    places = {}
    for key, value in document.items():
        if value and (key == "minival" or splits.are_bare([key])):
            listed = value if isinstance(value, list) else [value]
            places[key] = [_path(key, each) for each in listed]
    if not places:
        raise DataError("it has no `train`, `val` or `test` that says where the images are")
    return places


def _path(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise DataError(f"`{key}` must be a path, not {value!r:.60}")
    return value.replace("\\", "/")


def _whole(name: str, value: object) -> int:
    if not str(value).isdecimal() or int(str(value)) > _LARGEST_CLASS:
        raise DataError(f"{name} is {value!r:.60}, not a whole number up to {_LARGEST_CLASS:,}")
    return int(str(value))
