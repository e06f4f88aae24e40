"""No wait is silent: a long one warns, and an endless one raises."""

import time
from collections.abc import Callable

from raydl.errors import StalledError, warn

_WARN_AFTER = 60.0


def until(is_over: Callable[[float], bool], timeout: float, explain: Callable[[], str]) -> None:
    """`is_over` waits for at most the seconds that it is given, and may give up sooner.

    `explain` says what is awaited, where, and what to change.
    """
    started, warn_after = time.monotonic(), min(timeout / 2, _WARN_AFTER)
    if _within(is_over, started + warn_after):
        return
    warn(f"Waiting {warn_after:.0f} s so far for {explain()}")
    if not _within(is_over, started + timeout):
        raise StalledError(
            f"Gave up after {timeout:g} s (Readers(timeout=...)) of waiting for {explain()}"
        )


def _within(is_over: Callable[[float], bool], deadline: float) -> bool:
    while not is_over(max(deadline - time.monotonic(), 0)):
        if time.monotonic() >= deadline:
            return False
    return True
