"""Finds the samples in one shard, and unpacks a compressed one.

A shard has a uint32 count, the offset of each sample and of the end, its columns as JSON, and then
the samples.
"""

import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from raydl.core.failure import attempt
from raydl.errors import DataError, StorageError
from raydl.formats.mds.index import Shard
from raydl.formats.mds.records import Layout
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File
from raydl.storage.range_file import RangeFile

_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli"}
_PIECE_BYTES = 4 << 20
_MOST_IN_MEMORY = 1 << 20
_LEAST_COUNTED_ON_DISK = 4 << 20  # So a reader's cache of 1 GiB keeps at most 256 files open.


def offsets_in(file: File, shard: Shard, read: Callable[[int, int], bytes]) -> np.ndarray:
    """Returns where each sample starts, and the end. `read` takes an offset and a length."""
    table_bytes = 4 * (shard.samples + 2)
    if table_bytes <= shard.raw_bytes:
        table = np.frombuffer(read(0, table_bytes), "<u4")
        offsets = table[1:]
        is_ascending = table_bytes < offsets[0] and (offsets[:-1] <= offsets[1:]).all()
        if table[0] == shard.samples and offsets[-1] == shard.raw_bytes and is_ascending:
            header = read(table_bytes, int(offsets[0]) - table_bytes)
            if attempt(lambda: Layout.of(json.loads(header))) == shard.layout:
                return offsets
    raise DataError(
        f"{file} is damaged or of another dataset: it does not have the {shard.samples:,} samples "
        f"of {shard.layout} that index.json states."
    )


class UnpackedShard:
    """A decompressed shard. A reader has up to 128, so a large one lies in a temporary file."""

    def __init__(self, file: File, shard: Shard, fetcher: Fetcher) -> None:
        pieces = _checked_pieces(file, shard, fetcher)
        self._data: bytes | None = None
        if shard.raw_bytes <= _MOST_IN_MEMORY:
            self._data = b"".join(pieces)
            self.nbytes = shard.raw_bytes
        else:
            self._file = tempfile.TemporaryFile(prefix="raydl-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._write(file, pieces)
            self.nbytes = max(shard.raw_bytes, _LEAST_COUNTED_ON_DISK)
        self._offsets = offsets_in(file, shard, self._read)

    def take(self, rows: np.ndarray) -> list[bytes]:
        starts = self._offsets[rows]
        sizes = self._offsets[rows + 1] - starts
        return list(map(self._read, starts.tolist(), sizes.tolist()))

    def _read(self, offset: int, length: int) -> bytes:
        if self._data is None:
            return os.pread(self._file.fileno(), length, offset)
        return self._data[offset : offset + length]

    def _write(self, file: File, pieces: Iterator[bytes]) -> None:
        try:
            self._file.writelines(pieces)
            self._file.flush()
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"{file} cannot be decompressed into {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a larger disk, or hold fewer shards with samplers.Blocks(lanes=8)."
            ) from None


def _checked_pieces(file: File, shard: Shard, fetcher: Fetcher) -> Iterator[bytes]:
    """Stops at the stated size, however much more the file would expand to."""
    size = 0
    try:
        for piece in _pieces(RangeFile(file, fetcher, _PIECE_BYTES), shard):
            size += len(piece)
            if size > shard.raw_bytes:
                break
            yield piece
    except StorageError:
        raise
    except (OSError, pa.ArrowInvalid) as error:
        raise DataError(f"{file} is damaged: {error}") from None
    if size != shard.raw_bytes:
        raise DataError(
            f"{file} is damaged or of another dataset: it does not decompress to the "
            f"{shard.raw_bytes:,} bytes that index.json states."
        )


def _pieces(stored: RangeFile, shard: Shard) -> Iterator[bytes]:
    if shard.codec == "snappy":  # It has no frames, so it is decompressed whole.
        yield pa.decompress(stored.read(), shard.raw_bytes, "snappy", asbytes=True)
        return
    stream = stored
    if shard.codec:
        stream = pa.CompressedInputStream(stored, _CODECS.get(shard.codec, shard.codec))
    while piece := stream.read(_PIECE_BYTES):
        yield piece
