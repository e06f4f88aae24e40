"""Messages between a trainer and its children, which need no thread to send or receive them.

A message is one packet on a socket, so it arrives whole or not at all. A large value is written to
a file in memory, and the packet carries the file. The sender therefore does not wait for the
receiver to read, and the receiver maps the value's arrays without copying them.
"""

import errno
import mmap
import os
import pickle
import resource
import socket
import struct
from typing import Any, NamedTuple

from ray import cloudpickle

from raydl.runtime.transport import memory_file

_SIZE = struct.Struct("q")
_DESCRIPTOR = struct.Struct("i")
_ALIGNMENT = 64
_SMALLEST_APART = 1 << 12  # Bytes. A smaller array is quicker within the pickle.
_LARGEST_IN_A_PACKET = 1 << 14  # Bytes. A socket holds a dozen of these.

Piece = bytes | memoryview


class Received(NamedTuple):
    kind: bytes
    packed: memoryview  # For `unpack`.


class Outgoing:
    """A value that is ready to be sent. Its `kind`, one byte, can be read without unpickling."""

    def __init__(self, kind: bytes, value: object) -> None:
        pieces = pack(value)
        self._file: memory_file.MemoryFile | None = None
        self.nbytes = sum(map(len, pieces))
        if self.nbytes <= _LARGEST_IN_A_PACKET:
            self._packet = b"".join([*pieces, kind])  # The kind is last, to keep arrays aligned.
        else:
            self._packet = kind
            self._file = memory_file.MemoryFile("raydl-message", pieces)

    def send(self, connection: socket.socket) -> None:
        """Raises `BlockingIOError` if the connection does not block and is full."""
        attached = []
        if self._file:
            descriptor = _DESCRIPTOR.pack(self._file.descriptor)
            attached.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptor))
        try:
            connection.sendmsg([self._packet], attached, socket.MSG_NOSIGNAL)
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                raise
            # The files under way in all of a user's processes count toward this one's limit.
            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
            connection.sendmsg([self._packet], attached, socket.MSG_NOSIGNAL)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def receive(connection: socket.socket) -> Received:
    """Returns the next message. Raises `EOFError` once the other side has gone."""
    packet, attached, flags, _ = connection.recvmsg(
        _LARGEST_IN_A_PACKET + 1, socket.CMSG_SPACE(_DESCRIPTOR.size), socket.MSG_CMSG_CLOEXEC
    )
    if not packet:
        raise EOFError
    if flags & socket.MSG_CTRUNC:  # The kernel had no descriptor to give to the file.
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    kind = packet[-1:]
    if not attached:
        return Received(kind, memoryview(packet))
    ((_, _, payload),) = attached
    (descriptor,) = _DESCRIPTOR.unpack(payload)
    try:
        return Received(kind, map_file(descriptor))
    finally:
        os.close(descriptor)


def pack(value: object) -> list[Piece]:
    """Returns pieces that, one after another, hold the number of parts, their sizes, and them.

    The first part is the pickle, and the others are its arrays, which are not copied here.
    """
    arrays: list[Piece] = []

    def stays_in_the_pickle(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < _SMALLEST_APART:
            return True
        arrays.append(raw)
        return False

    pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=stays_in_the_pickle)
    parts = [pickled, *arrays]
    header = struct.pack(f"{len(parts) + 1}q", len(parts), *map(len, parts))
    pieces: list[Piece] = []
    for part in [header, *parts]:
        pieces += [part, bytes(_padding(len(part)))]
    return pieces


def unpack(packed: memoryview) -> Any:
    """Returns the value. Its large arrays are read-only views, as those of Ray's store are."""
    (count,) = _SIZE.unpack_from(packed)
    sizes = struct.unpack_from(f"{count}q", packed, _SIZE.size)
    start = (count + 1) * _SIZE.size
    parts = []
    for size in sizes:
        start += _padding(start)
        parts.append(packed[start : start + size])
        start += size
    pickled, *arrays = parts
    return pickle.loads(pickled, buffers=arrays)


def map_file(descriptor: int) -> memoryview:
    """Maps a file read-only. All processes that map one file share its memory."""
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))


def _padding(size: int) -> int:
    return -size % _ALIGNMENT
