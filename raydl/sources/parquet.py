import pyarrow.compute as pc

from raydl.formats.options import MAX_ROW_GROUP_BYTES, ColumnsArgument, Fills, Options, column_types
from raydl.formats.parquet.format import ParquetData
from raydl.sources.base import BuiltInSource
from raydl.storage.listing import File, Paths, list_files
from raydl.storage.names import format_of
from raydl.storage.splits import SplitArgument


class Parquet(BuiltInSource):
    """The rows of Parquet files, with any Hive partitions as further columns.

    If Hugging Face wrote them with a `ClassLabel`, the source has its names as `classes`.

    Args:
        columns: Names, or a dict from name to Arrow type.
        split: A name such as "train", a list of names, or "all". Needed if there are several.
        fill_null: A dict from column to the value that its nulls become, inside lists too.
        filter: A pyarrow expression. The source holds only rows whose stored values pass it.
        max_row_group_bytes: A row group that decodes to more is an error, and is not read.

    Example:
        clicks = sources.Parquet("s3://bucket/clicks", columns=["features", "label"])
    """

    def __init__(
        self,
        paths: Paths,
        columns: ColumnsArgument = None,
        *,
        split: SplitArgument = None,
        filesystem: object = None,
        fill_null: Fills | None = None,
        filter: pc.Expression | None = None,
        max_row_group_bytes: int = MAX_ROW_GROUP_BYTES,
    ) -> None:
        options = Options(
            column_types(columns),
            max_row_group_bytes=max_row_group_bytes,
            fill_null=fill_null,
            filter=filter,
        )
        files = list_files(paths, filesystem, _is_parquet, split, options.may_filter_on)
        super().__init__(data := ParquetData(files, options))
        if data.class_label:
            self.classes = data.class_label[1]


def _is_parquet(file: File) -> bool:
    return format_of(file.path) == "parquet"
