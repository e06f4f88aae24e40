"""Carries what a user's dataset returned to the user's `collate` function, in its own type."""

import copy
import dataclasses
from collections import UserDict
from typing import Any

import numpy as np

from raydl.core import schema
from raydl.core.tree import Sample


class _Returned:
    """A leaf, so that nothing on the way looks into the value."""

    def __init__(self, value: object) -> None:
        self.value = value


def as_sample(value: object) -> Sample:
    """Wraps a copy of the value, so that a function working in place cannot change the dataset."""
    return (_Returned(_copy(value)),)


def value_of(sample: Any) -> object:
    """Unwraps what `as_sample` made."""
    return sample[0].value


def _copy(value: Any) -> Any:
    """Copies arrays, images and the containers around them, and leaves other objects shared."""
    if schema.is_tensor(value):
        return value.clone()
    if isinstance(value, np.ndarray) or hasattr(type(value), "iloc"):
        return value.copy()
    if schema.is_pillow_image(value):
        return value.copy()  # It also reads the file, so that a damaged one is a bad sample.
    if isinstance(value, dict | UserDict):
        own = copy.copy(value)
        for name, part in value.items():
            if (copied := _copy(part)) is not part:
                own[name] = copied
        return own
    if isinstance(value, list):
        items = copy.copy(value)
        if value and not isinstance(value[0], int | float):  # Token IDs are many.
            items[:] = map(_copy, value)
        return items
    if type(value) is tuple:
        return tuple(map(_copy, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_copy, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(record, field.name, _copy(getattr(value, field.name)))
        return record
    return value
