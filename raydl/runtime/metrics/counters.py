"""Counts what a consumer has seen so far, for `metrics()`, `stats()` and Prometheus."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from raydl.core.bad_samples import BadSample
from raydl.runtime.pools.base import Pool
from raydl.runtime.reader import Reply
from raydl.streams.rows import COUNT, PASS, TOKENS

STAGES = ("read", "decode", "transform", "collate", "transfer")
FAULTS = ("retries", "restarts", "bad_samples")
_CACHES = ("cache_hits", "cache_misses", "disk_cache_hit_bytes", "disk_cache_miss_bytes")
COUNTS = ("batches", "samples", "bytes_read", "too_long", *_CACHES, *FAULTS)
SECONDS = tuple(f"{name}_seconds" for name in ("startup", "loop", "wait", *STAGES))
_READERS = ("readers", "threads", "device", "backend", "transport", "fallback")
_BAD_SAMPLES_LISTED = 100
_BAD_SAMPLES_LOGGED_AT_ONCE = 5
_SECONDS_A_LOG_LINE = 30  # After those.

Figures = dict[str, Any]  # What `metrics()` returns.

logger = logging.getLogger("raydl")


class Metrics:
    def __init__(self, mixed: Sequence[str]) -> None:
        self._mixed = mixed
        self._rows_by_source = np.zeros(len(mixed), np.int64)
        self._tokens_by_source = np.zeros(len(mixed), np.int64)
        self._passes_by_source = np.zeros(len(mixed), np.int64)
        self.counts: defaultdict[str, float] = defaultdict(int)
        self._bad: deque[BadSample] = deque(maxlen=_BAD_SAMPLES_LISTED)
        self._counted_early: set[BadSample] = set()
        self._logged_at = 0.0
        self._readers: dict[str, object] = dict.fromkeys(_READERS)
        self._is_starting = True

    def note_start(self) -> None:
        """Notes that the next batch has to wait for readers to start."""
        self._is_starting = True

    def note_readers(self, pool: Pool) -> None:
        self.note_start()
        self._readers = {
            "readers": pool.count if pool.works_ahead else 0,
            "threads": pool.config.threads,
            "device": pool.config.gpu.name if pool.config.gpu else "cpu",
            "backend": None,
            "transport": pool.transport,
            "fallback": pool.fallback,
        }

    def add_reply(self, reply: Reply, pool: Pool) -> None:
        for name, count in reply.counts.items():
            self.counts[name] += count
        self._readers["backend"] = reply.backend or self._readers["backend"]
        self._readers |= {"transport": pool.transport, "fallback": pool.fallback}

    def add_restarts(self, count: int) -> None:
        self.counts["restarts"] += count

    def add_batch(self, samples: int, away: float, waited: float, transfer: float) -> None:
        """Counts a batch. `away` is the time that the caller took over the one before it."""
        counts = self.counts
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
        """Counts what a batch's rows have drawn from the sources of a mix; see `StepRows`."""
        totals = drawn.sum(axis=0)
        passes = drawn[..., PASS].max(axis=0, initial=0)
        self._rows_by_source += totals[:, COUNT]
        self._tokens_by_source += totals[:, TOKENS]
        self._passes_by_source = np.maximum(self._passes_by_source, passes)

    def add_bad_early(self, samples: Sequence[BadSample]) -> None:
        """Counts those of steps that are discarded. Some will be found again, and some not."""
        new = [sample for sample in samples if sample not in self._counted_early]
        self.add_bad(new)
        self._counted_early.update(new)

    def add_bad(self, samples: Sequence[BadSample]) -> None:
        for sample in samples:
            if sample in self._counted_early:
                self._counted_early.remove(sample)
                continue
            self.counts["bad_samples"] += 1
            if sample not in self._bad:
                self._bad.append(sample)
            count = self.counts["bad_samples"]
            now = time.monotonic()
            if count <= _BAD_SAMPLES_LOGGED_AT_ONCE or now - self._logged_at > _SECONDS_A_LOG_LINE:
                self._logged_at = now
                logger.warning("Left out %s (%d so far; stats() lists more)", sample, count)

    def as_dict(self) -> Figures:
        counts = self.counts
        loop = counts["loop_seconds"]
        steady_samples = counts["samples"] - counts["startup_samples"]
        return {
            **{name: counts[name] for name in COUNTS},
            **{name: float(counts[name]) for name in SECONDS},
            "samples_per_second": steady_samples / loop if loop else None,
            "wait_share": counts["wait_seconds"] / loop if loop else None,
            **self._readers,
            "sources": self._sources(),
            "latest_bad_samples": [asdict(sample) for sample in self._bad],
        }

    def _sources(self) -> dict[str, dict[str, int]]:
        columns = {"rows": self._rows_by_source, "passes": self._passes_by_source}
        if self._tokens_by_source.any():
            columns["tokens"] = self._tokens_by_source
        return {
            source: {name: int(column[number]) for name, column in columns.items()}
            for number, source in enumerate(self._mixed)
        }
