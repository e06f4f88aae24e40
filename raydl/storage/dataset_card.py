"""Reads which files form each subset and split from the `configs` of a Hugging Face dataset card.

A repository often holds the same rows several times, as in a sample beside the whole.
"""

import posixpath
from typing import Any, NamedTuple

from raydl.core import arguments
from raydl.errors import ArgumentError, DataError
from raydl.storage import splits
from raydl.storage.splits import SplitChoice


class Subset(NamedTuple):
    name: str
    is_default: bool
    folder: str
    splits: dict[str, list[str]]  # The globs of each. Without any, the names in `folder` tell.

    def lies_in(self, folder: str) -> bool:
        globs = [glob for own in self.splits.values() for glob in own]
        return all(f"{each}/".startswith(f"{folder}/") for each in globs or [self.folder])

    def patterns(self, choice: SplitChoice, place: str) -> list[str]:
        """Returns the globs of the chosen splits, in the card's order."""
        if choice.is_unset and len(self.splits) > 1:
            raise splits.merged_splits_error(place, list(self.splits))
        chosen = {self._split_called(name, place) for name in choice.names} or self.splits.keys()
        globs = [glob for name, own in self.splits.items() if name in chosen for glob in own]
        return list(dict.fromkeys(globs))

    def _split_called(self, name: str, place: str) -> str:
        if name in self.splits:
            return name
        alike = [own for own in self.splits if splits.are_one_split(own, name)]
        if len(alike) != 1:
            raise ArgumentError(
                f"{place} has no split {name!r}. Its splits are {arguments.listed(self.splits)}."
            )
        return alike[0]


def subsets_of(configs: Any, root: str, place: str) -> list[Subset]:
    """`root` is the path of the repository, and `place` its URI."""
    try:
        return [_subset(config, root) for config in configs or ()]
    except (AttributeError, KeyError, TypeError):
        raise DataError(
            f"The configs in the card of {place} cannot be understood. Give a glob of its files."
        ) from None


def default_of(subsets: list[Subset], place: str) -> Subset:
    defaults = [subset for subset in subsets if subset.is_default] or subsets
    if len(defaults) > 1:
        names = [subset.name for subset in subsets]
        raise ArgumentError(
            f"{place} has the subsets {arguments.listed(names, 20)}. Choose one, as in "
            f'"{place}/{names[0]}", or give a glob of files.'
        )
    return defaults[0]


def _subset(config: dict[str, Any], root: str) -> Subset:
    name = str(config.get("config_name", "default"))
    folder = _joined(root, config.get("data_dir") or "")
    files = config.get("data_files") or []
    if isinstance(files, dict):
        files = [{"split": split, "path": path} for split, path in files.items()]
    globs: dict[str, list[str]] = {}
    for entry in _as_list(files):
        if isinstance(entry, str):
            entry = {"split": "train", "path": entry}
        own = globs.setdefault(str(entry["split"]), [])
        own += [_joined(folder, path) for path in _as_list(entry["path"])]
    return Subset(name, name == "default" or bool(config.get("default")), folder, globs)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _joined(folder: str, path: str) -> str:
    """A card cannot lead out of its repository."""
    return (folder + posixpath.normpath("/" + path.lstrip("/"))).rstrip("/")
