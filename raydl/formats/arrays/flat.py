"""Reads arrays whose values lie end to end in a file, as those of `.npy` and safetensors do."""

import io
import json
import math
from dataclasses import dataclass

import numpy as np

from raydl.data.byte_ranges import mapped
from raydl.errors import DataError, describe
from raydl.formats.arrays.base import UNNAMED, StoredArray, Wanted, chosen, unreadable
from raydl.storage.access import Storage
from raydl.storage.fetcher import Span
from raydl.storage.listing import File
from raydl.storage.range_file import RangeFile

_PAGE = 4096
_LONGEST_HEADER = 100_000_000  # The limit of safetensors.
_SAFETENSORS_DTYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    "C64": "<c8",
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}


@dataclass(eq=False, kw_only=True)
class FlatArray(StoredArray):
    file: File
    offset: int
    is_fortran: bool = False  # The values of a row then lie far apart.

    def __post_init__(self) -> None:
        self.is_remote = self.file.store.is_remote
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if self.is_fortran:
            self.chunk_rows = max(_PAGE // self.dtype.itemsize, 1)

    def read(self, start: int, stop: int, storage: Storage) -> np.ndarray:
        shape = (stop - start, *self.shape[1:])
        if not self.is_fortran:
            span = self._span(start, stop)
            data = storage.fetcher.read_one(span) if span.length else b""
            return np.ndarray(shape, self.dtype, data)
        size = self.dtype.itemsize
        firsts = range(start, math.prod(self.shape), len(self))
        spans = [Span(self.file, self.offset + first * size, shape[0] * size) for first in firsts]
        return np.ndarray(shape, self.dtype, b"".join(storage.fetcher.read(spans)), order="F")

    def take(self, rows: np.ndarray, storage: Storage) -> np.ndarray:
        if self.is_remote:
            data = bytearray().join(storage.fetcher.read(self._spans(rows)))
            return np.ndarray((len(rows), *self.shape[1:]), self.dtype, data)
        storage.fetcher.count_bytes(len(rows) * self.row_bytes)
        # As bytes, since NumPy would copy a whole array that is not aligned before it took rows.
        whole = np.ndarray(
            (len(self), self.row_bytes), "u1", mapped(self.file, storage), self.offset
        )
        return np.ndarray((len(rows), *self.shape[1:]), self.dtype, whole.take(rows, axis=0))

    def prefetch(self, rows: np.ndarray, storage: Storage) -> None:
        if self.is_remote:
            storage.fetcher.start(self._spans(rows))

    def _spans(self, rows: np.ndarray) -> list[Span]:
        return [self._span(row, row + 1) for row in rows.tolist()]

    def _span(self, start: int, stop: int) -> Span:
        return Span(
            self.file, self.offset + start * self.row_bytes, (stop - start) * self.row_bytes
        )


def npy_header(
    file: File, opened: io.BytesIO | RangeFile
) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Reads the shape, whether the order is Fortran's, and the dtype. The values come next."""
    try:
        major_version, _ = np.lib.format.read_magic(opened)
        if major_version == 1:
            return np.lib.format.read_array_header_1_0(opened)
        if major_version not in (2, 3):
            raise ValueError(f"its version is {major_version}")
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(opened)
    except ValueError as error:
        raise DataError(f"{file} has a .npy header that cannot be read: {error}") from None
    if major_version == 3 and dtype.names:  # It differs only in that these are in UTF-8.
        dtype.names = tuple(name.encode("latin1").decode() for name in dtype.names)
    return shape, is_fortran, dtype


def in_npy(file: File, wanted: Wanted, storage: Storage) -> dict[str, StoredArray]:
    chosen([UNNAMED], wanted, file)
    opened = RangeFile(file, storage.fetcher, _PAGE)
    shape, is_fortran, dtype = npy_header(file, opened)
    if dtype.hasobject:
        raise DataError(
            f"{file} holds pickled Python objects, which could run any code when they are read. "
            "Save numbers or strings in their place."
        )
    _require_size(file, opened.tell() + math.prod(shape) * dtype.itemsize)
    array = FlatArray(
        place=str(file),
        shape=shape,
        dtype=dtype,
        file=file,
        offset=opened.tell(),
        is_fortran=is_fortran and len(shape) > 1,
    )
    return {UNNAMED: array}


def in_safetensors(file: File, wanted: Wanted, storage: Storage) -> dict[str, StoredArray]:
    """The file has the length of a JSON header, that header, and then all the values."""
    opened = RangeFile(file, storage.fetcher, _PAGE)
    header_bytes = int.from_bytes(opened.read(8), "little")
    try:
        header = json.loads(opened.read(min(header_bytes, _LONGEST_HEADER)))
        header.pop("__metadata__", None)
        ends = [int(entry["data_offsets"][1]) for entry in header.values()]
        shapes = {name: tuple(map(int, entry["shape"])) for name, entry in header.items()}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DataError(f"{file} is cut off or damaged: {describe(error)}") from None
    _require_size(file, opened.tell() + max(ends, default=0))

    arrays: dict[str, StoredArray] = {}
    for name in chosen(header, wanted, file):
        place = f"{name!r} in {file}"
        kind = header[name].get("dtype")
        if kind not in _SAFETENSORS_DTYPES:
            raise unreadable(place, f"has the type {kind}, which a batch cannot hold")
        dtype = np.dtype(_SAFETENSORS_DTYPES[kind])
        start, stop = header[name]["data_offsets"]
        if start < 0 or stop - start != math.prod(shapes[name]) * dtype.itemsize:
            raise DataError(f"{place} is damaged: its bytes do not fit its shape.")
        arrays[name] = FlatArray(
            place=place,
            shape=shapes[name],
            dtype=dtype,
            is_bfloat16=kind == "BF16",
            file=file,
            offset=opened.tell() + start,
        )
    return arrays


def _require_size(file: File, expected: int) -> None:
    if file.size != expected:
        raise DataError(
            f"{file} is cut off or damaged: it has {file.size:,} bytes, but its header states "
            f"{expected:,}."
        )
