"""Finds COCO's annotation files. Only their content tells them from other JSON."""

import posixpath
import re

from raydl.storage import splits
from raydl.storage.data_files import first_bytes, is_hidden
from raydl.storage.stores import Entry, Store

_MOST_OPENED = 32
_BYTES_SEARCHED = 256 << 10
_A_LIST = re.compile(
    rb'"images"\s*:\s*\[\s*\{[^}]*"file_name"|"annotations"\s*:\s*\[\s*\{.*?"image_id"', re.DOTALL
)
_ONE_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{(?!.*\}\r?\n\{)", re.DOTALL)  # No JSON Lines.


def annotation_files(store: Store, path: str) -> list[Entry]:
    """Returns the file itself, or those in the folder, its `annotations` and its splits."""
    found = store.stat(path) if store.can_list else None
    if found is None:
        return []
    entries = [found._replace(path=path)]
    if found.size is None:
        entries = children(store, path)
        for folder in [each.path for each in entries if each.size is None]:
            name = posixpath.basename(folder)
            if name.lower() == "annotations" or splits.are_bare([name]):
                entries += children(store, folder)
    named = [each for each in entries if each.size and each.path.lower().endswith(".json")]
    return [file for file in named[:_MOST_OPENED] if _is_coco(store, file)]


def children(store: Store, folder: str) -> list[Entry]:
    entries = sorted(store.walk(folder, is_hidden, deep=False))
    return [each._replace(path=f"{folder}/{each.path}") for each in entries]


def _is_coco(store: Store, file: Entry) -> bool:
    start = first_bytes(store, file, _BYTES_SEARCHED)
    return bool(_ONE_OBJECT.match(start) and _A_LIST.search(start))
