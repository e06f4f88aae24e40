"""Computes mel spectrograms with NumPy alone.

No matrix product is used, since BLAS rounds by its number of threads. Each band is a short sum.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

PAD_MODES: dict[str, Any] = {
    "reflect": "reflect",
    "constant": "constant",
    "replicate": "edge",
    "circular": "wrap",
}
_VALUES_A_BLOCK = 1 << 15  # The frames that are transformed together stay in the CPU's cache.
# Slaney's scale is linear up to a knee, and logarithmic above it.
_KNEE_HERTZ = 1000
_KNEE_MELS = 15
_MELS_A_NEPER = 27 / math.log(6.4)


class Band(NamedTuple):
    """One triangular filter, without its zeros."""

    bins: slice
    weights: np.ndarray


def bands_between(
    low: float, high: float, count: int, bin_hertz: np.ndarray, scale: str, equal_areas: bool
) -> list[Band]:
    """Returns triangles that are evenly spaced in mels. Each peaks where its neighbours end."""
    corners = _hertz(np.linspace(_mels(low, scale), _mels(high, scale), count + 2), scale)
    bands = []
    for triangle in sliding_window_view(corners, 3):
        left, _, right = triangle
        first = int(np.searchsorted(bin_hertz, left, "right"))
        stop = int(np.searchsorted(bin_hertz, right, "left"))
        height = 2 / (right - left) if equal_areas else 1
        weights = np.interp(bin_hertz[first:stop], triangle, [0, height, 0])
        bands.append(Band(slice(first, stop), weights.astype(np.float32)))
    return bands


def _mels(hertz: float, scale: str) -> float:
    if scale == "htk":
        return 2595 * math.log10(1 + hertz / 700)
    if hertz < _KNEE_HERTZ:
        return hertz * _KNEE_MELS / _KNEE_HERTZ
    return _KNEE_MELS + _MELS_A_NEPER * math.log(hertz / _KNEE_HERTZ)


def _hertz(mels: np.ndarray, scale: str) -> np.ndarray:
    if scale == "htk":
        return 700 * (10 ** (mels / 2595) - 1)
    above = _KNEE_HERTZ * np.exp((mels - _KNEE_MELS) / _MELS_A_NEPER)
    return np.where(mels < _KNEE_MELS, mels * _KNEE_HERTZ / _KNEE_MELS, above)


@dataclass(frozen=True)
class MelSpectrogram:
    """Cuts a sound into frames, and sums the spectrum of each into bands.

    Attributes:
        window: As long as a frame, and with any normalization in it.
        zeros: How many are put before the sound, and after it.
        pad_mode: How half a frame is then added at each end, or `None` if frames are not centred.
    """

    window: np.ndarray
    hop: int
    power: float
    bands: list[Band]
    zeros: int
    pad_mode: str | None

    def frames_of(self, samples: int) -> int:
        """Returns how many frames a sound has. One that is shorter than a frame still has one."""
        length = samples + 2 * self.zeros + 2 * self._margin
        return 1 + max(length - len(self.window), 0) // self.hop

    def __call__(self, sound: np.ndarray, frames: int, sounding: int) -> np.ndarray:
        """Returns the first `frames` of one channel as (bands, frames), in float32.

        The frames that lie wholly in the silence after `sounding` samples cost no transform.
        """
        reach = sounding + self.zeros + self._margin
        # The margin at the end may mirror the last of the sound, or repeat its start.
        is_tail_silent = len(sound) - sounding > self._margin and self.pad_mode != "circular"
        computed = min(frames, -(-reach // self.hop)) if is_tail_silent else frames
        windows = sliding_window_view(self._extended(sound), len(self.window))[:: self.hop]
        spectrum = self._spectrum(windows[:computed])
        mels = np.zeros((len(self.bands), frames), np.float32)
        for band, row in zip(self.bands, mels, strict=True):
            np.einsum("b,bt->t", band.weights, spectrum[band.bins], out=row[:computed])
        return mels

    @property
    def _margin(self) -> int:
        return 0 if self.pad_mode is None else len(self.window) // 2

    def _extended(self, sound: np.ndarray) -> np.ndarray:
        """A sound that is too short to mirror, or to fill a frame, first gets silence."""
        shortest = len(self.window) if self.pad_mode is None else 1
        if self.pad_mode == "reflect":
            shortest = self._margin + 1
        missing = max(shortest - len(sound) - 2 * self.zeros, 0)
        if self.zeros or missing:
            sound = np.pad(sound, (self.zeros, self.zeros + missing))
        if self.pad_mode is None:
            return sound
        return np.pad(sound, self._margin, PAD_MODES[self.pad_mode])

    def _spectrum(self, windows: np.ndarray) -> np.ndarray:
        """Returns each frame's magnitudes to the `power`, as (bins, frames)."""
        count, size = windows.shape
        # NumPy 2 stays in float32, at twice the speed, only if it has to scale. This undoes that.
        window = (self.window * size).astype(np.float32)
        spectrum = np.empty((size // 2 + 1, count), np.float32)
        step = max(_VALUES_A_BLOCK // size // 16, 1) * 16  # NumPy transforms up to 16 at once.
        weighted = np.empty((step, size), np.float32)
        for start in range(0, count, step):
            frames = windows[start : start + step]
            np.multiply(frames, window, out=weighted[: len(frames)])
            values = np.fft.rfft(weighted[: len(frames)], norm="forward")
            parts = values.view(values.real.dtype)
            parts *= parts
            np.add(parts.T[0::2], parts.T[1::2], out=spectrum[:, start : start + step])
        if self.power != 2:
            spectrum **= self.power / 2
        return spectrum
