"""Turns the frames of a depth video, which hold 12-bit codes, back into millimetres."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from raydl.errors import BadMedia

if TYPE_CHECKING:
    import av

_CODES = 1 << 12
_FORMAT = "gray12le"


class DepthOfCodes:
    """The codes are spread evenly over a range of metres, or over its shifted logarithm."""

    def __init__(self, details: dict[str, Any]) -> None:
        def stated(name: str, default: float) -> float:
            value = details.get(f"video.{name}")
            return default if value is None else float(value)

        nearest = stated("depth_min", 0.01)
        farthest = stated("depth_max", 10.0)
        shift = stated("shift", 3.5)
        if stated("use_log", True):
            metres = np.geomspace(nearest + shift, farthest + shift, _CODES) - shift
        else:
            metres = np.linspace(nearest, farthest, _CODES)
        self._millimetres = np.rint(1000 * metres).astype(np.float32)

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        if frame.format.name != _FORMAT:
            raise BadMedia(
                f"a depth video has the pixel format {frame.format.name}, and not {_FORMAT}. Leave "
                "its field out with fields="
            )
        (plane,) = frame.planes
        shape = (plane.height, plane.width, 1)
        codes = np.ndarray(shape, "<u2", memoryview(plane), strides=(plane.line_size, 2, 2))
        return self._millimetres.take(codes, mode="clip")
