"""Files that live in memory and have no path."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def create(name: str) -> int:
    """Returns a new file's descriptor. conda-forge's Python has no `os.memfd_create`."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor
