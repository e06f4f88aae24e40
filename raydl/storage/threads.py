"""Many files at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")
_THREADS = 16


def in_parallel(work: Callable[[T], R], items: Sequence[T], title: str | None = None) -> list[R]:
    """With a title, work that takes over a second shows a progress bar."""
    if len(items) == 1:
        return [work(items[0])]
    pool = ThreadPoolExecutor(_THREADS, "raydl-list")
    try:
        results = pool.map(work, items)
        return list(tqdm(results, title, len(items), unit="file", delay=1) if title else results)
    finally:
        pool.shutdown(cancel_futures=True)
