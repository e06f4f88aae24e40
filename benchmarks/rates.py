"""How fast one contender is in one round."""

import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from benchmarks.usage import Cost, Meter

Touch = Callable[[Any], int]  # Uses a batch, and gives its number of samples.


class Rate(float):
    """Samples a second, what they cost, and the seconds that the first batch took."""

    cost: Cost
    start_up: float


def steady_rate(
    batches: Iterable[Any], touch: Touch, skip: int, count: int, seconds: float = 0
) -> Rate:
    """Over `count` batches from the middle of a pass, or the first multiple that takes `seconds`.

    Start-up and whatever was prefetched while idle go by untimed, in the first `skip` batches or
    the first quarter of `seconds`. Workers deliver in bursts, so `count` should span whole ones.
    """
    started, meter, source = time.perf_counter(), Meter(), iter(batches)
    touch(next(source))
    start_up = time.perf_counter() - started
    _consume(source, touch, skip, seconds / 4)
    meter.start()
    samples = _consume(source, touch, count, seconds)
    if not samples:
        raise RuntimeError("The pass ended before it could be timed.")
    rate = Rate(samples / meter.stop())
    rate.cost, rate.start_up = meter.cost(samples), start_up
    if isinstance(batches, Generator):
        batches.close()
    return rate


def repeated_rate(work: Callable[[], int], seconds: float) -> float:
    """Of work with nothing in the background, which gives the number of samples that it did."""
    started = time.perf_counter()
    samples = _consume(itertools.repeat(None), lambda _: work(), 1, seconds)
    return samples / (time.perf_counter() - started)


def duration(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def endless(epochs: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(epochs))


def _consume(source: Iterator[Any], touch: Touch, count: int, seconds: float) -> int:
    samples, deadline = 0, time.perf_counter() + seconds
    while more := sum(map(touch, itertools.islice(source, count))):
        samples += more
        if time.perf_counter() >= deadline:
            break
    return samples
