"""Finds the shards that `index.json` files list, and checks that each is there and whole."""

import contextlib
import json
import os
import posixpath
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from raydl.errors import DataError, PathError, describe
from raydl.formats.mds.records import Layout
from raydl.storage.data_files import is_hidden
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File, Listing, Paths, list_files
from raydl.storage.splits import SplitArgument
from raydl.storage.stores import Entry, Locator
from raydl.storage.threads import in_parallel

_INDEX = "index.json"


class Shard(NamedTuple):
    entry: Entry
    samples: int
    layout: Layout
    raw_bytes: int
    was_compressed: bool  # When it was written. Mosaic's own cache may keep only the plain file.
    codec: str | None  # Of the file that is there.


def list_shards(
    paths: Paths, filesystem: object, split: SplitArgument
) -> tuple[Listing, list[Shard]]:
    """Returns the shards that have samples."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if split is None and isinstance(given, Sequence):
        paths = in_parallel(partial(_own_index, Locator(filesystem)), given)
    indexes = list_files(paths, filesystem, _is_index, split)
    files = [indexes[number] for number in range(len(indexes))]
    for file in files:
        if not _is_index(file):
            raise DataError(f"{file} is not the {_INDEX} of a folder of MDS shards.")
    with contextlib.closing(Fetcher()) as fetcher:
        by_index = in_parallel(partial(_shards_of, fetcher), files)
    shards = _without_merged([posixpath.dirname(file.path) for file in files], by_index)
    if not shards:
        raise DataError(f"There are no samples in {indexes}.")
    scheme = indexes.store.scheme
    for shard in shards:
        if shard.layout != shards[0].layout:
            raise DataError(
                f"{scheme}{shard.entry.path} has the columns {shard.layout}, but "
                f"{scheme}{shards[0].entry.path} has {shards[0].layout}. Give each its own source."
            )
    root = posixpath.commonpath([posixpath.dirname(shard.entry.path) for shard in shards])
    entries = [
        each.entry._replace(path=each.entry.path[len(root) :].lstrip("/")) for each in shards
    ]
    return Listing.of(indexes.store, root, entries), shards


def _is_index(file: File) -> bool:
    return posixpath.basename(file.path) == _INDEX


def _own_index(locate: Locator, path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Returns a folder's own index, which settles what the data is. Other paths are kept."""
    store, inside = locate(path)
    if posixpath.basename(inside) == _INDEX:
        return path
    found = store.stat(inside) if store.can_list else None
    is_folder = found is not None and found.size is None
    if store.can_list and not (is_folder and store.stat(f"{inside}/{_INDEX}")):
        return path
    folder, mark, query = os.fspath(path).partition("?")
    return f"{folder.rstrip('/')}/{_INDEX}{mark}{query}"


def _without_merged(folders: list[str], by_index: list[list[Shard]]) -> list[Shard]:
    """A merged index lists the shards of the folders below it, which keep their own indexes."""
    outermost: dict[str, str] = {}
    pairs = list(zip(folders, by_index, strict=True))
    for folder, shards in sorted(pairs, key=lambda pair: len(pair[0])):
        for shard in shards:
            outermost.setdefault(shard.entry.path, folder)
    return [each for folder, own in pairs for each in own if outermost[each.entry.path] == folder]


def _shards_of(fetcher: Fetcher, index: File) -> list[Shard]:
    text = fetcher.read_one(Span(index))
    folder = posixpath.dirname(index.path)
    present = None
    if index.store.can_list:
        found = index.store.walk(folder, is_hidden)
        present = {each.path: each._replace(path=f"{folder}/{each.path}") for each in found}

    def find(name: str) -> Entry | None:
        return index.store.stat(f"{folder}/{name}") if present is None else present.get(name)

    try:
        stated = json.loads(text)
        formats = {shard["format"] for shard in stated["shards"]}
        if stated["version"] != 2 or formats - {"mds"}:
            raise DataError(
                f"{index} lists shards of the format {sorted(formats)} in version "
                f"{stated['version']}, and not MDS in version 2. sources.Stream reads JSON and CSV."
            )
        filled = [shard for shard in stated["shards"] if shard["samples"]]
        return [_shard(index, shard, find) for shard in filled]
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise DataError(f"{index} is cut off, or no index of MDS: {describe(error)}") from None


def _shard(index: File, stated: dict[str, Any], find: Callable[[str], Entry | None]) -> Shard:
    codec = (stated["compression"] or "").partition(":")[0] or None
    forms = [(stated["zip_data"], codec)] if codec else []
    forms.append((stated["raw_data"], None))
    for form, own_codec in forms:
        entry = find(posixpath.normpath(form["basename"]))
        if entry is None:
            continue
        if entry.size != form["bytes"]:
            raise DataError(
                f"{index.store.scheme}{entry.path} is cut off or of another dataset: it has "
                f"{entry.size or 0:,} bytes, but {index} states {form['bytes']:,}."
            )
        return Shard(
            entry=entry,
            samples=int(stated["samples"]),
            layout=Layout.of(stated),
            raw_bytes=int(stated["raw_data"]["bytes"]),
            was_compressed=bool(codec),
            codec=own_codec,
        )
    first, _ = forms[0]
    raise PathError(f"{index} lists the shard {first['basename']}, which does not exist.")
