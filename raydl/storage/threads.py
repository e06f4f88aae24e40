"""Many files at once."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")
_THREADS = 16
_MOST_ANSWERS = 1 << 16


def in_parallel(
    work: Callable[[T], R], items: Sequence[T], title: str | None = None, threads: int = _THREADS
) -> list[R]:
    """With a title, work that takes over a second shows a progress bar."""
    if len(items) == 1:
        return [work(items[0])]
    pool = ThreadPoolExecutor(threads, "raydl-list")
    try:
        results = pool.map(work, items)
        return list(tqdm(results, title, len(items), unit="file", delay=1) if title else results)
    finally:
        pool.shutdown(cancel_futures=True)


class SharedAnswers(Generic[R]):
    """Remembers answers, and lets only one thread ask for each. A pickled copy starts empty."""

    def __init__(self) -> None:
        self._slots: dict[Hashable, tuple[threading.Lock, list[R]]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return SharedAnswers, ()

    def get(self, question: Hashable, ask: Callable[[], R]) -> R:
        if len(self._slots) >= _MOST_ANSWERS:
            self.clear()
        lock, answers = self._slots.setdefault(question, (threading.Lock(), []))
        with lock:
            if not answers:
                answers.append(ask())
            return answers[0]

    def put(self, question: Hashable, answer: R) -> None:
        self._slots[question] = (threading.Lock(), [answer])

    def drop(self, question: Hashable, answer: R) -> None:
        """Forgets an answer, unless another thread has already replaced it."""
        slot = self._slots.get(question)
        if slot and slot[1] == [answer]:
            self._slots.pop(question, None)

    def clear(self) -> None:
        self._slots.clear()
