"""Reads several Arrow files as one: by record batch or, where the files allow it, row by row."""

import uuid

import numpy as np
import pyarrow as pa

from raydl.core.tree import Path
from raydl.formats.damage import as_data_error
from raydl.formats.ipc.file import ArrowFile
from raydl.formats.ipc.index import Layout
from raydl.formats.ipc.picking import Picker, Places
from raydl.storage.access import Storage
from raydl.storage.index_cache import Index
from raydl.storage.listing import Listing

_MOST_FILES_MAPPED = 16_384  # Linux allows a process 65,530 maps.


class ArrowShards:
    """`indexes` are what `scan` has found in each file."""

    def __init__(self, files: Listing, indexes: list[Index]) -> None:
        layouts = [_plain(Layout.of_index(index)) for index in indexes]
        self.schemas = [layout.schema for layout in layouts]
        self.batch_sizes = [layout.batches["rows"] for layout in layouts]
        self.stored_bytes = sum(int(layout.batches["length"].sum()) for layout in layouts)
        self.with_nulls: set[Path] = {path for layout in layouts for path in layout.with_nulls}
        self._files = files
        self._token = uuid.uuid4().hex
        self._layouts = [layout._replace(places=None) for layout in layouts]

        sizes = np.concatenate(self.batch_sizes)
        file_of_batch = np.repeat(np.arange(len(files)), list(map(len, self.batch_sizes)))
        self._file_of_batch = file_of_batch[sizes > 0]
        self._batch_starts = np.concatenate([[0], np.cumsum(sizes[sizes > 0])])
        self._places = None if files.store.is_remote else _places_of_filled(layouts)

    @property
    def can_pick(self) -> bool:
        return self._places is not None

    def batch(self, file: int, number: int, names: list[str], storage: Storage) -> pa.RecordBatch:
        batch = self._open(file, storage).batch(number).select(names)
        with as_data_error(str(self._files[file])):
            batch.validate(full=True)
        return batch

    def pick(self, indices: np.ndarray, names: list[str], storage: Storage) -> pa.Table:
        """Copies just these rows out of the files' memory maps."""
        batches = np.searchsorted(self._batch_starts, indices, side="right") - 1
        numbers = np.unique(self._file_of_batch[batches]).tolist()
        maps = {number: self._open(number, storage).mapped_bytes() for number in numbers}
        picker = storage.remembered((self._token, *names), lambda: self._picker(names))
        table = picker.pick(maps, batches, indices - self._batch_starts[batches])
        storage.fetcher.count_bytes(table.get_total_buffer_size())
        table.validate(full=True)
        return table

    def _picker(self, names: list[str]) -> Picker:
        assert self._places
        schema = self.schemas[self._file_of_batch[0]]
        return Picker(schema, names, self._places, self._file_of_batch)

    def _open(self, number: int, storage: Storage) -> ArrowFile:
        kept = storage.shared.setdefault(self._token, {})
        if opened := kept.get(number):
            opened.check_unchanged()
            return opened
        if len(kept) >= _MOST_FILES_MAPPED:
            kept.clear()
        opened = ArrowFile(self._files[number], self._layouts[number], storage.fetcher)
        kept[number] = opened
        return opened


def _places_of_filled(layouts: list[Layout]) -> Places | None:
    """Returns where the buffers of each batch with rows lie, if rows can be picked from all."""
    filled = [layout for layout in layouts if layout.batches["rows"].any()]
    parts = []
    for layout in filled:
        if layout.places is None or layout.schema != filled[0].schema:
            return None
        parts.append([each[layout.batches["rows"] > 0] for each in layout.places])
    if not parts:
        return None
    return Places(*map(np.concatenate, zip(*parts, strict=True)))


def _plain(layout: Layout) -> Layout:
    """Gives Hugging Face's arrays the type that they have where `datasets` is not imported."""
    schema = layout.schema
    for place, field in enumerate(layout.schema):
        if getattr(field.type, "extension_name", "").startswith("datasets."):
            schema = schema.set(place, pa.field(field.name, field.type.storage_type))
    return layout._replace(schema=schema)
