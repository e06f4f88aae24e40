"""A file in shared memory that the processes of a node find by name, and that ends with the last.

It is unlinked as soon as it is made, so not even SIGKILL leaves it behind. Latecomers reach it
through /proc, by the descriptor of any process that has it open.
"""

import contextlib
import fcntl
import glob
import os
from collections.abc import Callable, Iterator

FOLDER = "/dev/shm"


def open_shared(name: str, prepare: Callable[[int], None]) -> int:
    """Returns a new descriptor of the file. If that is new, `prepare` sees it before any other."""
    path = os.path.join(os.path.realpath(FOLDER), name)
    folder = os.open(FOLDER, os.O_RDONLY)
    try:
        with locked(folder):
            descriptor = _find(path)
            if descriptor is None:
                descriptor = _create(path, prepare)
            return descriptor
    finally:
        os.close(folder)


@contextlib.contextmanager
def locked(descriptor: int) -> Iterator[None]:
    """Locks a file against other processes. The kernel frees the lock if its holder dies."""
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _find(path: str) -> int | None:
    """Opens the unlinked file through a process that has it open, if there is one."""

    def leads_there(link: str) -> bool:
        return os.readlink(link) == f"{path} (deleted)"

    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):  # That process has ended, or is another user's.
            if leads_there(link):
                descriptor = os.open(link, os.O_RDWR)
                is_ours = os.fstat(descriptor).st_uid == os.geteuid()
                if is_ours and leads_there(f"/proc/self/fd/{descriptor}"):
                    return descriptor
                os.close(descriptor)
    return None


def _create(path: str, prepare: Callable[[int], None]) -> int:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.unlink(path)
        prepare(descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
