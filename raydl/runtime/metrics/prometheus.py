"""Passes a consumer's counts on to Ray's metrics, which Prometheus scrapes as `ray_raydl_*`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

from raydl.runtime.metrics.counters import COUNTS, SECONDS
from raydl.runtime.session import Session, is_client, ray_session

if TYPE_CHECKING:
    from ray.util.metrics import Counter

_SECONDS_BETWEEN = 1.0


class Export:
    """Sends what has been added to the counts. `due_at` is a time of `perf_counter`."""

    def __init__(self) -> None:
        self._sent: dict[str, float] = {}
        self.due_at = 0.0

    def __reduce__(self) -> tuple[object, ...]:
        return Export, (), {"_sent": self._sent}  # Another node has another clock.

    def send(self, counts: Mapping[str, float], loader: str, rank: int) -> None:
        self.due_at = time.perf_counter() + _SECONDS_BETWEEN
        session = ray_session()
        if session is None or is_client():
            return
        for name, counter in _counters(session).items():
            added = counts[name] - self._sent.get(name, 0)
            if added > 0:
                counter.inc(added, {"loader": loader, "rank": str(rank)})
                self._sent[name] = counts[name]


@cache
def _counters(session: Session) -> dict[str, Counter]:
    from ray.util.metrics import Counter

    return {
        name: Counter(f"raydl_{name}", f"raydl: {name.replace('_', ' ')}", ("loader", "rank"))
        for name in (*COUNTS, *SECONDS)
    }
