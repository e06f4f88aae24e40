"""Reads the lengths and checksums around each record of a TFRecord file."""

import struct
from functools import lru_cache

import google_crc32c

HEADER = struct.Struct("<QI")  # The data's length, and the checksum of that length.
FOOTER = struct.Struct("<I")  # The data's checksum.


def checksum(data: bytes) -> int:
    """Returns the CRC-32C, masked as TensorFlow does."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@lru_cache(4096)  # Small records repeat a few lengths.
def length_in(header: bytes) -> int | None:
    """Returns the length that a header states, if it is a whole and sound one."""
    if len(header) < HEADER.size:
        return None
    length, expected = HEADER.unpack_from(header)
    return length if checksum(header[:8]) == expected else None
