"""Interleaved rounds, so that a machine's moods fall on every contender alike."""

import logging
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from benchmarks.usage import Cost, Meter

CORES = len(os.sched_getaffinity(0))


@dataclass
class Comparison:
    title: str
    unit: str
    peer: str
    values: dict[str, list[float]]  # One a round.
    costs: dict[str, list[Cost]]

    def ratio(self, name: str) -> float:
        pairs = zip(self.values[name], self.values[self.peer], strict=True)
        return statistics.median(ours / theirs for ours, theirs in pairs)

    def cost(self, name: str) -> Cost | None:
        own = self.costs.get(name)
        return Cost(*map(statistics.median, zip(*own, strict=True))) if own else None

    def show(self) -> "Comparison":
        rounds = len(self.values[self.peer])
        print(f"\n{self.title}: {self.unit}, median of {rounds} rounds on {CORES} cores")
        for name, own in self.values.items():
            spread = f"({number(min(own))} to {number(max(own))})"
            median = number(statistics.median(own))
            line = f"  {name:36}{median:>12} {spread:26}{self.ratio(name):6.2f}x"
            if cost := self.cost(name):
                line += f"{number(cost.microseconds):>10} µs of CPU each{cost.megabytes:8,.0f} MB"
            print(line, flush=True)
        return self


class Rate(float):
    """Samples a second, and what they cost."""

    cost: Cost


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def start_ray(**options: Any) -> None:
    ray.init(include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False, **options)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def steady_rate(batches: Iterable[Any], touch: Callable[[Any], int], skip: int, count: int) -> Rate:
    """Over `count` batches from the middle of a pass, which is then finished.

    Skipping the first batches leaves out both start-up and whatever was prefetched while idle.
    """
    samples, meter = 0, Meter()
    for number, batch in enumerate(batches, 1):
        rows = touch(batch)
        if number == skip:
            meter.start()
        elif skip < number <= skip + count:
            samples += rows
        if number == skip + count:
            rate = Rate(samples / meter.stop())
            rate.cost = meter.cost(samples)
    return rate


def whole_rate(batches: Iterable[Any], touch: Callable[[Any], int]) -> float:
    """Samples a second over a whole pass."""
    started = time.perf_counter()
    return sum(map(touch, batches)) / (time.perf_counter() - started)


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
        values[name].append(contenders[name]())
        time.sleep(0.5)  # Lets its prefetching finish.
    costs = {name: [v.cost for v in own if isinstance(v, Rate)] for name, own in values.items()}
    return Comparison(title, unit, peer, values, costs).show()
