"""Reads arrays that the user has opened: those of NumPy, torch, h5py, zarr and the like."""

import hashlib
import math
import numbers
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydl.core import schema
from raydl.formats.arrays import hdf5
from raydl.formats.arrays.base import StoredArray
from raydl.storage.access import Storage

# Saved states hold the digest, so these never change.
_DIGEST_BYTES = 8 << 20
_DIGEST_ROWS = 4096
_DIGEST_CHUNKS = 16


def is_array(value: object) -> bool:
    return all(hasattr(value, name) for name in ("shape", "dtype", "__getitem__"))


@dataclass(eq=False, kw_only=True)
class OpenArray(StoredArray):
    values: Any  # A memory map or an HDF5 dataset travels to the readers as its path.

    @classmethod
    def of(cls, values: Any, place: str) -> "OpenArray":
        is_bfloat16 = schema.is_tensor(values) and "bfloat16" in str(values.dtype)
        if is_bfloat16:
            values = values.detach().view(sys.modules["torch"].uint16)
        if schema.is_tensor(values):
            values = values.numpy(force=True)
        elif hasattr(values, "iloc"):  # A pandas series would be indexed by its labels.
            values = values.to_numpy()
        return cls(
            place=place,
            shape=tuple(values.shape or ()),
            dtype=np.dtype(values.dtype),
            chunk_rows=_chunk_rows(values),
            is_bfloat16=is_bfloat16,
            values=values,
        )

    def read(self, start: int, stop: int, storage: Storage) -> np.ndarray:
        values = hdf5.as_text(self.values) if _is_hdf5(self.values) else self.values
        return np.asanyarray(values[start:stop])

    def take(self, rows: np.ndarray, storage: Storage) -> np.ndarray:
        return self.values[rows]

    def digest(self, storage: Storage) -> str:
        """Returns a digest of evenly spaced rows."""
        row_bytes = max(math.prod(self.shape[1:]) * self.dtype.itemsize, 1)
        count = _DIGEST_CHUNKS if self.chunk_rows else _DIGEST_ROWS
        count = min(count, max(_DIGEST_BYTES // row_bytes, 2), len(self))
        state = hashlib.blake2b(digest_size=6)
        for row in np.linspace(0, len(self) - 1, count).astype(np.int64).tolist():
            state.update(_as_bytes(self.read(row, row + 1, storage)))
        return state.hexdigest()


def _as_bytes(value: object) -> bytes:
    if not isinstance(value, np.ndarray):
        return repr(value).encode() if isinstance(value, str | bytes | numbers.Number) else b""
    if value.dtype.names:  # The padding between them holds anything.
        return b"".join(_as_bytes(value[name]) for name in value.dtype.names)
    if value.dtype.kind in "OT":
        return b"".join(map(_as_bytes, value.ravel().tolist()))
    return value.tobytes()


def _chunk_rows(values: Any) -> int:
    if isinstance(values, np.ndarray):
        return 0
    if _is_hdf5(values):
        return hdf5.chunk_rows_of(values)
    chunks = getattr(values, "chunks", None)
    if chunks and isinstance(chunks[0], numbers.Integral):
        return int(chunks[0])
    return 1


def _is_hdf5(values: object) -> bool:
    return "h5py" in sys.modules and isinstance(values, sys.modules["h5py"].Dataset)
