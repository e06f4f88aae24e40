"""What one reader keeps between batches. Sources themselves never change, so readers share them."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from raydl.core.buffers import BufferPool
from raydl.readers import Readers, disk_cache_bytes
from raydl.storage.access import Storage
from raydl.storage.disk_cache import DiskCache
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.lazy_file import LazyFile
from raydl.storage.retries import RetryPolicy

T = TypeVar("T")
CHUNK_BYTES_KEPT = 1 << 30
LOADS_AT_ONCE = 8


@dataclass
class _Held:
    chunk: Future[Any]  # An Arrow table, or anything else that has `nbytes`.
    last_used: int | None = None  # The steps read by the end of that call. None during it.
    size: int = 0


class ReadContext(Storage):
    """Reads under way, and decoded chunks.

    When chunks are read in windows of `window_steps` steps, one that a whole window has not touched
    is finished with. In any other order, the most recent are kept, up to a fixed size.
    """

    def __init__(
        self,
        window_steps: int | None = None,
        retries: RetryPolicy | None = None,
        readers: Readers | None = None,
    ) -> None:
        size = disk_cache_bytes(readers) if readers else 0
        cache = DiskCache(readers.disk_cache_dir, size) if readers and size else None
        super().__init__(Fetcher(retries, cache))
        self.retries = self.fetcher.retries
        self.window_steps = window_steps
        # A source may leave these as `LazyFile`s, or those of `Traits.clip_fields` as lazy clips.
        self.lazy_fields: Collection[str] = ()
        self.buffers = BufferPool(0)  # Rows that are gathered into these travel with no copy.
        self.buffers_for_reads = BufferPool(0)  # The same, unless what is read stays in a lane.
        self.may_narrow = False  # See `Data.wide_dtypes`.
        self.shares_process = True  # With a training loop, whose random generators must not change.
        self.as_returned = False  # Whether samples go to `collate` as the user's code made them.
        self.is_a_trial = readers is None
        self.counts: Counter[str] = Counter()  # What a source has to add to `stats()`.
        self._entered: set[Hashable] = set()
        self._exits = ExitStack()
        # If set, it is told of each sample before work on it, to find one that ends the process.
        self.marker: Callable[[int | None, int], int] | None = None
        # Each thread's heap keeps what it has freed, so many threads are only for slow storage.
        self._pools = {
            remote: ThreadPoolExecutor(LOADS_AT_ONCE if remote else 1, "raydl-chunk")
            for remote in (False, True)
        }
        self._chunks: OrderedDict[Hashable, _Held] = OrderedDict()
        self._bytes = 0
        self._steps_read = 0

    def marked(self, indices: np.ndarray, work: Callable[[slice], T]) -> T:
        """`work` on all rows. With a marker, it first tries them in the parts that it allows."""
        if self.marker:
            stop = 0
            while (start := stop) < len(indices):
                stop += self.marker(int(indices[start]), len(indices) - start)
                work(slice(start, stop))
            self.marker(None, 1)
        return work(slice(None))

    def files(self, field: str, spans: Sequence[Span]) -> Sequence[bytes | LazyFile | Exception]:
        """The values of a field. A file that is missing or has changed gives its error."""
        if field in self.lazy_fields:
            return [LazyFile(span, self.fetcher) for span in spans]
        return self.fetcher.read_each(spans)

    def enter_once(self, name: Hashable, manager: AbstractContextManager[None]) -> None:
        """Stays within the first `manager` of this name until the context is closed."""
        if name not in self._entered:
            self._entered.add(name)
            self._exits.enter_context(manager)

    def start_chunk(self, name: Hashable, load: Callable[[], pa.Table], remote: bool) -> None:
        if name not in self._chunks:
            self._chunks[name] = _Held(self._pools[remote].submit(load))
        self._mark_as_in_use(name)

    def load_chunk(self, name: Hashable, load: Callable[[], object]) -> None:
        """Does what `start_chunk` does, but at once and in this thread."""
        if name not in self._chunks:
            loaded: Future[object] = Future()
            loaded.set_result(load())
            self._chunks[name] = _Held(loaded)
        self._mark_as_in_use(name)

    def _mark_as_in_use(self, name: Hashable) -> None:
        self._chunks[name].last_used = None
        self._chunks.move_to_end(name)

    def chunk(self, name: Hashable) -> Any:
        """A chunk that was started."""
        held = self._chunks[name]
        try:
            chunk = held.chunk.result()
        except Exception:
            del self._chunks[name]  # The next batch tries again.
            raise
        if not held.size:
            held.size = chunk.nbytes
            self._bytes += held.size
        return chunk

    def trim(self) -> None:
        while self._chunks:
            oldest = next(iter(self._chunks.values()))
            if self.window_steps is None:
                if self._bytes <= CHUNK_BYTES_KEPT or len(self._chunks) == 1:
                    return
            elif (
                oldest.last_used is None or self._steps_read - oldest.last_used <= self.window_steps
            ):
                return
            self._bytes -= self._chunks.popitem(last=False)[1].size

    def forget_chunks(self) -> None:
        self._chunks.clear()
        self._bytes = 0
        self.fetcher.next_round()

    def end_call(self, steps: int) -> None:
        self._steps_read += steps
        for held in reversed(self._chunks.values()):
            if held.last_used is not None:
                break
            held.last_used = self._steps_read
        self.trim()
        self.fetcher.next_round()

    def take_counts(self) -> dict[str, int]:
        """Since the last time."""
        retries, self.retries.count = self.retries.count, 0
        counts = {**self.fetcher.take_counts(), **self.counts, "retries": retries}
        self.counts.clear()
        return counts

    def close(self) -> None:
        self._exits.close()
        super().close()
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        self._chunks.clear()
