"""Spreads a batch's images over a reader's threads, each with a back end of its own."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from raydl.core.failure import Failure
from raydl.imaging import native
from raydl.imaging.backends.base import Backend
from raydl.imaging.backends.native import NativeBackend
from raydl.imaging.backends.reference import ReferenceBackend
from raydl.imaging.cache import decoded_images
from raydl.imaging.cache.store import Cache
from raydl.imaging.lazy_image import LazyImage, Pixels

_FEWEST_IMAGES_PER_THREAD = 4


def cpu_backend(use_dali: bool = True) -> Backend:
    if native.IS_BUILT:
        return NativeBackend(use_dali)
    return ReferenceBackend(use_dali)


class Renderer:
    """Renders images on threads. Back ends are made when first needed, as a GPU's take memory."""

    def __init__(self, make: Callable[[], Backend], threads: int, cache: Cache | None) -> None:
        self.counts: Counter[str] = Counter()
        self._make = make
        self._threads = threads
        self._cache = cache
        self._backends: list[Backend] = []
        self._pool = ThreadPoolExecutor(threads, "raydl-render")

    @property
    def backend_name(self) -> str | None:
        return self._backends[0].name if self._backends else None

    def __call__(self, images: list[LazyImage]) -> list[Pixels | Failure]:
        fewest = 1 if images and images[0].is_clip else _FEWEST_IMAGES_PER_THREAD
        count = max(min(self._threads, len(images) // fewest), 1)
        # After Ctrl-C, threads may still be using these. The next call then makes new ones.
        backends = self._at_least(count)
        self._backends = []
        spread = map if count == 1 else self._pool.map
        shares = list(spread(self._render, backends, [images[n::count] for n in range(count)]))
        for backend in backends[:count]:
            backend.counts["decode_seconds"] /= count  # type: ignore[assignment]
            self.counts.update(backend.counts)
            backend.counts.clear()
        self._backends = backends
        return [shares[n % count][n // count] for n in range(len(images))]

    def check(self) -> None:
        self._at_least(1)[0].check()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._backends = []
        self._cache = None

    def _render(self, backend: Backend, images: list[LazyImage]) -> list[Pixels | Failure]:
        if self._cache:
            images = decoded_images.with_cached_pixels(
                self._cache, images, backend.render, backend.counts
            )
        return backend.render(images)

    def _at_least(self, count: int) -> list[Backend]:
        self._backends += [self._make() for _ in range(count - len(self._backends))]
        return self._backends
