"""`Chunked` is the base of a source for a file format, whether raydl's own or a user's."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from raydl.core import arguments, fingerprint
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.redaction import redact
from raydl.sources.base import BuiltInSource
from raydl.sources.chunked.data import naming
from raydl.sources.chunked.layout import Chunk, ChunkLayout
from raydl.sources.chunked.samples import SampleData
from raydl.storage import index_cache, listing
from raydl.storage.access import Storage
from raydl.storage.fetcher import Fetcher
from raydl.storage.index_cache import Index
from raydl.storage.listing import File, Listing, Paths
from raydl.storage.splits import SplitArgument
from raydl.storage.threads import in_parallel


class Chunked(BuiltInSource):
    """The base of a source for a file format. Subclass `ChunkedTable` if its library gives Arrow.

    A subclass says how many rows each chunk has, and reads one chunk. In return it has raydl's
    paths and splits, remote storage, the disk cache, origins, a fingerprint and every sampler.

    Its methods run in several threads of a reader at once. They must give the same result each
    time, so random draws belong in a transform.

    Args:
        layout: Where the rows are stored.
        fields: The names of a sample's fields.

    Example:
        class Lines(sources.Chunked):
            def __init__(self, paths):
                files = self.list_files(paths, ".jsonl")
                with sources.Storage() as storage:
                    counts = [[len(storage.read(file).splitlines())] for file in files]
                super().__init__(sources.ChunkLayout(counts, files), ["line"])

            def read_chunk(self, chunk, fields, storage):
                return {"line": storage.read(chunk.file).splitlines()}

        assert Lines("logs")[0] == {"line": b'{"n": 1}'}
    """

    def __init__(self, layout: ChunkLayout, fields: Sequence[str]) -> None:
        self._take_layout(layout)
        super().__init__(SampleData(self, layout, list(arguments.names("fields", fields))))

    @abstractmethod
    def read_chunk(self, chunk: Chunk, fields: list[str], storage: Storage) -> Any:
        """Returns the rows of a chunk, with these fields. An exception ends the run.

        `chunk` has its `file`, that file's number as `part`, its own `number` in the file, and the
        ranges of its `rows` in the file and of its `indices` in the source.

        The result is a dict of columns, or a list with a sample or a record for each row. An
        exception in that list is a bad sample. Records that are too large for memory can stay in an
        object with `nbytes` and `take(rows)`, which returns such a list.
        """

    def read_rows(self, indices: np.ndarray, fields: list[str], storage: Storage) -> Any:
        """Returns any rows, as columns or a list. Define it if the layout's `reads` allows it."""
        raise NotImplementedError

    def prefetch_rows(self, indices: np.ndarray, storage: Storage) -> None:
        """May start the requests that `read_rows` will soon make. It must not wait for them."""

    def decode(self, records: list[Any], fields: list[str]) -> Any:
        """Turns the records that a batch wants into columns or samples.

        If it raises, it gets each record alone, and those that fail are bad samples. So is an
        exception in the list that it returns.
        """
        return records

    def read_columns(self, fields: list[str], storage: Storage) -> Iterable[Any] | None:
        """May yield some columns of all rows, in pieces, if that beats reading each chunk."""
        return None

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the number of each row's file, and that of the row in its file."""
        parts = np.searchsorted(self._part_starts, indices, side="right") - 1
        return parts, indices - self._part_starts[parts]

    @staticmethod
    def list_files(
        paths: Paths,
        extensions: str | Sequence[str] = (),
        *,
        split: SplitArgument = None,
        filesystem: object = None,
    ) -> Listing:
        """Returns the files at some paths, by the rules of all sources.

        Each has a `path` and a `size`. `extensions` tell a folder's data from its other files.
        """
        endings = tuple(name.lower() for name in arguments.names("extensions", extensions))
        files = listing.list_files(
            paths, filesystem, lambda file: file.path.lower().endswith(endings), split
        )
        files.require_ranges()
        return files

    @classmethod
    def index_files(
        cls, files: Listing, scan: Callable[[File, Storage], Index], cache: str | None = None
    ) -> list[Index]:
        """Calls `scan` for each file, in parallel. It returns a dict of NumPy arrays.

        With a `cache` such as "1", the result stays on disk for as long as the file is unchanged.
        Change that version whenever `scan` changes, and put in it any argument that `scan` heeds.
        """
        if not isinstance(cache, str | None):
            raise ArgumentError(f'cache must be a version such as "1", not {cache!r}.')

        def scanned(file: File, fetcher: Fetcher) -> Index:
            found = naming(partial(scan, file, Storage(fetcher)), redact(str(file)))
            index = {name: np.asarray(values) for name, values in found.items()}
            if any(array.dtype.hasobject for array in index.values()) or "stamp" in index:
                raise ArgumentTypeError(
                    f"scan must return arrays of numbers or text, and none named 'stamp'. For "
                    f"{file} it returned {index!r:.200}."
                )
            return index

        if cache is not None:
            kind = f"{cls.__name__}-{fingerprint.of_text(f'{_name_of(scan)} {cache}')}"
            return index_cache.indexes(files, kind, scanned)
        with Storage() as storage:
            title = f"Indexing {cls.__name__} files"
            return in_parallel(lambda file: scanned(file, storage.fetcher), list(files), title)

    def _take_layout(self, layout: ChunkLayout) -> None:
        if not isinstance(layout, ChunkLayout):
            raise ArgumentTypeError(f"layout must be a sources.ChunkLayout, not {layout!r:.60}.")
        if layout.reads != "chunks" and type(self).read_rows is Chunked.read_rows:
            raise ArgumentTypeError(
                f"With reads={layout.reads!r}, {type(self).__name__} needs a method read_rows."
            )
        if layout.fingerprint is None and hasattr(self, "fingerprint"):
            raise ArgumentError(
                f"Saved states would ignore the attribute fingerprint of {type(self).__name__}. "
                "Give it to the layout, as ChunkLayout(..., fingerprint=...)."
            )
        layout.require_rows()
        self._part_starts = layout.part_starts


def _name_of(scan: Callable[..., Index]) -> str:
    while isinstance(scan, partial):
        scan = scan.func
    return f"{scan.__module__}.{getattr(scan, '__qualname__', type(scan).__qualname__)}"
