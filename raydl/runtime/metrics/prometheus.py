"""Passes a consumer's counts on to Ray's metrics, which Prometheus scrapes as `ray_raydl_*`."""

import time
from collections.abc import Mapping
from functools import cache
from typing import Any

from raydl.runtime.metrics.counters import COUNTS, SECONDS
from raydl.runtime.session import Session, is_client, ray_session

_SECONDS_BETWEEN = 1.0


class Export:
    def __init__(self) -> None:
        self._sent: dict[str, float] = {}
        self._sent_at = 0.0

    def send(self, counts: Mapping[str, float], loader: str, rank: int, now: bool) -> None:
        if not now and time.monotonic() - self._sent_at < _SECONDS_BETWEEN:
            return
        self._sent_at = time.monotonic()
        if not is_client() and (session := ray_session()):
            for name, counter in _counters(session).items():
                if (added := counts[name] - self._sent.get(name, 0)) > 0:
                    counter.inc(added, {"loader": loader, "rank": str(rank)})
                    self._sent[name] = counts[name]


@cache
def _counters(session: Session) -> dict[str, Any]:
    from ray.util.metrics import Counter

    return {
        name: Counter(f"raydl_{name}", f"raydl: {name.replace('_', ' ')}", ("loader", "rank"))
        for name in (*COUNTS, *SECONDS)
    }
