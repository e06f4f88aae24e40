"""Says where a sample is stored, and finds the sample again from that.

The engine knows a row by a number that holds only for one list of files. An origin holds for as
long as the row stays in its file.
"""

from __future__ import annotations

import numbers
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.redaction import redact
from raydl.storage.listing import Listing

UNNAMED = ""  # The `source` of an origin, until a `Mix` or `Concat` names it.
NO_IDS = np.empty(0, np.int64)


class Origin(NamedTuple):
    """Where a sample or document is stored. `exclude=` also takes it as a list, as JSON gives it.

    Attributes:
        source: Its source's name or number in a `Mix` or `Concat`, and otherwise 0. Nested ones
            are joined by dots.
        file: Its path or URI, or `None` for a source without files. If the data has moved,
            `exclude=` finds the file by its path within the source's folder.
        row: It counts from 0 in the file, whatever a filter leaves out. In a text, JSON Lines or
            CSV file it counts all lines, so an editor shows the sample at line `row + 1`. Where a
            source has no files of rows, it is the index.

    Example:
        origin = raydl.Origin(source="web", file="web/part-3.jsonl", row=41)
    """

    source: str | int
    file: str | None
    row: int


def as_origin(value: object) -> Origin:
    """Reads one that a user has given."""
    if isinstance(value, list | tuple) and len(value) == len(Origin._fields):
        value = dict(zip(Origin._fields, value, strict=True))
    if not isinstance(value, dict) or value.keys() != set(Origin._fields):
        raise ArgumentTypeError(f"{value!r:.100} is no Origin(source, file, row).")
    source = value["source"]
    file = value["file"]
    if not isinstance(source, str | numbers.Integral):
        raise ArgumentTypeError(f"An origin's source is a name or a number, not {source!r}.")
    if not isinstance(file, str | os.PathLike | None):
        raise ArgumentTypeError(f"An origin's file is a path or None, not {file!r}.")
    row = arguments.integer("An origin's row", value["row"])
    return Origin(str(source), None if file is None else os.fspath(file), row)


def within(name: str | int, origin: Origin) -> Origin:
    """Puts the name of an outer source before the origin's own."""
    if origin.source == UNNAMED:
        return origin._replace(source=name)
    return origin._replace(source=f"{name}.{origin.source}")


def by_source(origins: Iterable[Origin], names: Sequence[str]) -> dict[str, list[Origin]]:
    """Undoes `within`, and returns the origins of each source that has any."""
    longest_first = sorted(names, key=len, reverse=True)  # A name may have dots of its own.
    found = defaultdict(list)
    for origin in origins:
        source = str(origin.source)
        name = next((each for each in longest_first if f"{source}.".startswith(f"{each}.")), None)
        if name is None:
            raise ArgumentError(
                f"An origin names the source {source!r}, but the sources are "
                f"{arguments.listed(names)}. Correct it, or leave it out if that source is gone."
            )
        found[name].append(origin._replace(source=source[len(name) + 1 :]))
    return found


def rows_of(origins: Sequence[Origin], sizes: np.ndarray | int) -> np.ndarray:
    """Returns the rows of origins in a single source, given how many each one's file has."""
    for origin, size in zip(origins, np.broadcast_to(sizes, len(origins)).tolist(), strict=True):
        if origin.source not in (UNNAMED, "0"):
            raise ArgumentError(
                f"An origin names the source {origin.source!r}, but no Mix or Concat has that."
            )
        if origin.row >= size:
            raise ArgumentError(
                f"An origin names row {origin.row} of {origin.file or 'the source'}, which has "
                f"only {size:,}."
            )
    return np.array([origin.row for origin in origins], np.int64)


def in_files(files: Listing, file_numbers: np.ndarray, rows: np.ndarray) -> list[Origin]:
    paths = {number: redact(str(files[number])) for number in set(file_numbers.tolist())}
    places = zip(file_numbers.tolist(), rows.tolist(), strict=True)
    return [Origin(UNNAMED, paths[number], row) for number, row in places]


def files_named(files: Listing, origins: Sequence[Origin]) -> np.ndarray:
    """Returns the number of each origin's file."""
    wanted = {origin.file for origin in origins}
    last_parts = {last_part(path) for path in wanted}
    candidates = defaultdict(list)
    for number, path in enumerate(files.paths):
        if (name := last_part(path)) in last_parts:
            candidates[name].append(number)
    found = {path: _file_named(files, path, candidates[last_part(path)]) for path in wanted}
    return np.array([found[origin.file] for origin in origins], np.int64)


def last_part(path: str | None) -> str | None:
    """Returns a file's own name, without a URL's query, which may hold a signature."""
    return path and path.partition("?")[0].rpartition("/")[2]


def _file_named(files: Listing, path: str | None, candidates: list[int]) -> int:
    wanted = f"/{path}"
    similar = []
    for number in candidates:
        whole = redact(str(files[number]))
        if whole == path:
            return number
        within_folder = redact(files.paths[number].removeprefix(files.paths.prefix))
        if wanted.endswith(f"/{within_folder}") or whole.endswith(wanted):
            similar.append(number)
    if len(similar) > 1:
        shown = arguments.listed([str(files[number]) for number in similar], 3)
        raise ArgumentError(f"An origin's file {path!r} could be any of {shown}. Give its path.")
    if not similar:
        raise ArgumentError(f"An origin names the file {path!r}, but its source has only {files}.")
    return similar[0]


def are_among(ids: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """Equals `np.isin`, which would go through all of a long list for each batch."""
    if not len(ascending):
        return np.zeros(ids.shape, bool)
    ids = ids.astype(np.int64, copy=False)
    return np.asarray(ascending.take(np.searchsorted(ascending, ids), mode="clip") == ids)
