"""An Arrow type for nested Python values that no ordinary Arrow type holds unchanged.

A struct gives all its rows the same keys, in one order, and one type for each key. Tool calls in
chats have none of that. Such a column travels as JSON text, and Python reads it as it was written.
"""

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa


class _Scalar(pa.ExtensionScalar):
    def as_py(self, **options: object) -> object:
        return None if self.value is None else json.loads(self.value.as_py())


class _Array(pa.ExtensionArray):
    def to_numpy(self, *args: object, **options: object) -> np.ndarray:
        return _as_objects(self)


class _PandasDtype:
    def __from_arrow__(self, column: pa.Array | pa.ChunkedArray) -> object:
        import pandas as pd

        return pd.array(_as_objects(column), dtype=object)


class JsonType(pa.ExtensionType):
    """Stores each value as JSON text, and gives it back as a Python value."""

    def __init__(self) -> None:
        super().__init__(pa.large_string(), "raydl.json")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage: pa.DataType, serialized: bytes) -> "JsonType":
        return cls()

    def __arrow_ext_scalar_class__(self) -> type:
        return _Scalar

    def __arrow_ext_class__(self) -> type:
        return _Array

    def __hash__(self) -> int:
        return hash(self.extension_name)

    def to_pandas_dtype(self) -> _PandasDtype:
        return _PandasDtype()


JSON = JsonType()
pa.register_extension_type(JSON)


def encode(values: Sequence[object]) -> pa.Array:
    """Makes a JSON column. It raises `TypeError` for a value that JSON does not have."""
    _require_text_keys(list(values))
    texts = [None if value is None else json.dumps(value, default=_plain) for value in values]
    return pa.ExtensionArray.from_storage(JSON, pa.array(texts, JSON.storage_type))


def have_one_type(values: Sequence[Any], in_a_record: bool = False) -> bool:
    """Tells whether an ordinary Arrow type would give the values back as they are.

    Outside a record, integers beside floats are one column of numbers.
    """
    kinds = set(map(type, values)) - {type(None)}
    if dict in kinds:
        records = [value for value in values if value is not None]
        if kinds != {dict} or len(set(map(tuple, records))) > 1:
            return False
        fields = zip(*map(dict.values, records), strict=True)
        return all(have_one_type(field, in_a_record=True) for field in fields)
    if list in kinds:
        lists = (value for value in values if type(value) is list)
        return have_one_type(list(itertools.chain.from_iterable(lists)), in_a_record)
    scalars = kinds & {bool, int, float, str, bytes}
    return len(scalars) <= 1 or (scalars == {int, float} and not in_a_record)


def lists_have_one_type(values: Sequence[object]) -> bool:
    """Tells the same of the lists among the values, and of those in their fields."""
    kinds = set(map(type, values))
    if list in kinds:
        return have_one_type(values)
    if dict not in kinds:
        return True
    records = [value for value in values if type(value) is dict]
    names = {name for record in records for name in record}
    return all(lists_have_one_type([record.get(name) for record in records]) for name in names)


def as_inferred(table: pa.Table) -> pa.Table:
    """Gives JSON columns the type that Arrow infers, where it can. Saved states digest that."""
    for place, field in enumerate(table.schema):
        if field.type == JSON:
            with contextlib.suppress(pa.ArrowException, OverflowError):
                table = table.set_column(place, field.name, pa.array(table[place].to_pylist()))
    return table


def _require_text_keys(value: dict[object, object] | list[object]) -> None:
    """Refuses keys that are not strings, since the encoder would make strings of them."""
    if isinstance(value, dict) and not all(isinstance(name, str) for name in value):
        raise TypeError("JSON has only strings as keys")
    parts = value.values() if isinstance(value, dict) else value
    for part in parts:
        if isinstance(part, dict | list):
            _require_text_keys(part)


def _plain(value: object) -> object:
    if isinstance(value, np.integer | np.floating | np.bool_):
        return value.item()
    raise TypeError(f"JSON has no {type(value).__name__}")


def _as_objects(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return np.fromiter(column.to_pylist(), object, len(column))
