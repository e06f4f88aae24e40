"""The interface of a pixel back end, with the grouping of images and isolating of bad ones."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import numpy as np

from raydl.core.failure import Failure, attempt
from raydl.core.timing import timed
from raydl.errors import MissingExtraError
from raydl.imaging import clips, ops
from raydl.imaging.encoded import Encoded, decode_with_pillow, is_decoded_whole
from raydl.imaging.fusion import Frame, fuse
from raydl.imaging.lazy_image import LazyImage, Pixels, size_of
from raydl.imaging.stacks import Slot

MOST_A_RUN = 64
T = TypeVar("T")


class Job(NamedTuple):
    """Describes the work on one image: a first frame, and the fused passes that follow it."""

    origin: Encoded | np.ndarray
    mode: str
    frame: Frame
    passes: list[ops.Op]
    slot: Slot | None = None

    @classmethod
    def of(cls, image: LazyImage) -> "Job":
        frame, passes = fuse(image.origin_size, image.recorded)
        origin: Any = image.origin  # A clip's is replaced by each frame.
        return cls(origin, image.origin_mode, frame, passes, image.slot)

    @property
    def origin_size(self) -> ops.Size:
        return size_of(self.origin)

    @property
    def last_levels(self) -> ops.Levels | None:
        last = self.passes[-1] if self.passes else None
        return last if isinstance(last, ops.Levels) else None

    @property
    def custom(self) -> ops.Custom | None:
        """A user's DALI operators, which are always the last pass."""
        last = self.passes[-1] if self.passes else None
        return last if isinstance(last, ops.Custom) else None

    @property
    def jpeg(self) -> bytes | None:
        """The file, if just a region of it can be decoded."""
        origin = self.origin
        if not (isinstance(origin, Encoded) and origin.height_at and origin.shrink == 1):
            return None
        if self.mode == "L" and origin.is_cmyk:  # DALI would make other greys than Pillow.
            return None
        if self.mode == "RGBA" or origin.dtype != "uint8":
            return None
        return origin.data

    @property
    def is_for_dali(self) -> bool:
        """Whether DALI is the quickest way to decode it on a CPU, without the native kernels."""
        origin = self.origin
        if not isinstance(origin, Encoded) or self.jpeg is None:
            return False
        return not is_decoded_whole(origin, self.mode)

    def window_pixels(self) -> np.ndarray:
        """Returns the pixels of the frame's window, without using DALI."""
        origin = self.origin
        if isinstance(origin, Encoded):
            return decode_with_pillow(origin, self.mode, self.frame.window)
        return self.frame.window.cut(origin)

    def of_frame(self, number: int, frame: np.ndarray | Failure) -> "Job | Failure":
        """Returns the part of a clip's job that renders one of its frames."""
        if isinstance(frame, Failure):
            return frame
        slot = self.slot.of_frame(number) if self.slot else None
        return Job(frame, self.mode, self.frame, clips.for_frame(self.passes, number), slot)

    def for_pillow(self) -> "Job":
        assert isinstance(self.origin, Encoded)
        return self._replace(origin=self.origin._replace(height_at=0))


class _HeldFrame(NamedTuple):
    assembly: clips.Assembly  # That of its clip.
    number: int
    job: Job | Failure


class Backend(ABC):
    """Turns images into pixels. Each thread needs an instance of its own."""

    name: ClassVar[str]  # As `stats()` shows it.
    images_a_run = MOST_A_RUN
    pixels_a_run = 1 << 24

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def check(self) -> None:
        """Raises `GpuError` if its device does not work."""

    def render(self, images: list[LazyImage]) -> list[Pixels | Failure]:
        stills = iter(self.render_jobs([Job.of(each) for each in images if not each.is_clip]))
        moving = iter(self._render_clips([each for each in images if each.is_clip]))
        return [next(moving if each.is_clip else stills) for each in images]

    def render_jobs(self, jobs: list[Job]) -> list[Pixels | Failure]:
        results: dict[int, Pixels | Failure] = {}
        for numbers in self._runs(jobs):
            results.update(
                zip(numbers, self._run_isolating_failures([jobs[n] for n in numbers]), strict=True)
            )
        return [results[number] for number in range(len(jobs))]

    @abstractmethod
    def _signature(self, job: Job) -> Hashable:
        """Returns a value that is equal for jobs that can run together."""

    @abstractmethod
    def run(self, jobs: list[Job]) -> list[Pixels]:
        """Runs jobs of one signature. A bad image may fail them all."""

    def _render_clips(self, images: list[LazyImage]) -> list[Pixels | Failure]:
        """Renders frames as they are decoded: large ones singly, and small ones many at a time."""
        if not images:
            return []
        assemblies = [clips.Assembly(image.frame_count, image.slot) for image in images]
        held: list[_HeldFrame] = []
        held_pixels = 0
        decoded = self._decoding(clips.frames_of(images))
        for image, assembly, frames in zip(images, assemblies, decoded, strict=True):
            assert not isinstance(frames, Failure)
            job = Job.of(image)
            pixels_a_frame = max(math.prod(job.origin_size), math.prod(image.size))
            for number, frame in enumerate(self._decoding(frames)):
                held.append(_HeldFrame(assembly, number, job.of_frame(number, frame)))
                held_pixels += pixels_a_frame
                if held_pixels >= clips.PIXELS_HELD:
                    self._render_held(held)
                    held = []
                    held_pixels = 0
        self._render_held(held)
        return [cast(Pixels | Failure, assembly.result) for assembly in assemblies]

    def _decoding(self, decoded: Iterable[T]) -> Iterator[T | Failure]:
        """Yields the items up to the first that fails, and counts their time as decoding."""
        items = iter(decoded)
        while True:
            with timed(self.counts, "decode"):
                item = attempt(next, items, None)
            if item is None:
                return
            yield item

    def _render_held(self, held: list[_HeldFrame]) -> None:
        rendered = iter(self.render_jobs([each.job for each in held if isinstance(each.job, Job)]))
        for assembly, number, job in held:
            assembly.add(number, next(rendered) if isinstance(job, Job) else job)

    def _pixels(self, job: Job) -> int:
        """Returns what a job counts towards `pixels_a_run`."""
        return math.prod(job.origin_size)

    def _runs(self, jobs: list[Job]) -> Iterator[list[int]]:
        """Yields the numbers of the jobs that run together."""
        groups: dict[Hashable, list[int]] = {}
        for number, job in enumerate(jobs):
            groups.setdefault(self._signature(job), []).append(number)
        for numbers in groups.values():
            run: list[int] = []
            pixels = 0
            for number in numbers:
                own = self._pixels(jobs[number])
                if len(run) == self.images_a_run or (run and pixels + own > self.pixels_a_run):
                    yield run
                    run = []
                    pixels = 0
                run.append(number)
                pixels += own
            yield run

    def _run_isolating_failures(self, jobs: list[Job]) -> list[Pixels | Failure]:
        try:
            return list(self.run(jobs))
        except (MemoryError, MissingExtraError):
            raise
        except Exception as error:
            if len(jobs) > 1:
                return [result for job in jobs for result in self._run_isolating_failures([job])]
            return [self._after_failing(jobs[0], error)]

    def _after_failing(self, job: Job, error: Exception) -> Pixels | Failure:
        """Pillow has the last word on whether a file is bad."""
        if job.jpeg is None:
            return Failure(error)
        return self._run_isolating_failures([job.for_pillow()])[0]
