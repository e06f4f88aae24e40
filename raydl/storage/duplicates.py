"""Refuses a dataset in which folders or globs have found the same data twice.

A path that the user repeats is read as often as it is given, since that is no accident.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from raydl.errors import ArgumentError
from raydl.storage.data_files import COMPRESSED, first_bytes
from raydl.storage.stores import LOCAL, Entry, Store

_COMPRESSION = re.compile(rf"(?i){COMPRESSED}$")
# What browsers and file managers add to the name of a second copy.
_COPY_MARK = re.compile(r"(?i)( ?\(\d+\)|( -)? copy( \d+)?)(?=\.[^/]*$)")


def refuse_copies(store: Store, files: Sequence[Entry]) -> None:
    """Raises an error if two of the files that one folder or glob has found are the same data."""
    for first, second, reason in _copies(store, files):
        raise ArgumentError(
            f"{store.scheme}{first} and {store.scheme}{second} {reason}, so their rows would be "
            "read twice. Remove one, or give a glob that matches only one. If they do differ, "
            "list the files yourself."
        )


def refuse_overlap(store: Store, files_by_pattern: Mapping[str, Sequence[Entry]]) -> None:
    """Raises an error if two different patterns have found the same file."""
    finders: dict[str, str] = {}
    for pattern, files in files_by_pattern.items():
        for file in files:
            earlier = finders.setdefault(file.path, pattern)
            if earlier != pattern:
                raise ArgumentError(
                    f"{store.scheme}{file.path} is matched by both {store.scheme}{earlier} and "
                    f"{store.scheme}{pattern}, so its rows would be read twice. Narrow one of "
                    "them. To repeat a file on purpose, list the files yourself."
                )


def _copies(store: Store, files: Sequence[Entry]) -> Iterator[tuple[str, str, str]]:
    by_path = {file.path: file for file in files}
    by_plain_name: dict[str, str] = {}
    for file in files:
        plain = _COMPRESSION.sub("", re.sub(r"\.tgz$", ".tar", file.path))
        other = by_plain_name.setdefault(plain, file.path)
        if other != file.path:
            yield other, file.path, "differ only in their compression"

        original = by_path.get(_COPY_MARK.sub("", file.path), file)
        may_be_a_copy = original != file and file.size and original.size == file.size
        if may_be_a_copy and first_bytes(store, original) == first_bytes(store, file):
            yield original.path, file.path, "seem to be copies of one file"
    if store is LOCAL and len(files) > 1:
        yield from _links_to_listed_files(files)


def _links_to_listed_files(files: Sequence[Entry]) -> Iterator[tuple[str, str, str]]:
    """Finds links like `latest -> v2`. Links to one file elsewhere are how caches save space."""
    versions = Counter((file.size, file.modified) for file in files)
    alike = {file.path for file in files if file.size and versions[file.size, file.modified] > 1}
    root = os.path.commonpath([os.path.dirname(file.path) for file in files])
    real_root = os.path.realpath(root)
    for path in sorted(alike):
        target = os.path.join(root, os.path.relpath(os.path.realpath(path), real_root))
        if target != path and target in alike:
            yield target, path, "are one file, through a link"
