"""No wait is silent: a long one warns, and an endless one raises."""

import time
from collections.abc import Callable
from typing import Any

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


def get(ref: Any, timeout: float, explain: Callable[[], str]) -> Any:
    """The value of a Ray object."""
    import ray

    values = []

    def has_come(seconds: float) -> bool:
        try:
            values.append(ray.get(ref, timeout=seconds))
        except ray.exceptions.GetTimeoutError:
            return False
        except ray.exceptions.RayError as error:
            # Ray's frames and its error refer to each other. That cycle would keep our callers,
            # and so their actors, alive until the garbage collector happens to run.
            raise error.with_traceback(None) from None
        return True

    until(has_come, timeout, explain)
    return values[0]


def _within(is_over: Callable[[float], bool], deadline: float) -> bool:
    while not is_over(max(deadline - time.monotonic(), 0)):
        if time.monotonic() >= deadline:
            return False
    return True
