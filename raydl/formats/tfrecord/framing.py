"""Reads the lengths and checksums around each record of a TFRecord file."""

import struct
from functools import lru_cache
from typing import TypeVar

import google_crc32c
import numpy as np

HEADER = struct.Struct("<QI")  # The data's length, and the checksum of that length.
FOOTER = struct.Struct("<I")  # The data's checksum.
_Crc = TypeVar("_Crc", int, np.ndarray)


def checksum(data: bytes) -> int:
    """Returns the CRC-32C, masked as TensorFlow does."""
    return _masked(google_crc32c.value(data))


@lru_cache(4096)  # Small records repeat a few lengths.
def length_in(header: bytes) -> int | None:
    """Returns the length that a header states, if it is a whole and sound one."""
    if len(header) < HEADER.size:
        return None
    length, expected = HEADER.unpack_from(header)
    return length if checksum(header[:8]) == expected else None


def checked_data(bodies: list[bytes]) -> list[bytes] | None:
    """Takes the footers off many records at once. Returns `None` if any checksum is wrong."""
    data = [body[: -FOOTER.size] for body in bodies]
    footers = b"".join([body[-FOOTER.size :] for body in bodies])
    crcs = np.fromiter(map(google_crc32c.value, data), np.int64, len(data))
    return data if np.array_equal(_masked(crcs), np.frombuffer(footers, "<u4")) else None


def _masked(crc: _Crc) -> _Crc:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
