"""`Lance` reads one version of a Lance table through Lance's own library."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from raydl.core import arguments, extras, fingerprint
from raydl.core.columns import Columns
from raydl.core.tree import Path
from raydl.data import arrow
from raydl.data.chunked_tables import ChunkedTables
from raydl.data.named_files import FilesArgument, with_files
from raydl.errors import DataError, RaydlError
from raydl.formats.options import ColumnsArgument, Fills, Options, column_types
from raydl.formats.table_uri import absolute_uri
from raydl.formats.typed_columns import TypedColumns
from raydl.redaction import redact
from raydl.sources.base import BuiltInSource
from raydl.sources.other_formats import reads
from raydl.storage import index_cache
from raydl.storage.context import ReadContext
from raydl.storage.listing import File
from raydl.storage.stores import LOCAL

T = TypeVar("T")
# Saved states hold the sizes of chunks, so these never change.
_BYTES_A_CHUNK = 2 << 20
_MOST_ROWS_A_CHUNK = 65_536
_ROWS_A_CHUNK_OF_UNKNOWN_SIZE = 1024
_METADATA_CACHE_BYTES = 64 << 20


class Lance(BuiltInSource):
    """The rows of a Lance table, without those that are deleted. It needs `raydl[lance]`.

    The source keeps to one `version`, whatever is written later. The default sampler is `Blocks`.
    With any other one, only the wanted rows are read.

    Args:
        columns: Names, or a dict from name to Arrow type.
        version: A number or a tag. By default, the latest when the source is built.
        files: Fields with the files that some of these columns name, as in `Table`.
        fill_null: A dict from column to the value that its nulls become, inside lists too.
        storage_options: Lance's settings for remote storage, such as an endpoint and keys.

    Example:
        vectors = sources.Lance("s3://bucket/vectors.lance", columns=["vector", "label"])
    """

    @reads("lance")
    def __init__(
        self,
        uri: str | os.PathLike[str],
        columns: ColumnsArgument = None,
        *,
        version: int | str | None = None,
        files: FilesArgument = None,
        fill_null: Fills | None = None,
        storage_options: Mapping[str, str] | None = None,
    ) -> None:
        extras.require("lance", "sources.Lance", extra="lance", package="pylance")
        if not isinstance(version, str):
            version = arguments.optional_integer("version", version, 1)
        options = Options(column_types(columns), fill_null=fill_null)
        data = LanceData(absolute_uri(uri), version, dict(storage_options or {}), options)
        super().__init__(with_files(data, files, data.whole_columns, None))
        self.version = data.version
        if data.columns.class_label:
            _, self.classes = data.columns.class_label


class _Fragment(NamedTuple):
    id: int
    rows: int  # Without those that are deleted.
    stored_rows: int
    files: dict[str, int | None]  # With their sizes, which early versions do not state.

    def rows_a_chunk(self) -> int:
        size = sum(size or 0 for size in self.files.values())
        if not size:
            return _ROWS_A_CHUNK_OF_UNKNOWN_SIZE
        return min(max(_BYTES_A_CHUNK * self.stored_rows // size, 1), _MOST_ROWS_A_CHUNK)


class LanceData(ChunkedTables):
    """Its chunks are runs of some megabytes within a fragment."""

    def __init__(
        self, uri: str, version: int | str | None, storage: dict[str, str], options: Options
    ) -> None:
        self.uri = uri
        self._storage = storage
        self._is_remote = "://" in uri
        dataset = self._open(version)
        self.version: int = dataset.version
        self.fragments = self._guarded(partial(_fragments_of, dataset))
        if not self.fragments:
            raise DataError(f"There are no rows in version {self.version} of {redact(uri)}.")
        self._check_files()
        schema = self._guarded(lambda: _scanner(dataset, None).projected_schema)
        schema = schema.with_metadata(dataset.schema.metadata or {})
        self.columns = TypedColumns({redact(uri): schema}, options, redact(uri))
        # `take` would give where a blob lies, and not its bytes.
        stored = dataset.scanner(self.columns.names).projected_schema
        self._has_blobs = any(field.type != schema.field(field.name).type for field in stored)

        runs = [
            (number, start, min(fragment.rows_a_chunk(), fragment.rows - start))
            for number, fragment in enumerate(self.fragments)
            for start in range(0, fragment.rows, fragment.rows_a_chunk())
        ]
        self._runs = np.array(runs, np.int64)
        nulls = self.columns.nulls(self._guarded(partial(self._null_paths, dataset, schema)))
        if self._has_blobs:
            self.traits = replace(self.traits, decoded_bytes=len(runs) * _BYTES_A_CHUNK)
        super().__init__(self._runs[:, 2].tolist(), self.columns.names, nulls)

    def __repr__(self) -> str:
        shape = f"{len(self):,} rows, {len(self._names)} columns"
        return f"Lance({redact(self.uri)!r}, version {self.version}, {shape})"

    def fingerprint(self) -> str:
        """Lance gives each file a random name, and never changes one."""
        stored = [(each.rows, sorted(each.files)) for each in self.fragments]
        return f"Lance(version={self.version}, files #{fingerprint.of_text(repr(stored))})"

    def arrow_types(self) -> dict[str, pa.DataType]:
        return self.columns.types

    def local_paths(self) -> list[str]:
        return [] if self._is_remote else [self.uri]

    def file_of(self, index: int) -> str:
        return self.uri

    def _load(self, chunk: int, names: list[str], context: ReadContext) -> pa.Table:
        number, start, rows = self._runs[chunk].tolist()
        fragment = self.fragments[number]

        def read() -> pa.Table:
            stored = self._dataset(context).get_fragment(fragment.id)
            return _scanner(stored, names, offset=start, limit=rows).to_table().combine_chunks()

        table = self._guarded(read, f"{self.uri}/data/{next(iter(fragment.files))}")
        return self.columns.conformed(table, names, redact(self.uri))

    def _can_take(self) -> bool:
        return not self._has_blobs

    def _take(self, indices: np.ndarray, context: ReadContext) -> Columns:
        table = self._guarded(lambda: self._dataset(context).take(pa.array(indices), self._names))
        typed = self.columns.conformed(table, self._names, redact(self.uri))
        return arrow.to_columns(typed, self._nulls)

    def _dataset(self, context: ReadContext) -> Any:
        if self._token not in context.shared:
            context.shared[self._token] = self._open(self.version)
        return context.shared[self._token]

    def _open(self, version: int | str | None) -> Any:
        import lance

        try:
            return lance.dataset(
                self.uri,
                version,
                storage_options=self._storage or None,
                metadata_cache_size_bytes=_METADATA_CACHE_BYTES,
            )
        except (ValueError, OSError) as error:
            wanted = "a Lance table" if version is None else f"version {version} of a Lance table"
            raise DataError(
                f"Cannot open {redact(self.uri)} as {wanted}: {_reason(error)}."
            ) from None

    def _check_files(self) -> None:
        for fragment in () if self._is_remote else self.fragments:
            for name, size in fragment.files.items():
                path = os.path.join(self.uri, "data", name)
                # One that is not here may lie in another table's folder, which Lance knows of.
                if size and os.path.isfile(path) and os.path.getsize(path) != size:
                    raise DataError(
                        f"{path} is cut off or changed: it has {os.path.getsize(path):,} bytes, "
                        f"and its table states {size:,}."
                    )

    def _null_paths(self, dataset: Any, schema: pa.Schema) -> set[Path]:
        """Lance keeps no count of nulls, so this reads the integers and bools that may be null."""
        fields = [field for field in schema if field.name in self.columns.names]
        doubtful = self.columns.nulls(_whole_numbers(fields)).as_floats
        if not doubtful:
            return set()
        names = sorted({str(path[0]) for path in doubtful})

        def scan() -> index_cache.Index:
            found: set[Path] = set()
            for batch in dataset.scanner(names).to_batches():
                found |= arrow.null_paths(pa.Table.from_batches([batch]))
            return {"with_nulls": np.array(json.dumps(sorted(found)))}

        subject = File(LOCAL, f"{self.fingerprint()} {names}", size=0, modified=self.version)
        index = index_cache.cached("lance", subject, scan, bool, index_cache.warn_of_unsaved)
        return set(map(tuple, json.loads(index["with_nulls"].item())))

    def _guarded(self, read: Callable[[], T], place: str | None = None) -> T:
        try:
            return read()
        except RaydlError:
            raise
        except (ValueError, OSError, RuntimeError) as error:  # Lance has retried by now.
            raise DataError(f"Cannot read {redact(place or self.uri)}: {_reason(error)}") from None


def _fragments_of(dataset: Any) -> list[_Fragment]:
    fragments = []
    for fragment in dataset.get_fragments():
        files = {file.path: file.file_size_bytes for file in fragment.data_files()}
        if rows := fragment.count_rows():
            fragments.append(_Fragment(fragment.fragment_id, rows, fragment.physical_rows, files))
    return fragments


def _scanner(stored: Any, names: list[str] | None, **rows: int) -> Any:
    return stored.scanner(columns=names, blob_handling="all_binary", **rows)


def _whole_numbers(
    fields: list[pa.Field], path: Path = (), is_null: bool = False
) -> Iterator[Path]:
    """Yields the integers and bools outside lists that the schema allows to be null."""
    for field in fields:
        kind = arrow.plain_type(field.type)
        may_be_null = is_null or field.nullable
        if pa.types.is_struct(kind):
            yield from _whole_numbers(list(kind), (*path, field.name), may_be_null)
        elif may_be_null and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            yield (*path, field.name)


def _reason(error: Exception) -> str:
    return redact(str(error).partition(", /")[0].partition(", location:")[0])
