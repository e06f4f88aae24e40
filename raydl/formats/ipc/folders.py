"""Lists Arrow files. A folder of Hugging Face's says itself which files and splits it has."""

import json
import os
import posixpath
import re
from dataclasses import replace
from typing import Any

from raydl.core import arguments
from raydl.errors import ArgumentError, DataError
from raydl.storage import kinds, splits
from raydl.storage.data_files import Skipped, first_bytes
from raydl.storage.listing import File, Listing, Paths, list_files
from raydl.storage.splits import SplitArgument, SplitChoice
from raydl.storage.stores import Locator, Store

_CACHE_OF_A_MAP = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
_LARGEST_DESCRIPTION = 64 << 20


def list_arrow_files(paths: Paths, filesystem: object, split: SplitArgument) -> Listing:
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if isinstance(given, list | tuple) and given:
        chosen = [_folders_of_splits(path, filesystem, split) for path in given]
        if all(chosen):
            paths = [folder for folders in chosen for folder in folders]
            split = "all"
    searched: set[str] = set()

    def is_arrow(file: File) -> bool:
        searched.add(posixpath.dirname(file.path))  # Only the files of a folder are asked about.
        return kinds.format_of_file(file) == "arrow"

    files = list_files(paths, filesystem, is_arrow, split)
    return _without_leftovers(files, searched)


def _folders_of_splits(path: Any, filesystem: object, split: SplitArgument) -> list[str]:
    """Returns the chosen folders of a saved `DatasetDict`, or none if this is something else."""
    locate = Locator(filesystem)
    if locate.is_on_the_web(path):
        return []
    store, folder = locate(path)
    found = store.stat(folder)
    if not found or found.size is not None:
        return []
    names = _stated(store, f"{folder}/dataset_dict.json", "splits")
    if names is None:
        return []
    choice = SplitChoice.of(split)
    if choice.is_unset and len(names) > 1:
        raise splits.merged_splits_error(store.scheme + folder, names)
    chosen = [_split_named(name, names, store.scheme + folder) for name in choice.names] or names
    base, mark, query = os.fspath(path).partition("?") if store.scheme else (str(path), "", "")
    return [f"{base.rstrip('/')}/{name}{mark}{query}" for name in names if name in chosen]


def _split_named(wanted: str, names: list[str], place: str) -> str:
    if wanted in names:
        return wanted
    similar = [name for name in names if splits.is_in_split(name, wanted)]
    if len(similar) != 1:
        raise ArgumentError(
            f"{place} has no split {wanted!r}. Its splits are {arguments.listed(names, 40)}."
        )
    return similar[0]


def _without_leftovers(files: Listing, searched: set[str]) -> Listing:
    """`map` writes its results beside a saved dataset, and saving again leaves the old shards."""
    by_folder: dict[str, list[int]] = {}
    for number, path in enumerate(files.paths):
        by_folder.setdefault(posixpath.dirname(path), []).append(number)
    leftovers = set()
    for folder in sorted(searched & by_folder.keys()):
        names = {number: posixpath.basename(files.paths[number]) for number in by_folder[folder]}
        shards = _stated(files.store, f"{folder}/state.json", "_data_files")
        if shards is None:
            own = {name for name in names.values() if not _CACHE_OF_A_MAP.fullmatch(name)}
            own = own or set(names.values())
        else:
            own = {shard["filename"] for shard in shards}
        if missing := sorted(own - set(names.values())):
            raise DataError(
                f"{files.store.scheme}{folder} lacks {arguments.listed(missing, 3)}, which its "
                "state.json lists. Save or copy the dataset again."
            )
        leftovers |= {number for number, name in names.items() if name not in own}
    if not leftovers:
        return files
    kept = files.take([number for number in range(len(files)) if number not in leftovers])
    skipped = [Skipped(files.paths[n], "no part of the saved dataset") for n in sorted(leftovers)]
    return replace(kept, skipped=[*skipped, *files.skipped])


def _stated(store: Store, path: str, key: str) -> list[Any] | None:
    """Returns a list from a JSON file, if there is such a file and it has that key."""
    file = store.stat(path)
    if not file or file.size is None:
        return None
    try:
        description = json.loads(first_bytes(store, file, _LARGEST_DESCRIPTION))
    except ValueError as error:
        raise DataError(f"{store.scheme}{path} is cut off, or is not JSON: {error}.") from None
    return description.get(key) if isinstance(description, dict) else None
