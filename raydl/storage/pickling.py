"""Pickles in which a memory map or an HDF5 file travels as its path, and not as its contents."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
import pyarrow as pa
from typing_extensions import Self

from raydl.core import user_code
from raydl.core.schema import is_tensor
from raydl.errors import ArgumentError, describe
from raydl.storage import handles
from raydl.storage.mapped import Mappings, Place, map_file

try:
    from numpy.lib.array_utils import byte_bounds
except ImportError:  # NumPy 1
    from numpy import byte_bounds  # type: ignore[attr-defined, no-redef]

_SMALL = 1 << 16  # Bytes that travel as they are, within the pickle.


class MapsByPath:
    """Whoever pickles one of these, the maps inside it travel as paths."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return Pickled.load, (Pickled.of(self),)

    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        restore: Any = getattr(new, "__setstate__", vars(new).update)
        restore(getattr(self, "__getstate__", vars(self).copy)())  # Python 3.10 has no default.
        return new


class Pickled(NamedTuple):
    """A pickle that is to travel inside another one, such as Ray's."""

    data: bytes
    buffers: list[np.ndarray]  # Large arrays, which readers share through the object store.
    references: dict[int, object]  # Left to the outer pickle, whose other parts hold them too.

    @classmethod
    def of(cls, value: object, references: Sequence[object] = ()) -> Pickled:
        buffers: list[np.ndarray] = []
        offered = {id(each) for each in references}
        used: dict[int, object] = {}

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _SMALL:
                buffers.append(np.frombuffer(raw, np.uint8))
            return raw.nbytes < _SMALL

        def refer_to(part: object) -> int | None:
            if id(part) not in offered:
                return None
            used[id(part)] = part
            return id(part)

        return cls(dumps(value, is_small, refer_to if offered else None), buffers, used)

    def load(self) -> Any:
        return _Unpickler(self).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: Pickled) -> None:
        buffers = [buffer.data for buffer in pickled.buffers]
        super().__init__(io.BytesIO(pickled.data), buffers=buffers)
        self._references = pickled.references

    def persistent_load(self, number: int) -> object:
        return self._references[number]


def dumps(
    value: object,
    is_small: Callable[[pickle.PickleBuffer], bool] | None = None,
    persistent_id: Callable[[object], int | None] | None = None,
) -> bytes:
    file = io.BytesIO()
    pickler = _pickler_class()(file, protocol=5, buffer_callback=is_small)
    if persistent_id:
        pickler.persistent_id = persistent_id
    try:
        pickler.dump(value)
    except Exception as error:
        if not (culprit := handles.culprit(_pickler_class(), value)):
            raise
        # Ray would put its own report in the place of a TypeError.
        raise ArgumentError(
            f"{culprit} cannot be pickled to reach the readers ({describe(error)}). Set it to None "
            "at first and create it when the first sample is read, or leave it out in __getstate__."
        ) from error
    return file.getvalue()


@cache
def _pickler_class() -> Any:
    from ray import cloudpickle

    class Pickler(cloudpickle.CloudPickler):
        def __init__(self, *given: Any, **options: Any) -> None:
            super().__init__(*given, **options)
            self._mappings = Mappings()

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, MapsByPath):  # In this pickle, so that what they share stays one.
                return object.__reduce_ex__(value, 5)
            if library := user_code.name_of_global(value):  # As after `from random import choice`.
                return user_code.global_of, (library,)
            by_path = _as_path(value, self._mappings) or handles.reopened(value)
            return by_path or super().reducer_override(value)

    return Pickler


def _as_path(value: Any, mappings: Mappings) -> tuple[Any, ...] | None:
    if isinstance(value, pa.Buffer) and value.size >= _SMALL:
        place = mappings.place_of(value.address, value.address + value.size)
        return place and (_buffer, (place, value.size))
    if is_tensor(value) and type(value).__name__ == "Tensor" and not vars(value):
        try:
            reduced = _as_path(value.numpy(), mappings)
        except (TypeError, RuntimeError):  # No NumPy dtype, not on the CPU, or has a gradient.
            return None
        return reduced and (_tensor, reduced[1])
    if type(value) not in (np.ndarray, np.memmap) or value.nbytes < _SMALL or value.flags.owndata:
        return None
    low, high = byte_bounds(value)
    if not (place := mappings.place_of(low, high)):
        return None
    first = place._replace(offset=place.offset + value.ctypes.data - low)
    return _array, (first, value.shape, value.dtype, value.strides)


def _buffer(place: Place, size: int) -> pa.Buffer:
    return pa.py_buffer(map_file(place.path, place.size)).slice(place.offset, size)


def _array(place: Place, shape: Any, dtype: np.dtype, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, map_file(place.path, place.size), place.offset, strides)


def _tensor(place: Place, shape: Any, dtype: np.dtype, strides: Any) -> Any:
    """torch has no read-only tensors, so changes go to private pages."""
    import torch

    map_file(place.path, place.size)  # For its errors.
    return torch.from_numpy(
        np.ndarray(shape, dtype, np.memmap(place.path, mode="c"), place.offset, strides)
    )
