"""What a consumer has seen so far."""

import logging
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from raydl.reading.bad_samples import BadSample
from raydl.runtime.pool import Pool

_COUNTS = (
    "batches",
    "samples",
    "bytes_read",
    "retries",
    "restarts",
    "bad_samples",
    "cache_hits",
    "cache_misses",
)
_BAD_SAMPLES_LISTED = 100
_LOGGED_AT_ONCE, _SECONDS_A_LOG_LINE = 5, 30

logger = logging.getLogger("raydl")


class Figures:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.wait_seconds = 0.0
        self._bad: deque[BadSample] = deque(maxlen=_BAD_SAMPLES_LISTED)
        self._logged_at = 0.0
        self._readers: dict[str, Any] = {"device": None, "fallback": None}

    def note_readers(self, pool: Pool) -> None:
        self._readers = {"device": pool.setup.gpu or "cpu", "fallback": pool.fallback}

    def add_bad(self, samples: Sequence[BadSample]) -> None:
        for sample in samples:
            self.counts["bad_samples"] += 1
            if sample not in self._bad:
                self._bad.append(sample)
            count, now = self.counts["bad_samples"], time.monotonic()
            if count <= _LOGGED_AT_ONCE or now - self._logged_at > _SECONDS_A_LOG_LINE:
                self._logged_at = now
                logger.warning("Left out %s (%d so far; stats() lists more)", _line(sample), count)

    def metrics(self) -> dict[str, Any]:
        return {
            **{name: self.counts[name] for name in _COUNTS},
            **self._readers,
            "wait_seconds": self.wait_seconds,
            "latest_bad_samples": [asdict(sample) for sample in self._bad],
        }

    def __str__(self) -> str:
        counts = ", ".join(f"{self.counts[name]:,} {name.replace('_', ' ')}" for name in _COUNTS)
        lines = [f"{counts}; {self.wait_seconds:.1f} s spent waiting."]
        return "\n  ".join(
            [*lines, *filter(None, [self._readers["fallback"]]), *map(_line, self._bad)]
        )


def _line(sample: BadSample) -> str:
    return f"sample {sample.index}{f' ({sample.file})' if sample.file else ''}: {sample.cause}"
