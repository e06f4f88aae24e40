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
_FEWEST_BYTES_A_REMOTE_READ = 512 << 10
_FEWEST_BYTES_A_READ = 2 << 10
_BYTES_BUFFERED = 64 << 10


def codec_of(stored: RangeFile, file: File) -> str | None:
    """Returns Arrow's name for the compression of the whole file, if it has any."""
    start = stored.read(framing.HEADER.size)
    stored.seek(0)
    # A record's length may look like a signature, but then its checksum follows.
    name = compression_of(start) if framing.length_in(start) is None else None
    if name and name not in _CODECS:
        raise DataError(f"{file} is compressed with {name}. Use gzip or zstd.")
    return name and _CODECS[name]


def open_plain(file: File, fetcher: Fetcher, thinning: int = 1) -> io.BufferedReader:
    read_size = _read_size(file, thinning)
    stored = RangeFile(file, fetcher, read_size)
    codec = codec_of(stored, file)
    plain = pa.CompressedInputStream(stored, codec) if codec else stored
    return io.BufferedReader(_Plain(plain, file), buffer_size=min(read_size, _BYTES_BUFFERED))


def can_open_within(file: File, fetcher: Fetcher) -> bool:
    return file.store.has_ranges(file.path) and not codec_of(RangeFile(file, fetcher), file)


def open_within(file: File, fetcher: Fetcher, span: range, thinning: int) -> io.BufferedReader:
    """Opens a file at the start of a span of bytes, and reads little beyond its end."""
    read_size = min(_read_size(file, thinning), max(len(span) // 8, _FEWEST_BYTES_A_READ))
    stored = RangeFile(file, fetcher, read_size)
    stored.seek(span.start)
    return io.BufferedReader(_Plain(stored, file), buffer_size=min(read_size, _BYTES_BUFFERED))


def _read_size(file: File, thinning: int) -> int:
    if file.store.is_remote:
        return max(_BYTES_A_REMOTE_READ // thinning, _FEWEST_BYTES_A_REMOTE_READ)
    return max(_BYTES_A_LOCAL_READ // thinning, _FEWEST_BYTES_A_READ)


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
