"""The reference back end: DALI decodes just the window, and torch or NumPy does each pass."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from raydl.core.timing import timed
from raydl.imaging import ops, without_dali
from raydl.imaging.backends import kernels
from raydl.imaging.backends.base import Backend, Job
from raydl.imaging.encoded import Encoded
from raydl.imaging.fusion import Frame
from raydl.imaging.jpeg import damage
from raydl.imaging.lazy_image import Pixels

if TYPE_CHECKING:
    from raydl.imaging.backends import dali


class ReferenceBackend(Backend):
    name = "reference"

    def __init__(self, use_dali: bool = True) -> None:
        super().__init__()
        self._use_dali = use_dali
        self._decoders: dict[str, dali.FedPipeline] = {}
        self._custom: dali.CustomOperators | None = None

    def _signature(self, job: Job) -> Hashable:
        return job.is_for_dali and job.mode, job.custom and id(job.custom.define)

    def run(self, jobs: list[Job]) -> list[Pixels]:
        if custom := jobs[0].custom:
            return self._run_custom(jobs, custom)
        if not (self._use_dali and jobs[0].is_for_dali) or without_dali.is_missing():
            return [self._finish(job, self._window(job)) for job in jobs]
        jpegs = [job.jpeg or b"" for job in jobs]
        regions = list(map(_region, jobs))
        decoded = self._decode(jobs[0].mode, jpegs, regions)
        results = []
        for number, (job, region) in enumerate(zip(jobs, regions, strict=True)):
            borrowed = np.asarray(decoded[number])
            pixels = self._finish(job, _as_window(borrowed, region, job.frame.window))
            if np.may_share_memory(pixels.array, borrowed):  # DALI's next run overwrites it.
                pixels.array = pixels.array.copy(order="K")
            results.append(pixels)
        return results

    def _finish(self, job: Job, window: np.ndarray) -> Pixels:
        return self._finish_passes(job, self._finish_frame(job.frame, window))

    def _finish_passes(self, job: Job, pixels: np.ndarray) -> Pixels:
        """Runs all that follows the first frame."""
        if levels := job.last_levels:
            return Pixels(self._run_passes(job.passes[:-1], pixels), levels)
        return Pixels(self._run_passes(job.passes, pixels), mode=job.mode)

    def _run_passes(self, passes: list[ops.Op], pixels: np.ndarray) -> np.ndarray:
        for op in passes:
            if isinstance(op, Frame):
                pixels = self._finish_frame(op, op.window.cut(pixels))
            else:
                pixels = kernels.run(op, pixels)
        return pixels

    def _finish_frame(self, frame: Frame, window: np.ndarray) -> np.ndarray:
        return kernels.finish_frame(frame, window)

    def _decode(self, mode: str, jpegs: list[bytes], windows: list[ops.Crop]) -> "dali.TensorList":
        from raydl.imaging.backends import dali

        if mode not in self._decoders:
            self._decoders[mode] = dali.FedPipeline(partial(dali.decode_regions, mode))
        with timed(self.counts, "decode"):
            for jpeg in jpegs:
                damage.require_intact(jpeg)
            return self._decoders[mode].run(dali.region_inputs(jpegs, windows))

    def _window(self, job: Job) -> np.ndarray:
        if isinstance(job.origin, np.ndarray):
            return job.window_pixels()
        with timed(self.counts, "decode"):
            if job.origin.dtype == "uint16" and self._use_dali:
                return job.frame.window.cut(_decode_16_bits(job.origin, job.mode))
            return job.window_pixels()

    def _run_custom(self, jobs: list[Job], custom: ops.Custom) -> list[Pixels]:
        from raydl.imaging.backends import dali

        self._custom = self._custom or dali.CustomOperators()
        ready = self.run([job._replace(passes=job.passes[:-1]) for job in jobs])
        return self._custom.run(custom, ready)


def _decode_16_bits(file: Encoded, mode: str) -> np.ndarray:
    if without_dali.is_missing():
        return without_dali.decode_16_bits(file, mode)
    from raydl.imaging.backends import dali

    return dali.decode_16_bits(file, mode)


def _region(job: Job) -> ops.Crop:
    """Returns the region to decode. It is the whole image where pixels would depend on it.

    libjpeg smooths over damage in a progressive file, and blends no chroma in a lone column.
    """
    needed = job.frame.needed()
    is_progressive = isinstance(job.origin, Encoded) and job.origin.is_progressive
    if is_progressive or needed.width == 1:
        return ops.Crop(0, 0, *job.origin_size)
    return needed


def _as_window(pixels: np.ndarray, region: ops.Crop, window: ops.Crop) -> np.ndarray:
    if region == window:
        return pixels
    if region.height * region.width > window.height * window.width:
        return window.cut(pixels)
    # The resize must see the whole window, to weigh pixels alike. What is left unset is trimmed.
    whole = np.empty((window.height, window.width, pixels.shape[2]), pixels.dtype)
    within_window = replace(region, top=region.top - window.top, left=region.left - window.left)
    within_window.cut(whole)[:] = pixels
    return whole
