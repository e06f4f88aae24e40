"""The DALI graph on a GPU, whose results stay there."""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image

from raydl.core import schema
from raydl.core.failure import Failure, attempt
from raydl.errors import GpuError, describe
from raydl.imaging import ops
from raydl.imaging.backends.base import Job
from raydl.imaging.backends.graph import GraphBackend
from raydl.imaging.backends.reference import ReferenceBackend
from raydl.imaging.encoded import read_header
from raydl.imaging.picture import MASK, MASKS, DevicePixels, Picture, Pixels

_LARGEST_MEAN_DIFFERENCE = 3  # Of 255. Decoders differ in rounding, by about one.


class GpuBackend(GraphBackend):
    """`device` is torch's name for the GPU. With "cpu", DALI's CPU operators stand in."""

    def __init__(self, device: str, threads: int) -> None:
        super().__init__(torch.device(device).index, threads)
        self._device = device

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
            (ours,) = self._run([Job.of(picture)])
            (expected,) = ReferenceBackend(use_dali=False)._run([Job.of(picture)])
            difference = np.abs(ours.array.astype(int) - expected.array).mean()
        except Exception as error:
            raise GpuError(f"DALI cannot decode on {self._device}: {describe(error)}") from error
        if difference > _LARGEST_MEAN_DIFFERENCE:
            raise GpuError(
                f"A test image from {self._device} differs from the CPU's by {difference:.0f}."
            )

    def _run(self, jobs: list[Job]) -> list[Pixels]:
        if self._gpu is not None:  # Or torch would make a context on GPU 0 as well.
            torch.cuda.set_device(self._gpu)
        if jobs[0].mode in (MASK, MASKS):
            return super()._run(jobs)
        levels = [job.last_levels for job in jobs]  # Left for the consumer, as on the CPU.
        bare = [job._replace(passes=job.passes[:-1]) if job.last_levels else job for job in jobs]
        return list(map(DevicePixels, self._tensors(self._output(bare)), levels))

    def _tensors(self, output: Any) -> list[torch.Tensor]:
        if output.is_dense_tensor():
            tensors = list(torch.from_dlpack(output.as_tensor()).clone())
        else:
            tensors = [torch.from_dlpack(output[n]).clone() for n in range(len(output))]
        if tensors[0].is_cuda:  # DALI's next run may overwrite what they are copied from.
            torch.cuda.current_stream(self._device).synchronize()
        return tensors

    def _after_failing(self, job: Job, error: Exception) -> Pixels | Failure:
        """A failing GPU must not pass for bad data, so the CPU decides whether an image is bad."""
        if isinstance(attempt(ReferenceBackend()._run, [job]), Failure):
            return super()._after_failing(job, error)
        raise GpuError(
            f"{self._device} failed on a good image ({describe(error)}). If it lacks memory, use "
            'fewer readers, or Readers(device="cpu").'
        ) from error
