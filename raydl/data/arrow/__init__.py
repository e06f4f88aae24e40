"""Converts between Arrow, NumPy and Python values, and changes no value on the way."""

from raydl.data.arrow.from_python import array_of, as_arrow, table_of, transposed
from raydl.data.arrow.taking import take, without
from raydl.data.arrow.to_numpy import Nulls, null_paths, one_column, pick, to_columns
from raydl.data.arrow.types import (
    cast,
    common_types,
    is_list,
    is_numeric,
    plain_type,
    refuse_pickles,
)

__all__ = [
    "Nulls",
    "array_of",
    "as_arrow",
    "cast",
    "common_types",
    "is_list",
    "is_numeric",
    "null_paths",
    "one_column",
    "pick",
    "plain_type",
    "refuse_pickles",
    "table_of",
    "take",
    "to_columns",
    "transposed",
    "without",
]
