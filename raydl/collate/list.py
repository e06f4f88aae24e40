from typing import Any

import numpy as np

from raydl.batching.arrays import is_empty_list, numeric, typed_empties
from raydl.batching.collation import FieldInfo
from raydl.collate.base import BuiltInCollator
from raydl.core import exact, schema, tree
from raydl.core.buffers import BufferPool
from raydl.core.columns import Column, PerSample, StoredList, rows_of
from raydl.imaging.lazy_image import Pixels


class List(BuiltInCollator):
    """Keeps a field as a list with one tensor a sample. A nested field keeps its structure.

    Example:
        collate={"boxes": collate.List(), "annotations": collate.List()}
    """

    _keeps_nulls = True

    def _suits(self, path: tree.Path, value: object) -> bool:
        """Any list but one of images or arrays, such as views, which are collated one by one."""
        if not isinstance(value, list):
            return super()._suits(path, value)
        if isinstance(value, StoredList) or not tree.is_branch(value):
            return True
        if isinstance(value[0], dict):
            return not any(_is_image(leaf) for _, leaf in tree.leaves(value))
        return _holds_only_bytes(value)

    def _collate(self, column: Column, field: FieldInfo, pool: BufferPool) -> PerSample:
        values = typed_empties(rows_of(column, len(column)), field.kind)
        if isinstance(field.kind, schema.Image) or any(map(_is_list_of_images, values)):
            return PerSample(list(map(_own_images, values)))
        own: list[Any] = [
            [] if is_empty_list(value) else tree.map_leaves(value, _own) for value in values
        ]
        # Where the schema does not know the type of an empty list, its neighbours decide.
        dtype = next((each.dtype for each in own if isinstance(each, np.ndarray)), np.int64)
        for row, value in enumerate(values):
            if _is_untyped(value):
                own[row] = np.empty(0, dtype)
        return PerSample(own)


def _is_untyped(value: object) -> bool:
    """Tells whether the value is an empty list that may be one of numbers."""
    return is_empty_list(value) and not isinstance(value, StoredList)


def _is_image(value: object) -> bool:
    return isinstance(value, Pixels) or schema.is_pillow_image(value)


def _is_list_of_images(value: object) -> bool:
    if not (isinstance(value, list) and tree.is_branch(value)):
        return False
    return _is_image(value[0]) or any(map(_is_list_of_images, value))


def _own_images(value: object) -> Any:
    """Lists of images stay lists at any depth, even when they are empty."""
    if isinstance(value, list):
        return list(map(_own_images, value))
    return tree.map_leaves(value, _own)


def _holds_only_bytes(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_holds_only_bytes, value))
    return value is None or isinstance(value, bytes)


def _own(_: tree.Path, value: object) -> Any:
    if is_empty_list(value):  # Within a record.
        return np.empty(0, np.int64) if _is_untyped(value) else []
    if isinstance(value, Pixels):
        return value.chw()
    try:
        array = numeric(value)
    except exact.Rounded:
        array = None
    if array is None:
        return list(value) if isinstance(value, list) else value
    return array.copy() if isinstance(array, np.ndarray) else array.clone()
