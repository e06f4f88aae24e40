"""The public source of the frames of videos."""

import numpy as np

from raydl import media
from raydl.core import arguments
from raydl.sources.base import BuiltInSource
from raydl.sources.other_formats import reads
from raydl.storage.listing import Paths, list_files
from raydl.storage.media_files import VIDEOS
from raydl.storage.splits import SplitArgument


class Frames(BuiltInSource):
    """Every frame of some videos, one video after another. Needs `raydl[video]`.

    A sample has the upright RGB `image`, the number of its `video`, and that of the `frame` within
    it. Under `samplers.Sequences`, each frame is decoded once. The limits are as in `DecodeVideo`.
    If the videos lie in several splits, `split` chooses: a name, a list of names, or "all".

    More than `max_bad_videos` unreadable videos are an error. Up to that, each is one bad sample.

    Example:
        frames = sources.Frames("videos/**/*.mp4")
        raydl.Loader(frames, global_batch_size=2, sampler=samplers.Sequences(frames.lengths))
    """

    @reads("videos")
    def __init__(
        self,
        paths: Paths,
        *,
        split: SplitArgument = None,
        max_pixels: int = media.MAX_FRAME_PIXELS,
        max_seconds: float = media.MAX_VIDEO_SECONDS,
        max_bad_videos: int = 0,
        filesystem: object = None,
    ) -> None:
        media.require_pyav("Frames")
        from raydl.sources.frames.data import FramesData

        max_bad_videos = arguments.integer("max_bad_videos", max_bad_videos)
        limits = media.Limits(
            arguments.integer("max_pixels", max_pixels, 1),
            arguments.number("max_seconds", max_seconds, 0),
        )
        files = list_files(paths, filesystem, VIDEOS.includes, split)
        self._frames = FramesData(files, limits, max_bad_videos)
        super().__init__(self._frames)

    @property
    def lengths(self) -> np.ndarray:
        """The number of frames in each video."""
        return self._frames.lengths.copy()

    @property
    def videos(self) -> list[str]:
        """Each video's path or URI."""
        files = self._frames.files
        return [str(files[number]) for number in range(len(files))]
