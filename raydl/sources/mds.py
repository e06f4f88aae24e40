"""`MDS` reads plain shards a sample at a time, and compressed ones a shard at a time."""

import contextlib
from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from raydl.core import arguments
from raydl.core.columns import Columns
from raydl.data.byte_ranges import ByteRanges
from raydl.data.chunked import ChunkedData
from raydl.data.traits import Traits
from raydl.formats.mds.index import Shard, list_shards
from raydl.formats.mds.records import Records
from raydl.formats.mds.shard import UnpackedShard, offsets_in
from raydl.sources.base import BuiltInSource
from raydl.sources.other_formats import reads
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Fetcher, Span, parts_of
from raydl.storage.listing import Listing, Paths
from raydl.storage.splits import SplitArgument
from raydl.storage.threads import in_parallel


class MDS(BuiltInSource):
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
        files, shards = list_shards(path, filesystem, split)
        super().__init__(MDSData(files, shards, Records(shards[0].layout, names)))


class MDSData(ChunkedData[UnpackedShard]):
    """Its chunks are the shards."""

    def __init__(self, files: Listing, shards: list[Shard], records: Records) -> None:
        super().__init__([shard.samples for shard in shards])
        self.files = files
        self._shards = shards
        self._records = records
        is_compressed = any(shard.was_compressed for shard in shards)
        self.traits = Traits(
            is_chunked=is_compressed,
            decoded_bytes=sum(shard.raw_bytes for shard in shards) * is_compressed,
            is_fixed_by_files=True,
        )
        if not is_compressed:
            files.require_ranges()
            with contextlib.closing(Fetcher()) as fetcher:
                read_offsets = partial(self._offsets_of, fetcher)
                found = in_parallel(read_offsets, range(len(files)), "Indexing MDS shards")
            self._offsets = np.concatenate(found)

    def __repr__(self) -> str:
        return f"MDS({self.files}, {len(self):,} samples)"

    def fingerprint(self) -> str:
        return f"MDS({self.files.fingerprint()})"

    def listings(self) -> list[Listing]:
        return [self.files]

    def file_starts(self) -> np.ndarray:
        return self._starts

    def file_of(self, index: int) -> str:
        return str(self.files[int(self._chunk_of(np.array([index]))[0])])

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        return parts_of(self.files, self._chunk_of(indices))

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        if self.traits.is_chunked:
            self._load_ahead(indices, context)
        else:
            self._ranges(indices).prefetch(context)

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        if not self.traits.is_chunked:
            return self._records.decode(self._ranges(indices).read(context))
        records = [b""] * len(indices)
        for each in self._wanted_rows(indices, context):
            own = each.chunk.records(each.rows)
            for place, record in zip(each.places.tolist(), own, strict=True):
                records[place] = record
        return self._records.decode(records)

    def _offsets_of(self, fetcher: Fetcher, number: int) -> np.ndarray:
        file = self.files[number]

        def read(offset: int, length: int) -> bytes:
            return fetcher.read_one(Span(file, offset, length))

        return offsets_in(file, self._shards[number], read)

    def _ranges(self, indices: np.ndarray) -> ByteRanges:
        numbers = self._chunk_of(indices)
        places = indices + numbers  # Each shard has one more offset than samples.
        return ByteRanges(self.files, numbers, self._offsets[places], self._offsets[places + 1])

    def _start_loading(self, chunk: int, name: Hashable, context: ReadContext) -> None:
        unpack = partial(UnpackedShard, self.files[chunk], self._shards[chunk], context.fetcher)
        context.start_chunk(name, unpack, self.files.store.is_remote)
