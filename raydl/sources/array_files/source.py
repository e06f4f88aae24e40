"""`ArrayFiles` reads the rows of arrays: by blocks if any has chunks, or else just those wanted."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np

from raydl.core import fingerprint
from raydl.core.failure import Failure, attempt
from raydl.errors import ArgumentError, DataError, describe
from raydl.sources.array_files.blocks import block_sizes, least_rows
from raydl.sources.array_files.finding import Finder, require_equal_lengths, stored_names
from raydl.sources.chunked.layout import Chunk, ChunkLayout
from raydl.sources.chunked.source import Chunked
from raydl.sources.other_formats import reads
from raydl.storage.access import Storage
from raydl.storage.splits import SplitArgument


class ArrayFiles(Chunked):
    """The rows along the first axis of `.npy`, safetensors, HDF5 or Zarr arrays.

    Each array is a field, and the rows of several files follow one another. If an array is stored
    in chunks, the default sampler is `Blocks`, which decompresses each about once an epoch.
    HDF5 needs the extra `raydl[hdf5]`, and Zarr needs `raydl[zarr]`.

    Args:
        paths_or_arrays: Paths; an open array or group; or a dict from each field's name to its
            paths or its open array. A lone array without a name becomes the field "array".
        fields: The arrays to read, such as `["image", "meta/label"]`, or a dict from each field's
            name to its array's. By default, all that are not single values.
        split: A name such as "train", a list of names, or "all". It chooses among files.

    Example:
        sources.ArrayFiles("volumes/*.h5", fields=["volume", "label"])
        sources.ArrayFiles({"image": "x-*.npy", "label": "y-*.npy"})
    """

    @reads()
    def __init__(
        self,
        paths_or_arrays: object,
        fields: str | Sequence[str] | Mapping[str, str] | None = None,
        *,
        split: SplitArgument = None,
        filesystem: object = None,
    ) -> None:
        renamed = stored_names(fields)
        wanted = None if renamed is None else list(dict.fromkeys(renamed.values()))
        with Storage() as storage:
            finder = Finder(split, filesystem, storage)
            found = finder.fields_of(paths_or_arrays, wanted)
        if split is not None and not finder.listings:
            raise ArgumentError("split= chooses among files, but these arrays are open already.")
        require_equal_lengths(found)
        self._fields = found
        if renamed is not None:
            self._fields = {name: found[stored] for name, stored in renamed.items()}
        super().__init__(self._layout(finder, list(found)), list(self._fields))

    def read_chunk(
        self, chunk: Chunk, fields: list[str], storage: Storage
    ) -> dict[str, object] | list[Exception]:
        """Returns a block of rows. If that is damaged, they are bad samples."""
        block = attempt(self._read_run, chunk.indices, fields, storage)
        if isinstance(block, Failure):
            return [block.error] * len(chunk.indices)
        return block

    def read_rows(
        self, indices: np.ndarray, fields: list[str], storage: Storage
    ) -> dict[str, object]:
        """Returns any rows of arrays that lie in one piece."""
        chosen = {name: self._fields[name] for name in fields}
        return {name: each.as_column(each.take(indices, storage)) for name, each in chosen.items()}

    def prefetch_rows(self, indices: np.ndarray, storage: Storage) -> None:
        """Requests rows of remote arrays."""
        for field in self._fields.values():
            field.prefetch(indices, storage)

    def read_columns(self, fields: list[str], storage: Storage) -> Iterator[dict[str, object]]:
        """Reads each array whole."""
        cuts = np.unique(np.concatenate([self._fields[name].starts for name in fields]))
        for start, stop in itertools.pairwise(cuts.tolist()):
            yield self._read_run(range(start, stop), fields, storage)

    def _read_run(self, indices: range, fields: list[str], storage: Storage) -> dict[str, object]:
        columns = {}
        for name in fields:
            field = self._fields[name]
            values = attempt(field.read, indices.start, indices.stop, storage)
            if isinstance(values, Failure):
                part, row = field.part_at(indices.start)
                raise DataError(
                    f"rows {row:,} to {row + len(indices) - 1:,} of {part.place} cannot be read: "
                    f"{describe(values.error)}"
                ) from values.error
            columns[name] = field.as_column(values)
        return columns

    def _layout(self, finder: Finder, names: list[str]) -> ChunkLayout:
        fields = list(self._fields.values())
        parts = [part for field in fields for part in field.parts if len(part)]
        has_chunks = any(part.chunk_rows for part in parts)
        # One request for a block beats one for each row, if the sampler goes block by block.
        is_remote = any(part.is_remote for part in parts)
        without_chunks: Literal["either", "rows"] = "either" if is_remote else "rows"

        places = " ".join(finder.identities)
        if len(finder.identities) > 1:
            places = f"#{fingerprint.of_text(places)}"
        kinds = fingerprint.of_text(", ".join(field.kind for field in fields))
        identity = f"{fingerprint.shorten(' '.join(names))} #{kinds} of {places}"
        if has_chunks:
            # Files can be appended to a stream of these only if the blocks stay as they were.
            identity += f", blocks from {least_rows(fields)} rows"

        main = next(
            (field for field in fields if field.files), fields[0]
        )  # Origins name its files.
        sizes = block_sizes(fields)
        firsts_of_files = np.searchsorted(np.cumsum(sizes), main.starts[1:-1], side="right")
        return ChunkLayout(
            np.split(sizes, firsts_of_files),
            main.files,
            fingerprint=identity,
            reads="chunks" if has_chunks else without_chunks,
            in_blocks=has_chunks,
            decoded_bytes=len(main) * sum(field.row_bytes for field in fields),
            more_files=[files for files in finder.listings if files is not main.files],
        )
