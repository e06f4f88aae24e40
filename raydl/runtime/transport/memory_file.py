"""Files that live in memory and have no path, so that nothing is left behind by a crash."""

import ctypes
import os
import weakref
from collections.abc import Iterable

_CLOSE_ON_EXEC = 1


class MemoryFile:
    """Holds the given bytes. It is closed when the last reference goes."""

    def __init__(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        self.descriptor = create(name)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        with open(self.descriptor, "wb", closefd=False) as file:
            file.writelines(pieces)
            file.seek(0)


def create(name: str) -> int:
    """Returns a new file's descriptor. conda-forge's Python has no `os.memfd_create`."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor
