"""No wait is silent: a long one warns, and an endless one raises."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from raydl.errors import StalledError, warn

_WARN_AFTER = 60.0


def get(ref: Any, timeout: float, explain: Callable[[], str]) -> Any:
    """The value of `ref`. `explain` says what is awaited, where, and what to change."""
    started = time.monotonic()
    patience = min(timeout / 2, _WARN_AFTER)
    try:
        return _get(ref, patience)
    except GetTimeoutError:
        warn(f"Waiting {patience:.0f} s so far for {explain()}")
    try:
        return _get(ref, max(started + timeout - time.monotonic(), 0))
    except GetTimeoutError:
        raise StalledError(
            f"Gave up after {timeout:g} s (Readers(timeout=...)) of waiting for {explain()}"
        ) from None


def _get(ref: Any, timeout: float) -> Any:
    try:
        return ray.get(ref, timeout=timeout)
    except RayError as error:
        # Ray's frames and its error refer to each other. That cycle would keep our callers, and
        # so their actors, alive until the garbage collector happens to run.
        raise error.with_traceback(None) from None
