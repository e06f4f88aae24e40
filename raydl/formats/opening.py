"""A stored file as a binary file object, decompressed on the way."""

import io
from typing import Any

import pyarrow as pa

from raydl.errors import DataError, RaydlError
from raydl.formats.compression import compression_of
from raydl.formats.tfrecord import framing
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File
from raydl.storage.range_file import RangeFile

_CODECS = {"gzip": "gzip", "zlib": "gzip", "zstd": "zstd", "bzip2": "bz2"}
_REQUEST = {True: 4 << 20, False: 256 << 10}  # By whether the store is remote.


def codec_of(stored: RangeFile, file: File) -> str | None:
    start = stored.read(framing.HEADER.size)
    stored.seek(0)
    # A record's length may look like a signature, but then its checksum follows.
    name = compression_of(start) if framing.length_in(start) is None else None
    if name and name not in _CODECS:
        raise DataError(f"{file} is compressed with {name}. Use gzip or zstd.")
    return name and _CODECS[name]


def open_plain(file: File, fetcher: Fetcher) -> io.BufferedReader:
    stored = RangeFile(file, fetcher, _REQUEST[file.store.is_remote])
    codec = codec_of(stored, file)
    return io.BufferedReader(
        _Plain(pa.CompressedInputStream(stored, codec) if codec else stored, file), 1 << 16
    )


class _Plain(io.RawIOBase):
    def __init__(self, inner: Any, file: File) -> None:
        self.name = str(file)
        self._inner = inner
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._inner.read(len(buffer))
        except (RaydlError, MemoryError):
            raise
        except Exception as error:
            raise DataError(
                f"{self.name} is cut off or damaged after {self._offset} plain bytes: {error}"
            ) from error
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
