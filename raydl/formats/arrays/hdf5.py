"""Reads HDF5 datasets through h5py. Those that lie in one piece are read without it."""

import contextlib
import importlib
import threading
import weakref
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from raydl.core import extras
from raydl.errors import DataError, MissingExtraError, StorageError
from raydl.formats.arrays.base import StoredArray, Wanted, chosen, unreadable
from raydl.formats.arrays.flat import FlatArray
from raydl.storage.access import Storage
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File
from raydl.storage.range_file import RangeFile

_STORED_CHUNK = np.dtype([("row", "i8"), ("offset", "i8"), ("size", "i8")])


def in_hdf5(file: File, wanted: Wanted, storage: Storage) -> dict[str, StoredArray]:
    h5py = _library()
    names = []

    def note(name: str, member: object) -> None:
        if isinstance(member, h5py.Dataset):
            names.append(name)

    try:
        opened = _OpenFile(file, storage.fetcher)
        with opened.root as root:
            root.visititems(note)
            return {name: _array(file, root[name]) for name in chosen(names, wanted, file)}
    except StorageError:
        raise
    except (KeyError, OSError, RuntimeError) as error:
        raise DataError(f"{file} is cut off, damaged or still being written: {error}") from None


def as_text(dataset: Any) -> Any:
    """Returns a view that gives `str` if the dataset holds text. h5py itself would give bytes."""
    strings = _library().check_string_dtype(dataset.dtype)
    return dataset.asstr() if strings and strings.encoding == "utf-8" else dataset


def chunk_rows_of(dataset: Any) -> int:
    """Values of varying length lie outside the chunks, so each can be read alone."""
    if dataset.chunks is None or dataset.dtype.hasobject:
        return 1
    return dataset.chunks[0]


@dataclass(eq=False, kw_only=True)
class _Dataset(StoredArray):
    file: File
    name: str
    stored_bytes: int
    stored_chunks: np.ndarray | None  # Of a remote file, so that a block's are fetched together.

    def read(self, start: int, stop: int, storage: Storage) -> np.ndarray:
        if not self.is_remote:
            storage.fetcher.read_one(Span(self.file, 0, 0))  # It fails if the file has changed.
            storage.fetcher.count_bytes(self.stored_bytes * (stop - start) // len(self))
        open_file = partial(_OpenFile, self.file, storage.fetcher)
        opened = storage.remembered(("hdf5", self.file), open_file)
        if self.stored_chunks is None:
            return opened.dataset(self.name)[start:stop]
        bounds = [start - start % self.chunk_rows, stop]
        first, last = np.searchsorted(self.stored_chunks["row"], bounds)
        opened.stream.file.preload(self.stored_chunks[first:last][["offset", "size"]].tolist())
        try:
            return opened.dataset(self.name)[start:stop]
        finally:
            opened.stream.file.preload([])  # The file stays open, and would keep those bytes.


class _Stream(threading.local):
    """A file object for h5py. Each thread preloads its own ranges, outside h5py's one lock."""

    def __init__(self, file: File, fetcher: Fetcher) -> None:
        self.file = RangeFile(file, fetcher)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def tell(self) -> int:
        return self.file.tell()

    def read(self, size: int = -1) -> bytes:
        return self.file.read(size)


class _OpenFile:
    def __init__(self, file: File, fetcher: Fetcher) -> None:
        self.stream = _Stream(file, fetcher)
        # Whole chunks are read, once. A cache for each dataset of each file would only take memory.
        open_at = partial(_library().File, mode="r", rdcc_nbytes=0)
        self.root = open_at(self.stream if file.store.is_remote else file.path)
        self._datasets: dict[str, Any] = {}
        # At the latest on exit, since HDF5's own clean-up would call an interpreter that is gone.
        weakref.finalize(self, self.root.close)

    def dataset(self, name: str) -> Any:
        if name not in self._datasets:
            self._datasets[name] = as_text(self.root[name])
        return self._datasets[name]


def _array(file: File, dataset: Any) -> StoredArray:
    h5py = _library()
    place = f"{dataset.name[1:]!r} in {file}"
    shape = dataset.shape or ()
    if shape:
        _refuse_unreadable(place, dataset)
    stored_bytes = dataset.id.get_storage_size()
    offset = dataset.id.get_offset()
    is_flat = (
        offset is not None
        and dataset.dtype.kind in "biufc"
        and stored_bytes == dataset.nbytes
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    )
    if is_flat:
        plain = np.dtype(dataset.dtype.str)  # Without the names of an enumeration.
        return FlatArray(place=place, shape=shape, dtype=plain, file=file, offset=offset)
    is_fetched = file.store.is_remote and dataset.chunks and not dataset.dtype.hasobject
    return _Dataset(
        place=place,
        shape=shape,
        dtype=dataset.dtype,
        chunk_rows=chunk_rows_of(dataset),
        is_remote=file.store.is_remote,
        file=file,
        name=dataset.name,
        stored_bytes=stored_bytes,
        stored_chunks=_stored_chunks(dataset) if is_fetched else None,
    )


def _refuse_unreadable(place: str, dataset: Any) -> None:
    h5py = _library()
    if dataset.is_virtual or dataset.external:  # HDF5 reads a missing one of those as zeros.
        raise unreadable(place, "lies in other files. Pass those, or the open dataset")
    if h5py.check_ref_dtype(dataset.dtype):
        raise unreadable(place, "holds references, which a batch cannot hold")
    settings = dataset.id.get_create_plist()
    for number in range(settings.get_nfilters()):
        code, *_ = settings.get_filter(number)
        if not h5py.h5z.filter_avail(code):
            raise MissingExtraError(
                f"{place} is compressed with HDF5's filter {code}, which h5py lacks. "
                "Run: pip install hdf5plugin"
            )


def _stored_chunks(dataset: Any) -> np.ndarray:
    found = []
    dataset.id.chunk_iter(
        lambda chunk: found.append((chunk.chunk_offset[0], chunk.byte_offset, chunk.size))
    )
    return np.array(sorted(found), _STORED_CHUNK)


@cache
def _library() -> Any:
    extras.require("h5py", "Reading HDF5", extra="hdf5", package="h5py")
    import h5py

    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")  # It adds Blosc, LZ4, zstd and other filters.
    return h5py
