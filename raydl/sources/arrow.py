"""`Arrow` reads rows by index from Arrow's own files, which it maps into memory where it can."""

import numpy as np
import pyarrow as pa

from raydl.data.named_files import FilesArgument
from raydl.formats.ipc.folders import list_arrow_files
from raydl.formats.ipc.index import scan
from raydl.formats.ipc.shards import ArrowShards
from raydl.formats.options import ColumnsArgument, Fills
from raydl.sources.chunked.layout import Chunk, ChunkLayout
from raydl.sources.chunked.table import ChunkedTable
from raydl.sources.other_formats import reads
from raydl.storage.access import Storage
from raydl.storage.listing import Paths
from raydl.storage.splits import SplitArgument


class Arrow(ChunkedTable):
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
        stored = list_arrow_files(paths, filesystem, split)
        stored.require_ranges()
        self._shards = ArrowShards(stored, self.index_files(stored, scan, cache="1"))
        layout = ChunkLayout(
            self._shards.batch_sizes,
            stored,
            reads="either" if self._shards.can_pick else "chunks",
            decoded_bytes=self._shards.stored_bytes,
        )
        super().__init__(
            layout,
            self._shards.schemas,
            columns,
            with_nulls=self._shards.with_nulls,
            fill_null=fill_null,
            files=files,
            filesystem=filesystem,
        )

    def read_chunk(self, chunk: Chunk, fields: list[str], storage: Storage) -> pa.RecordBatch:
        """Returns one record batch."""
        return self._shards.batch(chunk.part, chunk.number, fields, storage)

    def read_rows(self, indices: np.ndarray, fields: list[str], storage: Storage) -> pa.Table:
        """Copies rows out of the files' memory maps."""
        return self._shards.pick(indices, fields, storage)
