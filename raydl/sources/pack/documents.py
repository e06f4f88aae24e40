"""A lane of documents as one long sequence of tokens."""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from raydl.core import arguments, tree
from raydl.core.columns import Columns, Jagged, PerSample, Row
from raydl.core.failure import Failure, attempt
from raydl.errors import ArgumentError, DataError
from raydl.streams.base import Cursor, LaneSpec, StreamData
from raydl.streams.stages.base import Chunk, LaneCursor, Rows

_MOST_EMPTY_CHUNKS = 1000
_INT32 = np.iinfo(np.int32)
# Fields by which trainers leave tokens out of the loss, each with the value that does so.
_MASKS = {
    "labels": -100,
    "attention_mask": 0,
    "loss_mask": 0,
    "completion_mask": 0,
    "assistant_masks": 0,
}


class Run(NamedTuple):
    """Consecutive tokens. The other arrays have a value for each document among them."""

    tokens: np.ndarray
    starts: np.ndarray
    ids: np.ndarray
    drawn: np.ndarray | None


class Documents:
    """Its cursor is the next token's document, its place in that, and the source's window."""

    def __init__(
        self, source: StreamData, lane: LaneSpec, eos: int | None, cursor: Cursor | None
    ) -> None:
        document, token, *saved = cursor or (0, 0)
        at = LaneCursor.restored(saved, document) if saved else LaneCursor()
        self._source, self._eos = source, eos
        self._chunks: Iterator[Chunk[LaneCursor]] = source.open(lane, at)
        self._load()
        while self._windows.first is not None and not self._windows.holding(document):
            self._load()
        if self._windows.first is not None:
            self._next = int(self._tokens.offsets[document - self._windows.start]) + token

    def cursor(self) -> Cursor | None:
        """`None` if no token is left."""
        if not self._has_token():
            return None
        number = self._document_of(self._next)
        document = self._windows.start + number
        window = self._windows.holding(document)
        assert window
        return document, self._next - int(self._tokens.offsets[number]), *window.saved()

    def take(self, count: int, multiple: int) -> Run:
        """`count` tokens, and on to where a document ends or has given a `multiple` of them."""
        runs, taken = [], 0
        while taken < count and self._has_token():
            start, offsets = self._next, self._tokens.offsets
            stop = min(start + count - taken, len(self._tokens.values))
            first, last = self._document_of(start), self._document_of(stop - 1)
            stop = int(min(stop + (offsets[last] - stop) % multiple, offsets[last + 1]))
            own = first + np.flatnonzero(np.diff(offsets[first : last + 2]))
            drawn = None if self._rows.drawn is None else self._rows.drawn[own]
            if drawn is not None and offsets[first] < start:
                drawn[0, :, 0] = 0  # It was counted where it began.
            starts = np.maximum(offsets[own], start) - start + taken
            runs.append(Run(self._tokens.values[start:stop], starts, self._rows.ids[own], drawn))
            self._next, taken = stop, taken + stop - start
        parts: Any = zip(*runs, strict=True)
        return Run(*(None if each[0] is None else np.concatenate(each) for each in parts))  # type: ignore[arg-type]

    def _has_token(self) -> bool:
        empty = 0
        while self._next == len(self._tokens.values) and self._windows.first is not None:
            self._load()
            if (empty := empty + 1) > _MOST_EMPTY_CHUNKS and self._source.repeat:
                raise DataError(f"The documents of {self._source!r} have no tokens to pack.")
        return self._windows.first is not None

    def _load(self) -> None:
        rows, self._windows = next(self._chunks)
        tokens: Jagged = as_documents(None, rows.columns).fields
        if self._eos is not None:
            dtype = np.result_type(tokens.values, np.int32 if _fits(self._eos) else np.int64)
            values = np.insert(
                tokens.values.astype(dtype, copy=False), tokens.offsets[1:], self._eos
            )
            tokens = Jagged(values, tokens.offsets + np.arange(len(tokens) + 1))
        self._rows = Rows(Columns.of_rows([]), rows.ids, rows.drawn)
        self._tokens, self._next = tokens, 0

    def _document_of(self, token: int) -> int:
        return int(np.searchsorted(self._tokens.offsets, token, side="right")) - 1


def as_documents(field: str | None, samples: Columns) -> Columns:
    """Nothing but the tokens, as one `Jagged`: Python's own lists take ten times the memory.

    Without a `field`, the samples are such tokens already.
    """
    column = samples.fields
    if field is not None:
        _refuse_masked_tokens(samples, field)
    if isinstance(column, dict):
        column = column.get(field)
    if isinstance(column, np.ndarray) and column.ndim == 2:
        column = Jagged.of(column.reshape(-1), np.full(len(column), column.shape[1]))
    is_whole = isinstance(column, Jagged) and np.can_cast(column.values.dtype, np.int64)
    if not (is_whole and column.values.ndim == 1 and column.values.dtype != bool):
        rows = [_tokens_of(field, row) for row in samples.rows()]
        if any(isinstance(row, Failure) for row in rows):
            return Columns.of_rows(rows)
        column = Jagged.of(np.concatenate([np.empty(0, np.int32), *rows]), list(map(len, rows)))
    values = column.values
    if np.can_cast(values.dtype, np.int32) or _fits(values.min(initial=0), values.max(initial=0)):
        values = values.astype(np.int32, copy=False)  # So that all sources' documents join.
    return Columns(Jagged(values, column.offsets), len(samples))


def _refuse_masked_tokens(samples: Columns, field: str) -> None:
    """Only `field` is packed, so the model would train on tokens that were meant to be left out."""
    records = samples.rows() if isinstance(samples.fields, PerSample) else [samples.fields]
    for record in records:
        names = _MASKS.keys() & record.keys() if isinstance(record, dict) else set()
        for name in sorted(names - {field}):
            if _holds(tree.get(record, (name,)), _MASKS[name]):
                raise ArgumentError(
                    f"Pack keeps only {field!r}, but {name!r} marks tokens with {_MASKS[name]}, "
                    "and the model would train on those. If they are padding, turn off the "
                    "tokenizer's. If they are prompts, use collate.Padded in place of Pack. To "
                    f"train on them, remove {name!r} in preprocess."
                )


def _holds(values: Any, marker: int) -> bool:
    if isinstance(values, PerSample):
        return any(_holds(each, marker) for each in values.values)
    if isinstance(values, Jagged):
        values = values.values
    return (
        isinstance(values, Container) and not isinstance(values, str | bytes) and marker in values
    )


def _tokens_of(field: str | None, row: Row) -> Any:
    if isinstance(row, Failure):
        return row
    if field is not None and not isinstance(row, dict):
        raise ArgumentError(f"Pack needs rows that are dicts with the field {field!r}, not tuples.")
    path = () if field is None else (field,) if field in row else tuple(field.split("."))
    if not tree.has(row, path):
        return Failure(
            DataError(
                f"it has no field {field!r} for Pack, only {arguments.listed(row)}. Tokenize in "
                "preprocess=, or set field="
            )
        )
    value = tree.get(row, path)
    tokens = attempt(np.asarray, value)
    if not isinstance(tokens, Failure) and tokens.ndim == 1:
        kind = tokens.dtype.kind
        if kind == "i" or not len(tokens) or (kind == "u" and tokens.max() < 1 << 63):
            return tokens.astype(np.int64, copy=False)
    return Failure(DataError(f"its {field!r} is {value!r:.40}, not a list of token IDs"))


def _fits(*values: int) -> bool:
    return all(_INT32.min <= value <= _INT32.max for value in values)
