"""Tells compressed files by their first bytes."""

from raydl.errors import DataError
from raydl.storage.listing import File

_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x78\x9c": "zlib",
    b"\x78\x01": "zlib",
    b"\x78\xda": "zlib",
}


def compression_of(start: bytes) -> str | None:
    return next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None)


def refuse_if_compressed(file: File, start: bytes) -> None:
    if name := compression_of(start):
        raise DataError(
            f"{file} is compressed with {name}, so its samples cannot be reached by offset. "
            "Read it with sources.Stream, or decompress it."
        )
