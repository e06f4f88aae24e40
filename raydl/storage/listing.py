"""Turns files, folders, globs and brace ranges into a list of files."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from raydl.core import fingerprint
from raydl.core.strings import Strings
from raydl.errors import ArgumentError, PathError
from raydl.storage.stores import Entry, Locator, Store
from raydl.storage.threads import in_parallel

_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}|\{([^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?\[]")
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}
_NOT_DATA = re.compile(r"(?i)^(readme|licen[sc]e|thumbs\.db)|\.(md|ya?ml|crc|idx|index)$")
_SELDOM_DATA = (".txt", ".json")  # Beside other files, these describe the data.

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class File(NamedTuple):
    store: Store
    path: str
    size: int | None = None

    def __str__(self) -> str:
        return self.store.scheme + self.path


@dataclass(frozen=True, eq=False)
class Listing:
    """Files of one store, as arrays. Their names are relative to `paths.prefix`."""

    store: Store
    paths: Strings
    sizes: np.ndarray
    modified: np.ndarray
    folders: Sequence[str] = ()  # For each file, those between it and the path that found it.

    @classmethod
    def of(cls, store: Store, root: str, entries: Sequence[Entry]) -> Listing:
        return cls(
            store,
            Strings.of((entry.path for entry in entries), root.rstrip("/") + "/" if root else ""),
            np.array([entry.size for entry in entries], np.int64),
            np.array([entry.modified for entry in entries], np.int64),
        )

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: int) -> File:
        return File(self.store, self.paths[number], int(self.sizes[number]))

    def __str__(self) -> str:
        root = self.store.scheme + self.paths.prefix
        return repr(str(self[0])) if len(self) == 1 else f"{len(self):,} files in {root!r}"

    def local_paths(self) -> list[str]:
        if self.store.is_remote:
            return []
        return [self[0].path if len(self) == 1 else self.paths.prefix.rstrip("/") or "/"]

    def fingerprint(self) -> str:
        digest = fingerprint.digest(self.paths.data, self.paths.offsets, self.sizes)
        return f"names and sizes #{digest}"


def is_stray(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def list_files(paths: Paths, filesystem: object, is_usual: Callable[[str], bool]) -> Listing:
    """From a folder come the files whose names are usual, or else all that may be data."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(given, Sequence) or not given:
        raise ArgumentError(f"paths must be a file, folder, glob or a list of them, not {paths!r}.")
    located = list(map(Locator(filesystem), given))
    store = located[0][0]
    if any(other is not store for other, _ in located):
        raise ArgumentError(
            "These paths lie in different stores. Use Concat, with a source for each."
        )

    def expand(pattern: str) -> list[tuple[Entry, str]]:
        return list(_expand(store, pattern, is_usual))

    patterns = [each for _, path in located for each in _patterns(store, path)]
    found = [pair for pairs in in_parallel(expand, patterns) for pair in pairs]
    root = os.path.commonpath([os.path.dirname(entry.path) for entry, _ in found])
    entries = [entry._replace(path=entry.path[len(root) :].lstrip("/")) for entry, _ in found]
    return replace(Listing.of(store, root, entries), folders=[between for _, between in found])


def _patterns(store: Store, path: str) -> list[str]:
    return _open_braces(path) if _BRACES.search(path) and not store.stat(path) else [path]


def _open_braces(pattern: str) -> list[str]:
    match = _BRACES.search(pattern)
    if match is None:
        return [pattern]
    if match[3] is None:
        options = [str(n).zfill(len(match[1])) for n in range(int(match[1]), int(match[2]) + 1)]
        if not options:
            raise ArgumentError(f"The range {match[0]} in {pattern} runs backwards.")
    else:
        options = match[3].split(",")
    tails = _open_braces(pattern[match.end() :])
    return [pattern[: match.start()] + option + tail for option in options for tail in tails]


def _expand(
    store: Store, pattern: str, is_usual: Callable[[str], bool]
) -> Iterator[tuple[Entry, str]]:
    exact = store.stat(pattern)  # A name may well hold brackets.
    wildcard = None if exact else _WILDCARD.search(pattern)
    base = pattern[: wildcard.start()].rpartition("/")[0] if wildcard else pattern
    matches = [exact] if exact else []
    if wildcard and store.stat(base or "/"):
        matches = sorted(set(_glob(store, base, pattern[len(base) :].strip("/").split("/"))))
    if not matches:
        raise PathError(
            f"{store.scheme}{pattern} {'matches nothing' if wildcard else 'does not exist'}."
        )

    files = [
        file
        for match in matches
        for file in ([match] if match.size is not None else _in_folder(store, match.path, is_usual))
    ]
    if not files:
        raise PathError(f"{store.scheme}{pattern} holds no data files.")
    for file in dict.fromkeys(files):
        yield file, file.path[len(base) :].rpartition("/")[0]


def _glob(store: Store, folder: str, parts: list[str]) -> Iterator[Entry]:
    part, *rest = parts
    if part == "**" and rest:
        yield from _glob(store, folder, rest)
    for entry in store.walk(folder or "/", _is_bookkeeping, deep=False):
        found = entry._replace(path=f"{folder}/{entry.path}")
        if part == "**" and rest and entry.size is None:
            yield from _glob(store, found.path, parts)
        elif fnmatch.fnmatchcase(entry.path, part):
            if not rest:
                yield found
            elif entry.size is None:
                yield from _glob(store, found.path, rest)


def _in_folder(store: Store, folder: str, is_usual: Callable[[str], bool]) -> list[Entry]:
    files = sorted(entry for entry in store.walk(folder, _is_bookkeeping) if entry.size is not None)
    files = [file for file in files if not _NOT_DATA.search(file.path.rpartition("/")[2])]
    likely = [file for file in files if not file.path.lower().endswith(_SELDOM_DATA)] or files
    chosen = [file for file in likely if is_usual(file.path.rpartition("/")[2])] or likely
    return [file._replace(path=f"{folder}/{file.path}") for file in chosen]


def _is_bookkeeping(name: str) -> bool:
    """Such as Spark's _SUCCESS. A partition may begin with an underscore, though."""
    return is_stray(name) or (name.startswith("_") and "=" not in name)
