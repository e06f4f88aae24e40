"""Hive writes some columns into the names of folders, such as `year=2024/city=Oslo`."""

import contextlib
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from raydl.errors import ArgumentError, DataError
from raydl.formats import refining
from raydl.formats.options import Options
from raydl.storage.listing import Listing

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def prune_partitions(
    files: Listing, options: Options, partitions: dict[str, pa.Array] | None = None
) -> tuple[Listing, dict[str, pa.Array]]:
    """Returns the files whose folders do not fail the filter, and their partition columns."""
    if partitions is None:
        partitions = _partitions_in(files.folders)
    if options.filter is None or not partitions:
        return files, partitions
    try:
        kept = refining.matching(pa.table(partitions), options).tolist()
    except ArgumentError:  # It needs stored columns too.
        return files, partitions
    if not kept:
        raise DataError(f"There are no rows in {files} that pass {options.filter}.")
    return files.take(kept), {name: values.take(kept) for name, values in partitions.items()}


def _partitions_in(folders: Sequence[str]) -> dict[str, pa.Array]:
    """Returns a column for each key, with a value for each file."""
    pairs = [
        dict(part.split("=", 1) for part in each.split("/") if "=" in part) for each in folders
    ]
    columns = {}
    for name in dict.fromkeys(name for own in pairs for name in own):
        texts = (own.get(name, _NULL_PARTITION) for own in pairs)
        values = pa.array([None if text == _NULL_PARTITION else unquote(text) for text in texts])
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = values.cast(pa.int64())
            if len(numbers.unique()) == len(values.unique()):  # 02134 is not 2134.
                values = numbers
        columns[unquote(name)] = values
    return columns
