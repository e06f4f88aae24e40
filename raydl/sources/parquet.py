from collections.abc import Sequence

from raydl.core import arguments
from raydl.formats.blocks import Options
from raydl.formats.names import format_of
from raydl.formats.parquet import ParquetData
from raydl.sources.base import BuiltInSource
from raydl.storage.listing import Paths, list_files


class Parquet(BuiltInSource):
    """The rows of Parquet files, with any Hive partitions as further columns.

    Example:
        clicks = sources.Parquet("s3://bucket/clicks", columns=["features", "label"])
    """

    def __init__(
        self, paths: Paths, columns: Sequence[str] | None = None, *, filesystem: object = None
    ) -> None:
        files = list_files(paths, filesystem, lambda name: format_of(name) == "parquet")
        names = None if columns is None else dict.fromkeys(arguments.names("columns", columns))
        super().__init__(ParquetData(files, Options(names)))
