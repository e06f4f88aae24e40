"""Pickles whose arrays lie apart, as they cross a socket or are shared through a file."""

import itertools
import mmap
import pickle
import socket
import struct
from typing import Any, BinaryIO

import numpy as np
from ray import cloudpickle

_SIZE = struct.Struct("q")
_ALIGNMENT = 64
_SMALLEST_APART = 1 << 12  # Bytes. A smaller array is quicker within the pickle.

Pieces = list[bytes | memoryview]


def pack(value: object) -> Pieces:
    """Returns pieces that, one after another, hold the number of parts, their sizes, and them.

    The first part is the pickle, and the others are its arrays, which are not copied here.
    """
    arrays: Pieces = []

    def stays_within(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _SMALLEST_APART:
            arrays.append(raw)
        return raw.nbytes < _SMALLEST_APART

    parts = [cloudpickle.dumps(value, protocol=5, buffer_callback=stays_within), *arrays]
    header = struct.pack(f"{len(parts) + 1}q", len(parts), *map(len, parts))
    pieces: Pieces = []
    for part in [header, *parts]:
        pieces += [part, bytes(-len(part) % _ALIGNMENT)]
    return pieces


def unpack(packed: memoryview) -> Any:
    """The value's large arrays are read-only views of `packed`, as those of Ray's store are."""
    packed = packed.toreadonly()
    (count,) = _SIZE.unpack_from(packed)
    sizes = struct.unpack_from(f"{count}q", packed, _SIZE.size)
    header_size = (count + 1) * _SIZE.size
    starts = itertools.accumulate(size + -size % _ALIGNMENT for size in (header_size, *sizes))
    pickled, *arrays = (packed[at : at + size] for at, size in zip(starts, sizes, strict=False))
    return pickle.loads(pickled, buffers=arrays)


def frame(value: object) -> bytes:
    """Returns what `receive` expects on a socket. One write needs the GIL only once."""
    pieces = pack(value)
    return b"".join([_SIZE.pack(sum(map(len, pieces))), *pieces])


def receive(connection: socket.socket) -> memoryview:
    """Returns the next packed value. Raises `EOFError` once the other side has gone."""
    (size,) = _SIZE.unpack(_read(connection, _SIZE.size))
    return _read(connection, size)


def store(value: object, file: BinaryIO) -> None:
    file.writelines(pack(value))
    file.flush()


def load(descriptor: int) -> Any:
    """All processes that load one file share the memory of its arrays."""
    return unpack(memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)))


def _read(connection: socket.socket, size: int) -> memoryview:
    missing = whole = np.empty(size, np.uint8).data
    while missing:
        count = connection.recv_into(missing, 0, socket.MSG_WAITALL)
        if not count:
            raise EOFError
        missing = missing[count:]
    return whole
