"""Interleaved rounds, so that a machine's moods fall on every contender alike."""

import logging
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ray

CORES = len(os.sched_getaffinity(0))


def start_ray(**options: Any) -> None:
    ray.init(include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False, **options)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def steady_rate(
    batches: Iterable[Any], touch: Callable[[Any], int], skip: int, count: int
) -> float:
    """Samples a second over `count` batches from the middle of a pass, which is then finished.

    Skipping the first batches leaves out both start-up and whatever was prefetched while idle.
    """
    samples, started, ended = 0, 0.0, 0.0
    for number, batch in enumerate(batches, 1):
        rows = touch(batch)
        if number == skip:
            started = time.perf_counter()
        elif skip < number <= skip + count:
            samples += rows
            ended = time.perf_counter()
    return samples / (ended - started)


def whole_rate(batches: Iterable[Any], touch: Callable[[Any], int]) -> float:
    """Samples a second over a whole pass."""
    started = time.perf_counter()
    return sum(map(touch, batches)) / (time.perf_counter() - started)


def compare(
    title: str, contenders: Mapping[str, Callable[[], float]], peer: str, rounds: int, unit: str
) -> None:
    """Print each contender's median rate, and its median ratio to `peer` within a round."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for number in range(rounds):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            rates[name].append(contenders[name]())
            time.sleep(0.5)  # Lets its prefetching finish.
    print(f"\n{title}: {unit}, median of {rounds} rounds on {CORES} cores")
    for name, own in rates.items():
        ratio = statistics.median(a / b for a, b in zip(own, rates[peer], strict=True))
        spread = f"({min(own):,.0f} to {max(own):,.0f})"
        print(f"  {name:40}{statistics.median(own):12,.0f} {spread:28}{ratio:6.2f}x", flush=True)
