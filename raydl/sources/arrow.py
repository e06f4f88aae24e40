"""`Arrow` reads rows by index from Arrow's own files, which it maps into memory where it can."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from raydl.core.columns import Columns
from raydl.data import arrow
from raydl.data.chunked_tables import ChunkedTables
from raydl.data.named_files import FilesArgument, with_files
from raydl.errors import DataError
from raydl.formats.damage import as_data_error
from raydl.formats.ipc.file import ArrowFile
from raydl.formats.ipc.folders import list_arrow_files
from raydl.formats.ipc.index import Layout, scan
from raydl.formats.ipc.picking import Picker, Places
from raydl.formats.options import ColumnsArgument, Fills, Options, column_types
from raydl.formats.typed_columns import TypedColumns
from raydl.sources.base import BuiltInSource
from raydl.sources.other_formats import reads
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span, parts_of
from raydl.storage.index_cache import indexes
from raydl.storage.listing import Listing, Paths
from raydl.storage.splits import SplitArgument

_MOST_FILES_MAPPED = 16_384  # Linux allows a process 65,530 maps.


class Arrow(BuiltInSource):
    """The rows of Arrow IPC files and streams, Feather files, or a `save_to_disk` folder.

    Images and audio of Hugging Face arrive as bytes, and a `ClassLabel` gives the source `classes`.
    The default sampler is `Blocks`. Local, uncompressed files suit any other one too.

    Args:
        columns: Names, or a dict from name to Arrow type.
        split: A name such as "train", a list of names, or "all". Needed if there are several.
        files: Fields with the files that some of these columns name, as in `Table`.
        fill_null: A dict from column to the value that its nulls become, inside lists too.

    Example:
        reviews = sources.Arrow("saved", split="train", columns=["text", "label"])
    """

    @reads("arrow")
    def __init__(
        self,
        paths: Paths,
        columns: ColumnsArgument = None,
        *,
        split: SplitArgument = None,
        files: FilesArgument = None,
        filesystem: object = None,
        fill_null: Fills | None = None,
    ) -> None:
        options = Options(column_types(columns), fill_null=fill_null)
        data = ArrowData(list_arrow_files(paths, filesystem, split), options)
        super().__init__(with_files(data, files, data.whole_columns, filesystem))
        if data.columns.class_label:
            _, self.classes = data.columns.class_label


class ArrowData(ChunkedTables):
    """Its chunks are the record batches."""

    def __init__(self, files: Listing, options: Options) -> None:
        files.require_ranges()
        self.files = files
        self._is_remote = files.store.is_remote
        self._layouts = [_plain(Layout.of_index(each)) for each in indexes(files, "arrow", scan)]
        counts = [len(layout.batches) for layout in self._layouts]
        batches = np.concatenate([layout.batches for layout in self._layouts])
        has_rows = batches["rows"] > 0
        if not has_rows.any():
            raise DataError(f"There are no rows in {files}.")
        self._file_of_chunk = np.repeat(np.arange(len(files)), counts)[has_rows]
        self._number_in_file = np.concatenate(list(map(np.arange, counts)))[has_rows]
        filled = np.unique(self._file_of_chunk).tolist()
        schemas = {str(files[number]): self._layouts[number].schema for number in filled}
        self.columns = TypedColumns(schemas, options, str(files))

        self._picker = self._picker_of([self._layouts[number] for number in filled])
        self._layouts = [layout._replace(places=None) for layout in self._layouts]
        decoded_bytes = 0 if self._picker else int(batches["length"].sum())
        self.traits = replace(self.traits, is_fixed_by_files=True, decoded_bytes=decoded_bytes)
        nulls = self.columns.nulls(path for each in self._layouts for path in each.with_nulls)
        super().__init__(batches["rows"][has_rows].tolist(), self.columns.names, nulls)

    def __repr__(self) -> str:
        return f"Arrow({self.files}, {len(self):,} rows, {len(self._names)} columns)"

    def fingerprint(self) -> str:
        return f"Arrow({self.files.fingerprint()})"

    def arrow_types(self) -> dict[str, pa.DataType]:
        return self.columns.types

    def listings(self) -> list[Listing]:
        return [self.files]

    def file_starts(self) -> np.ndarray:
        return self._starts[np.searchsorted(self._file_of_chunk, np.arange(len(self.files) + 1))]

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        return parts_of(self.files, self._file_of_chunk[self._chunk_of(indices)])

    def file_of(self, index: int) -> str:
        (number,) = self._file_of_chunk[self._chunk_of(np.array([index]))]
        return str(self.files[number])

    def _load(self, chunk: int, names: list[str], context: ReadContext) -> pa.Table:
        number = int(self._file_of_chunk[chunk])
        batch = self._open(number, context).batch(int(self._number_in_file[chunk]))
        return self._checked(pa.Table.from_batches([batch.select(names)]), str(self.files[number]))

    def _can_take(self) -> bool:
        return self._picker is not None

    def _take(self, indices: np.ndarray, context: ReadContext) -> Columns:
        assert self._picker
        chunks = self._chunk_of(indices)
        numbers = np.unique(self._file_of_chunk[chunks]).tolist()
        maps = {number: self._open(number, context).mapped_bytes() for number in numbers}
        try:
            with as_data_error(str(self.files)):
                table = self._picker.pick(maps, chunks, indices - self._starts[chunks])
            context.fetcher.count_bytes(table.get_total_buffer_size())
            return arrow.to_columns(self._checked(table, str(self.files)), self._nulls)
        except DataError:
            for chunk in np.unique(chunks).tolist():
                self._load(chunk, self._names, context)  # Its error names the file.
            raise

    def _picker_of(self, layouts: list[Layout]) -> Picker | None:
        schema = layouts[0].schema
        parts = []
        for layout in layouts:
            if self._is_remote or layout.places is None or layout.schema != schema:
                return None
            parts.append([each[layout.batches["rows"] > 0] for each in layout.places])
        places = Places(*map(np.concatenate, zip(*parts, strict=True)))
        return Picker(schema, self.columns.names, places, self._file_of_chunk)

    def _open(self, number: int, context: ReadContext) -> ArrowFile:
        kept = context.shared.setdefault(self._token, {})
        if opened := kept.get(number):
            opened.check_unchanged()
            return opened
        if len(kept) >= _MOST_FILES_MAPPED:
            kept.clear()
        opened = ArrowFile(self.files[number], self._layouts[number], context.fetcher)
        kept[number] = opened
        return opened

    def _checked(self, table: pa.Table, place: str) -> pa.Table:
        with as_data_error(place):
            table.validate(full=True)
        return self.columns.conformed(table, table.column_names, place)


def _plain(layout: Layout) -> Layout:
    """Gives Hugging Face's arrays the type that they have where `datasets` is not imported."""
    schema = layout.schema
    for place, field in enumerate(layout.schema):
        if getattr(field.type, "extension_name", "").startswith("datasets."):
            schema = schema.set(place, pa.field(field.name, field.type.storage_type))
    return layout._replace(schema=schema)
