"""What a consumer has seen so far."""

import logging
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from raydl.core.bad_samples import BadSample
from raydl.runtime.pools.base import Pool
from raydl.runtime.reader import Reply

STAGES = ("read", "decode", "transform", "collate", "transfer")
FAULTS = ("retries", "restarts", "bad_samples")
_CACHES = ("cache_hits", "cache_misses", "disk_cache_hit_bytes", "disk_cache_miss_bytes")
COUNTS = ("batches", "samples", "bytes_read", *_CACHES, *FAULTS)
SECONDS = tuple(f"{name}_seconds" for name in ("startup", "loop", "wait", *STAGES))
_READERS = ("readers", "threads", "device", "backend", "transport", "fallback")
_BAD_SAMPLES_LISTED = 100
_LOGGED_AT_ONCE, _SECONDS_A_LOG_LINE = 5, 30

logger = logging.getLogger("raydl")


class Metrics:
    def __init__(self, mixed: Sequence[str]) -> None:
        self._mixed = mixed
        self._drawn = np.zeros((len(mixed), 2), np.int64)  # The rows and passes of each source.
        self.counts: Counter[str] = Counter()
        self._bad: deque[BadSample] = deque(maxlen=_BAD_SAMPLES_LISTED)
        self._logged_at = 0.0
        self._readers: dict[str, object] = dict.fromkeys(_READERS)
        self._is_starting = True

    def note_readers(self, pool: Pool) -> None:
        self._is_starting = True
        self._readers = {
            "readers": pool.count if pool.works_ahead else 0,
            "threads": pool.config.threads,
            "device": pool.config.gpu.name if pool.config.gpu else "cpu",
            "backend": None,
            "transport": pool.transport,
            "fallback": pool.fallback,
        }

    def add_reply(self, reply: Reply, pool: Pool) -> None:
        self.counts.update(reply.counts)
        self._readers["backend"] = reply.backend or self._readers["backend"]
        self._readers |= {"transport": pool.transport, "fallback": pool.fallback}

    def add_batch(self, samples: int, away: float, waited: float, transfer: float) -> None:
        """`away` is the time that the caller took over the batch before, in the same pass."""
        counts: Any = self.counts
        counts["batches"] += 1
        counts["samples"] += samples
        if self._is_starting:  # It says nothing about the pace of a long run.
            self._is_starting = False
            counts["startup_seconds"] += waited
            counts["startup_samples"] += samples
        else:
            counts["transfer_seconds"] += transfer
            counts["wait_seconds"] += waited
            counts["loop_seconds"] += waited + away

    def add_drawn(self, drawn: np.ndarray) -> None:
        self._drawn[:, 0] += drawn[..., 0].sum(axis=0)
        self._drawn[:, 1] = np.maximum(self._drawn[:, 1], drawn[..., 1].max(axis=0, initial=0))

    def add_bad(self, samples: Sequence[BadSample]) -> None:
        for sample in samples:
            self.counts["bad_samples"] += 1
            if sample not in self._bad:
                self._bad.append(sample)
            count, now = self.counts["bad_samples"], time.monotonic()
            if count <= _LOGGED_AT_ONCE or now - self._logged_at > _SECONDS_A_LOG_LINE:
                self._logged_at = now
                logger.warning("Left out %s (%d so far; stats() lists more)", sample, count)

    def as_dict(self) -> dict[str, Any]:
        counts, loop = self.counts, self.counts["loop_seconds"]
        steady_samples = counts["samples"] - counts["startup_samples"]
        return {
            **{name: counts[name] for name in COUNTS},
            **{name: float(counts[name]) for name in SECONDS},
            "samples_per_second": steady_samples / loop if loop else None,
            "wait_share": counts["wait_seconds"] / loop if loop else None,
            **self._readers,
            "sources": {
                name: {"rows": rows, "passes": passes}
                for name, (rows, passes) in zip(self._mixed, self._drawn.tolist(), strict=True)
            },
            "latest_bad_samples": [asdict(sample) for sample in self._bad],
        }
