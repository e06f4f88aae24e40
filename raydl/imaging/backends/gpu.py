"""The GPU back end: DALI decodes, crops and resizes JPEGs, and torch does the rest."""

import io
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from raydl.core import schema
from raydl.core.cuda import on_loading_stream, to_device, wait_for_loading
from raydl.core.failure import Failure, attempt
from raydl.core.timing import timed
from raydl.errors import GpuError, describe
from raydl.imaging import ops
from raydl.imaging.backends import dali, gpu_decoder, torch_passes
from raydl.imaging.backends.base import Backend, Job
from raydl.imaging.backends.reference import ReferenceBackend
from raydl.imaging.encoded import Encoded, read_header
from raydl.imaging.fusion import Frame
from raydl.imaging.jpeg import damage
from raydl.imaging.lazy_image import MASK, MASKS, DevicePixels, LazyImage, Pixels, on_host
from raydl.imaging.renderer import cpu_backend

_LARGEST_MEAN_DIFFERENCE = 3  # Of 255. Decoders differ in rounding, by about one.
_JPEG_LUMA = np.array([19595, 38470, 7471], np.int32)  # In 65,536ths.


class GpuBackend(Backend):
    """Renders on a GPU. On the device "cpu", it runs DALI's CPU operators and CPU tensors."""

    name = "gpu"
    images_a_run = gpu_decoder.IMAGES_A_RUN
    pixels_a_run = gpu_decoder.PIXELS_A_RUN

    def __init__(self, device: str, threads: int) -> None:
        super().__init__()
        self._device = torch.device(device)
        self._decoder = gpu_decoder.pipeline(self._device.index, threads)
        self._custom = dali.CustomOperators(self._device.index)
        self._cpu = cpu_backend()
        self._cpu.counts = self.counts

    def check(self) -> None:
        """Raises unless a small JPEG comes out as it does on the CPU."""
        rows, columns = np.mgrid[:96, :128]
        gradients = np.dstack([2 * rows, 2 * columns, 255 - rows - columns]).astype(np.uint8)
        file = io.BytesIO()
        Image.fromarray(gradients).save(file, "JPEG", quality=90)
        steps = (
            ops.Crop(9, 5, 80, 100),
            ops.Resize(32, 48, "bilinear", True),
            ops.Flip(True, False),
        )
        image = LazyImage(read_header(file.getvalue()), "RGB", (32, 48), schema.Image(3), steps)
        try:
            (ours,) = self.run([Job.of(image)])
            (expected,) = ReferenceBackend(use_dali=False).run([Job.of(image)])
            difference = np.abs(ours.array.astype(int) - expected.array).mean()
        except Exception as error:
            raise GpuError(f"DALI cannot decode on {self._device}: {describe(error)}") from error
        if difference > _LARGEST_MEAN_DIFFERENCE:
            raise GpuError(
                f"A test image from {self._device} differs from the CPU's by {difference:.0f}."
            )

    def run(self, jobs: list[Job]) -> list[Pixels]:
        if custom := jobs[0].custom:
            ready = self.render_jobs([job._replace(passes=job.passes[:-1]) for job in jobs])
            return self._custom.run(custom, list(map(_raising, ready)))
        route = _route(jobs[0])
        if route == "cpu":
            return self._cpu.run(list(map(_on_the_host, jobs)))
        with on_loading_stream(self._device):
            if route == "jpeg":
                images, first = self._decoded(jobs)
            elif route == "device":
                images = [job.origin.permute(2, 0, 1) for job in jobs]  # type: ignore[union-attr]
                first = [_unless_whole(job.frame, job.origin_size) for job in jobs]
            else:
                images = self._uploaded(jobs)
                first = [[]] * len(jobs)
            # The last change of levels is left for the consumer, as on the CPU.
            rest = [job.passes[:-1] if job.last_levels else job.passes for job in jobs]
            results = torch_passes.run(images, list(map(list.__add__, first, rest)))
        return [
            DevicePixels(image.permute(1, 2, 0), job.last_levels)
            for image, job in zip(results, jobs, strict=True)
        ]

    def _signature(self, job: Job) -> Hashable:
        if job.custom:
            return id(job.custom.define)
        return _route(job), job.mode, job.is_for_dali

    def _pixels(self, job: Job) -> int:
        """Views of one decoded image take only their own room."""
        area = job.frame.window if job.jpeg is None else job.frame.needed()
        made = job.frame.size[0] * job.frame.size[1]
        return made if _route(job) == "device" else max(area.height * area.width, made)

    def _decoded(self, jobs: list[Job]) -> tuple[list[torch.Tensor], list[list[ops.Op]]]:
        """Decodes the JPEGs. Returns the images, and what is left to do of their frames."""
        frames, left = zip(*(_divided(job.frame) for job in jobs), strict=True)
        jpegs = [job.jpeg or b"" for job in jobs]
        inputs = gpu_decoder.inputs(jpegs, list(frames))
        with timed(self.counts, "decode"):
            for jpeg in jpegs:  # A GPU's decoder does not tell.
                damage.require_intact(jpeg)
            output = self._decoder.run(inputs)
            batches = [self._own_copy(each, jobs[0].mode) for each in _tensors(output)]
            wait_for_loading(self._device)  # DALI may then use its memory again.
        return [image for batch in batches for image in batch.unbind()], list(left)

    def _own_copy(self, images: torch.Tensor, mode: str) -> torch.Tensor:
        if mode == "L":
            weighted = images * to_device(_JPEG_LUMA, self._device).view(3, 1, 1)
            return ((weighted.sum(1, keepdim=True) + (1 << 15)) >> 16).to(torch.uint8)
        return images.flip(1) if mode == "BGR" else images.clone()

    def _uploaded(self, jobs: list[Job]) -> list[torch.Tensor]:
        """What starts on the host is cropped and resized there, so that less travels."""
        framed = self._cpu.run([job._replace(passes=[], slot=None) for job in jobs])
        return [to_device(each.array.transpose(2, 0, 1), self._device) for each in framed]

    def _after_failing(self, job: Job, error: Exception) -> Pixels | Failure:
        """A failing GPU must not pass for bad data, so the CPU decides whether an image is bad."""
        if isinstance(attempt(ReferenceBackend().run, [_on_the_host(job)]), Failure):
            return super()._after_failing(job, error)
        raise GpuError(
            f"{self._device} failed on a good image ({describe(error)}). If it lacks memory, use "
            'fewer readers, or Readers(device="cpu").'
        ) from error


def _route(job: Job) -> str:
    """Says how a job runs: on the "cpu", or from a "jpeg", an "upload" or the "device"."""
    is_on_device = schema.is_tensor(job.origin)
    passes = [job.frame, *job.passes] if is_on_device else job.passes
    is_deep = job.origin.dtype == "uint16"
    # Masks and 16-bit images come in dtypes that torch can do little with.
    if job.mode in (MASK, MASKS) or is_deep or not all(map(torch_passes.can_run, passes)):
        return "cpu"
    if is_on_device:
        return "device"
    resize = job.frame.resize
    is_lacking = resize and not (gpu_decoder.can_resize(resize) or torch_passes.can_run(job.frame))
    return "upload" if job.jpeg is None or is_lacking else "jpeg"


def _divided(frame: Frame) -> tuple[Frame, list[ops.Op]]:
    """Divides a frame into DALI's part, and the passes that torch runs after that."""
    if frame.resize and not gpu_decoder.can_resize(frame.resize):
        window = frame.window
        rest = replace(frame, window=ops.Crop(0, 0, window.height, window.width))
        return Frame(window), [rest]
    if frame.transposed:
        return frame, [replace(Frame.whole(frame.size), transposed=True)]
    return frame, []


def _unless_whole(frame: Frame, size: ops.Size) -> list[ops.Op]:
    return [] if frame == Frame.whole(size) else [frame]


def _tensors(output: dali.TensorList) -> Iterator[torch.Tensor]:
    """Yields NCHW batches over DALI's memory."""
    if output.is_dense_tensor():
        yield torch.from_dlpack(output.as_tensor())
    else:
        yield from (torch.from_dlpack(output[number])[None] for number in range(len(output)))


def _on_the_host(job: Job) -> Job:
    passes = [
        replace(op, other=on_host(op.other)) if isinstance(op, ops.Mix) else op for op in job.passes
    ]
    origin = job.origin if isinstance(job.origin, Encoded) else on_host(job.origin)
    return job._replace(origin=origin, passes=passes, slot=None)


def _raising(result: Pixels | Failure) -> Pixels:
    if isinstance(result, Failure):
        raise result.error
    return result
