"""`Delta` asks Delta's own library for one version of a table, and reads its files as Parquet."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import fs

from raydl.core import arguments, extras
from raydl.data.named_files import FilesArgument, with_files
from raydl.errors import DataError
from raydl.formats.options import MAX_ROW_GROUP_BYTES, ColumnsArgument, Fills, Options, column_types
from raydl.formats.parquet.delta import DeltaFormat, Snapshot
from raydl.formats.table_uri import absolute_uri
from raydl.redaction import redact
from raydl.sources.base import BuiltInSource
from raydl.sources.other_formats import reads
from raydl.sources.parquet import ParquetData, path_columns
from raydl.storage.listing import Listing
from raydl.storage.stores import Entry, Locator, Store
from raydl.storage.stores.arrow import ArrowStore
from raydl.storage.threads import in_parallel

_KNOWN_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint"),
    *("vacuumProtocolCheck", "variantType", "variantType-preview"),
}
_STORED_NAME = "delta.columnMapping.physicalName"
_SECONDS_BETWEEN_STATS = 3600  # Delta never changes a file.


class Delta(BuiltInSource):
    """The rows of a Delta Lake table, without those that are deleted. It needs `raydl[delta]`.

    The source keeps to one `version`, whatever is written later. It reads as `Parquet` does, and
    takes `columns`, `files`, `fill_null`, `filter` and `max_row_group_bytes` as that does.

    Args:
        version: By default, the latest when the source is built.
        storage_options: The settings of `deltalake` for remote storage, such as keys.
        filesystem: Reads the data files, and those of `files`. `deltalake` still reads the log.

    Example:
        orders = sources.Delta("s3://bucket/orders", columns=["vector", "label"], version=0)
    """

    @reads("delta")
    def __init__(
        self,
        uri: str | os.PathLike[str],
        columns: ColumnsArgument = None,
        *,
        version: int | None = None,
        files: FilesArgument = None,
        filesystem: object = None,
        fill_null: Fills | None = None,
        filter: pc.Expression | None = None,
        storage_options: Mapping[str, str] | None = None,
        max_row_group_bytes: int = MAX_ROW_GROUP_BYTES,
    ) -> None:
        extras.require("deltalake", "sources.Delta", extra="delta", package="deltalake")
        options = Options(
            column_types(columns),
            max_row_group_bytes=max_row_group_bytes,
            fill_null=fill_null,
            filter=filter,
        )
        version = arguments.optional_integer("version", version, 0)
        snapshot = _read_log(absolute_uri(uri), version, dict(storage_options or {}), filesystem)

        def open_with(options: Options) -> DeltaData:
            return DeltaData(DeltaFormat(snapshot, options), snapshot.version)

        data = open_with(options)
        super().__init__(with_files(data, files, path_columns(open_with, options), filesystem))
        self.version = snapshot.version


class DeltaData(ParquetData):
    def __init__(self, format: DeltaFormat, version: int) -> None:
        super().__init__(format)
        self._version = version

    def __repr__(self) -> str:
        shape = f"{len(self):,} rows, {len(self._names)} columns"
        return f"Delta({self.files}, version {self._version}, {shape})"

    def fingerprint(self) -> str:
        return f"Delta(version={self._version}, {self.files.fingerprint()})"


def _read_log(
    uri: str, version: int | None, storage: dict[str, str], filesystem: object
) -> Snapshot:
    from deltalake import DeltaTable

    place = redact(uri)
    try:
        table = DeltaTable(uri, version, storage or None)
        actions = pa.table(table.get_add_actions())
        schema = pa.schema(table.schema().to_arrow())
    except Exception as error:  # The library's errors have no common class.
        wanted = "a Delta table" if version is None else f"version {version} of a Delta table"
        reason = redact(str(error)).rstrip(".")
        raise DataError(f"Cannot open {place} as {wanted}: {reason}.") from None
    if unknown := set(table.protocol().reader_features or ()) - _KNOWN_FEATURES:
        raise DataError(
            f"{place} uses {arguments.listed(sorted(unknown))}, which raydl cannot read."
        )
    if not actions.num_rows:
        raise DataError(f"There are no rows in version {table.version()} of {place}.")

    # The log's own order changes when it is compacted.
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    names = list(map(unquote, actions["path"].to_pylist()))
    store, root = _store_of(uri, storage, filesystem)
    files = _listed(store, root, names, actions["size_bytes"].to_pylist())
    stored_names = _stored_names(table, place)
    partitions = {}
    for name in table.metadata().partition_columns:
        values = actions["partition"].combine_chunks()
        key = name if values.type.get_field_index(name) >= 0 else stored_names[name]
        partitions[name] = pc.struct_field(values, [key])
    deleted = {files.paths[n]: rows for n, rows in _deleted(table, actions, names, place).items()}
    return Snapshot(table.version(), files, schema, stored_names, partitions, deleted)


def _store_of(uri: str, storage: dict[str, str], filesystem: object) -> tuple[Store, str]:
    """Returns where the data files lie. Only `deltalake` knows what its own settings mean."""
    from deltalake.fs import DeltaStorageHandler

    if filesystem is not None or not storage or "://" not in uri:
        return Locator(filesystem)(uri)
    own = fs.PyFileSystem(DeltaStorageHandler(uri, storage))
    return ArrowStore(own, f"{redact(uri)}/", _SECONDS_BETWEEN_STATS), ""


def _listed(store: Store, root: str, names: list[str], sizes: list[int]) -> Listing:
    """Returns the files that the log names, once it has found each with its stated size."""
    if elsewhere := [name for name in names if ":/" in name or name.startswith("/")]:
        raise DataError(
            f"{store.scheme}{root} has files outside its folder, as a shallow clone does: "
            f"{redact(elsewhere[0])}. Read the original, or make a deep clone."
        )

    def entry(number: int) -> Entry:
        path = os.path.join(root, names[number])
        found = store.stat(path)
        if found is None or found.size != sizes[number]:
            problem = "is gone, perhaps by a VACUUM" if found is None else "is cut off or changed"
            raise DataError(
                f"{store.scheme}{path} {problem}. The table's log lists it with "
                f"{sizes[number]:,} bytes."
            )
        return found._replace(path=names[number])

    listing = Listing.of(store, root, in_parallel(entry, range(len(names))))
    return replace(listing, folders=[""] * len(names))


def _stored_names(table: Any, place: str) -> dict[str, str]:
    """Returns each column's name in the files."""
    fields = table.schema().fields
    mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
    if mode == "none":
        return {field.name: field.name for field in fields}
    has_mapped_records = any(_STORED_NAME in field.type.to_json() for field in fields)
    if mode != "name" or has_mapped_records:
        raise DataError(
            f"{place} maps its columns by ID, or maps the fields of records. raydl reads only a "
            "mapping of whole columns by name. Copy the table without column mapping."
        )
    return {field.name: field.metadata[_STORED_NAME] for field in fields}


def _deleted(table: Any, actions: pa.Table, names: list[str], place: str) -> dict[int, np.ndarray]:
    """Returns the rows that deletion vectors mark, by the number of their file."""
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    numbers = {name: number for number, name in enumerate(names)}
    root = unquote(table.table_uri).rstrip("/") + "/"
    deleted = {}
    try:
        for batch in map(pa.record_batch, table.deletion_vectors()):
            for path, is_kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
                number = numbers[unquote(path.as_py()).removeprefix(root)]
                deleted[number] = np.flatnonzero(~is_kept.values.to_numpy(zero_copy_only=False))
    except Exception as error:
        raise DataError(f"Cannot tell which rows of {place} are deleted: {error!r}") from None
    return deleted
