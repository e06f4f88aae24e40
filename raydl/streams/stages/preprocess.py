"""The second stage: a stream's own functions, which may drop rows."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import tree
from raydl.core.columns import Row, completed
from raydl.core.failure import Failure, attempt
from raydl.core.own_generators import OwnGenerators
from raydl.core.randomness import key
from raydl.core.user_code import seed_globals
from raydl.data import arrow
from raydl.errors import ArgumentError, ArgumentTypeError, DataError, SampleError
from raydl.formats.base import Format
from raydl.storage.context import ReadContext
from raydl.streams.stages.base import Chunk, FileCursor, Narrow, RowCursor, Rows, Stage
from raydl.streams.stages.files import ROW_BITS, FileBlock, row_error, with_retries
from raydl.streams.stages.record_batches import RecordBatches

_EMPTY_PASSES_ALLOWED = 3
_EMPTY_PASSES_A_SHARER = 20  # Lanes that divide a tiny file's rows often get none.

Function = Callable[[Any], Any]
OnScan = Callable[[int, list[SampleError]], None]  # Hears of a block's rows, and the bad ones.


@dataclass(frozen=True)
class batched:
    """Marks a `preprocess` function that takes an Arrow record batch.

    It returns such a batch, a dict of columns, or `None`. Nested JSON whose keys or types differ
    from row to row arrives unchanged: read such a column with `to_pylist()`.

    Example:
        sources.batched(lambda rows: rows.filter(pyarrow.compute.field("clicks") > 0))
    """

    fn: Function

    def __call__(
        self, rows: pa.RecordBatch
    ) -> pa.RecordBatch | pa.Table | Mapping[str, Any] | None:
        return self.fn(rows)


def check_functions(preprocess: object) -> tuple[Function, ...]:
    functions = tuple(preprocess) if isinstance(preprocess, list | tuple) else (preprocess,)
    for function in functions:
        if not callable(function.fn if isinstance(function, batched) else function):
            raise ArgumentTypeError(f"preprocess must hold functions, not {function!r}.")
    return functions


def unwrapped(functions: Sequence[Function]) -> list[object]:
    """Returns the user's own functions."""
    return [each.fn if isinstance(each, batched) else each for each in functions]


class Preprocess:
    def __init__(
        self,
        files: Stage[FileCursor, FileBlock],
        format: Format,
        functions: Sequence[Function],
        context: ReadContext,
        on_scan: OnScan,
        narrow: Narrow | None = None,
        sharers: int = 1,
        names: Sequence[str] = (),
    ) -> None:
        self._generators = OwnGenerators(unwrapped(functions))
        self._names = names
        self._files, self._format, self._functions = files, format, functions
        self._context, self._on_scan, self._narrow = context, on_scan, narrow
        self._patience = _EMPTY_PASSES_A_SHARER * sharers if sharers > 1 else _EMPTY_PASSES_ALLOWED

    def open(self, cursor: RowCursor) -> Iterator[Chunk[RowCursor]]:
        """Every block that keeps a row."""
        last_fruitful = cursor.pass_number - 1
        for block in self._files.open(cursor.of_block):
            rows = self._run_with_retries(block)
            skipped = cursor.kept if block.cursor == cursor.of_block else 0
            if len(rows.ids) > skipped:
                last_fruitful = block.cursor.pass_number
                rest = rows.pick(slice(skipped, None)) if skipped else rows
                yield Chunk(rest, RowCursor(*block.cursor, skipped))
            elif block.cursor.pass_number - last_fruitful > self._patience:
                raise DataError(
                    f"A lane of the stream of {self._format.files} found no row in "
                    f"{self._patience} passes over its files: they are empty, or preprocess drops "
                    "everything. If only some files are like that, use fewer lanes."
                )

    def _run_with_retries(self, block: FileBlock) -> Rows:
        # A function may have changed rows in place, so a retry reads the block again.
        afresh = (next(self._files.open(block.cursor)) for _ in itertools.count())
        tries, file = itertools.chain([block], afresh), str(self._format.files[block.file])
        rows, bad = with_retries(lambda: self._run(next(tries)), file, self._context)
        self._on_scan(len(block.parsed.numbers), bad)
        return rows

    def _run(self, block: FileBlock) -> tuple[Rows, list[SampleError]]:
        """After a batched function, each row has the ID of its block's first."""
        (rows, numbers), nulls = block.parsed, self._format.nulls
        ids = _as_array(numbers) + (block.file << ROW_BITS)
        first, bad = ids[:1], list[SampleError]()
        batches = RecordBatches()
        if isinstance(rows, list):
            rows, ids = self._each(None, rows, ids, bad)
        with self._generators.borrowed() if self._functions else contextlib.nullcontext():
            if self._functions:
                own = key("preprocess", block.run, block.file, block.cursor.block)
                seed_globals(own)
                self._generators.seed(own)
            for function in self._functions:
                if not len(ids):
                    break
                if isinstance(function, batched):
                    self._mark(int(first[0]))
                    rows = batches.call(function, rows)
                    ids, nulls = np.full(len(rows), first[0]), arrow.Nulls(as_gaps=True)
                else:
                    each = batches.to_columns(rows, nulls._replace(as_gaps=True)).rows()
                    rows, ids = self._each(function, each, ids, bad)
        self._mark(None)
        columns = batches.to_columns(rows, nulls)
        if self._names or self._format.stored_names:
            columns = completed(columns, self._names)
        kept = Rows(columns, ids)
        if not self._narrow:
            return kept, bad
        good, unfit = kept.sifted(self._narrow)
        return good, bad + [row_error(self._format, *each) for each in unfit]

    def _each(
        self, function: Function | None, rows: list[Row], ids: np.ndarray, bad: list[SampleError]
    ) -> tuple[list[Row], np.ndarray]:
        kept: list[Row] = []
        kept_ids, mark = [], self._context.marker
        for row, row_id in zip(rows, ids.tolist(), strict=True):
            result: object = row
            if function:
                if mark:
                    mark(row_id, 1)
                result = attempt(function, row)
            if type(result) is dict:
                kept.append(result)
                kept_ids.append(row_id)
                continue
            if isinstance(result, list | Iterator):
                raise ArgumentError(
                    f"The preprocess function {function!r} returned a {type(result).__name__}. It "
                    "must return one row, or None. To make several of one, use sources.batched."
                )
            if isinstance(result, bool | np.bool_):
                raise ArgumentError(
                    f"The preprocess function {function!r} returned {result}. It must return the "
                    "row to keep it, or None to drop it."
                )
            if isinstance(result, Failure):
                bad.append(row_error(self._format, row_id, result))
            elif result is not None:
                kept.append(tree.as_sample(result))
                kept_ids.append(row_id)
        return kept, np.array(kept_ids, np.int64)

    def _mark(self, row_id: int | None) -> None:
        if self._context.marker:
            self._context.marker(row_id, 1)


def _as_array(numbers: Sequence[int]) -> np.ndarray:
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return np.array(numbers, np.int64)
