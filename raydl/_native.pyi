"""The compiled kernels in csrc/. Every image is an HWC view of planar or interleaved memory."""

from collections.abc import Sequence

import numpy as np

# The window's start and length, its size once resized, the start and length kept of that, and
# whether to flip.
Axis = tuple[int, int, int, int, int, int]
Task = tuple[
    bytes | np.ndarray,  # A JPEG file, or uint8 pixels.
    bool,  # Whether a file decodes to BGR.
    Axis,  # Down.
    Axis,  # Across.
    bool,  # Bicubic, or else bilinear.
    bool,  # Whether to antialias.
    np.ndarray,  # The target.
    tuple[Sequence[float], Sequence[float]] | None,  # The gain and bias of a float32 target.
]

class Kernels:
    def __init__(self, portable: bool = False) -> None: ...
    @property
    def instructions(self) -> str: ...
    def render(self, tasks: Sequence[Task]) -> tuple[list[int], float]:
        """The numbers of the files that it declined, and the seconds spent on decoding."""
    def sample(self, source: np.ndarray, grid: np.ndarray, target: np.ndarray, /) -> None:
        """torch's bilinear `grid_sample`, on float32 views with any strides."""
