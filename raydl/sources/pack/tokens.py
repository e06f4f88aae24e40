"""Finds the token IDs in a source's rows, and refuses what packing would get wrong."""

from collections.abc import Container

import numpy as np

from raydl.core import arguments, tree
from raydl.core.columns import Columns, Jagged, PerSample, Row
from raydl.core.failure import Failure, attempt
from raydl.errors import ArgumentError, DataError

_INT32 = np.iinfo(np.int32)
# Fields by which trainers leave tokens out of the loss, each with the value that does so.
_MASKS = {
    "labels": -100,
    "attention_mask": 0,
    "loss_mask": 0,
    "completion_mask": 0,
    "assistant_masks": 0,
}


def only_tokens(field: str | None, samples: Columns) -> Columns:
    """Keeps nothing but the tokens, as one `Jagged`: Python's lists take ten times the memory.

    Without a `field`, the samples are such tokens already. If some sample has no tokens, the
    result is a list of rows that holds its `Failure`.
    """
    if field is not None:
        _refuse_masked_tokens(samples, field)
    tokens = _column_of_tokens(samples, field)
    if tokens is None:
        rows = [_tokens_in_row(field, row) for row in samples.rows()]
        documents = [row for row in rows if not isinstance(row, Failure)]
        if len(documents) < len(rows):
            return Columns(PerSample(rows), len(rows))
        values = np.concatenate([np.empty(0, np.int32), *documents])
        tokens = Jagged.of(values, list(map(len, documents)))

    values = tokens.values
    is_small = np.can_cast(values.dtype, np.int32)
    if is_small or fit_int32(values.min(initial=0), values.max(initial=0)):
        values = values.astype(np.int32, copy=False)  # So that all sources' documents join.
    return Columns(Jagged(values, tokens.offsets), len(samples))


def fit_int32(*values: int) -> bool:
    return all(_INT32.min <= value <= _INT32.max for value in values)


def _column_of_tokens(samples: Columns, field: str | None) -> Jagged | None:
    """Returns the tokens if they are one column of integers, so that no row needs a look."""
    column = samples.fields
    if isinstance(column, dict):
        column = column.get(field)
    if isinstance(column, np.ndarray) and column.ndim == 2:
        column = Jagged.of(column.reshape(-1), np.full(len(column), column.shape[1]))
    if not isinstance(column, Jagged) or column.values.ndim != 1:
        return None
    dtype = column.values.dtype
    return column if dtype.kind != "b" and np.can_cast(dtype, np.int64) else None


def _tokens_in_row(field: str | None, row: Row) -> np.ndarray | Failure:
    if isinstance(row, Failure):
        return row
    if field is None:
        path: tree.Path = ()
    elif not isinstance(row, dict):
        raise ArgumentError(f"Pack needs rows that are dicts with the field {field!r}, not tuples.")
    elif field in row:
        path = (field,)
    else:
        path = tuple(field.split("."))
    if not tree.has(row, path):
        problem = (
            f"it has no field {field!r} for Pack, only {arguments.listed(row)}. Tokenize in "
            "preprocess=, or set field="
        )
        return Failure(DataError(problem))

    value = tree.get(row, path)
    tokens = attempt(np.asarray, value)
    if isinstance(tokens, Failure) or not _are_token_ids(tokens):
        return Failure(DataError(f"its {field!r} is {value!r:.40}, not a list of token IDs"))
    return tokens.astype(np.int64, copy=False)


def _are_token_ids(array: np.ndarray) -> bool:
    if array.ndim != 1:
        return False
    if array.dtype.kind == "i" or not len(array):
        return True
    return array.dtype.kind == "u" and array.max() < 1 << 63


def _refuse_masked_tokens(samples: Columns, field: str) -> None:
    """Only `field` is packed, so the model would train on tokens that were meant to be left out."""
    records = samples.rows() if isinstance(samples.fields, PerSample) else [samples.fields]
    for record in records:
        if not isinstance(record, dict):
            continue
        for name in sorted((_MASKS.keys() & record.keys()) - {field}):
            if _holds(record[name], _MASKS[name]):
                raise ArgumentError(
                    f"Pack keeps only {field!r}, but {name!r} marks tokens with {_MASKS[name]}, "
                    "and the model would train on those. If they are padding, turn off the "
                    "tokenizer's. If they are prompts, use collate.Padded in place of Pack. To "
                    f"train on them, remove {name!r} in preprocess."
                )


def _holds(values: object, marker: int) -> bool:
    if isinstance(values, PerSample):
        return any(_holds(each, marker) for each in values.values)
    if isinstance(values, Jagged):
        values = values.values
    if isinstance(values, str | bytes) or not isinstance(values, Container):
        return False
    return marker in values
