"""`MDS` reads plain shards a sample at a time, and compressed ones a shard at a time."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from raydl.core import arguments
from raydl.data.byte_ranges import ByteRanges
from raydl.formats.mds.index import list_shards
from raydl.formats.mds.records import Records
from raydl.formats.mds.shard import UnpackedShard, offsets_in
from raydl.sources.chunked.layout import Chunk, ChunkLayout
from raydl.sources.chunked.source import Chunked
from raydl.sources.other_formats import reads
from raydl.storage.access import Storage
from raydl.storage.index_cache import Index
from raydl.storage.listing import File, Paths
from raydl.storage.splits import SplitArgument


class MDS(Chunked):
    """The samples of Mosaic Streaming's shards, plain or compressed. That library is not needed.

    JPEG and PNG columns stay bytes, for `Decode`. A column of pickles is an error.

    Args:
        path: A folder with an `index.json`, a folder of such folders, a glob or a list.
        columns: The names of those to read. By default, all.
        split: A name such as "train", a list of names, or "all". Needed if there are several.

    Example:
        sources.MDS("s3://bucket/c4", columns=["tokens"], split="train")
    """

    @reads()
    def __init__(
        self,
        path: Paths,
        columns: str | Sequence[str] | None = None,
        *,
        split: SplitArgument = None,
        filesystem: object = None,
    ) -> None:
        names = None if columns is None else arguments.names("columns", columns)
        self._files, self._shards = list_shards(path, filesystem, split)
        self._records = Records(self._shards[0].layout, names)
        is_compressed = any(shard.was_compressed for shard in self._shards)
        if not is_compressed:
            self._files.require_ranges()
            self._offsets = self._read_offsets()
        layout = ChunkLayout(
            [[shard.samples] for shard in self._shards],
            self._files,
            reads="chunks" if is_compressed else "rows",
            in_blocks=is_compressed,
            decoded_bytes=sum(shard.raw_bytes for shard in self._shards),
        )
        super().__init__(layout, self._records.names)

    def read_chunk(self, chunk: Chunk, fields: list[str], storage: Storage) -> UnpackedShard:
        """Decompresses a shard."""
        return UnpackedShard(self._files[chunk.part], self._shards[chunk.part], storage.fetcher)

    def read_rows(self, indices: np.ndarray, fields: list[str], storage: Storage) -> list[bytes]:
        """Returns records of plain shards."""
        return self._ranges(indices).read(storage)

    def prefetch_rows(self, indices: np.ndarray, storage: Storage) -> None:
        """Requests records of remote shards."""
        self._ranges(indices).prefetch(storage)

    def decode(self, records: list[bytes], fields: list[str]) -> dict[str, object]:
        """Decodes the records a column at a time."""
        return self._records.decode(records, fields)

    def _read_offsets(self) -> np.ndarray:
        shards = dict(zip(self._files.paths, self._shards, strict=True))

        def scan(file: File, storage: Storage) -> Index:
            return {"offsets": offsets_in(file, shards[file.path], partial(storage.read, file))}

        return np.concatenate([index["offsets"] for index in self.index_files(self._files, scan)])

    def _ranges(self, indices: np.ndarray) -> ByteRanges:
        numbers, _ = self.locate(indices)
        places = indices + numbers  # Each shard has one more offset than samples.
        return ByteRanges(self._files, numbers, self._offsets[places], self._offsets[places + 1])
