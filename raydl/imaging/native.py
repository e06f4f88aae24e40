"""The way in to the compiled kernels, which an installation without a compiler lacks."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

import numpy as np

from raydl.core import compiled
from raydl.imaging import ops
from raydl.imaging.fusion import Frame

if TYPE_CHECKING:
    from raydl._native import Jpeg, Kernels, Task

IS_BUILT = compiled.IS_BUILT
_of_thread = threading.local()


def kernels() -> Kernels:
    """Returns this thread's own kernels, since they keep their working memory."""
    if not hasattr(_of_thread, "kernels"):
        from raydl._native import Kernels

        _of_thread.kernels = Kernels()
    return _of_thread.kernels


def can_read(pixels: np.ndarray) -> bool:
    """Returns whether they are uint8, with no gaps within a row."""
    _, column, channel = pixels.strides
    is_dense = column == 1 or (column, channel) == (pixels.shape[2], 1)
    return is_dense and pixels.dtype == np.uint8 and pixels.size > 0


def task(
    source: Jpeg | np.ndarray, frame: Frame, out: np.ndarray, levels: ops.Levels | None = None
) -> Task:
    """Describes a frame to the kernels, without its transposing. They have no nearest filter."""
    window = frame.window
    resize = frame.resize or ops.Resize(window.height, window.width, "bilinear", True)
    trim = frame.trim or ops.Crop(0, 0, window.height, window.width)
    return (
        source,
        (window.top, window.height, resize.height, trim.top, trim.height, frame.vertical),
        (window.left, window.width, resize.width, trim.left, trim.width, frame.horizontal),
        ops.FILTER_RADII[resize.filter],
        resize.antialias,
        out,
        (levels.gain, levels.addends) if levels else None,
    )
