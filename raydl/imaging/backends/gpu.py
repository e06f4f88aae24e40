"""The DALI graph on a GPU, whose results stay there."""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image

from raydl.core import schema
from raydl.core.cuda import loading_stream, on_loading_stream
from raydl.core.failure import Failure, attempt
from raydl.errors import GpuError, describe
from raydl.imaging import ops
from raydl.imaging.backends.base import Job
from raydl.imaging.backends.graph import GraphBackend
from raydl.imaging.backends.reference import ReferenceBackend
from raydl.imaging.encoded import read_header
from raydl.imaging.picture import DevicePixels, Picture, Pixels

_LARGEST_MEAN_DIFFERENCE = 3  # Of 255. Decoders differ in rounding, by about one.


class GpuBackend(GraphBackend):
    name = "gpu"

    def __init__(self, device: str, threads: int) -> None:
        self._device = torch.device(device)
        super().__init__(self._device.index, threads)

    def check(self) -> None:
        """Raise unless a small JPEG comes out as it does on the CPU."""
        rows, columns = np.mgrid[:96, :128]
        gradients = np.dstack([2 * rows, 2 * columns, 255 - rows - columns]).astype(np.uint8)
        file = io.BytesIO()
        Image.fromarray(gradients).save(file, "JPEG", quality=90)
        steps = (
            ops.Crop(9, 5, 80, 100),
            ops.Resize(32, 48, "bilinear", True),
            ops.Flip(True, False),
        )
        picture = Picture(read_header(file.getvalue()), "RGB", (32, 48), schema.Image(3), steps)
        try:
            (ours,) = self.run([Job.of(picture)])
            (expected,) = ReferenceBackend(use_dali=False).run([Job.of(picture)])
            difference = np.abs(ours.array.astype(int) - expected.array).mean()
        except Exception as error:
            raise GpuError(f"DALI cannot decode on {self._device}: {describe(error)}") from error
        if difference > _LARGEST_MEAN_DIFFERENCE:
            raise GpuError(
                f"A test image from {self._device} differs from the CPU's by {difference:.0f}."
            )

    def run(self, jobs: list[Job]) -> list[Pixels]:
        if self._needs_the_cpu(jobs[0]):
            return super().run(jobs)
        levels = [job.last_levels for job in jobs]  # Left for the consumer, as on the CPU.
        bare = [job._replace(passes=job.passes[:-1]) if job.last_levels else job for job in jobs]
        output = self._output(bare)
        with on_loading_stream(self._device):
            tensors = self._tensors(output)
            self._synchronize()  # DALI's next run may overwrite what they are copied from.
        return list(map(DevicePixels, tensors, levels))

    def _tensors(self, output: Any) -> list[torch.Tensor]:
        if output.is_dense_tensor():
            return list(torch.from_dlpack(output.as_tensor()).clone())
        return [torch.from_dlpack(output[n]).clone() for n in range(len(output))]

    def _synchronize(self) -> None:
        loading_stream(self._device).synchronize()

    def _after_failing(self, job: Job, error: Exception) -> Pixels | Failure:
        """A failing GPU must not pass for bad data, so the CPU decides whether an image is bad."""
        if isinstance(attempt(ReferenceBackend().run, [job]), Failure):
            return super()._after_failing(job, error)
        raise GpuError(
            f"{self._device} failed on a good image ({describe(error)}). If it lacks memory, use "
            'fewer readers, or Readers(device="cpu").'
        ) from error
