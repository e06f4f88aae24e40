"""What a stream of text files learns about its fields when it is built."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raydl.core.columns import Row, names_in
from raydl.core.variety import Picker, Variety
from raydl.errors import RaydlError
from raydl.formats.base import Format, Found
from raydl.storage.context import ReadContext
from raydl.storage.retries import RetryPolicy
from raydl.streams.stages.base import FileCursor, RowCursor
from raydl.streams.stages.files import FileBlock
from raydl.streams.stages.preprocess import Function, Preprocess

_ROWS_A_TRAIT = 2


class Surveyed(NamedTuple):
    """All of it describes the rows after `preprocess`."""

    names: Sequence[str] = ()  # A row that lacks one of these gets a null.
    integers: Sequence[str] = ()
    varied_rows: Sequence[Row] = ()

    @classmethod
    def of(cls, format: Format, functions: Sequence[Function]) -> "Surveyed":
        examples = format.survey()
        if not examples:
            return cls()
        rows = _preprocessed(examples, format, ())
        if functions:
            if Variety.of(rows).is_uniform:  # Then they need not run in this process.
                return cls()
            rows = _preprocessed(examples, format, functions)
        names = names_in(row for row in rows if isinstance(row, dict))
        if not functions and format.options.columns is None:
            names = list(dict.fromkeys([*format.stored_names, *names]))
        rows = [dict.fromkeys(names) | row if isinstance(row, dict) else row for row in rows]
        variety = Variety.of(rows)
        integers = [name for name in names if (name,) in variety.integers]
        if variety.is_uniform and not functions:
            return cls(names, integers)
        return cls(names, integers, list(filter(Picker(_ROWS_A_TRAIT).accepts, rows)))


class _OneBlock(NamedTuple):
    found: Found

    def open(self, cursor: FileCursor) -> Iterator[FileBlock]:
        yield FileBlock(self.found.parsed, self.found.file, 0, cursor)


def _preprocessed(
    examples: list[Found], format: Format, functions: Sequence[Function]
) -> list[Row]:
    rows: list[Row] = []
    with contextlib.closing(ReadContext(retries=RetryPolicy(0))) as context:
        for found in examples:
            stage = Preprocess(_OneBlock(found), format, functions, context, lambda *_: None)
            with contextlib.suppress(RaydlError):  # A reader will report it, or may succeed.
                for chunk in stage.open(RowCursor()):
                    rows += chunk.rows.columns.rows()
    return rows
