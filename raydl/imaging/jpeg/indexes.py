"""Remembers the JPEGs that the native decoder has found sound, and where their rows begin.

With its index, only the coded data of a file's crop is read. The pixels are the same without it.
"""

import xxhash

MOST_BYTES = 32 << 20
_BYTES_AN_ENTRY = 160  # What Python spends on the key, the value's header and their place.


class Indexes:
    """Holds an index for each file's content, until it is full.

    Nothing is evicted: in a shuffled epoch no file is likelier to come next than another.
    """

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._bytes_left = most_bytes
        self._by_key: dict[bytes, bytes] = {}

    def get(self, key: bytes) -> bytes:
        """Returns the index, which is empty if the file is not known."""
        return self._by_key.get(key, b"")

    def add(self, key: bytes, index: bytes) -> None:
        size = len(index) + _BYTES_AN_ENTRY
        if size <= self._bytes_left and key not in self._by_key:
            self._bytes_left -= size
            self._by_key[key] = index


def key_of(file: bytes) -> bytes:
    return xxhash.xxh3_128_digest(file)


of_process = Indexes()
