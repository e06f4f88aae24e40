"""The tuned CPU path: DALI decodes just the window, and the fastest kernel does each pass."""

from collections.abc import Hashable
from functools import partial

import numpy as np

from raydl.transforms.pixels import dali, kernels, ops
from raydl.transforms.pixels.picture import Pixels
from raydl.transforms.pixels.renderer import Job, Renderer


class CpuRenderer(Renderer):
    def __init__(self) -> None:
        self._decoders = {
            mode: dali.FedPipeline(partial(dali.decode_regions, mode))
            for mode in dali.COLOUR_SPACES
        }

    def _signature(self, job: Job) -> Hashable:
        return job.jpeg is not None and job.mode

    def _run(self, jobs: list[Job]) -> list[Pixels]:
        jpegs = [jpeg for job in jobs if (jpeg := job.jpeg) is not None]
        if not jpegs:
            return [_finish(job, job.window_pixels()) for job in jobs]
        windows = [job.frame.window for job in jobs]
        decoded = self._decoders[jobs[0].mode].run(dali.region_inputs(jpegs, windows))
        results = []
        for number, job in enumerate(jobs):
            borrowed = np.asarray(decoded[number])
            pixels = _finish(job, borrowed)
            if np.may_share_memory(pixels.array, borrowed):  # DALI's next run overwrites it.
                pixels = _finish(job, borrowed.copy())
            results.append(pixels)
        return results


def _finish(job: Job, window: np.ndarray) -> Pixels:
    pixels = kernels.finish_frame(job.frame, window)
    for op in job.passes:
        if op is job.passes[-1] and isinstance(op, ops.Levels):
            return Pixels(pixels, op)
        pixels = kernels.run(op, pixels)
    return Pixels(pixels)
