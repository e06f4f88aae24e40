"""Gives each field of text data one dtype in all batches.

Text has no schema, so its first rows stand in for one. A later fraction or null among integers
would change only the batch that holds it, and so only on one rank. That is an error.
"""

import copy
from collections.abc import Sequence

import numpy as np

from raydl.core import tree
from raydl.core.columns import Columns, Jagged, Row, completed, field_names
from raydl.core.failure import SAMPLE_ERRORS, Failure
from raydl.core.schema import Schema
from raydl.core.tree import Path, Tree
from raydl.core.variety import Picker, Variety
from raydl.data.base import Data
from raydl.errors import DataError
from raydl.transforms.internal.chain import Chain, render_on_the_cpu


def transformed_examples(data: Data, fields: Schema | None, chain: Chain) -> list[Row]:
    """Returns samples that show how the rows differ once they are transformed."""
    rows = _varied_rows(data, fields)
    if not rows or chain.needs_dali:
        return []
    keys = np.zeros(len(rows), np.uint64)
    try:
        transformed = chain.run(Columns.of_rows(rows), keys, render_on_the_cpu)
    except SAMPLE_ERRORS:  # The readers report it, if it happens to them too.
        return []
    if data.traits.missing_is_null:
        transformed = completed(transformed, field_names(transformed))
    return [row for row in transformed.rows() if not isinstance(row, Failure)]


def _varied_rows(data: Data, fields: Schema | None) -> list[Row]:
    """Returns stored rows that show all the ways in which the first rows differ."""
    if data.traits.varied_rows:
        return copy.deepcopy(list(data.traits.varied_rows))  # A transform may work in place.
    has_records = any(len(path) > 1 for path, _ in tree.leaves(fields or {}))
    if not has_records or data.traits.row_noun == "line":
        return []
    first_rows = data.example_rows()  # Nothing has surveyed the JSON members of a tar.
    if Variety.of(first_rows).is_uniform:
        return []
    return list(filter(Picker(1).accepts, first_rows))


class Widening:
    """Refuses a batch whose dtypes differ from those of the first rows or batches."""

    def __init__(self, data: Data, integer_fields: Sequence[str]) -> None:
        self._data = data
        self._kinds: dict[Path, str] = {(name,): "integers" for name in integer_fields}

    def see(self, fields: Tree, indices: np.ndarray) -> None:
        for path, leaf in tree.leaves(fields):
            kind = _kind_of(leaf)
            if kind is None:
                continue
            first_kind = self._kinds.setdefault(path, kind)
            if kind != first_kind:
                name = tree.dotted(path)
                found = self._odd_value(leaf, indices) or f"a batch has {kind}"
                raise DataError(
                    f"Column {name!r} began as {first_kind}, but {found}. For one dtype in all "
                    "batches, state a float type for it in columns=, give fill_null= a value for "
                    "its nulls, or convert it with a transform."
                )

    def _odd_value(self, leaf: Tree, indices: np.ndarray) -> str | None:
        """Says where the batch's first fraction or null is stored."""
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind != "f":
            return None
        odd = np.argwhere(leaf != np.round(leaf))
        if not len(odd):
            return None
        row = self._data.error(int(indices[odd[0][0]]), Failure(DataError()))
        value = leaf[tuple(odd[0])]
        shown = "a null" if np.isnan(value) else value
        return f"holds {shown} in {row.file}, {self._data.traits.row_noun} {row.index}"


def _kind_of(leaf: Tree) -> str | None:
    values = leaf.values if isinstance(leaf, Jagged) else leaf
    if not isinstance(values, np.ndarray) or not values.size:
        return None
    return "floats" if values.dtype.kind == "f" else "integers"
