"""Parses a whole block of records with one call to the compiled code, if they are all regular."""

from typing import Any

import numpy as np

from raydl.core import compiled
from raydl.core.columns import Row
from raydl.formats.options import Options
from raydl.formats.tfrecord.features import FeatureType, Values, as_items, as_type
from raydl.formats.tfrecord.framing import checked_data

_DTYPES = {2: np.float32, 3: np.int64}  # By the field's number in the message `Feature`.


class BlockParser:
    """Gives the rows that `Parser` would give, or `None` if it must parse them one by one."""

    def __init__(self, options: Options) -> None:
        self._names = list(options.columns or ()) if options.filter is None else []
        self._filled = set(options.fill_null or ())
        self._types = {name: FeatureType.of(kind) for name, kind in options.stated_types.items()}
        self._are_text = [_is_text(self._types.get(name)) for name in self._names]

    def __call__(self, bodies: list[bytes]) -> list[Row] | None:
        """Takes each record's data and footer."""
        if not (compiled.IS_BUILT and self._names):
            return None
        messages = checked_data(bodies)
        if messages is None:
            return None
        from raydl._native import read_features

        try:
            features = read_features(messages, self._names, self._are_text)
            if features is None:
                return None
            named = zip(self._names, features, strict=True)
            columns = [self._column(name, *feature) for name, feature in named]
        except (ArithmeticError, ValueError, TypeError):  # `Parser` finds the bad record.
            return None

        rows: list[Any] = [{} for _ in messages]
        for name, column in zip(self._names, columns, strict=True):
            for row, value in zip(rows, column, strict=True):
                row[name] = value
        return rows

    def _column(self, name: str, kind_number: int, stored: Any, ends: list[int]) -> Values:
        """Returns one feature's value for each record."""
        values: Values = stored
        if kind_number in _DTYPES:
            values = np.frombuffer(stored, _DTYPES[kind_number])
        counts = np.diff(ends, prepend=0)
        if name in self._filled and not counts.all():
            raise ValueError("a record needs its fill")

        kind = self._types.get(name)
        if kind is None:
            return _split(values, ends)
        item = kind.item or kind
        if item.item:
            return [as_type(own, kind) for own in _split(values, ends)]

        size = kind.size if kind.item else 1
        if size is not None and (counts != size).any():
            raise ValueError("a record has another number of values")
        is_decoded = item.is_text and isinstance(values, list)
        if not is_decoded:
            values = as_items(values, item)
        return _split(values, ends) if kind.item else values


def _is_text(kind: FeatureType | None) -> bool:
    """Tells whether it is a string or a flat list of strings."""
    return kind is not None and (kind.item or kind).is_text


def _split(values: Values, ends: list[int]) -> list[Values]:
    return [values[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]
