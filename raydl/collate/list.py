from typing import Any

import numpy as np

from raydl.batching.collation import Field
from raydl.batching.stacking import numeric
from raydl.collate.base import BuiltInCollator
from raydl.core import tree
from raydl.core.buffers import BufferPool
from raydl.core.columns import Column, PerSample, rows_of


class List(BuiltInCollator):
    """Keeps a field as a list with one tensor a sample. A nested field keeps its structure.

    Example:
        collate={"boxes": collate.List(), "annotations": collate.List()}
    """

    def _collate(self, column: Column, field: Field, pool: BufferPool) -> PerSample:
        return PerSample([tree.map_leaves(value, _own) for value in rows_of(column, len(column))])


def _own(_: tree.Path, value: Any) -> Any:
    array = numeric(value)
    if array is None:
        return value
    return array.copy() if isinstance(array, np.ndarray) else array.clone()
