"""Reads the lists of numbers in a block of documents, whether it is columns or rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raydl.core.columns import Columns, Jagged, rows_of
from raydl.core.failure import Failure
from raydl.sources.pack.fields import as_vector, value_at

NOTHING = np.empty(0, np.int32)


class BadDocuments(Exception):
    def __init__(self, problems: dict[int, str | Failure]) -> None:
        self.problems = problems  # By row.


class PerToken(NamedTuple):
    """A value for each token, and which documents had their own."""

    values: Jagged
    are_own: np.ndarray


def read_per_token(
    samples: Columns, name: str, tokens: Jagged, missing: np.ndarray | int
) -> PerToken | None:
    """Returns a field with `missing` where a document has no such list, or `None` if none has."""
    column = numeric_column(samples, name)
    if column is None:
        values = values_of(samples, name)
        if all(value is None for value in values):
            return None
        with_nulls = [row for row, value in enumerate(values) if _has_a_null(value)]
        raise_if_any(dict.fromkeys(with_nulls, f"its {name!r} has a null among its numbers"))
        column = joined([as_vector(value, default=NOTHING) for value in values])
    are_own = column.lengths > 0
    if not are_own.any():
        return None

    problems: dict[int, str | Failure] = {}
    for row in np.flatnonzero(are_own & (column.lengths != tokens.lengths)).tolist():
        problems[row] = (
            f"its {name!r} has {column.lengths[row]} values for {tokens.lengths[row]} tokens. If "
            "the field is not per token, drop it in preprocess="
        )
    raise_if_any(problems)
    if len(column.values) == len(tokens.values):
        return PerToken(column, are_own)
    filled = np.empty(len(tokens.values), np.result_type(column.values, missing))
    filled[:] = missing
    filled[np.repeat(are_own, tokens.lengths)] = column.values
    return PerToken(Jagged(filled, tokens.offsets), are_own)


def _has_a_null(value: object) -> bool:
    return isinstance(value, list | tuple) and any(item is None for item in value)


def require_whole_labels(labels: Jagged) -> None:
    """They become int64. A table may hold them as floats, and a null among them as NaN."""
    if labels.values.dtype.kind != "f":
        return
    places = np.flatnonzero(labels.values != np.trunc(labels.values))
    rows = np.searchsorted(labels.offsets, places, side="right") - 1
    problem = "its 'labels' are not all whole numbers. Give other targets another name"
    raise_if_any(dict.fromkeys(rows.tolist(), problem))


def numeric_column(samples: Columns, name: str) -> Jagged | None:
    """Returns a field that is one column of lists of numbers, so that no row needs a look."""
    column = samples.fields.get(name) if isinstance(samples.fields, dict) else None
    if isinstance(column, np.ndarray) and column.ndim == 2:
        column = Jagged.of(column.reshape(-1), np.full(len(column), column.shape[1]))
    if not isinstance(column, Jagged) or column.values.ndim != 1:
        return None
    return column if column.values.dtype.kind in "biuf" else None


def values_of(samples: Columns, name: str) -> list[Any]:
    """Returns each sample's value of a field, or `None` where it has none."""
    fields = samples.fields
    if isinstance(fields, dict) and name in fields:
        return rows_of(fields[name], len(samples))
    if "." in name:
        return [value_at(row, name) if isinstance(row, dict) else None for row in samples.rows()]
    if isinstance(fields, dict):
        return [None] * len(samples)
    return [row.get(name) if isinstance(row, dict) else None for row in samples.rows()]


def joined(vectors: Sequence[np.ndarray]) -> Jagged:
    filled = [vector for vector in vectors if len(vector)]  # NumPy takes an empty list for floats.
    return Jagged.of(np.concatenate(filled or [NOTHING]), list(map(len, vectors)))


def raise_if_any(problems: dict[int, str | Failure]) -> None:
    if problems:
        raise BadDocuments(problems)
