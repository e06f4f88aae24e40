import re

from raydl.formats.options import MAX_RECORD_BYTES, ColumnsArgument, Options, column_types
from raydl.formats.tfrecord.format import TFRecordData, TFRecordFormat
from raydl.sources.base import BuiltInSource
from raydl.storage.listing import File, Paths, list_files
from raydl.storage.names import format_of
from raydl.storage.splits import SplitArgument


class TFRecord(BuiltInSource):
    """Uncompressed files of `Example` or `SequenceExample` records. Checksums are verified.

    Every feature is a list, unless `columns` gives it another Arrow type. If the files hold
    several splits, `split` chooses: a name such as "train", a list of names, or "all".

    Example:
        sources.TFRecord("records-*", columns={"image/encoded": pa.binary(), "label": pa.int64()})
    """

    def __init__(
        self,
        paths: Paths,
        columns: ColumnsArgument = None,
        *,
        split: SplitArgument = None,
        filesystem: object = None,
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> None:
        options = Options(column_types(columns), max_record_bytes)
        format = TFRecordFormat(list_files(paths, filesystem, _is_usual, split), options)
        super().__init__(TFRecordData(type(self).__name__, format))
        if options.columns and self._data.example() is None:
            self[0]  # No early record fits the columns. Raise the reason.


def _is_usual(file: File) -> bool:
    return format_of(file.path) == "tfrecord" or bool(re.search(r"-\d+-of-\d+$", file.path))
