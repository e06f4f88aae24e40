"""Files of token IDs, as consecutive windows."""

import contextlib
import io
import math
import mmap
import uuid
from functools import partial
from typing import NamedTuple

import numpy as np

from raydl.core import schema
from raydl.core.columns import Columns
from raydl.core.schema import Schema
from raydl.errors import ArgumentError, DataError
from raydl.formats.chunks import chunk_of
from raydl.formats.compression import refuse_if_compressed
from raydl.formats.data import IndexedData
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File, Listing
from raydl.storage.mapped import map_file
from raydl.storage.threads import in_parallel

_HEADER_BYTES = 4096
_NPY_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}
# llm.c and modded-nanogpt put 256 int32 before the tokens: one of these, a version and the count.
_LLM_C_DTYPES, _LLM_C_HEADER = {20240520: "<u2", 20240801: "<u4"}, 1024


class _Layout(NamedTuple):
    offset: int
    dtype: np.dtype
    tokens: int


class TokensData(IndexedData):
    def __init__(self, files: Listing, length: int, dtype: np.dtype | None) -> None:
        self.files, self._length = files, length
        files.require_ranges()
        with contextlib.closing(Fetcher()) as fetcher:
            listed = [files[number] for number in range(len(files))]
            self._layouts = in_parallel(partial(_layout, fetcher, dtype), listed)
        self._starts = np.cumsum([0, *(each.tokens // length for each in self._layouts)])
        self._token = uuid.uuid4().hex
        if not len(self):
            longest = max(each.tokens for each in self._layouts)
            raise DataError(
                f"length is {length:,}, but no file of {files} has more than {longest:,} tokens."
            )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"Tokens({self.files}, {len(self):,} rows of {self._length:,})"

    def fingerprint(self) -> str:
        return f"Tokens(length={self._length}) of {self.files.fingerprint()}"

    def content(self) -> str:
        return " ".join(sorted({each.dtype.name for each in self._layouts if each.tokens}))

    def schema(self) -> Schema:
        return {"input_ids": schema.Array("int64", (self._length,))}

    def local_paths(self) -> list[str]:
        return self.files.local_paths()

    def file_of(self, index: int) -> str:
        return str(self.files[int(chunk_of(self._starts[1:], np.array([index]))[0])])

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        if self.files.store.is_remote:
            context.fetcher.start(self._spans(indices))

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        rows = np.empty((len(indices), self._length), np.int64)
        files = chunk_of(self._starts[1:], indices)
        if self.files.store.is_remote:
            stored = context.fetcher.read(self._spans(indices))
            for row, (file, data) in enumerate(zip(files.tolist(), stored, strict=True)):
                rows[row] = np.frombuffer(data, self._layouts[file].dtype)
        else:
            for file in np.unique(files).tolist():
                own = np.flatnonzero(files == file)
                rows[own] = windows = self._windows(file, context)[
                    indices[own] - self._starts[file]
                ]
                context.fetcher.count_bytes(windows.nbytes)
        return Columns({"input_ids": rows}, len(indices))

    def _windows(self, number: int, context: ReadContext) -> np.ndarray:
        file, (offset, dtype, tokens) = self.files[number], self._layouts[number]
        # Each time, since reading a map whose file has shrunk would end the process.
        context.fetcher.read_one(Span(file, 0, 0))
        mapped = context.remembered((self._token, number), partial(_map, file))
        return np.ndarray((tokens // self._length, self._length), dtype, mapped, offset)

    def _spans(self, indices: np.ndarray) -> list[Span]:
        spans = []
        for index, file in zip(indices, chunk_of(self._starts[1:], indices), strict=True):
            offset, dtype, _ = self._layouts[file]
            size = self._length * dtype.itemsize
            spans.append(
                Span(self.files[file], offset + int(index - self._starts[file]) * size, size)
            )
        return spans


def _map(file: File) -> mmap.mmap:
    assert file.size
    return map_file(file.path, file.size)


def _layout(fetcher: Fetcher, stated: np.dtype | None, file: File) -> _Layout:
    if not file.size:
        return _Layout(0, np.dtype(np.uint8), 0)
    head = fetcher.read_one(Span(file, 0, min(file.size, _HEADER_BYTES)))
    layout = _npy_layout(file, head) or _llm_c_layout(file.size, head)
    if layout is None:
        if not file.path.endswith((".bin", ".npy")):  # Tokens can look like any signature.
            refuse_if_compressed(file, head)
        if stated is None:
            raise ArgumentError(
                f'{file} does not say what its tokens are. Pass dtype="uint16" or the like.'
            )
        layout = _Layout(0, stated, file.size // stated.itemsize)
    offset, dtype, tokens = layout
    if not holds_tokens(dtype):
        raise DataError(f"{file} holds {dtype}, but tokens must be integers that fit int64.")
    if stated is not None and stated.name != dtype.name:
        raise ArgumentError(f"dtype is {stated}, but {file} says that it holds {dtype}.")
    if offset + tokens * dtype.itemsize != file.size:
        raise DataError(f"{file} is cut off, or does not hold {dtype}: it has {file.size:,} bytes.")
    return layout


def holds_tokens(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and np.can_cast(dtype, np.int64)


def _npy_layout(file: File, head: bytes) -> _Layout | None:
    if not head.startswith(np.lib.format.MAGIC_PREFIX):  # Some programs call raw files .npy.
        return None
    try:
        opened = io.BytesIO(head)
        shape, is_fortran, dtype = _NPY_HEADERS[np.lib.format.read_magic(opened)[0]](opened)
    except (KeyError, ValueError) as error:
        raise DataError(f"{file} has a .npy header that cannot be read: {error}") from None
    if is_fortran and len(shape) > 1:
        raise DataError(f"{file} is in Fortran order. Save it with numpy.ascontiguousarray.")
    return _Layout(opened.tell(), dtype, math.prod(shape))


def _llm_c_layout(size: int, head: bytes) -> _Layout | None:
    magic, _, tokens = np.frombuffer(head[:12].ljust(12), "<i4").tolist()
    if magic not in _LLM_C_DTYPES or size < _LLM_C_HEADER:
        return None
    return _Layout(_LLM_C_HEADER, np.dtype(_LLM_C_DTYPES[magic]), tokens)
