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
from raydl.data.traits import Traits
from raydl.errors import ArgumentError, SampleError, StorageError
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.listing import Listing
from raydl.storage.retries import RetryPolicy

ROWS_FOR_AN_EXAMPLE = 16
_TRIES_FOR_AN_EXAMPLE = 8


class Data(ABC):
    """Rows of any kind, indexed or streamed.

    A wrapper names what it wraps in `inner_sources`. The methods here then pass on to those.
    """

    traits = Traits()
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

    def inner_sources(self) -> Sequence[Data]:
        """Returns the sources that this one takes its rows from."""
        return ()

    def content(self) -> str | None:
        """What else tells this data from other data. States of format 1 do not hold it."""
        contents = [source.content() for source in self.inner_sources()]
        return ", ".join(map(str, contents)) if any(contents) else None

    def user_objects(self) -> list[object]:
        """Returns the user's datasets and functions that make its samples."""
        return [each for source in self.inner_sources() for each in source.user_objects()]

    def refresh(self) -> None:
        """Takes note that the user may have changed a dataset."""
        for source in self.inner_sources():
            source.refresh()

    def revision(self) -> int:
        """Counts the changes that `refresh` has found, and that `user_objects` do not show."""
        return sum(source.revision() for source in self.inner_sources())

    def replays_to_seek(self) -> bool:
        """Returns whether a new reader can reach a row only by reading all that come before it."""
        return any(source.replays_to_seek() for source in self.inner_sources())

    def arrow_types(self) -> dict[str, pa.DataType]:
        """Returns the Arrow type of each top-level column whose type is known, after `columns=`."""
        return {}

    def time_units(self) -> dict[Path, TimeUnit]:
        """Returns the unit of each field that holds a time."""
        units = time_units.of_columns(self.arrow_types())
        for source in self.inner_sources():
            units |= source.time_units()
        return units

    def schema(self) -> Schema | None:
        """`None` if it cannot be told."""
        example = self.example()
        return None if example is None else schema.infer(example)

    def local_paths(self) -> list[str]:
        """Files or folders on the local disk that every reader's node must have."""
        if sources := self.inner_sources():
            return [path for source in sources for path in source.local_paths()]
        return [path for listing in self.listings() for path in listing.local_paths()]

    def listings(self) -> list[Listing]:
        """The files that were listed when the source was built."""
        return [listing for source in self.inner_sources() for listing in source.listings()]

    def file_of(self, index: int) -> str | None:
        """Where a sample is stored, for error messages."""
        return None

    def error(self, index: int, failure: Failure) -> SampleError:
        return failure.of_sample(index, self.file_of(index))


class IndexedData(Data):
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

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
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
        if self.traits.fields_may_differ:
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
