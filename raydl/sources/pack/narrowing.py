"""Reduces a source's rows to what a pack needs of them, before any buffer holds them.

Python's lists would take ten times the memory of the columns that are made here.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raydl.core import arguments, schema
from raydl.core.columns import Columns, Jagged, PerSample, Row, field_names
from raydl.core.failure import Failure, attempt
from raydl.errors import ArgumentError, DataError
from raydl.sources.pack.fields import IGNORED, LOSS_MASKS, Fields, as_vector
from raydl.sources.pack.vectors import (
    NOTHING,
    BadDocuments,
    PerToken,
    joined,
    numeric_column,
    raise_if_any,
    read_per_token,
    require_whole_labels,
    values_of,
)
from raydl.streams.mixing import Ranges

Cost = Callable[[Any], float]
TOO_LONG = ("split", "truncate", "drop", "error")

_MARKING_FIELDS = {"labels", *LOSS_MASKS}
_INT32 = np.iinfo(np.int32)


class Narrowed(NamedTuple):
    """The columns of narrowed documents. They have one form, so that those of all sources join."""

    tokens: Jagged
    labels: Jagged  # Empty for a document that has none of its own.
    per_token: dict[str, Jagged]
    kept: PerSample  # For each document, a tuple of its kept values.
    costs: np.ndarray  # What each document takes of a row.
    is_too_long: np.ndarray

    @classmethod
    def of(cls, columns: Columns) -> Narrowed:
        """Joining leaves a list of arrays where sources differ in the width of their integers."""
        if not len(columns):
            nothing = Jagged.of(NOTHING, [])
            return cls(nothing, nothing, {}, PerSample([]), NOTHING, np.empty(0, bool))
        tokens, labels, *others = columns.fields
        return cls(_as_jagged(tokens), _as_jagged(labels), *others)


@dataclass(frozen=True, kw_only=True)
class Narrowing:
    """Makes `Narrowed` of rows. If some are bad, it gives a list of rows that holds their failures.

    Attributes:
        too_long: One of `TOO_LONG`, or `None` to split only the documents that have no labels.
        as_stored: Order 1 keeps a tokenizer's padding, and adds an `eos` to one that is there.
    """

    field: str
    fields: Fields
    length: int
    eos: int | None
    too_long: str | None
    cost: Cost | None
    as_stored: bool

    def __call__(self, samples: Columns) -> Columns:
        if samples.failures():
            return samples
        try:
            return Columns(self._narrowed(samples), len(samples))
        except BadDocuments as bad:
            rows: list[Row] = [{}] * len(samples)
            for row, problem in bad.problems.items():
                rows[row] = Failure(DataError(problem)) if isinstance(problem, str) else problem
            return Columns.of_rows(rows)

    def _narrowed(self, samples: Columns) -> Narrowed:
        tokens = self._tokens(samples)
        columns = {name: self._carried(samples, name, tokens) for name in self.fields.per_token}
        columns["input_ids"] = tokens
        names = set(field_names(samples))
        labels = self._labels(samples, tokens) if names & _MARKING_FIELDS else None
        if labels is not None:
            columns["labels"] = labels.values
        has_labels = np.zeros(len(samples), bool) if labels is None else labels.are_own

        if "attention_mask" in names and not self.as_stored:
            columns = self._without_padding(samples, columns)
        if self.eos is not None:
            columns = self._with_eos(columns, self.eos)
        costs = self._costs(samples, columns["input_ids"].lengths, tokens.lengths)
        is_too_long = costs > self.length
        if is_too_long.any():
            columns, costs = self._shortened(columns, costs, has_labels)

        no_labels = Jagged(NOTHING, np.zeros(len(samples) + 1, np.int64))
        return Narrowed(
            tokens=_compact(columns.pop("input_ids")),
            labels=_compact(columns.pop("labels", no_labels)),
            per_token=columns,
            kept=self._kept(samples),
            costs=costs,
            is_too_long=is_too_long,
        )

    def _tokens(self, samples: Columns) -> Jagged:
        column = numeric_column(samples, self.field)
        if column is not None and _are_token_ids(column.values):
            return column
        rows = samples.rows()
        if not all(isinstance(row, dict) for row in rows):
            raise ArgumentError(
                f"Pack needs rows that are dicts with the field {self.field!r}, not tuples."
            )
        vectors = []
        problems: dict[int, str | Failure] = {}
        for number, value in enumerate(values_of(samples, self.field)):
            vector = as_vector(value, default=NOTHING)
            if vector is NOTHING or not _are_token_ids(vector):
                problems[number] = self._why_no_tokens(rows[number], value)
            vectors.append(vector)
        raise_if_any(problems)
        if len({vector.dtype for vector in vectors}) > 1:  # Signed and unsigned would give floats.
            vectors = [vector.astype(np.int64, copy=False) for vector in vectors]
        return joined(vectors)

    def _why_no_tokens(self, row: Any, value: object) -> str:
        if value is None and self.field not in row:
            return (
                f"it has no field {self.field!r} for Pack, only {arguments.listed(row)}. Tokenize "
                "in preprocess=, or set field="
            )
        return f"its {self.field!r} is {value!r:.40}, not a list of token IDs"

    def _labels(self, samples: Columns, tokens: Jagged) -> PerToken | None:
        """Applies the loss masks to the labels, or to the tokens where there are no labels."""
        stated = None
        if self.field != "labels":
            stated = read_per_token(samples, "labels", tokens, missing=tokens.values)
        if stated is not None:
            require_whole_labels(stated.values)
        masks = [read_per_token(samples, name, tokens, missing=1) for name in LOSS_MASKS]
        left_out = [mask.values.values == 0 for mask in masks if mask is not None]
        is_left_out = np.logical_or.reduce(left_out) if left_out else None
        if is_left_out is None or not is_left_out.any():
            return stated

        labels = tokens if stated is None else stated.values
        values = np.where(is_left_out, IGNORED, labels.values.astype(np.int64))
        are_own = np.diff(np.append(0, np.cumsum(is_left_out))[tokens.offsets]) > 0
        if stated is not None:
            are_own |= stated.are_own
        return PerToken(Jagged(values, tokens.offsets), are_own)

    def _carried(self, samples: Columns, name: str, tokens: Jagged) -> Jagged:
        found = read_per_token(samples, name, tokens, missing=1)
        if found is None:
            ones = Jagged(np.ones(len(tokens.values), bool), tokens.offsets)
            found = PerToken(ones, are_own=tokens.lengths == 0)
        if name not in LOSS_MASKS:
            problem = (
                f"it has no {name!r}, which other documents have for each token. Give it to all "
                "of them, or drop it in preprocess="
            )
            lacking = np.flatnonzero(~found.are_own & (tokens.lengths > 0))
            raise_if_any(dict.fromkeys(lacking.tolist(), problem))
        dtype = self.fields.per_token[name]
        try:
            values = schema.cast(found.values.values, dtype.name, is_exact=dtype.kind != "f")
        except DataError as error:
            raise DataError(
                f"The first documents have {name!r} as {dtype}, but {error}. Give the field one "
                "type in all of them."
            ) from None
        return Jagged(values, tokens.offsets)

    def _without_padding(self, samples: Columns, columns: dict[str, Jagged]) -> dict[str, Jagged]:
        tokens = columns["input_ids"]
        mask = read_per_token(samples, "attention_mask", tokens, missing=1)
        if mask is None or mask.values.values.all():
            return columns
        is_token = mask.values.values != 0
        offsets = np.append(0, np.cumsum(is_token))[tokens.offsets]
        return {name: Jagged(each.values[is_token], offsets) for name, each in columns.items()}

    def _with_eos(self, columns: dict[str, Jagged], eos: int) -> dict[str, Jagged]:
        """The `eos` is trained on if the token before it is, and has that token's other values."""
        tokens = columns["input_ids"]
        lacks_eos = np.ones(len(tokens), bool)
        if not self.as_stored:
            lacks_eos = (tokens.lengths == 0) | (_last_values(tokens) != eos)
        places = tokens.offsets[1:][lacks_eos]
        offsets = tokens.offsets + np.append(0, np.cumsum(lacks_eos))

        extended = {}
        for name, column in columns.items():
            values = column.values
            if name == "input_ids":
                added = np.array(eos)
            elif name == "labels":
                added = np.where(_last_values(column)[lacks_eos] == IGNORED, IGNORED, eos)
            else:
                added = _last_values(column)[lacks_eos]
            if name in ("input_ids", "labels"):
                least = np.int32 if _fit_int32(eos) else np.int64
                values = values.astype(np.result_type(values, least), copy=False)
            extended[name] = Jagged(np.insert(values, places, added), offsets)
        return extended

    def _costs(self, samples: Columns, lengths: np.ndarray, stored: np.ndarray) -> np.ndarray:
        """A document takes at least its length, and an added `eos` comes on top of its cost."""
        if self.cost is None:
            return lengths
        stated = [attempt(self._cost_of, row) for row in samples.rows()]
        raise_if_any({row: cost for row, cost in enumerate(stated) if isinstance(cost, Failure)})
        return np.maximum(np.array(stated, np.int64) + lengths - stored, lengths)

    def _cost_of(self, row: Row) -> int:
        assert self.cost
        cost = self.cost(row)
        if not isinstance(cost, numbers.Real) or not 0 <= float(cost) < 1 << 62:
            raise DataError(f"cost= gives {cost!r:.40} for it, which is no number of tokens")
        return math.ceil(cost)

    def _shortened(
        self, columns: dict[str, Jagged], costs: np.ndarray, has_labels: np.ndarray
    ) -> tuple[dict[str, Jagged], np.ndarray]:
        """Does what `too_long` says. A dropped document stays as an empty one, for the cursors."""
        is_too_long = costs > self.length
        if self.too_long in ("error", None):
            is_refused = is_too_long & (has_labels | (self.too_long == "error"))
            refused = np.flatnonzero(is_refused).tolist()
            raise_if_any({row: self._why_too_long(int(costs[row])) for row in refused})
        if self.too_long not in ("truncate", "drop"):
            return columns, costs
        left = self.length if self.too_long == "truncate" else 0
        tokens = columns["input_ids"]
        lengths = np.where(is_too_long, left, tokens.lengths)
        starts = tokens.offsets[:-1]
        shortened = {name: each.parts(starts, lengths) for name, each in columns.items()}
        return shortened, np.where(is_too_long, left, costs)

    def _why_too_long(self, cost: int) -> str:
        ways = '"drop"' if self.cost else '"drop", "truncate" or "split"'
        return (
            f"it takes {cost:,} tokens, and a row has {self.length:,}. Raise Pack's length, or set "
            f"too_long= to {ways}"
        )

    def _kept(self, samples: Columns) -> PerSample:
        columns = []
        for name, typical in self.fields.kept.items():
            values = values_of(samples, name)
            if isinstance(typical, list):  # A document without images has a list of none.
                values = [[] if value is None else value for value in values]
            columns.append(values)
        return PerSample(list(zip(*columns, strict=True)) if columns else [()] * len(samples))


def without_tokens(document: Columns, ranges: Ranges) -> Columns:
    """Removes some tokens from one narrowed document."""
    narrowed = Narrowed.of(document)
    is_left = np.ones(len(narrowed.tokens.values), bool)
    for start, stop in ranges:
        is_left[start:stop] = False

    def cut(column: Jagged) -> Jagged:
        values = column.values[is_left] if len(column.values) else column.values
        return Jagged.of(values, [len(values)])

    rest = narrowed._replace(
        tokens=cut(narrowed.tokens),
        labels=cut(narrowed.labels),
        per_token={name: cut(column) for name, column in narrowed.per_token.items()},
        costs=np.array([is_left.sum()]),
        is_too_long=np.zeros(1, bool),
    )
    return Columns(rest, 1)


def _as_jagged(column: Jagged | PerSample) -> Jagged:
    return column if isinstance(column, Jagged) else joined(column.values)


def _last_values(column: Jagged) -> np.ndarray:
    """Returns the last value of each row, and 0 for an empty one."""
    last = np.zeros(len(column), column.values.dtype)
    is_filled = column.lengths > 0
    last[is_filled] = column.values[column.offsets[1:][is_filled] - 1]
    return last


def _are_token_ids(array: np.ndarray) -> bool:
    if array.dtype.kind == "i" or not len(array):
        return True
    return array.dtype.kind == "u" and array.max() < 1 << 63


def _compact(column: Jagged) -> Jagged:
    values = column.values
    is_small = np.can_cast(values.dtype, np.int32)
    if is_small or _fit_int32(values.min(initial=0), values.max(initial=0)):
        return Jagged(values.astype(np.int32, copy=False), column.offsets)
    return Jagged(values.astype(np.int64, copy=False), column.offsets)


def _fit_int32(*values: int) -> bool:
    return all(_INT32.min <= value <= _INT32.max for value in values)
