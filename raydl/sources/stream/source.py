"""`Stream` lists the files, opens their format, and leaves the reading to `FileStream`."""

import pyarrow.compute as pc

from raydl.core import arguments
from raydl.errors import ArgumentError
from raydl.formats.custom import Parse
from raydl.formats.options import (
    MAX_RECORD_BYTES,
    MAX_ROW_GROUP_BYTES,
    ColumnsArgument,
    Fills,
    Options,
    column_types,
)
from raydl.formats.registry import FORMATS, open_format
from raydl.sources.base import StreamSource
from raydl.sources.other_formats import reads
from raydl.sources.preprocess.arguments import FunctionsArgument, as_functions, as_shuffle_buffer
from raydl.sources.stream.files import FileStream
from raydl.storage.listing import Paths
from raydl.storage.splits import SplitArgument


class Stream(StreamSource):
    """Files of unknown length, read from start to end, shuffled, filtered, and exactly resumable.

    Args:
        shuffle_buffer: Rows that are shuffled together, over all lanes. 0 keeps their order.
        split: A name such as "train", a list of names, or "all". Needed if there are several.
        format: "parquet", "tfrecord", "tar", "jsonl", "json" (one array), "csv" or "text". By
            default the file extension decides. Or a function of a binary file that yields rows or
            Arrow batches.
        columns: Names, or a dict from name to Arrow type.
        preprocess: Functions that change, drop or multiply rows, as `Preprocess` takes them.
        repeat: Whether to go on forever, in a new order on every pass.
        overlap: For small data with `repeat`: every lane reads all files, in its own order.
        lanes: How many lanes share the batch. Ranks beyond this number read the same files.
        max_record_bytes: A larger record or line is an error, and is not read.
        max_row_group_bytes: The same for a Parquet row group, once decoded.
        fill_null: A dict from column to the value that its nulls become, inside lists too.
        filter: A pyarrow expression. Only rows whose stored values pass it are read.
        delimiter: Of a CSV file. By default it is detected.

    Example:
        sources.Stream("s3://bucket/logs/*.jsonl", shuffle_buffer=100_000, repeat=True)
    """

    @reads(*FORMATS)
    def __init__(
        self,
        paths: Paths,
        *,
        shuffle_buffer: int,
        split: SplitArgument = None,
        format: str | Parse | None = None,
        columns: ColumnsArgument = None,
        preprocess: FunctionsArgument = (),
        repeat: bool = False,
        overlap: bool = False,
        lanes: int | None = None,
        filesystem: object = None,
        max_record_bytes: int = MAX_RECORD_BYTES,
        max_row_group_bytes: int = MAX_ROW_GROUP_BYTES,
        fill_null: Fills | None = None,
        filter: pc.Expression | None = None,
        delimiter: str | None = None,
    ) -> None:
        shuffle_buffer = as_shuffle_buffer(shuffle_buffer)
        functions = as_functions(preprocess, "preprocess")
        repeat = arguments.flag("repeat", repeat)
        overlap = arguments.flag("overlap", overlap)
        if overlap and not repeat:
            raise ArgumentError(
                "overlap=True delivers rows several times, so it needs repeat=True."
            )
        lanes = arguments.optional_integer("lanes", lanes, 1)
        options = Options(
            column_types(columns),
            max_record_bytes=max_record_bytes,
            max_row_group_bytes=max_row_group_bytes,
            fill_null=fill_null,
            filter=filter,
            delimiter=delimiter,
        )
        data = FileStream(
            open_format(paths, filesystem, format, options, split),
            functions,
            shuffle_buffer=shuffle_buffer,
            repeat=repeat,
            overlap=overlap,
            lanes=lanes,
        )
        super().__init__(data)
