"""Reads the rows that a batch of windows needs, and no more fields of them than it must."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raydl.core.columns import Columns
from raydl.data.base import IndexedData
from raydl.sources.windows.windowed import Key, Windowed
from raydl.storage.context import ReadContext

Offsets = tuple[int, ...]
RowsByOffsets = Mapping[Offsets, np.ndarray]  # Each array has the shape (windows, offsets).
OWN_ROW: Offsets = ()  # It stands for the sample's own row, with the fields that have no offsets.


class Gathered(NamedTuple):
    """The rows at some offsets: those of the first window, then of the second, and so on."""

    samples: Columns
    places: np.ndarray | None = None  # Where they lie in `samples`, unless that has just them.

    def columns(self, names: Sequence[Key]) -> Columns:
        """Returns some fields. The samples must be a dict of columns."""
        chosen = Columns({name: self.samples.fields[name] for name in names}, len(self.samples))
        return chosen if self.places is None else chosen[self.places]


class Gatherer:
    """Reads each field only at its own offsets if the source can, and else each whole row once."""

    def __init__(
        self, source: IndexedData, windowed: Sequence[Windowed], names: Sequence[Key]
    ) -> None:
        """`names` has the source's fields, as far as they are known."""
        self._source = source
        self._runs_user_code = bool(source.user_objects())
        unwanted = {OWN_ROW: {entry.name for entry in windowed if entry.inside is None}}
        for entry in windowed:
            unwanted.setdefault(entry.offsets, set(names)).difference_update(entry.tops)
        views = {offsets: source.for_windows(own) for offsets, own in unwanted.items()}
        self._views = {offsets: view for offsets, view in views.items() if view is not None}

    def prefetch(self, rows: RowsByOffsets, context: ReadContext) -> None:
        if not self._views:
            self._source.prefetch(np.unique(np.hstack(list(rows.values()))), context)
        for offsets, view in self._views.items():
            view.prefetch(rows[offsets].ravel(), context)

    def read(
        self, rows: RowsByOffsets, keys: np.ndarray, context: ReadContext
    ) -> dict[Offsets, Gathered]:
        if not self._views:
            return self._read_whole_rows(rows, keys, context)
        gathered = {}
        for offsets, view in self._views.items():
            own = rows[offsets]
            gathered[offsets] = Gathered(view.read(own.ravel(), keys.repeat(own.shape[1]), context))
        return gathered

    def _read_whole_rows(
        self, rows: RowsByOffsets, keys: np.ndarray, context: ReadContext
    ) -> dict[Offsets, Gathered]:
        wanted = np.hstack(list(rows.values()))
        identities = wanted
        if self._runs_user_code:  # A window's seed decides its rows, so no other may share them.
            identities = wanted + np.arange(len(wanted))[:, None] * len(self._source)
        _, firsts, inverse = np.unique(identities.ravel(), return_index=True, return_inverse=True)
        windows = firsts // wanted.shape[1]
        samples = self._source.read(wanted.ravel()[firsts], keys[windows], context)

        cuts = np.cumsum([own.shape[1] for own in rows.values()])[:-1]
        places = np.hsplit(inverse.reshape(wanted.shape), cuts)
        return {
            offsets: Gathered(samples, own.ravel())
            for offsets, own in zip(rows, places, strict=True)
        }
