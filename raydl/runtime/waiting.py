"""No wait is silent: a long one warns, and an endless one raises."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import GetTimeoutError

from raydl.errors import StalledError, warn

_WARN_AFTER = 60.0


def get(ref: Any, timeout: float, explain: Callable[[], str]) -> Any:
    """The value of `ref`. `explain` says what is awaited, where, and what to change."""
    started = time.monotonic()
    patience = min(timeout / 2, _WARN_AFTER)
    try:
        return ray.get(ref, timeout=patience)
    except GetTimeoutError:
        warn(f"Waiting {patience:.0f} s so far for {explain()}")
    try:
        return ray.get(ref, timeout=max(started + timeout - time.monotonic(), 0))
    except GetTimeoutError:
        raise StalledError(
            f"Gave up after {timeout:g} s (Readers(timeout=...)) of waiting for {explain()}"
        ) from None
