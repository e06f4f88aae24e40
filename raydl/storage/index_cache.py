"""Offset indexes and footers, one for each data file, kept in the user's cache folder."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from raydl.errors import warn
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File, Listing
from raydl.storage.range_file import RangeFile
from raydl.storage.threads import in_parallel

FORMAT_VERSION = 1
_BLOCK = {True: 4 << 20, False: 4 << 10}  # Read at a time, by whether the store is remote.

Index = dict[str, np.ndarray]
Scan = Callable[[File, Fetcher], Index]
Check = Callable[[Index], bool]


def indexes(
    files: Listing, kind: str, scan: Scan, check: Check = lambda index: True
) -> list[Index]:
    """Each file's index. `scan` makes one that is missing, stale, damaged or fails `check`."""
    unsaved: list[OSError] = []

    def index_of(number: int) -> Index:
        file = files[number]
        return cached(
            kind,
            file._replace(modified=int(files.modified[number])),
            lambda: scan(file, fetcher),
            check,
            unsaved.append,
        )

    with contextlib.closing(Fetcher()) as fetcher:
        found = in_parallel(index_of, range(len(files)), f"Indexing {kind.partition('-')[0]} files")
    files.store.forget()  # Or a change between now and the first batch could go unnoticed.
    if unsaved:
        warn_of_unsaved(unsaved[0])
    return found


def cached(
    kind: str,
    file: File,
    make: Callable[[], Index],
    is_usable: Callable[[Index], bool],
    if_unsaved: Callable[[OSError], None],
) -> Index:
    path = cache_path(kind, file)
    stamp = np.array([FORMAT_VERSION, file.size, file.modified], np.int64)
    index = load(path, stamp)
    if index is None or not is_usable(index):
        index = make()
        try:
            if file.modified:  # Without a version, a change could go unnoticed.
                save(path, stamp, index)
        except OSError as error:
            if_unsaved(error)
    return index


def warn_of_unsaved(error: OSError) -> None:
    warn(
        f"Indexes cannot be cached, so they will be built again ({error.strerror}). "
        "Set XDG_CACHE_HOME to a writable folder."
    )


def open_for_scan(file: File, fetcher: Fetcher) -> RangeFile:
    return RangeFile(file, fetcher, _BLOCK[file.store.is_remote])


def folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "raydl", "indexes")


def cache_path(kind: str, file: File) -> Path:
    name = hashlib.sha256(os.fsencode(file.store.index_name(file.path))).hexdigest()[:32]
    return folder() / f"{kind}-{name}.npz"


def load(path: Path, stamp: np.ndarray) -> Index | None:
    try:
        with np.load(path, allow_pickle=False) as stored:  # A zip file, so it has checksums.
            index = dict(stored)
    except Exception:
        return None
    return index if np.array_equal(index.pop("stamp", ()), stamp) else None


def save(path: Path, stamp: np.ndarray, index: Index) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
    try:
        with open(descriptor, "wb") as file:
            # Before NumPy 2.2, `allow_pickle=` would be stored as one more array.
            np.savez(file, **index, stamp=stamp)  # type: ignore[arg-type]
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
