"""Video and audio files, by PyAV. Most modules here must be imported after `require_pyav`."""

import importlib.util
from typing import NamedTuple

from raydl.errors import BadMedia, MissingExtraError
from raydl.storage.lazy_file import LazyFile

Content = bytes | LazyFile
MAX_FRAME_PIXELS = 1 << 26
MAX_VIDEO_SECONDS = 6 * 3600
MAX_AUDIO_SECONDS = 3600


class Limits(NamedTuple):
    pixels: int = MAX_FRAME_PIXELS
    seconds: float = MAX_VIDEO_SECONDS

    def check(self, pixels: int, seconds: float) -> None:
        if pixels > self.pixels:
            raise BadMedia(f"a frame has {pixels:,} pixels, more than max_pixels={self.pixels:,}")
        if seconds > self.seconds:
            raise BadMedia(
                f"it lasts at least {seconds:,.1f} seconds, more than max_seconds={self.seconds:g}"
            )


def require_pyav(name: str) -> None:
    if importlib.util.find_spec("av") is None:
        raise MissingExtraError(
            f"{name} needs PyAV, from the extra raydl[video]. Run: pip install 'av>=17.1'"
        )
