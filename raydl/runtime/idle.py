"""Notices that a loader is no longer being read, so that its processes can end.

A reference to a loader often outlives its use: a script goes on to other work, and a notebook keeps
what its cells have shown and the frames of their errors.
"""

import gc
import math
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable

_timers: "weakref.WeakSet[IdleTimer]" = weakref.WeakSet()
_cell_began_at = -math.inf  # In a notebook.

os.register_at_fork(after_in_child=_timers.clear)  # A fork does not own its parent's readers.


class IdleTimer:
    """Calls `on_idle` from a thread of its own, once `seconds` have passed since the last use.

    `on_idle` is a method, whose object the timer does not keep alive. That object holds `lock`
    while it is in use, and calls `note_use` before it lets go.
    """

    def __init__(self, seconds: float, on_idle: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self._seconds = seconds
        self._used_at = time.monotonic()
        self._is_idle = False
        # Unlike an `Event`, this queue can safely be filled from within the garbage collector.
        self._cancellations: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._on_idle = weakref.WeakMethod(on_idle, self._cancellations.put)
        _timers.add(self)
        if seconds < threading.TIMEOUT_MAX:
            threading.Thread(target=self._run, name="raydl-idle", daemon=True).start()

    def note_use(self) -> None:
        self._used_at = time.monotonic()
        self._is_idle = False

    def check(self) -> float:
        """Calls `on_idle` if it is time to, and returns the seconds until the next check."""
        seconds_left = self._used_at + self._seconds - time.monotonic()
        if seconds_left > 0:
            return seconds_left
        self.expire_unless_used_since(time.monotonic() - self._seconds)
        return self._seconds

    def expire_unless_used_since(self, moment: float) -> None:
        if self._seconds == math.inf or not self.lock.acquire(blocking=False):
            return
        try:
            on_idle = self._on_idle()
            if on_idle and not self._is_idle and self._used_at <= moment:
                self._is_idle = True
                on_idle()
        finally:
            self.lock.release()

    def cancel(self) -> None:
        with self.lock:
            self._is_idle = True
        _timers.discard(self)
        self._cancellations.put(None)

    def _run(self) -> None:
        seconds = self._seconds
        while not self._is_cancelled_within(seconds):
            seconds = self.check()

    def _is_cancelled_within(self, seconds: float) -> bool:
        try:
            self._cancellations.get(timeout=seconds)
        except queue.Empty:
            return False
        return True


def make_room_in_a_notebook() -> None:
    """Expires the timers that the running cell has not used, since new readers are about to start.

    A cell can be run twenty times before a timeout passes, and each run may leave readers behind.
    """
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None:
        return
    if _note_new_cell not in shell.events.callbacks["pre_run_cell"]:
        shell.events.register("pre_run_cell", _note_new_cell)
    if _timers:
        gc.collect()  # An interrupted cell's frames are in a cycle, and some timers never expire.
    for timer in list(_timers):
        timer.expire_unless_used_since(_cell_began_at)


def _note_new_cell(_info: object) -> None:
    global _cell_began_at
    _cell_began_at = time.monotonic()
