"""The compiled kernels in csrc/. Every image is an HWC view of planar or interleaved memory."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

# The window's start and length, its size once resized, the start and length kept of that, and
# whether to flip.
Axis = tuple[int, int, int, int, int, int]
Jpeg = tuple[
    bytes,  # The file.
    int,  # It is decoded 1, 2, 4 or 8 times smaller than it is stored.
    bool,  # Whether it decodes to BGR.
    bytes,  # Its index, or nothing. With that, only the data of the window is read.
]
Task = tuple[
    Jpeg | np.ndarray,  # The pixels of an array are uint8.
    Axis,  # Down.
    Axis,  # Across.
    int,  # The filter's radius: 1 is bilinear, 2 bicubic and 3 Lanczos.
    bool,  # Whether to antialias.
    np.ndarray,  # The target.
    tuple[Sequence[float], Sequence[float]] | None,  # The gain and bias of a float32 target.
]

Image = np.ndarray
Floats = Sequence[float]

class Kernels:
    def __init__(self, instructions: Literal["avx512", "avx2", "portable"] = "avx512") -> None:
        """Uses the best instructions that the processor has, up to these."""

    def render(self, tasks: Sequence[Task]) -> tuple[list[int], dict[int, bytes], float]:
        """The numbers of the declined files, the indexes it made, and the seconds of decoding."""

    def make_index(self, file: bytes, /) -> bytes:
        """Passes over a JPEG and makes no pixels. The index is empty unless all is in order."""

    # csrc/passes.h describes these. Each writes into its last argument.
    def look_up(self, pixels: Image, tables: Image, out: Image, /) -> None: ...
    def count(self, pixels: Image, counts: Image, /) -> None: ...
    def grey(self, pixels: Image, luma: Floats, out: Image, /) -> None: ...
    def saturate(
        self, pixels: Image, luma: Floats, factor: float, rest: float, out: Image, /
    ) -> None: ...
    def shift_hue(self, pixels: Image, sixths: float, out: Image, /) -> None: ...
    def from_yuv(
        self, luma: Image, u: Image, v: Image, matrix: Sequence[int], out: Image, /
    ) -> None: ...
    def blur(self, pixels: Image, down: Floats, across: Floats, out: Image, /) -> None: ...
    def sharpen(self, pixels: Image, rest: float, out: Image, /) -> None: ...
    def warp(
        self, pixels: Image, inverse: Floats, is_bilinear: bool, fill: Floats, out: Image, /
    ) -> None: ...

def find_chunks(ends: np.ndarray, indices: np.ndarray, chunks: np.ndarray, /) -> None:
    """csrc/chunks.h describes it."""

def move_points(points: np.ndarray, matrix: Sequence[float], out: np.ndarray, /) -> None:
    """csrc/clouds.h describes it, and the next two."""

def find_inside(
    points: np.ndarray, low: Sequence[float], high: Sequence[float], is_inside: np.ndarray, /
) -> None: ...
def keep_points(points: np.ndarray, is_kept: np.ndarray, out: np.ndarray, /) -> None: ...

class Playback:
    """csrc/sequences.h describes it."""

    unplayed: list[int]
    played: list[int]
    pass_number: int
    playing: list[int]
    began: list[int]
    chosen_in: list[int]
    turn: list[int]

def play_sequences(
    lengths: Sequence[int], positions: int, key: int, shuffle: bool, steps: int, /
) -> Playback: ...
def read_features(
    examples: Sequence[bytes], names: Sequence[str], are_text: Sequence[bool], /
) -> list[tuple[int, bytearray | list[bytes] | list[str], list[int]]] | None:
    """Each feature's kind, values and ends, as in csrc/examples.h. `None` if it declines."""
