"""Opens a stored file as a binary file object, which decompresses it on the way."""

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
_BYTES_A_REMOTE_READ = 4 << 20
_BYTES_A_LOCAL_READ = 256 << 10


def codec_of(stored: RangeFile, file: File) -> str | None:
    """Returns Arrow's name for the compression of the whole file, if it has any."""
    start = stored.read(framing.HEADER.size)
    stored.seek(0)
    # A record's length may look like a signature, but then its checksum follows.
    name = compression_of(start) if framing.length_in(start) is None else None
    if name and name not in _CODECS:
        raise DataError(f"{file} is compressed with {name}. Use gzip or zstd.")
    return name and _CODECS[name]


def open_plain(file: File, fetcher: Fetcher) -> io.BufferedReader:
    read_size = _BYTES_A_REMOTE_READ if file.store.is_remote else _BYTES_A_LOCAL_READ
    stored = RangeFile(file, fetcher, read_size)
    codec = codec_of(stored, file)
    plain = pa.CompressedInputStream(stored, codec) if codec else stored
    return io.BufferedReader(_Plain(plain, file), buffer_size=1 << 16)


class _Plain(io.RawIOBase):
    """Turns a failure to decompress into an error that names the file."""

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
