"""Spreads a batch's pictures over a reader's threads, or gives them to its GPU."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from raydl.core.failure import Failure
from raydl.imaging import caching
from raydl.imaging.cache import Cache
from raydl.imaging.picture import Picture, Pixels
from raydl.runtime.setup import ReaderConfig

if TYPE_CHECKING:
    from raydl.imaging.backends.base import Backend

_FEWEST_A_THREAD = 4


class Renderer:
    def __init__(self, setup: ReaderConfig, cache: Cache | None) -> None:
        self.counts: Counter[str] = Counter()
        self._setup, self._cache = setup, cache
        self._renderers: list[Any] = []
        self._pool = ThreadPoolExecutor(setup.threads, "raydl-render")

    def __call__(self, pictures: list[Picture]) -> list[Pixels | Failure]:
        threads = 1 if self._setup.gpu else self._setup.threads  # There, DALI has the threads.
        count = max(min(threads, len(pictures) // _FEWEST_A_THREAD), 1)
        self._make_renderers(count)
        # After Ctrl-C, threads may still be using these renderers. The next call makes new ones.
        renderers, self._renderers = self._renderers, []
        spread = map if count == 1 else self._pool.map
        shares = list(spread(self._render, renderers, [pictures[n::count] for n in range(count)]))
        for renderer in renderers[:count]:
            renderer.counts["decode_seconds"] /= count  # The threads ran side by side.
            self.counts.update(renderer.counts)
            renderer.counts.clear()
        self._renderers = renderers
        return [shares[n % count][n // count] for n in range(len(pictures))]

    def check_gpu(self) -> None:
        if self._setup.gpu:
            self._make_renderers(1)
            self._renderers[0].check()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._renderers, self._cache = [], None

    def _render(self, renderer: "Backend", pictures: list[Picture]) -> list[Pixels | Failure]:
        if self._cache:
            pictures = caching.through(self._cache, pictures, renderer.render, renderer.counts)
        return renderer.render(pictures)

    def _make_renderers(self, count: int) -> None:
        """Only when there are pictures, so that tables never pay for importing torch and DALI."""
        while len(self._renderers) < count:
            if self._setup.gpu:
                from raydl.imaging.backends.gpu import GpuBackend

                self._renderers.append(GpuBackend(self._setup.gpu, self._setup.threads))
            else:
                from raydl.imaging.backends.reference import ReferenceBackend

                self._renderers.append(ReferenceBackend(self._setup.use_dali))
