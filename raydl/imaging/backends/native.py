"""The native back end: one compiled call decodes, crops, resizes and flips a whole batch.

What it declines is decoded as in the reference back end, which so decides what a bad sample is.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from raydl.imaging import native, ops
from raydl.imaging.backends import kernels
from raydl.imaging.backends.base import Job
from raydl.imaging.backends.native_passes import Canvas, warp
from raydl.imaging.backends.reference import ReferenceBackend
from raydl.imaging.encoded import CHANNELS, Encoded, is_decoded_whole
from raydl.imaging.fusion import Frame
from raydl.imaging.jpeg import damage, indexes
from raydl.imaging.lazy_image import Pixels

if TYPE_CHECKING:
    from raydl._native import Jpeg, Task


class _Started(NamedTuple):
    task: Task  # The part of a job that the compiled call does.
    rest: Job  # What is left of the job after that.
    out: np.ndarray  # Where the task puts its result.
    key: bytes  # That of its file's index, if it has a file.


class NativeBackend(ReferenceBackend):
    name = "native"

    def run(self, jobs: list[Job]) -> list[Pixels]:
        if jobs[0].custom:
            return super().run(jobs)
        started = {n: each for n, job in enumerate(jobs) if (each := self._start(job))}
        tasks = [each.task for each in started.values()]
        declined, new_indexes, seconds = native.kernels().render(tasks)
        self.counts["decode_seconds"] += seconds  # type: ignore[assignment]
        numbers = list(started)
        for place, index in new_indexes.items():
            indexes.of_process.add(started[numbers[place]].key, index)
        for place in declined:
            del started[numbers[place]]

        left = [job for number, job in enumerate(jobs) if number not in started]
        others = iter(super().run(left) if left else ())
        return [
            self._complete(started[number]) if number in started else next(others)
            for number in range(len(jobs))
        ]

    def _start(self, job: Job) -> _Started | None:
        """Plans the compiled part of a job. Returns `None` if it has none."""
        frame = job.frame
        passes = job.passes
        origin = job.origin
        source: Jpeg | np.ndarray
        key = b""
        if isinstance(origin, Encoded):
            if job.jpeg is None and not _can_shrink(origin, job.mode):
                return None
            key = indexes.key_of(origin.data)
            source = (origin.data, origin.shrink, job.mode == "BGR", indexes.of_process.get(key))
            channels = CHANNELS[job.mode]
        elif native.can_read(origin) and (frame.resize or job.slot) and not _is_nearest(frame):
            source = origin
            channels = origin.shape[2]
        else:
            return None

        if _is_nearest(frame):
            rest = replace(frame, window=ops.Crop(0, 0, frame.window.height, frame.window.width))
            frame = Frame(frame.window)
            passes = [rest, *passes]
        elif frame.transposed:
            passes = [replace(Frame.whole(frame.size), transposed=True), *passes]
        shape = (*frame.size, channels)
        out = None
        levels = None
        if len(passes) > 1 and isinstance(passes[0], ops.Levels):  # The last is the consumer's.
            levels = passes[0]
            passes = passes[1:]
        elif job.slot and (not passes or (len(passes) == 1 and isinstance(passes[0], ops.Levels))):
            out = job.slot.stack.row(job.slot.row, shape)
        slot = None if out is None else job.slot
        if out is None:
            out = ops.empty_planes(shape, np.float32 if levels else np.uint8)
        if passes is not job.passes or slot is not job.slot:
            job = job._replace(passes=passes, slot=slot)
        return _Started(native.task(source, frame, out, levels), job, out, key)

    def _complete(self, started: _Started) -> Pixels:
        job = started.rest
        pixels = started.out
        if job.slot:
            return Pixels(pixels, job.last_levels, job.mode, job.slot)
        return self._finish_passes(job, pixels)

    def _run_passes(self, passes: list[ops.Op], pixels: np.ndarray) -> np.ndarray:
        canvas = None
        for op in passes:
            if Canvas.takes(op, canvas.shape if canvas else pixels.shape, pixels.dtype):
                canvas = canvas or Canvas(pixels)
                canvas.run(op)
                continue
            if canvas:
                pixels = canvas.pixels
                canvas = None
            can_warp = pixels.dtype in (np.uint8, np.float32) and pixels.size > 0
            if isinstance(op, ops.Affine) and can_warp:
                pixels = warp(op, pixels)
            else:
                pixels = super()._run_passes([op], pixels)
        return canvas.pixels if canvas else pixels

    def _finish_frame(self, frame: Frame, window: np.ndarray) -> np.ndarray:
        if not frame.resize or _is_nearest(frame) or window.dtype != np.uint8:
            return kernels.finish_frame(frame, window)
        source = window if native.can_read(window) else np.ascontiguousarray(window)
        whole = replace(frame, window=ops.Crop(0, 0, *window.shape[:2]))
        out = ops.empty_planes((*frame.size, window.shape[2]), np.uint8)
        native.kernels().render([native.task(source, whole, out)])
        return out.transpose(1, 0, 2) if frame.transposed else out


def _can_shrink(file: Encoded, mode: str) -> bool:
    """Returns whether libjpeg alone would shrink the file, as the native decoder does.

    Pillow makes grey from the shrunk colours, and chooses other scales for a sliver.
    """
    is_scaled_by_libjpeg = 1 < file.shrink <= damage.MOST_SHRINK
    is_sliver = (min(file.size) - 1) * file.shrink < damage.MOST_SHRINK
    return is_scaled_by_libjpeg and not is_sliver and is_decoded_whole(file, mode)


def _is_nearest(frame: Frame) -> bool:
    """Returns whether it resizes by taking the nearest pixel, which NumPy does for every dtype."""
    return frame.resize is not None and frame.resize.filter.startswith("nearest")
