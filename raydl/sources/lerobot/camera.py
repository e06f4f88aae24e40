"""Finds the frame of a camera's videos that was taken at a row's time."""

import numpy as np

from raydl.core.failure import Failure
from raydl.errors import DataError
from raydl.formats.lerobot.depth import DepthOfCodes
from raydl.formats.lerobot.folder import Folder
from raydl.formats.lerobot.metadata import Feature, Footage
from raydl.media import MAX_FRAME_PIXELS, Limits
from raydl.sources.frames.undecoded import Frame, StoredVideo
from raydl.storage.context import ReadContext
from raydl.storage.listing import File

_LIMITS = Limits(MAX_FRAME_PIXELS, seconds=np.inf)  # One file may hold days of small frames.
_ROUNDING = 1e-3  # In seconds. The bounds of an episode are sums of rounded durations.


class Camera:
    """Its methods take the places of episodes among those of the source."""

    def __init__(
        self, folder: Folder, footage: Footage, feature: Feature, tolerance: float
    ) -> None:
        numbers = {name: number for number, name in enumerate(dict.fromkeys(footage.files))}
        self.files = folder.listing(list(numbers))
        self.is_depth = feature.is_depth
        self._file_numbers = np.array([numbers[name] for name in footage.files])
        self._starts = footage.starts
        self._ends = footage.ends
        self._tolerance = tolerance
        self._to_pixels = DepthOfCodes(feature.details) if feature.is_depth else None

    def file_of(self, episode: int) -> File:
        return self.files[int(self._file_numbers[episode])]

    def frames(
        self, episodes: np.ndarray, timestamps: np.ndarray, context: ReadContext
    ) -> list[Frame | Failure]:
        """`timestamps` count from the start of each row's episode."""
        file_numbers = self._file_numbers[episodes]
        needed = np.unique(file_numbers).tolist()
        files = [self.files[number] for number in needed]
        videos = StoredVideo.opened(files, _LIMITS, context, self._to_pixels)
        times = self._starts[episodes] + timestamps
        # Late in a long episode, float32 is coarser than the tolerance.
        tolerances = self._tolerance + np.spacing(np.abs(timestamps)) / 2

        found: dict[int, Frame | Failure] = {}
        for number, video in zip(needed, videos, strict=True):
            rows = np.flatnonzero(file_numbers == number)
            if isinstance(video, Failure):
                found |= dict.fromkeys(rows.tolist(), video)
                continue
            nearest = _nearest(video.index.times, times[rows])
            for row, frame in zip(rows.tolist(), nearest.tolist(), strict=True):
                found[row] = self._checked(
                    Frame(video, frame), times[row], tolerances[row], episodes[row]
                )
        return [found[row] for row in range(len(episodes))]

    def _checked(
        self, frame: Frame, time: float, tolerance: float, episode: int
    ) -> Frame | Failure:
        shown_at = frame.video.index.times[frame.number]
        start = self._starts[episode]
        end = self._ends[episode]
        if not abs(shown_at - time) <= tolerance:
            problem = (
                f"The nearest is at {shown_at:.4f} s, which is further off than "
                f"tolerance={self._tolerance:g}. Raise that if such a frame will do"
            )
        elif not start - _ROUNDING <= shown_at < end - _ROUNDING:
            problem = f"Its episode has only the frames from {start:.4f} s to before {end:.4f} s"
        else:
            return frame
        return Failure(DataError(f"{frame.video.file} has no frame for {time:.4f} s. {problem}"))


def _nearest(ascending: np.ndarray, times: np.ndarray) -> np.ndarray:
    after = np.searchsorted(ascending, times).clip(max=len(ascending) - 1)
    before = np.maximum(after - 1, 0)
    return np.where(times - ascending[before] < ascending[after] - times, before, after)
