"""Defines what the engine asks of data.

A public source is the user's handle. It holds one `Data`, which the engine and the readers use.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress

import numpy as np
import pyarrow as pa

from raydl.core import arguments, columns, exact, schema
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.core.randomness import derive
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Path, Sample
from raydl.data import origins, time_units
from raydl.data.chunks import Chunks
from raydl.data.origins import UNNAMED, Origin
from raydl.data.stored_images import StoredImages
from raydl.data.time_units import TimeUnit
from raydl.data.traits import Traits
from raydl.errors import ArgumentError, SampleError, StorageError
from raydl.redaction import redact
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.listing import Listing
from raydl.storage.retries import RetryPolicy
from raydl.storage.stores import Commit

ROWS_FOR_AN_EXAMPLE = 16
_TRIES_FOR_AN_EXAMPLE = 8
_ROWS_A_READ_OF_A_COLUMN = 256
# Saved states hold the sizes of chunks, so these never change.
_NOMINAL_CHUNKS = 256
_LARGEST_NOMINAL_CHUNK = 1024


class Data(ABC):
    """Rows of any kind, indexed or streamed.

    A wrapper names what it wraps in `inner_sources`. The methods here then pass on to those.
    """

    traits = Traits()
    reads_unlisted_files = False  # Whether `files_of` names any that `listings` lacks.
    mixed: Sequence[str] = ()  # The names of the sources of a mix, which `Rows.drawn` tells of.
    # The real dtypes of the fields that `read` leaves narrower if `context.may_narrow` is set.
    wide_dtypes: Mapping[str, np.dtype] = {}

    @abstractmethod
    def fingerprint(self) -> str:
        """Says what the samples are, but not where, so that states stay valid if the data moves."""

    @abstractmethod
    def example(self) -> Sample | None:
        """Returns a typical good sample from the start. A bad one is reported in its turn."""

    @abstractmethod
    def example_rows(self) -> list[Row]:
        """Returns a few rows from the start, or none if this process cannot read them."""

    def inner_sources(self) -> Sequence[Data]:
        """Returns the sources that this one takes its rows from."""
        return ()

    def content(self) -> str | None:
        """Says what else tells this data from other data. States of format 1 do not hold it."""
        contents = [source.content() for source in self.inner_sources()]
        if not any(contents):
            return None
        return ", ".join(map(str, contents))

    def former_contents(self) -> dict[str, str]:
        """Maps what earlier releases gave as `content`, where that differs, to what it is now."""
        return {
            old: new for each in self.inner_sources() for old, new in each.former_contents().items()
        }

    def imports_torch(self) -> bool:
        """Returns whether reading it will import torch, to seed it for the user's code."""
        if inner := self.inner_sources():
            return any(source.imports_torch() for source in inner)
        return bool(self.user_objects())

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
        """Returns the fields and their kinds, or `None` if no sample can be read to tell."""
        example = self.example()
        if example is None:
            return None
        return schema.infer(example)

    def local_paths(self) -> list[str]:
        """Returns the local files or folders that every reader's node must have."""
        if sources := self.inner_sources():
            return [path for source in sources for path in source.local_paths()]
        return [path for listing in self.listings() for path in listing.local_paths()]

    def listings(self) -> list[Listing]:
        """Returns the files that were listed when the source was built."""
        return [listing for source in self.inner_sources() for listing in source.listings()]

    def commits(self) -> list[Commit]:
        """Returns the commits that were pinned when the source was built."""
        holders = self.inner_sources() or self.listings()
        return [commit for holder in holders for commit in holder.commits()]

    def file_of(self, index: int) -> str | None:
        """Says where a sample is stored, for error messages."""
        return None

    def error(self, index: int, failure: Failure) -> SampleError:
        """Returns the error that reports a bad sample to the user."""
        return failure.of_sample(index, self.file_of(index))

    @abstractmethod
    def origins_of(self, ids: np.ndarray) -> list[Origin]:
        """Says where the rows are stored, given their indices or a stream's IDs."""

    @abstractmethod
    def ids_of(self, wanted: Sequence[Origin]) -> np.ndarray:
        """Returns the rows that have these origins. One of another source or file is an error."""


class IndexedData(Data):
    """Samples that can be read in any order."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        """Reads the samples at `indices`. `keys` seed whatever user code runs for each."""

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        """Starts any slow reads that these samples will need, without waiting."""

    def for_windows(self, unwanted: Collection[str | int]) -> IndexedData | None:
        """Returns the same rows for `Windows` to read, or `None` if it must read them whole.

        They may lack the unwanted top-level fields, and they share this source's chunks. The frames
        of `traits.video_fields` come undecoded.
        """
        return None

    def rows_under_windows(self, indices: np.ndarray | None = None) -> IndexedData | None:
        """Returns the rows that `Windows` makes these samples of, or `None` if it makes none.

        They are each sample's own row. With `pad=False`, an episode's first and last sample also
        stand for the rows beyond them, which have no sample.
        """
        return None

    def episode_numbers(self) -> np.ndarray | None:
        """Returns the episode of each sample, if samples of one episode must not be parted."""
        return None

    def part_numbers(self) -> np.ndarray | None:
        """Returns a number for each sample that tells the sources of any `Concat` apart."""
        return None

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        """Returns each sample's files. A span with a length is of a file that is read in parts."""
        return [[] for _ in indices]

    def stored_images(
        self, indices: np.ndarray, field: str | None
    ) -> Iterable[StoredImages] | None:
        """Says where these samples' images lie, if they are files or members of an archive."""
        return None

    def file_starts(self) -> np.ndarray | None:
        """If it has the rows of its listed files in turn, returns each one's start, and the end."""
        return None

    def origins_of(self, ids: np.ndarray) -> list[Origin]:
        starts = self.file_starts()
        if starts is None:
            files = [redact(file) if file else None for file in map(self.file_of, ids.tolist())]
            return [Origin(UNNAMED, *place) for place in zip(files, ids.tolist(), strict=True)]
        numbers = np.searchsorted(starts, ids, side="right") - 1
        return origins.in_files(self.listings()[0], numbers, rows=ids - starts[numbers])

    def ids_of(self, wanted: Sequence[Origin]) -> np.ndarray:
        starts = self.file_starts()
        if starts is not None:
            numbers = origins.files_named(self.listings()[0], wanted)
            return np.asarray(starts[numbers] + origins.rows_of(wanted, np.diff(starts)[numbers]))
        indices = origins.rows_of(wanted, len(self))
        for origin, own in zip(wanted, self.origins_of(indices), strict=True):
            if origin.file and origins.last_part(origin.file) != origins.last_part(own.file):
                raise ArgumentError(
                    f"An origin names the file {origin.file!r}, but sample {own.row} of {self!r} "
                    f"has {own.file or 'none'}."
                )
        return indices

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
        """Returns a number for each sample, which is equal where a subset repeats one."""
        return indices

    def chunks(self) -> Chunks:
        """Returns the runs that `Blocks` shuffles. Data without chunks is cut into even runs."""
        size = min(max(len(self) // _NOMINAL_CHUNKS, 1), _LARGEST_NOMINAL_CHUNK)
        starts = np.arange(0, len(self), size)
        return Chunks(np.diff(starts, append=len(self)))

    def column(self, name: str) -> np.ndarray:
        """Returns one field of every sample, in the quickest way that there is."""
        stored = self.stored_column(name)
        if stored is not None:
            return stored
        return self.column_of_samples(name)

    def stored_column(self, name: str) -> np.ndarray | None:
        """Returns one field of every sample, if that can be had without reading whole samples."""
        return None

    def lengths_of(self, field: str, indices: np.ndarray) -> np.ndarray | None:
        """Returns the length of a field's list in each of these samples, if an index has it."""
        return None

    def column_of_samples(self, name: str) -> np.ndarray:
        """Reads every sample, and keeps one field of each."""
        if not len(self):
            return as_column([])
        field = Fields(name)
        parts = []
        with closing(ReadContext(window_steps=1)) as context:
            for indices in self._runs_of_a_column():
                parts.append((indices, _only(field, self._read_good(indices, context))))
        values = columns.join_at(parts)
        if isinstance(values.fields, np.ndarray):
            return values.fields
        return as_column(values.rows())

    def _runs_of_a_column(self) -> Iterator[np.ndarray]:
        """Yields all the indices, in the pieces and the order in which they are best read."""
        order = np.arange(len(self))
        if self.traits.is_chunked:
            order = self.chunks().indices()
        for start in range(0, len(self), _ROWS_A_READ_OF_A_COLUMN):
            yield order[start : start + _ROWS_A_READ_OF_A_COLUMN]

    def example_rows(self) -> list[Row]:
        indices = np.arange(min(len(self), ROWS_FOR_AN_EXAMPLE))
        with closing(ReadContext(retries=RetryPolicy(0))) as context, suppress(StorageError):
            return self.read(indices, derive(0, indices), context).rows()
        return []

    def example(self) -> Sample | None:
        if self.traits.fields_may_differ:
            return typical(self.example_rows())
        return self._first_good_sample()

    def _first_good_sample(self, lazy_fields: Collection[str] = ()) -> Sample | None:
        """The files of the `lazy_fields` are left unread."""
        for index in range(min(len(self), _TRIES_FOR_AN_EXAMPLE)):
            try:
                with closing(ReadContext(retries=RetryPolicy(0))) as context:
                    context.lazy_fields = lazy_fields
                    return self.samples(np.array([index]), context)[0]
            except StorageError:  # Perhaps only the readers can reach the data.
                break
            except SampleError:
                continue
        return None

    def samples(self, indices: np.ndarray, context: ReadContext) -> list[Sample]:
        """Reads samples outside a run. It raises for a bad one."""
        rows = self._read_good(indices, context).rows()
        return [row for row in rows if not isinstance(row, Failure)]

    def _read_good(self, indices: np.ndarray, context: ReadContext) -> Columns:
        samples = self.read(indices, derive(0, indices), context)
        context.end_call(steps=1)
        for row, failure in samples.failures().items():
            raise self.error(int(indices[row]), failure)
        return samples


def _only(field: Fields, samples: Columns) -> Columns:
    """Returns the values of one field, in place of the samples."""
    if samples.is_flat:
        return Columns(field.first(samples.fields), len(samples))
    return Columns.of_rows([field.first(sample) for sample in samples.rows()])


def typical(rows: Sequence[Row]) -> Sample | None:
    """Returns a good row with the commonest fields, whose nulls are filled from the others."""
    good = [row for row in rows if not isinstance(row, Failure)]
    records = [row for row in good if isinstance(row, dict)]
    if not records:
        return next(iter(good), None)
    counts = Counter(map(frozenset, records))
    best = max(records, key=lambda row: (counts[frozenset(row)], len(row)))

    def typical_value(name: str) -> object:
        values = [row[name] for row in (best, *records) if row.get(name) is not None]
        if not values:
            return None
        if isinstance(values[0], dict):
            return typical(values)
        return values[0]

    return {name: typical_value(name) for name in best}


def as_column(values: Sequence[object]) -> np.ndarray:
    """Stacks numbers, or arrays of one shape. Other values give an array of objects."""
    kinds = {schema.kind_of(value) for value in values}
    shapes = {kind.shape if isinstance(kind, schema.Array) else None for kind in kinds}
    if len(shapes) == 1 and None not in shapes:
        with suppress(exact.Rounded):
            return exact.as_array([exact.as_array(value) for value in values])
    return np.fromiter(values, object, len(values))


def column_holding(name: str, stored: Sequence[str], *others: str) -> str:
    """Returns the stored column that a name, or a dotted path, leads into.

    `others` are further fields, which only the error lists.
    """
    if name in stored:
        return name
    top = name.partition(".")[0]
    if top not in stored:
        raise no_such_column(name, [*stored, *others])
    return top


def require_columns(names: list[str], existing: Sequence[str]) -> list[str]:
    for name in names:
        if name not in existing:
            raise no_such_column(name, existing)
    return names


def no_such_column(name: str, existing: Sequence[str]) -> ArgumentError:
    return ArgumentError(
        f"There is no column {name!r}. The columns are {arguments.listed(existing, 40)}."
    )
