"""A stream's own functions, which run before rows are shuffled and may drop them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import tree
from raydl.core.columns import Samples, as_rows
from raydl.core.failure import Failure, attempt
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.formats import arrow
from raydl.formats.blocks import Rows
from raydl.sources.table import as_arrow


@dataclass(frozen=True)
class batched:
    """Marks a `preprocess` function that takes an Arrow record batch and returns one, or `None`.

    Example:
        sources.batched(lambda rows: rows.filter(pyarrow.compute.field("clicks") > 0))
    """

    fn: Callable[[Any], Any]

    def __call__(self, rows: Any) -> Any:
        return self.fn(rows)


def check_functions(preprocess: Any) -> tuple[Callable[[Any], Any], ...]:
    functions = tuple(preprocess) if isinstance(preprocess, list | tuple) else (preprocess,)
    for function in functions:
        if not callable(function.fn if isinstance(function, batched) else function):
            raise ArgumentTypeError(f"preprocess must hold functions, not {function!r}.")
    return functions


def run_functions(
    functions: Sequence[Callable[[Any], Any]],
    block: Rows,
    on_bad: Callable[[int, Failure], None],
    watch: Callable[[int | None], None] | None,
) -> tuple[Samples, np.ndarray]:
    """The survivors and their row numbers. After a batched step, each has its block's first."""
    rows, numbers = block
    first = numbers[0] if len(numbers) else 0
    if isinstance(rows, list):
        rows, numbers = _each(lambda row: row, rows, numbers, on_bad, None)
    for function in functions:
        if not len(numbers):
            break
        if isinstance(function, batched):
            if watch:
                watch(first)
            rows = _whole(function, rows)
            numbers = np.full(len(rows), first)
        else:
            rows, numbers = _each(function, as_rows(_samples(rows)), numbers, on_bad, watch)
    if watch:
        watch(None)
    as_array = np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
    return _samples(rows), np.asarray(as_array, np.int64)


def _each(
    function: Callable[[Any], Any],
    rows: list[Any],
    numbers: Any,
    on_bad: Callable[[int, Failure], None],
    watch: Callable[[int | None], None] | None,
) -> tuple[list[Any], list[int]]:
    kept, kept_numbers = [], []
    for row, number in zip(rows, numbers, strict=True):
        if watch:
            watch(number)
        result = row if isinstance(row, Failure) else attempt(function, row)
        if isinstance(result, bool | np.bool_):
            raise ArgumentError(
                f"The preprocess function {function!r} returned {result}. It must return the row "
                "to keep it, or None to drop it."
            )
        if isinstance(result, Failure):
            on_bad(int(number), result)
        elif result is not None:
            kept.append(tree.as_sample(result))
            kept_numbers.append(number)
    return kept, kept_numbers


def _whole(function: batched, rows: Any) -> Any:
    if isinstance(rows, list):
        rows = as_arrow(
            {
                name: [row.get(name) for row in rows]
                for name in dict.fromkeys(n for r in rows for n in r)
            }
        )
    result = function(rows.combine_chunks().to_batches()[0])
    if result is None:
        return []
    if not isinstance(result, pa.Table | pa.RecordBatch):
        raise ArgumentTypeError(
            f"{function!r} must return an Arrow batch, not {type(result).__name__}."
        )
    return pa.table(result)


def _samples(rows: Any) -> Samples:
    return rows if isinstance(rows, list) else arrow.to_columns(rows, arrow.null_paths(rows))
