"""Spreads a batch's pictures over a reader's threads, or gives them to its GPU."""

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from raydl.failure import Failure
from raydl.transforms.pixels.picture import Picture, Pixels

if TYPE_CHECKING:
    from raydl.transforms.pixels.renderer import Renderer

_FEWEST_A_THREAD = 4


class Rendering:
    def __init__(self, threads: int, gpu: str | None) -> None:
        self._threads = threads
        self._on_gpu = None
        if gpu:
            from raydl.transforms.pixels.gpu import GpuRenderer

            self._on_gpu = GpuRenderer(gpu, threads)
        self._renderers: list[Renderer] = []
        self._pool = ThreadPoolExecutor(threads, "raydl-render")

    def __call__(self, pictures: list[Picture]) -> list[Pixels | Failure]:
        if self._on_gpu:
            return self._on_gpu.render(pictures)
        from raydl.transforms.pixels.cpu import CpuRenderer  # Tables never pay for DALI's import.

        count = max(min(self._threads, len(pictures) // _FEWEST_A_THREAD), 1)
        self._renderers += [CpuRenderer() for _ in range(count - len(self._renderers))]
        if count == 1:
            return self._renderers[0].render(pictures)
        # After Ctrl-C, threads may still be using these renderers. The next call makes new ones.
        renderers, self._renderers = self._renderers, []
        futures = [self._pool.submit(renderers[n].render, pictures[n::count]) for n in range(count)]
        shares = [future.result() for future in futures]
        self._renderers = renderers
        return [shares[n % count][n // count] for n in range(len(pictures))]

    def check_gpu(self) -> None:
        if self._on_gpu:
            self._on_gpu.check()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._renderers, self._on_gpu = [], None
