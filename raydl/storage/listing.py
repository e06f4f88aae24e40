"""Turns files, folders, globs and brace ranges into a list of files."""

from __future__ import annotations

import fnmatch
import itertools
import os
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from raydl.core import fingerprint
from raydl.core.strings import Strings
from raydl.errors import ArgumentError, PathError
from raydl.storage import data_files, duplicates, left_out, splits
from raydl.storage.data_files import Skipped
from raydl.storage.splits import SplitArgument, SplitChoice
from raydl.storage.stores import FIRST_SEEN, Commit, Entry, Locator, Skip, Store
from raydl.storage.threads import in_parallel

_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}|\{([^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?\[]")
_MOST_SKIPPED_KEPT = 1000
_HOST = socket.gethostname()


Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class File(NamedTuple):
    store: Store
    path: str
    size: int | None = None
    modified: int = 0  # As in `Entry`. 0 if it is unknown.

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
    skipped: Sequence[Skipped] = ()
    host: str = _HOST

    @classmethod
    def of(
        cls, store: Store, root: str, entries: Sequence[Entry], skipped: Sequence[Skipped] = ()
    ) -> Listing:
        return cls(
            store,
            Strings.of((entry.path for entry in entries), root.rstrip("/") + "/" if root else ""),
            np.array([entry.size for entry in entries], np.int64),
            np.array([entry.modified for entry in entries], np.int64),
            skipped=skipped[:_MOST_SKIPPED_KEPT],
            host=_HOST,
        )

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: int) -> File:
        # Another host may have a copy of its own, with other times.
        is_same = self.store.scheme or self.store.is_service or self.host == _HOST
        modified = int(self.modified[number]) if is_same else FIRST_SEEN
        return File(self.store, self.paths[number], int(self.sizes[number]), modified)

    def __iter__(self) -> Iterator[File]:
        return map(self.__getitem__, range(len(self)))

    def __str__(self) -> str:
        root = self.store.scheme + self.paths.prefix
        return repr(str(self[0])) if len(self) == 1 else f"{len(self):,} files in {root!r}"

    def take(self, numbers: list[int]) -> Listing:
        return replace(
            self,
            paths=self.paths.take(numbers),
            sizes=self.sizes[numbers],
            modified=self.modified[numbers],
            folders=[self.folders[number] for number in numbers],
        )

    def local_paths(self) -> list[str]:
        if self.store.is_remote:
            return []
        return [self[0].path if len(self) == 1 else self.paths.prefix.rstrip("/") or "/"]

    def require_ranges(self) -> None:
        for path in self.paths if self.store.is_remote else ():
            if not self.store.has_ranges(path):
                raise ArgumentError(
                    f"The server of {self.store.scheme}{path} sends only whole files, so samples "
                    "cannot be reached by offset. Use sources.Stream, or a server with byte ranges."
                )

    def commits(self) -> list[Commit]:
        pinned = self.store.commits()
        if not pinned:
            return []
        names = fingerprint.digest(self.paths.data, self.paths.offsets)
        contents = fingerprint.digest(self.modified)  # In a repository, these are hashes.
        return [commit._replace(names=names, contents=contents) for commit in pinned]

    def fingerprint(self) -> str:
        digest = fingerprint.digest(self.paths.data, self.paths.offsets, self.sizes)
        return f"names and sizes #{digest}"


def list_files(
    paths: Paths,
    filesystem: object,
    is_wanted: Callable[[File], bool],
    split: SplitArgument = None,
    is_filtered_on: Callable[[str], bool] = lambda column: False,
) -> Listing:
    """Lists the files of one dataset, or raises an error if it is unclear which those are.

    Args:
        is_wanted: Tells the files of the source's own format.
        is_filtered_on: Tells the columns that the source's filter uses. A filter on a Hive
            partition such as `split=train/` has already chosen among the splits.
    """
    choice = SplitChoice.of(split)
    store, matches = _find(paths, filesystem, is_wanted, choice)
    if choice.names:
        matches = _in_splits(store, matches, choice)
    for match in matches:
        if choice.is_unset and not match.is_of_chosen_split:
            _refuse_merged_splits(store, match, is_filtered_on)
        left_out.refuse_data(store, match.pattern, match.files, match.doubtful)
        duplicates.refuse_copies(store, match.files)
    duplicates.refuse_overlap(store, {match.pattern: match.files for match in matches})
    return _joined(store, matches)


def survey(paths: Paths, filesystem: object = None) -> Listing:
    """Lists all that may be data, in any format and split, whether or not it is one dataset."""
    return _joined(*_find(paths, filesystem, lambda file: True, SplitChoice(is_all=True)))


class _Match(NamedTuple):
    """What one file name, folder or glob has found."""

    pattern: str
    base: str  # The part of the pattern before any wildcard.
    files: list[Entry]
    skipped: list[Skipped]
    doubtful: list[Entry]
    is_of_chosen_split: bool = False  # The dataset itself says so, and names do not matter.


def _find(
    paths: Paths, filesystem: object, is_wanted: Callable[[File], bool], choice: SplitChoice
) -> tuple[Store, list[_Match]]:
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(given, Sequence) or not given:
        raise ArgumentError(f"paths must be a file, folder, glob or a list of them, not {paths!r}.")
    locate = Locator(filesystem)
    # A URL has no braces of its own, and a range may lie in its query.
    opened = (_open_braces(str(p)) if locate.is_on_the_web(p) else [p] for p in given)
    located = [locate(path) for own in opened for path in own]
    store = located[0][0]
    if any(other is not store for other, _ in located):
        raise ArgumentError(
            "These paths lie in different stores. Use Concat, with a source for each."
        )

    patterns = [each for _, path in located for each in _patterns(store, path)]
    found = in_parallel(partial(_expand_as_stated, store, is_wanted, choice), patterns)
    return store, list(itertools.chain.from_iterable(found))


def _expand_as_stated(
    store: Store, is_wanted: Callable[[File], bool], choice: SplitChoice, pattern: str
) -> list[_Match]:
    """Follows a dataset's card, where there is one."""
    subset = store.subset_at(pattern)
    if subset is None:
        return [_expand(store, is_wanted, pattern)]
    if not subset.splits:
        return [_expand(store, is_wanted, subset.folder)]
    return [
        _expand(store, is_wanted, each)._replace(is_of_chosen_split=True)
        for each in subset.patterns(choice, place=store.scheme + pattern)
    ]


def _joined(store: Store, matches: list[_Match]) -> Listing:
    found = [file for match in matches for file in match.files]
    root = os.path.commonpath([os.path.dirname(file.path) for file in found])
    entries = [file._replace(path=file.path[len(root) :].lstrip("/")) for file in found]
    return replace(
        Listing.of(store, root, entries, [each for match in matches for each in match.skipped]),
        folders=[f.path[len(m.base) :].rpartition("/")[0] for m in matches for f in m.files],
    )


def _in_splits(store: Store, matches: list[_Match], choice: SplitChoice) -> list[_Match]:
    """Narrows the matches to the files of the chosen splits."""
    narrowed = []
    all_names = []
    undivided = []
    for match in matches:
        if match.is_of_chosen_split:
            narrowed.append(match)
            continue
        # A folder that the user has named may itself be a split, as may that of a named file.
        folder = match.base
        is_named_file = match.files[0].path == match.base
        if is_named_file:
            folder = os.path.dirname(folder)
        start = folder.rfind("/") + 1
        names = splits.telling_parts([file.path[start:] for file in match.files])
        all_names += names
        if any(map(splits.split_of, names)):
            undivided += splits.apart_from_training(names)
        elif not is_named_file:
            undivided += names
        taken = []
        others = []
        for file, name in zip(match.files, names, strict=True):
            if choice.takes(name):
                taken.append(file)
            else:
                others.append(Skipped(file.path, "not in the chosen split"))

        def may_be_chosen(file: Entry, base: str = match.base) -> bool:
            below = file.path[len(base) :].lstrip("/")
            return choice.takes(below) or not splits.split_of(below)

        doubtful = list(filter(may_be_chosen, match.doubtful))
        # All the data files, since the chosen split may have none to compare with.
        left_out.refuse_data(store, match.pattern, taken or match.files, doubtful)
        narrowed.append(match._replace(files=taken, skipped=others + match.skipped, doubtful=[]))

    place = "This list of paths"
    if len(matches) == 1:
        place = store.scheme + matches[0].pattern
    if not any(match.is_of_chosen_split for match in matches):
        choice.require_each(place, all_names)
    choice.refuse_lost_training_data(place, undivided)
    return narrowed


def _refuse_merged_splits(
    store: Store, match: _Match, is_filtered_on: Callable[[str], bool]
) -> None:
    if len(match.files) == 1:
        return

    def is_settled(part: str) -> bool:
        return "=" in part and is_filtered_on(part.partition("=")[0])

    below = splits.below_shared_folders([file.path for file in match.files])
    names = ["/".join(itertools.filterfalse(is_settled, path.split("/"))) for path in below]
    if found := splits.splits_among(splits.with_training_named(names)):
        raise splits.merged_splits_error(store.scheme + match.pattern, found)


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


def _expand(store: Store, is_wanted: Callable[[File], bool], pattern: str) -> _Match:
    exact = store.stat(pattern)  # A name may well hold brackets.
    if exact and exact.size is not None:
        return _Match(pattern, base=pattern, files=[exact], skipped=[], doubtful=[])
    hidden: list[str] = []

    def is_skipped(name: str) -> bool:
        if answer := data_files.is_bookkeeping(name):
            hidden.append(name)
        return answer

    wildcard = None if exact else _WILDCARD.search(pattern)
    if wildcard and not store.can_list:
        raise PathError(
            f"{store.scheme}{pattern} does not exist, and HTTP has no folders to search. List the "
            "URLs, or give a brace range such as {000..099}."
        )
    base = pattern[: wildcard.start()].rpartition("/")[0] if wildcard else pattern
    matches = [exact] if exact else []
    if wildcard and store.stat(base or "/"):
        parts = pattern[len(base) :].strip("/").split("/")
        matches = sorted(set(_glob(store, base, parts, is_skipped)), key=lambda entry: entry.path)
    if not matches:
        raise PathError(
            f"{store.scheme}{pattern} {'matches nothing' if wildcard else 'does not exist'}."
        )

    def is_wanted_entry(file: Entry) -> bool:
        return is_wanted(File(store, file.path, file.size, file.modified))

    matched_files = [each for each in matches if each.size is not None]
    named, skipped, doubtful = data_files.choose(matched_files, None)
    files: list[Entry] = []
    kept = set(named)
    for match in matches:
        if match.size is None:
            inside = sorted(e for e in store.walk(match.path, is_skipped) if e.size is not None)
            inside = [file._replace(path=f"{match.path}/{file.path}") for file in inside]
            choice = data_files.choose(inside, is_wanted_entry)
            files += choice.chosen
            skipped += choice.skipped
            doubtful += choice.doubtful
        elif match in kept:
            files.append(match)
    if not files:
        raise PathError(f"{store.scheme}{pattern} holds no data files.")
    seen = [*hidden, *(each.path for each in skipped)]
    data_files.refuse_versioned_table(store.scheme + pattern, seen)
    skipped += [Skipped(name, "hidden, or bookkeeping") for name in dict.fromkeys(hidden)]
    files = list(dict.fromkeys(files))
    taken = set(files)  # `**` may reach a file both through its folder and by its name.
    doubtful = [file for file in dict.fromkeys(doubtful) if file not in taken]
    return _Match(pattern, base, files, skipped, doubtful)


def _glob(store: Store, folder: str, parts: list[str], skip: Skip) -> Iterator[Entry]:
    part, *rest = parts
    if part == "**" and rest:
        yield from _glob(store, folder, rest, skip)
    for entry in store.walk(folder or "/", skip, deep=False):
        found = entry._replace(path=f"{folder}/{entry.path}")
        descends = part == "**" and rest
        if not (descends or fnmatch.fnmatchcase(entry.path, part)):
            continue
        if not rest:
            yield found
        elif entry.size is None:
            yield from _glob(store, found.path, parts if descends else rest, skip)
        elif entry.is_dangling and "." not in entry.path:
            raise data_files.dangling(found.path)
