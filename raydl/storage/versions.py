"""Tells whether files have changed, without reading them."""

from collections import ChainMap, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from raydl.storage.fetcher import Span
from raydl.storage.stores import CONNECTIONS, Entry, Store, Version

# An answer must outlast any bytes that were fetched ahead beside it, or it could be taken for
# theirs when it is newer. A reader starts twice in a call, and bytes are kept for two calls.
_STARTS_KEPT = 6
Files = Sequence[Sequence[Span]]  # Those of each sample.


class Versions:
    """Slow stores are asked ahead of need, and many at once."""

    def __init__(self, is_slow: Callable[[Store], bool]) -> None:
        self._is_slow = is_slow
        self._pool = ThreadPoolExecutor(CONNECTIONS, "raydl-version")
        self._asked: deque[dict[Span, Future[Version]]] = deque(maxlen=_STARTS_KEPT)

    def start(self, samples: Files) -> None:
        self._asked.append({})
        self._ask(samples)

    def of(self, samples: Files) -> list[list[Version]]:
        asked = self._ask(samples)

        def version(span: Span) -> Version:
            return asked[span].result() if span in asked else _version(span)

        return [list(map(version if asked else _version, own)) for own in samples]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, samples: Files) -> dict[Span, Future[Version]]:
        known = ChainMap(*reversed(self._asked))
        slow = {span for own in samples for span in own if self._is_slow(span.file.store)}
        known.update({s: self._pool.submit(_version, s) for s in slow if s not in known})
        return {span: known[span] for span in slow}


def _version(span: Span) -> Version:
    store, path, size, modified = span.file
    return store.version(Entry(path, size, modified), in_parts=span.length is not None)
