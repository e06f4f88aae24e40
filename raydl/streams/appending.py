"""Finds out whether a source is one that a state has saved, with more files."""

import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace

import numpy as np

from raydl.core.strings import Strings
from raydl.errors import StateMismatchError
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import Listing
from raydl.storage.sampled_bytes import digest_of_files
from raydl.streams.base import StreamData


def file_count_of(source: StreamData) -> int:
    """Returns 0 if no file can be appended to it."""
    dealt = source.dealt_stream()
    files = dealt and dealt.appendable_files()
    return len(files) if files else 0


def earlier_files(
    source: StreamData, count: int, was_saved: Callable[[str], bool]
) -> np.ndarray | None:
    """Returns `count` files with which the source would have had the fingerprint that was saved.

    A state holds no names, so this tries the first, the last and the oldest files.
    """
    dealt = source.dealt_stream()
    files = dealt and dealt.appendable_files()
    if not dealt or not files or not 0 < count < len(files):
        return None
    around = source.fingerprint().removesuffix(dealt.fingerprint())
    numbers = np.arange(len(files))
    oldest = np.sort(np.argsort(files.modified, kind="stable")[:count])
    for chosen in (numbers[:count], oldest, numbers[-count:]):
        own = dealt.fingerprint_of_files(chosen)
        own = own.replace(files.fingerprint(), _listed_alone(files, chosen).fingerprint())
        if was_saved(around + own):
            return chosen
    return None


def kept_digests(
    source: StreamData, earlier: np.ndarray, digests: Mapping[str, object]
) -> dict[str, object]:
    """Checks the bytes of the earlier files, and returns the saved digests that still apply."""
    (files,) = source.listings()
    with closing(Fetcher()) as fetcher:
        found = digest_of_files([_listed_alone(files, earlier)], fetcher)
    if found and digests.get("files", found) != found:
        raise StateMismatchError(
            f"{source!r} has new files, but its earlier ones have other bytes than when the state "
            "was saved. Put them back as they were."
        )
    begins_alike = earlier[0] == 0 and "rows" in digests
    return {"rows": digests["rows"]} if begins_alike else {}


def _listed_alone(files: Listing, numbers: np.ndarray) -> Listing:
    """Their names are relative to the folder that they have in common."""
    taken = files.take(numbers.tolist())
    names = [taken.paths.suffix(number) for number in range(len(taken))]
    folder = os.path.commonpath(list(map(os.path.dirname, names)))
    if not folder:
        return taken
    names = [name[len(folder) + 1 :] for name in names]
    return replace(taken, paths=Strings.of(names, f"{taken.paths.prefix}{folder}/"))
