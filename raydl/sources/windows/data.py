"""Gives the engine the windows of any indexed data."""

import math
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from raydl.core import arguments, fingerprint, tree
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure, attempt
from raydl.core.schema import Array, Schema
from raydl.core.tree import Path, Sample, Tree
from raydl.data.base import IndexedData, as_column
from raydl.data.chunks import Chunks
from raydl.data.origins import Origin
from raydl.data.subset import plain_rows
from raydl.errors import ArgumentError, DataError, describe
from raydl.sources.frames import undecoded
from raydl.sources.windows import time_axis, windowed
from raydl.sources.windows.episodes import Episodes, Steps
from raydl.sources.windows.gathering import OWN_ROW, Gathered, Gatherer, Offsets
from raydl.sources.windows.windowed import Key, Windowed
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span

# Windows that reach into a neighbouring chunk have it read again, once for each run of chunks.
# Saved states hold the length of a run, so this never changes.
_CHUNKS_READ_FOR_EACH_READ_AGAIN = 8
_MOST_FILES_NAMED = 4


class WindowsData(IndexedData):
    def __init__(
        self, source: IndexedData, lengths: np.ndarray, offsets: object, pad: bool
    ) -> None:
        self._source = source
        self._source_fields = source.schema()
        self._windowed = windowed.parse(offsets, self._source_fields)
        self._pad = arguments.flag("pad", pad)
        self._token = uuid.uuid4().hex
        self._offsets = {OWN_ROW: np.zeros(1, np.int64)}
        self._offsets |= {entry.offsets: np.array(entry.offsets) for entry in self._windowed}
        self._all_offsets = np.unique(np.concatenate(list(self._offsets.values())))
        self.episodes = self._episodes_of(lengths)

        before = source.traits
        self.traits = replace(
            before,
            varied_rows=tuple(self._varied_rows()),
            can_be_as_returned=False,
            has_domains=before.has_domains and isinstance(self._source_fields, dict),
            is_sequential=False,
            chunks_in_a_run=max(before.chunks_in_a_run, self._chunks_in_a_run()),
        )

    def _episodes_of(self, lengths: np.ndarray) -> Episodes:
        if self._pad:
            return Episodes(lengths)
        before = -int(self._all_offsets[0])
        after = int(self._all_offsets[-1])
        episodes = Episodes(lengths, before, after)
        if not len(episodes):
            raise ArgumentError(
                f"With pad=False a window needs an episode of {before + after + 1:,} rows, but the "
                f"longest has {lengths.max(initial=0):,}. Use pad=True, or fewer offsets."
            )
        return episodes

    def _varied_rows(self) -> list[Row]:
        """Returns a window of each row that shows how the source's rows differ."""
        rows = self._source.traits.varied_rows
        windows = []
        for row in rows:
            steps = {offsets: [row] * len(own) for offsets, own in self._offsets.items()}
            masks = [np.zeros(len(entry.offsets), bool) for entry in self._windowed]
            windows.append(attempt(self._window, steps, masks))
        return [window for window in windows if not isinstance(window, Failure)]

    def _chunks_in_a_run(self) -> int:
        if not self._source.traits.is_chunked:
            return 1
        firsts = self._chunks_at(self._all_offsets[0]).sizes
        lasts = self._chunks_at(self._all_offsets[-1]).sizes
        if np.array_equal(firsts, lasts):  # No window has rows of two chunks.
            return 1
        span = self._all_offsets[-1] - self._all_offsets[0]
        reach = math.ceil(span / self._source.chunks().sizes.mean())
        return _CHUNKS_READ_FOR_EACH_READ_AGAIN * reach

    def _chunks_at(self, offset: int) -> Chunks:
        """Groups the samples by the chunk that holds their row at this offset."""
        stored = self._source.chunks()
        if stored.members is None:  # This needs no array with an entry for each sample.
            ends = self.episodes.samples_before(np.cumsum(stored.sizes), offset)
            return Chunks(np.diff(ends, prepend=0))
        steps = self.episodes.steps(np.arange(len(self)), np.array([offset]))
        return stored.subset(steps.rows[:, 0])

    def __len__(self) -> int:
        return len(self.episodes)

    def __repr__(self) -> str:
        names = arguments.listed([entry.name for entry in self._windowed], 6)
        counts = f"{len(self):,} windows of {names} in {len(self.episodes.lengths):,} episodes"
        return f"Windows({self._source!r}, {counts})"

    def inner_sources(self) -> list[IndexedData]:
        return [self._source]

    def fingerprint(self) -> str:
        offsets = sorted((str(entry.name), entry.offsets) for entry in self._windowed)
        settings = {
            "episodes": self.episodes.lengths,
            "offsets": f"#{fingerprint.of_text(str(offsets))}",
            "pad": self._pad,
        }
        return f"{fingerprint.of_call('Windows', settings)} of {self._source.fingerprint()}"

    def schema(self) -> Schema | None:
        fields = self._source_fields
        if fields is None:
            return None
        for entry in self._windowed:
            with_axis = partial(time_axis.of_schema, steps=len(entry.offsets))
            for path in entry.parts_of(fields):
                fields = tree.update(fields, path, with_axis)
        masks = [Array("bool", (len(entry.offsets),)) for entry in self._windowed]
        return self._with_masks(fields, masks)

    def chunks(self) -> Chunks:
        return self._chunks_at(self._all_offsets[0])

    def rows_under_windows(self, indices: np.ndarray | None = None) -> IndexedData:
        if indices is None:
            if self._pad:
                return plain_rows(self._source)
            indices = np.arange(len(self))
        return plain_rows(self._source, self.episodes.rows_with_margins(indices))

    def episode_numbers(self) -> np.ndarray:
        return self.episodes.numbers_of(np.arange(len(self)))

    def stored_column(self, name: str) -> np.ndarray | None:
        indices = np.arange(len(self))
        for entry in self._windowed:
            if name == entry.mask:
                return self.episodes.steps(indices, np.array(entry.offsets)).is_pad
        entry_of_name = self._entry_that_covers(name)
        if entry_of_name is None:
            return self._source.column(name)[self.episodes.rows_of(indices)]
        stored = self._source.stored_column(name)
        if stored is None:
            return None
        values = stored[self.episodes.steps(indices, np.array(entry_of_name.offsets)).rows]
        if values.dtype != object:
            return values
        return as_column([time_axis.of_values(list(steps), (name,)) for steps in values])

    def _entry_that_covers(self, name: str) -> Windowed | None:
        """Returns the entry of `offsets` that gives a column its time axis, if one does."""
        fields = self._source_fields
        path: Path = (name,)
        if fields is not None and not tree.has(fields, path):
            named = tree.Fields(name)
            path = next((each for each, _ in tree.leaves(fields) if named.covers(each)), path)
        for entry in self._windowed:
            if any(path[: len(part)] == part for part in entry.parts_of(fields)):
                return entry
        return None

    def file_of(self, index: int) -> str | None:
        (rows,) = self.episodes.steps(np.array([index]), self._all_offsets).rows.tolist()
        files = list(dict.fromkeys(filter(None, map(self._source.file_of, rows))))
        if len(files) > _MOST_FILES_NAMED:
            return f"{files[0]} to {files[-1]}"
        return ", ".join(files) or None

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        rows = self.episodes.steps(indices, self._all_offsets).rows
        by_row = iter(self._source.files_of(rows.ravel()))
        return [list(dict.fromkeys(span for _ in own for span in next(by_row))) for own in rows]

    def origins_of(self, ids: np.ndarray) -> list[Origin]:
        return self._source.origins_of(self.episodes.rows_of(ids))

    def ids_of(self, wanted: Sequence[Origin]) -> np.ndarray:
        return self.episodes.samples_at(self._source.ids_of(wanted))

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        rows = {offsets: own.rows for offsets, own in self._steps(indices).items()}
        self._gatherer(context).prefetch(rows, context)

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        steps = self._steps(indices)
        rows = {offsets: own.rows for offsets, own in steps.items()}
        gathered = self._gatherer(context).read(rows, keys, context)
        samples = None
        if all(self._are_columns(own.samples) for own in gathered.values()):
            samples = attempt(self._of_columns, gathered, steps)
        if not isinstance(samples, Columns):  # Going window by window also finds a bad one.
            samples = self._of_rows(gathered, steps)
        return undecoded.decoded(samples, self._source.traits.video_fields, context)

    def _steps(self, indices: np.ndarray) -> dict[Offsets, Steps]:
        return {name: self.episodes.steps(indices, own) for name, own in self._offsets.items()}

    def _gatherer(self, context: ReadContext) -> Gatherer:
        """Each reader makes its own, since a pickle of its views would repeat the source's rows."""
        names = [name for name, _ in tree.children(self._source_fields or {})]
        return context.remembered(
            self._token, partial(Gatherer, self._source, self._windowed, names)
        )

    def _are_columns(self, samples: Columns) -> bool:
        """Returns whether each part that gains an axis is a column, or a tree of columns."""
        if not isinstance(samples.fields, dict):
            return False
        fields = samples.fields
        holders = [top for entry in self._windowed if entry.inside for top in entry.tops]
        return Columns({top: fields[top] for top in holders if top in fields}, len(samples)).is_flat

    def _of_columns(
        self, gathered: dict[Offsets, Gathered], steps: dict[Offsets, Steps]
    ) -> Columns:
        replaced = [entry.name for entry in self._windowed if entry.inside is None]
        own_row = gathered[OWN_ROW]
        own = own_row.columns([name for name in own_row.samples.fields if name not in replaced])
        fields = own.fields
        for entry in self._windowed:
            at_steps = gathered[entry.offsets].columns(entry.tops).fields
            for path in entry.parts_of(at_steps):
                window = time_axis.of_columns(tree.get(at_steps, path), len(entry.offsets), path)
                fields = _with_part(fields, path, window)
        masks = [steps[entry.offsets].is_pad for entry in self._windowed]
        return Columns(self._with_masks(fields, masks), len(own))

    def _of_rows(self, gathered: dict[Offsets, Gathered], steps: dict[Offsets, Steps]) -> Columns:
        as_rows: dict[int, list[Row]] = {}  # By `id`, since all offsets may share one read.
        by_offsets = {}
        for offsets, (samples, places) in gathered.items():
            if id(samples) not in as_rows:
                as_rows[id(samples)] = samples.rows()
            rows = as_rows[id(samples)]
            by_offsets[offsets] = rows if places is None else [rows[n] for n in places.tolist()]

        def window(number: int) -> Row:
            own = {}
            for offsets, rows in by_offsets.items():
                numbers = steps[offsets].rows[number].tolist()
                own[offsets] = rows[number * len(numbers) : (number + 1) * len(numbers)]
                for row, sample in zip(numbers, own[offsets], strict=True):
                    if isinstance(sample, Failure):
                        return sample if offsets == OWN_ROW else _failure_of_step(row, sample)
            masks = [steps[entry.offsets].is_pad[number] for entry in self._windowed]
            return attempt(self._window, own, masks)

        return Columns.of_rows(list(map(window, range(len(by_offsets[OWN_ROW])))))

    def _window(self, rows: dict[Offsets, list[Sample]], masks: list[np.ndarray]) -> Sample:
        (sample,) = rows[OWN_ROW]
        for entry in self._windowed:
            at_steps = rows[entry.offsets]
            for path in entry.parts_of(at_steps[0]):
                if not all(tree.has(row, path) for row in at_steps):
                    raise DataError(f"a row of its window lacks the field {tree.dotted(path)!r}")
                window = time_axis.of_values([tree.get(row, path) for row in at_steps], path)
                sample = _with_part(sample, path, window)
        return self._with_masks(sample, masks)

    def _with_masks(self, sample: Tree, masks: Sequence[object]) -> Tree:
        """Adds the masks at the end, and puts the other fields back into the source's order."""
        if isinstance(sample, tuple):
            return (*sample, *masks)
        known: Sequence[Key] = list(self._source_fields or ())
        ordered = {name: sample[name] for name in known if name in sample} | sample
        return ordered | {
            entry.mask: mask for entry, mask in zip(self._windowed, masks, strict=True)
        }


def _with_part(sample: Tree, path: Path, value: Tree) -> Tree:
    if isinstance(sample, dict) and len(path) == 1:  # The sample's own row may lack this field.
        return {**sample, path[0]: value}
    return tree.with_value(sample, path, value)


def _failure_of_step(row: int, failure: Failure) -> Failure:
    error = DataError(f"row {row} of the source, in its window, is bad: {describe(failure.error)}")
    error.__cause__ = failure.error
    return replace(failure, error=error)
