"""Decodes MDS samples, a column at a time.

A sample has a uint32 length for each column of varying size, and then the columns' values.
"""

import itertools
import json
import struct
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raydl.data.base import no_such_column
from raydl.errors import ArgumentError, DataError

Decode = Callable[[list[bytes]], np.ndarray | list[object]]

# An array's dtype is stored as its bits, plus 0 if it is unsigned, 1 if signed and 2 if a float.
_DTYPES = {
    8 * size + code: np.dtype(f"<{kind}{size}")
    for code, kind in enumerate("uif")
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
_NUMBERS = {dtype.name: dtype for dtype in _DTYPES.values()} | {"int": np.dtype("<i8")}


class Layout(NamedTuple):
    """The columns of a shard, as `index.json` and the shard's own header state them."""

    names: tuple[str, ...]
    encodings: tuple[str, ...]
    sizes: tuple[int | None, ...]

    @classmethod
    def of(cls, stated: dict[str, Any]) -> "Layout":
        return cls(*(tuple(stated[f"column_{name}"]) for name in cls._fields))

    def __str__(self) -> str:
        return str(dict(zip(self.names, self.encodings, strict=True)))


class Records:
    """Decodes the chosen columns. The bytes of the others are never looked at."""

    def __init__(self, layout: Layout, names: Sequence[str] | None) -> None:
        self._sizes = np.array([size or 0 for size in layout.sizes], np.int64)
        self._varying = np.flatnonzero(self._sizes == 0)
        self._decoders: dict[str, tuple[int, Decode]] = {}
        for name in names or layout.names:
            if name not in layout.names:
                raise no_such_column(name, layout.names)
            number = layout.names.index(name)
            self._decoders[name] = number, _decoder(name, layout.encodings[number])

    @property
    def names(self) -> list[str]:
        return list(self._decoders)

    def decode(self, records: list[bytes], names: list[str]) -> dict[str, object]:
        head_bytes = 4 * len(self._varying)
        heads = b"".join([record[:head_bytes] for record in records])
        sizes = np.tile(self._sizes, (len(records), 1))
        sizes[:, self._varying] = np.frombuffer(heads, "<u4").reshape(len(records), head_bytes // 4)
        stops = head_bytes + np.cumsum(sizes, axis=1)
        if stops[:, -1].tolist() != list(map(len, records)):
            raise DataError("the lengths of its values do not add up to its own")
        starts = stops - sizes
        fields: dict[str, object] = {}
        for name in names:
            number, decode = self._decoders[name]
            places = zip(
                records, starts[:, number].tolist(), stops[:, number].tolist(), strict=True
            )
            fields[name] = decode([record[start:stop] for record, start, stop in places])
        return fields


def _decoder(name: str, encoding: str) -> Decode:
    if encoding in _NUMBERS:
        return partial(_stacked, _NUMBERS[encoding], ())
    if encoding in _VALUES:
        return partial(_each, _VALUES[encoding])
    kind, _, details = encoding.partition(":")
    dtype_name, _, sides = details.partition(":")
    if kind == "ndarray" and (dtype_name in _NUMBERS or not details):
        dtype = _NUMBERS.get(dtype_name)
        if dtype is not None and sides:
            return partial(_stacked, dtype, tuple(map(int, sides.split(","))))
        return partial(_each, partial(_array, dtype))
    reason = f"has the encoding {encoding!r}, which raydl does not know"
    if encoding == "pkl":
        reason = "holds pickles, which could run any code when they are read"
    raise ArgumentError(f"The column {name!r} {reason}. Name the others in columns=.")


def _stacked(dtype: np.dtype, shape: tuple[int, ...], cells: list[bytes]) -> np.ndarray:
    return np.frombuffer(bytearray().join(cells), dtype).reshape(len(cells), *shape)


def _each(decode: Callable[[bytes], object], cells: list[bytes]) -> list[object]:
    return list(map(decode, cells))


def _array(dtype: np.dtype | None, cell: bytes) -> np.ndarray:
    """After any dtype, one byte has the number of axes and the width of each side's length."""
    start = 0
    if dtype is None:
        dtype = _DTYPES[cell[0]]
        start = 1
    axes, width = divmod(cell[start], 4)
    shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", cell, start + 1)
    values = bytearray(cell[start + 1 + (axes << width) :])
    return np.frombuffer(values, dtype).reshape(shape)


def _raw_image(cell: bytes) -> object:
    from PIL import Image

    width, height, mode_bytes = struct.unpack_from("<3I", cell)
    start = 12 + mode_bytes
    if width * height > 8 * len(cell):  # Pillow would first allocate it.
        raise DataError(f"an image of {width}x{height} pixels has only {len(cell):,} bytes")
    return Image.frombytes(cell[12:start].decode(), (width, height), cell[start:])


def _items(decode: Callable[[bytes], object], start: int, cell: bytes) -> list[object]:
    """From `start` on, it has a count, each item's length, and the items."""
    (count,) = struct.unpack_from("<I", cell, start)
    sizes = np.frombuffer(cell, "<u4", count, start + 4).tolist()
    bounds = list(itertools.accumulate(sizes, initial=start + 4 + 4 * count))
    if bounds[-1] != len(cell):
        raise DataError("the lengths of a list's items do not add up to its own")
    return [decode(cell[first:last]) for first, last in itertools.pairwise(bounds)]


def _decimal(cell: bytes) -> Decimal:
    return Decimal(cell.decode())


# Image files stay bytes, for `Decode`.
_VALUES: dict[str, Callable[[bytes], object]] = {
    **dict.fromkeys(("bytes", "jpeg", "png"), bytes),
    **dict.fromkeys(("jpeg_array", "jpegarray"), partial(_items, bytes, 0)),
    **dict.fromkeys(("list[jpeg]", "list[png]"), partial(_items, bytes, 4)),
    "list[pil]": partial(_items, _raw_image, 4),
    "pil": _raw_image,
    "str": bytes.decode,
    "str_int": int,
    "str_float": float,
    "str_decimal": _decimal,
    "json": json.loads,
}
