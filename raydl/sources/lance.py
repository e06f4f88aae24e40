"""`Lance` reads one version of a Lance table through Lance's own library."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from raydl.core import arguments, extras, fingerprint
from raydl.data.named_files import FilesArgument
from raydl.errors import DataError
from raydl.formats.options import ColumnsArgument, Fills
from raydl.formats.table_uri import absolute_uri
from raydl.redaction import redact
from raydl.sources.chunked.layout import Chunk, ChunkLayout
from raydl.sources.chunked.table import ChunkedTable
from raydl.sources.other_formats import reads
from raydl.storage.access import Storage

T = TypeVar("T")
# Saved states hold the sizes of chunks, so these never change.
_BYTES_A_CHUNK = 1 << 20
_MOST_ROWS_A_CHUNK = 65_536
_ROWS_A_CHUNK_OF_UNKNOWN_SIZE = 1024
_METADATA_CACHE_BYTES = 64 << 20


class Lance(ChunkedTable):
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
        self._uri = absolute_uri(uri)
        self._options = dict(storage_options or {})
        dataset = _open(self._uri, version, self._options)
        self.version: int = dataset.version
        self._fragments = _naming(self._uri, partial(_fragments_of, dataset))
        _check_files(self._uri, self._fragments)
        schema = _naming(self._uri, lambda: _scanner(dataset, None).projected_schema)
        # `take` would give where a blob lies, and not its bytes.
        chosen = getattr(columns, "names", columns) or schema.names
        taken = dataset.scanner().projected_schema
        has_blobs = any(each.name in chosen and each not in list(schema) for each in taken)

        chunks = [fragment.chunks() for fragment in self._fragments]
        # Lance gives each file a random name, and never changes one.
        stored = repr([(each.rows, sorted(each.files)) for each in self._fragments])
        layout = ChunkLayout(
            chunks,
            location=self._uri,
            fingerprint=f"version={self.version}, files #{fingerprint.of_text(stored)}",
            reads="chunks" if has_blobs else "either",
            decoded_bytes=sum(map(len, chunks)) * _BYTES_A_CHUNK,
        )
        schema = schema.with_metadata(dataset.schema.metadata or {})
        super().__init__(layout, schema, columns, fill_null=fill_null, files=files)

    def read_chunk(self, chunk: Chunk, fields: list[str], storage: Storage) -> pa.Table:
        """Returns some megabytes of one fragment."""
        fragment = self._fragments[chunk.part]

        def read() -> pa.Table:
            stored = self._dataset(storage).get_fragment(fragment.id)
            scanner = _scanner(stored, fields, offset=chunk.rows.start, limit=len(chunk.rows))
            return scanner.to_table().combine_chunks()

        return _naming(f"{self._uri}/data/{next(iter(fragment.files))}", read)

    def read_rows(self, indices: np.ndarray, fields: list[str], storage: Storage) -> pa.Table:
        """Returns any rows, by Lance's `take`."""
        return self._dataset(storage).take(indices.tolist(), fields)

    def read_columns(self, fields: list[str], storage: Storage) -> Iterator[pa.RecordBatch]:
        """Scans the whole table."""
        return _scanner(self._dataset(storage), fields).to_batches()

    def _dataset(self, storage: Storage) -> Any:
        name = ("lance", self._uri, self.version, *self._options.items())
        return storage.remembered(name, partial(_open, self._uri, self.version, self._options))


class _Fragment(NamedTuple):
    id: int
    rows: int  # Without those that are deleted.
    stored_rows: int
    files: dict[str, int | None]  # With their sizes, which early versions do not state.

    def chunks(self) -> np.ndarray:
        rows = _ROWS_A_CHUNK_OF_UNKNOWN_SIZE
        if size := sum(size or 0 for size in self.files.values()):
            rows = min(max(_BYTES_A_CHUNK * self.stored_rows // size, 1), _MOST_ROWS_A_CHUNK)
        return np.diff(np.arange(0, self.rows, rows), append=self.rows)


def _open(uri: str, version: int | str | None, options: dict[str, str]) -> Any:
    import lance

    try:
        return lance.dataset(
            uri,
            version,
            storage_options=options or None,
            metadata_cache_size_bytes=_METADATA_CACHE_BYTES,
        )
    except (ValueError, OSError) as error:
        wanted = "a Lance table" if version is None else f"version {version} of a Lance table"
        raise DataError(f"Cannot open {redact(uri)} as {wanted}: {_reason(error)}.") from None


def _fragments_of(dataset: Any) -> list[_Fragment]:
    fragments = []
    for fragment in dataset.get_fragments():
        files = {file.path: file.file_size_bytes for file in fragment.data_files()}
        if rows := fragment.count_rows():
            fragments.append(_Fragment(fragment.fragment_id, rows, fragment.physical_rows, files))
    return fragments


def _check_files(uri: str, fragments: list[_Fragment]) -> None:
    for fragment in () if "://" in uri else fragments:
        for name, size in fragment.files.items():
            path = os.path.join(uri, "data", name)
            # One that is not here may lie in another table's folder, which Lance knows of.
            if size and os.path.isfile(path) and os.path.getsize(path) != size:
                raise DataError(
                    f"{path} is cut off or changed: it has {os.path.getsize(path):,} bytes, and "
                    f"its table states {size:,}."
                )


def _scanner(stored: Any, names: list[str] | None, **rows: int) -> Any:
    return stored.scanner(columns=names, blob_handling="all_binary", **rows)


def _naming(place: str, read: Callable[[], T]) -> T:
    try:
        return read()
    except DataError:
        raise
    except (ValueError, OSError, RuntimeError) as error:  # Lance has retried by now.
        raise DataError(f"Cannot read {redact(place)}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    """Leaves out the place in Lance's source code."""
    return redact(str(error).partition(", /")[0].partition(", location:")[0])
