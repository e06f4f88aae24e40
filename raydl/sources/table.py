import os
from collections.abc import Mapping

from raydl.errors import ArgumentTypeError
from raydl.formats import python_tables
from raydl.formats.table import TableData
from raydl.sources.base import BuiltInSource


class Table(BuiltInSource):
    """Rows in memory: an Arrow table, a data frame, or a dict of arrays.

    `files` adds fields that hold the bytes of a file, whose path is filled in from the row.

    Example:
        sources.Table(pandas.read_csv("labels.csv"), files={"image": "photos/{id}.jpg"})
    """

    def __init__(
        self,
        data: object,
        files: Mapping[str, str | os.PathLike[str]] | None = None,
        *,
        filesystem: object = None,
    ) -> None:
        if not isinstance(files or {}, Mapping):
            raise ArgumentTypeError(f'files must be like {{"image": "{{id}}.jpg"}}, not {files!r}.')
        patterns = {field: os.fspath(pattern) for field, pattern in (files or {}).items()}
        super().__init__(TableData(python_tables.as_arrow(data), patterns, filesystem))
