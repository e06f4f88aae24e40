"""Interleaved rounds, so that a machine's moods fall on every contender alike."""

import logging
import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from benchmarks.rates import Rate
from benchmarks.usage import Cost

CORES = len(os.sched_getaffinity(0))
OURS, CEILING = "raydl", "Ceiling"  # A contender whose name starts otherwise is a peer.


@dataclass
class Comparison:
    title: str
    unit: str  # A rate, as in "rows a second", or else a time.
    peer: str
    values: dict[str, list[float]]  # One a round.

    def ratio(self, name: str, peer: str | None = None) -> float:
        pairs = zip(self.values[name], self.values[peer or self.peer], strict=True)
        return statistics.median(ours / theirs for ours, theirs in pairs)

    def cost(self, name: str) -> Cost | None:
        costs = [rate.cost for rate in self.values[name] if isinstance(rate, Rate)]
        return Cost(*map(statistics.median, zip(*costs, strict=True))) if costs else None

    def fastest_peer(self) -> str:
        peers = [name for name in self.values if not name.startswith((OURS, CEILING))]
        best = max if self.unit.endswith("a second") else min
        return best(peers, key=self.ratio)

    def show(self) -> "Comparison":
        rounds = len(self.values[self.peer])
        print(f"\n{self.title}: {self.unit}, median of {rounds} rounds on {CORES} cores")
        for name in self.values:
            print(self._row(name), flush=True)
        fastest = self.fastest_peer()
        for name in self.values:
            if name.startswith(OURS):
                line = f"  => {name}: {self.ratio(name, fastest):.2f}x the fastest peer ({fastest})"
                named = "" if fastest == self.peer else f"; {self.ratio(name):.2f}x {self.peer}"
                print(line + named, flush=True)
        return self

    def _row(self, name: str) -> str:
        own = self.values[name]
        spread = f"({number(min(own))} to {number(max(own))})"
        row = f"  {name:48}{number(statistics.median(own)):>11} {spread:27}{self.ratio(name):5.2f}x"
        if cost := self.cost(name):
            first, *later = (rate.start_up for rate in own if isinstance(rate, Rate))
            row += f"{number(cost.microseconds):>8} µs of CPU each{cost.megabytes:7,.0f} MB"
            row += f"   start-up {first:.2f} s"
            row += f", later {statistics.median(later):.2f} s" if later else ""
        return row


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def start_ray(**options: Any) -> None:
    """A new one, in place of any that is running."""
    ray.shutdown()
    # Ray would end idle workers within a second, and Ray Data would import torch again.
    options["_system_config"] = {"idle_worker_killing_time_threshold_ms": 600_000}
    ray.init(include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False, **options)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # The newer Parquet reader is no faster, and starts actors for every pass to read footers.
    context.use_datasource_v2 = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def turns(names: list[str], rounds: int) -> list[str]:
    """Each round begins with another contender."""
    shifts = (number % len(names) for number in range(rounds))
    return [name for shift in shifts for name in names[shift:] + names[:shift]]


def compare(
    title: str, contenders: Mapping[str, Callable[[], float]], peer: str, rounds: int, unit: str
) -> Comparison:
    """Print each contender's median, and its median ratio to `peer` within a round."""
    values: dict[str, list[float]] = {name: [] for name in contenders}
    for name in turns(list(contenders), rounds):
        values[name].append(rate := contenders[name]())
        if isinstance(rate, Rate):
            time.sleep(0.25)  # Lets its prefetching finish.
    return Comparison(title, unit, peer, values).show()
