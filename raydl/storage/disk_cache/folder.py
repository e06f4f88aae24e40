"""The cache's folder: private to the user, and never over its size.

A segment is charged in full before its file is made, and refunded after that is removed. So a
process that is killed can only leave the total too high, which the next count puts right.
"""

import contextlib
import errno
import fcntl
import heapq
import os
import shutil
import socket
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from raydl.errors import CacheError, describe
from raydl.storage.disk_cache.segment import FORMAT_VERSION, PAGE, disk_bytes

_DEFAULT_PARENT = "/var/tmp"  # Unlike a home folder it is the node's own, and unlike /tmp a disk.
_OWN_BYTES = 4 * PAGE  # The folders, and the file that holds the total.
_NAME_BYTES = 128  # A file's entry in the folder.
_MOST_LEFT_FREE = 2 << 30
_EVICTIONS_PLANNED = 50_000
_LOCK_SECONDS = 5
_CLOCK_TICK = 10**7  # Nanoseconds by which a file's time may lag.


class Folder:
    """Only segments that nobody has used since this was made are evicted, the oldest first.

    An epoch uses everything once, so evicting recent ones from a cache that is smaller than the
    data would remove each before its next use.
    """

    def __init__(self, parent: str | os.PathLike[str] | None, size: int) -> None:
        self._private = Path(parent or _DEFAULT_PARENT, f"raydl-{os.geteuid()}")
        self.path = str(self._private / f"remote-v{FORMAT_VERSION}")
        self._size = size - _OWN_BYTES
        self._opened = time.time_ns() - _CLOCK_TICK
        self._lock = threading.Lock()
        self._waiting_since = 0.0
        self._oldest: list[str] = []  # The next to evict is the last.
        self._is_full = False
        # After a power cut, the stored total need not match the files.
        self._boot = b""
        with contextlib.suppress(OSError):
            self._boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
        try:
            self._make()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise CacheError(
                    f"Cannot keep a disk cache in {self._private} on node {socket.gethostname()} "
                    f"({describe(error)}). Set Readers(disk_cache_dir=...) to another folder."
                ) from None

    def admit(self, name: str) -> bool:
        """Whether this segment has a file, which is made if there is room."""
        path, cost = f"{self.path}/{name}", _cost(name)
        if os.path.exists(path):
            return True
        if cost > self._size:
            return False
        with self._locked() as ledger:
            if os.path.exists(path):
                return True
            total = self._total(ledger)
            while not (fits := total + cost <= self._size and self._disk_has_room(cost)):
                if self._oldest:
                    total -= self._evict(self._oldest.pop())
                elif self._is_full:
                    break
                else:
                    total = self._count()
                    self._is_full = not self._oldest
            os.pwrite(ledger, self._record(total + cost * fits), 0)
            if fits:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            return fits

    def _make(self) -> None:
        self._private.mkdir(0o700, parents=True, exist_ok=True)
        status = self._private.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError("it is a link, or belongs to another user")
        if status.st_mode & 0o077:
            self._private.chmod(0o700)
        Path(self.path).mkdir(0o700, exist_ok=True)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """Gives the open ledger. A frozen process may hold its lock, so the wait has a limit."""
        with self._lock, contextlib.ExitStack() as held:
            self._make()  # The user may remove it at any time.
            ledger = os.open(f"{self.path}/total", os.O_RDWR | os.O_CREAT, 0o600)
            held.callback(os.close, ledger)
            # Threads that queue behind one that gave up do not each wait again.
            self._waiting_since = self._waiting_since or time.monotonic()
            while not _try_lock(ledger):
                if time.monotonic() > self._waiting_since + _LOCK_SECONDS:
                    raise TimeoutError("another process holds its lock")
                time.sleep(0.001)
            self._waiting_since = 0
            yield ledger

    def _record(self, total: int) -> bytes:
        number = total.to_bytes(8, "little", signed=True)
        return number + xxhash.xxh3_64_digest(number + self._boot)

    def _total(self, ledger: int) -> int:
        record = os.pread(ledger, 16, 0)
        total = int.from_bytes(record[:8], "little", signed=True)
        return total if record == self._record(total) else self._count()

    def _count(self) -> int:
        """The true total. It also finds the next segments to evict."""
        total = 0

        def unused() -> Iterator[tuple[int, str]]:
            nonlocal total
            with os.scandir(self.path) as entries:
                for entry in entries:
                    if disk_bytes(entry.name) is not None:
                        total += _cost(entry.name)
                        if (used := entry.stat().st_mtime_ns) < self._opened:
                            yield used, entry.name

        self._oldest = [name for _, name in heapq.nsmallest(_EVICTIONS_PLANNED, unused())][::-1]
        return total

    def _evict(self, name: str) -> int:
        """The bytes that this frees."""
        path = f"{self.path}/{name}"
        with contextlib.suppress(FileNotFoundError):
            if os.stat(path).st_mtime_ns < self._opened:
                os.unlink(path)
                return _cost(name)
        return 0

    def _disk_has_room(self, cost: int) -> bool:
        """Checkpoints and logs need the disk too."""
        disk = shutil.disk_usage(self.path)
        return disk.free - cost >= min(disk.total // 20, _MOST_LEFT_FREE)


def _cost(name: str) -> int:
    return (disk_bytes(name) or 0) + _NAME_BYTES


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
