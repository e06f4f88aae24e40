"""Text has no types, so a gap or a fraction among integers makes its own batch floats."""

from collections.abc import Sequence

import numpy as np

from raydl.core import tree
from raydl.core.columns import Jagged
from raydl.core.failure import Failure
from raydl.core.tree import Path, Tree
from raydl.errors import DataError, warn
from raydl.formats.data import Data


class Widening:
    """Warns once for each field whose batches differ in this way."""

    def __init__(self, data: Data, integer_fields: Sequence[str]) -> None:
        self._data = data
        self._is_float: dict[Path, bool | None] = {(name,): False for name in integer_fields}

    def see(self, fields: Tree, indices: np.ndarray) -> None:
        for path, leaf in tree.leaves(fields):
            values = leaf.values if isinstance(leaf, Jagged) else leaf
            if not isinstance(values, np.ndarray) or not values.size:
                continue
            is_float = values.dtype.kind == "f"
            if self._is_float.setdefault(path, is_float) not in (is_float, None):
                self._is_float[path] = None
                warn(
                    f"{self._describe(tree.dotted(path), leaf, indices, is_float)} Only batches "
                    "with a gap or a fraction have floats. For one dtype, use fill_null=, or "
                    "columns= with pyarrow.float64()."
                )

    def _describe(self, name: str, leaf: Tree, indices: np.ndarray, is_float: bool) -> str:
        if not is_float:
            return f"Column {name!r} began as floats, but this batch has only integers."
        odd = np.argwhere(leaf != np.round(leaf)) if isinstance(leaf, np.ndarray) else np.empty(0)
        if not len(odd):
            return f"Column {name!r} began as integers, but this batch has floats."
        row = self._data.error(int(indices[odd[0][0]]), Failure(DataError()))
        value = leaf[tuple(odd[0])]
        return (
            f"{row.file}, {self._data.unit} {row.index}: column {name!r} began as integers, but "
            f"holds {'a gap' if value != value else value}."
        )
