"""Gives a TFRecord feature, which is always stored as a list, the Arrow type that a user states."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from raydl.core import exact
from raydl.errors import ArgumentTypeError
from raydl.formats.options import ColumnTypes

# A feature's numbers or its byte strings. A feature list has one of those for each step.
Values: TypeAlias = np.ndarray | list[Any]

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_TEXT_TYPES = {pa.string().id, pa.large_string().id}
_NUMBER_TYPES = {pa.from_numpy_dtype(code).id for code in "?bBhHiIqQefd"}


def check_types(columns: ColumnTypes | None) -> None:
    for name, kind in (columns or {}).items():
        if kind is not None and not _is_supported(kind):
            raise ArgumentTypeError(
                f"columns[{name!r}] must be an Arrow number, string or binary type, or a list of "
                f"one, such as pyarrow.int64(); got {kind!r}."
            )


class FeatureType(NamedTuple):
    """An Arrow type's properties, which would take microseconds to ask for at every record."""

    arrow: pa.DataType
    item: "FeatureType | None"  # Of a list.
    size: int | None  # Of a list that has a fixed one.
    dtype: np.dtype | None  # Of a number.
    is_text: bool

    @classmethod
    def of(cls, kind: pa.DataType) -> "FeatureType":
        return cls(
            arrow=kind,
            item=cls.of(kind.value_type) if _is_list(kind) else None,
            size=getattr(kind, "list_size", None),
            dtype=np.dtype(kind.to_pandas_dtype()) if kind.id in _NUMBER_TYPES else None,
            is_text=kind.id in _TEXT_TYPES,
        )


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LIST_TYPES)


def _is_supported(kind: pa.DataType) -> bool:
    if _is_list(kind):
        return _is_supported(kind.value_type)
    return kind.id in _NUMBER_TYPES | _TEXT_TYPES or kind in (pa.binary(), pa.large_binary())


def as_type(values: Values, kind: FeatureType) -> object:
    if (item := kind.item) is None:
        if len(values) != 1:
            raise ValueError(f"it has {len(values)} values")
        return as_items(values, kind)[0]
    if item.item and isinstance(values, np.ndarray) and values.ndim == 1:
        values = values.reshape(-1, 1 if item.size is None else item.size)  # Boxes are stored flat.
    if kind.size not in (None, len(values)):
        raise ValueError(f"it has {len(values)} values")
    if isinstance(values, np.ndarray):
        if item.item:
            if item.size not in (None, values.shape[1]):
                raise ValueError(f"each step has {values.shape[1]} values")
            return as_items(values, item.item)
        if values.ndim == 1 or values.shape[1] == 1:
            return as_items(values.reshape(len(values)), item)
    if len(values) and not isinstance(values[0], bytes):
        return [as_type(step, item) for step in values]
    return [] if item.item and not values else as_items(values, item)


def as_items(values: Values, kind: FeatureType) -> Values:
    """Gives each value a type that is no list."""
    holds_numbers = isinstance(values, np.ndarray)
    wants_numbers = kind.dtype is not None
    if holds_numbers != wants_numbers and len(values):
        raise TypeError(f"it holds {getattr(values, 'dtype', 'bytes')}")
    if kind.dtype is None:
        return list(map(bytes.decode, values)) if kind.is_text else list(values)
    if (array := np.asarray(values)).dtype == kind.dtype:
        return array
    cast = exact.astype(array, kind.dtype)
    if kind.dtype.kind != "f" and not np.array_equal(cast, values):
        raise ValueError("its values would change")
    return cast
