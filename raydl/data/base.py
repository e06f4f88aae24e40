"""What the engine asks of data. Every public source holds one of these."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress

import numpy as np
import pyarrow as pa

from raydl.core import arguments, exact, schema
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.core.randomness import derive
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Path, Sample
from raydl.data import time_units
from raydl.data.chunks import Chunks
from raydl.data.time_units import TimeUnit
from raydl.errors import ArgumentError, SampleError, StorageError
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.listing import Listing
from raydl.storage.retries import RetryPolicy

ROWS_FOR_AN_EXAMPLE = 16
_TRIES_FOR_AN_EXAMPLE = 8


class Data(ABC):
    conflict: str | None = None  # How its files disagree, unless some step reconciles them.
    unit = "sample"  # What an error's index counts.
    is_text = False  # Whether each value has a type of its own, as in JSON.
    rows_may_differ = False  # Whether nothing makes its samples have the same fields.
    is_sparse = False  # Whether a field that a row lacks is a null, as in JSON Lines.
    varied_rows: Sequence[Row] = ()  # Of text: rows that show how its rows are known to differ.
    has_domains = False
    can_be_as_returned = False  # Whether it heeds `ReadContext.as_returned`.
    is_played = False  # Whether a sample is cheap only for the reader that has read the one before.
    mixed: Sequence[str] = ()  # The names of the sources of a mix, which `Rows.drawn` tells of.

    @abstractmethod
    def fingerprint(self) -> str:
        """What the samples are, but not where: saved states stay valid when the data moves."""

    @abstractmethod
    def example(self) -> Sample | None:
        """A typical good sample from the start. Bad ones are reported when their turn comes."""

    @abstractmethod
    def example_rows(self) -> list[Row]:
        """A few rows from the start, or none if they cannot be read here."""

    def content(self) -> str | None:
        """What else tells this data from other data. States of format 1 do not hold it."""
        return None

    def user_objects(self) -> list[object]:
        """Returns the user's datasets and functions that make its samples."""
        return []

    def refresh(self) -> None:
        """Takes note that the user may have changed a dataset."""

    def revision(self) -> int:
        """Counts the changes that `refresh` has found, and that `user_objects` do not show."""
        return 0

    def arrow_types(self) -> dict[str, pa.DataType]:
        """Returns the Arrow type of each top-level column whose type is known, after `columns=`."""
        return {}

    def time_units(self) -> dict[Path, TimeUnit]:
        return time_units.of_columns(self.arrow_types())

    def integer_fields(self) -> Sequence[str]:
        """Of text: those that its first rows show to be integers."""
        return ()

    def schema(self) -> Schema | None:
        """`None` if it cannot be told."""
        example = self.example()
        return None if example is None else schema.infer(example)

    def local_paths(self) -> list[str]:
        """Files or folders on the local disk that every reader's node must have."""
        return [path for listing in self.listings() for path in listing.local_paths()]

    def listings(self) -> list[Listing]:
        """The files that were listed when the source was built."""
        return []

    def file_of(self, index: int) -> str | None:
        """Where a sample is stored, for error messages."""
        return None

    def error(self, index: int, failure: Failure) -> SampleError:
        return failure.of_sample(index, self.file_of(index))


class IndexedData(Data):
    is_chunked = False  # Whether reading one sample costs as much as reading its whole chunk.
    decoded_bytes = 0  # Of all such chunks, where they must be decoded.
    is_stored = False  # Whether a sample stays the same for as long as its `files_of` do.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        """The samples at `indices`. `keys` seed whatever user code runs for each."""

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        """Start any slow reads that these samples will need, without waiting."""

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        """For each stored sample. A span with a length stands for a file that is read in parts."""
        return [[] for _ in indices]

    def origins(self, indices: np.ndarray) -> np.ndarray:
        """Numbers that are equal where a subset repeats a sample."""
        return indices

    def chunks(self) -> Chunks:
        """For `Blocks`. Samples that are not stored together count as even runs."""
        size = min(max(len(self) // 256, 1), 1024)
        return Chunks(np.diff(np.arange(0, len(self), size), append=len(self)))

    def stored_column(self, name: str) -> np.ndarray | None:
        """One field of every sample, if that can be had without reading whole samples."""
        return None

    def column(self, name: str) -> np.ndarray:
        if (stored := self.stored_column(name)) is not None:
            return stored
        field = Fields(name)
        values: list[object] = []
        with closing(ReadContext()) as context:
            for indices in np.array_split(np.arange(len(self)), len(self) // 256 + 1):
                values += map(field.first, self.samples(indices, context))
        return as_column(values)

    def example_rows(self) -> list[Row]:
        first = np.arange(min(len(self), ROWS_FOR_AN_EXAMPLE))
        with closing(ReadContext(retries=RetryPolicy(0))) as context, suppress(StorageError):
            return self.read(first, derive(0, first), context).rows()
        return []

    def example(self) -> Sample | None:
        if self.rows_may_differ:
            return typical(self.example_rows())
        for index in range(min(len(self), _TRIES_FOR_AN_EXAMPLE)):
            try:
                with closing(ReadContext(retries=RetryPolicy(0))) as context:
                    return self.samples(np.array([index]), context)[0]
            except StorageError:  # Perhaps only the readers can reach the data.
                break
            except SampleError:
                continue
        return None

    def samples(self, indices: np.ndarray, context: ReadContext) -> list[Sample]:
        """Outside a run. A bad one is raised."""
        rows = self.read(indices, derive(0, indices), context).rows()
        context.end_call(1)
        samples = []
        for index, row in zip(indices.tolist(), rows, strict=True):
            if isinstance(row, Failure):
                raise self.error(index, row)
            samples.append(row)
        return samples


def typical(rows: Sequence[Row]) -> Sample | None:
    """One with the commonest fields, whose nulls are filled from the others."""
    good = [row for row in rows if not isinstance(row, Failure)]
    records = [row for row in good if isinstance(row, dict)]
    if not records:
        return good[0] if good else None
    counts = Counter(map(frozenset, records))
    best = max(records, key=lambda row: (counts[frozenset(row)], len(row)))

    def filled(name: str) -> object:
        values = [row[name] for row in (best, *records) if row.get(name) is not None]
        return (
            typical(values) if values and isinstance(values[0], dict) else next(iter(values), None)
        )

    return {name: filled(name) for name in best}


def as_column(values: Sequence[object]) -> np.ndarray:
    """Numbers and equal arrays stack; anything else gives an array of objects."""
    kinds = {schema.kind_of(value) for value in values}
    shapes = {kind.shape if isinstance(kind, schema.Array) else None for kind in kinds}
    if len(shapes) == 1 and None not in shapes:
        with suppress(exact.Rounded):
            return exact.as_array([exact.as_array(value) for value in values])  # type: ignore[arg-type]
    return np.fromiter(values, object, len(values))


def column_holding(name: str, stored: Sequence[str], *others: str) -> str:
    """The stored column that a name, or a dotted path, leads into."""
    top = name if name in stored else name.partition(".")[0]
    if top not in stored:
        raise no_such_column(name, [*stored, *others])
    return top


def no_such_column(name: str, existing: Sequence[str]) -> ArgumentError:
    return ArgumentError(
        f"There is no column {name!r}. The columns are {arguments.listed(existing, 40)}."
    )
