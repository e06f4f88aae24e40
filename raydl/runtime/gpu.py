"""The parts of a reader that run on a GPU. They are imported only where they are used."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raydl.errors import GpuError, describe
from raydl.imaging import without_dali

if TYPE_CHECKING:
    from raydl.imaging.backends.base import Backend
    from raydl.runtime.transport.cuda_ipc import CudaMemory


@dataclass(frozen=True)
class Gpu:
    """Names a GPU, and makes what a reader needs on it."""

    name: str  # torch's, as the readers see it.

    def backend(self, threads: int) -> Backend:
        if without_dali.is_missing():
            raise GpuError("GPU readers need DALI: pip install nvidia-dali-cuda120")
        from raydl.imaging.backends.gpu import GpuBackend

        return GpuBackend(self.name, threads)

    def make_current(self) -> None:
        """Selects it in a reader's process, or torch would make a context on GPU 0 as well."""
        import torch

        with self._explained():
            torch.cuda.set_device(self.name)

    def memory(self) -> CudaMemory:
        import torch

        from raydl.core.cuda import loading_stream
        from raydl.runtime.transport.cuda_ipc import CudaMemory

        with self._explained():
            return CudaMemory(loading_stream(torch.device(self.name)))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (AssertionError, AttributeError, RuntimeError) as error:  # It depends on the build.
            raise GpuError(f"DALI cannot decode on {self.name}: {describe(error)}") from error
