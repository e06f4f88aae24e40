"""Maps HDR pictures, such as those of phones, to the colours of ordinary video.

Their signal values, taken as they are, look grey and washed out. Here they become light as
ITU-R BT.2100 defines it, with the reference white of BT.2408, and then 8-bit BT.709 RGB.
"""

from functools import cache

import numpy as np

_PQ = 16  # The numbers of the transfer functions, in ITU-T H.273.
_HLG = 18
TRANSFERS = (_PQ, _HLG)

_WHITE_NITS = 203
_PQ_PEAK_NITS = 10_000
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
_DISPLAY_GAMMA = 2.4
_KNEE = 0.5  # Light above this share of white is compressed, to leave room for highlights.
_LEVELS = 1 << 16
_ROWS_AT_ONCE = 32  # So that they stay in the processor's cache.
_BT2020_LUMINANCE = (0.2627, 0.6780, 0.0593)
_BT2020_TO_BT709 = (
    (1.6605, -0.5876, -0.0728),
    (-0.1246, 1.1329, -0.0083),
    (-0.0182, -0.1006, 1.1187),
)


def tone_mapped(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Converts uint16 BT.2020 RGB, of shape (H, W, 3), to uint8 BT.709 RGB."""
    pixels = np.empty(signal.shape, np.uint8)
    for top in range(0, len(signal), _ROWS_AT_ONCE):
        rows = slice(top, top + _ROWS_AT_ONCE)
        light = _display_light(signal[rows].transpose(2, 0, 1), transfer)
        light = np.stack([_weighted(light, weights) for weights in _BT2020_TO_BT709])
        light *= _highlight_gain(light.max(axis=0))
        levels = (light.clip(0, 1) * (_LEVELS - 1)).astype(np.uint16)
        pixels[rows] = _gamma_table().take(levels).transpose(1, 2, 0)
    return pixels


def _display_light(planes: np.ndarray, transfer: int) -> np.ndarray:
    """Returns light in which reference white is 1."""
    if transfer == _PQ:
        return _pq_table().take(planes)
    scene = _hlg_table().take(planes)
    gain = _weighted(scene, _BT2020_LUMINANCE) ** (_HLG_SYSTEM_GAMMA - 1)
    return scene * (gain * (_HLG_PEAK_NITS / _WHITE_NITS))


def _weighted(planes: np.ndarray, weights: tuple[float, float, float]) -> np.ndarray:
    return planes[0] * weights[0] + planes[1] * weights[1] + planes[2] * weights[2]


def _highlight_gain(brightest: np.ndarray) -> np.ndarray:
    """Reinhard's curve above the knee. One gain for all three channels keeps the hue."""
    excess = np.maximum(brightest - _KNEE, 0)
    compressed = excess / (1 + excess / (1 - _KNEE))
    return (_KNEE + compressed) / (_KNEE + excess)


@cache
def _pq_table() -> np.ndarray:
    root = np.linspace(0, 1, _LEVELS) ** (1 / 78.84375)
    ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
    nits = _PQ_PEAK_NITS * ratio ** (1 / 0.1593017578125)
    return (nits / _WHITE_NITS).astype(np.float32)


@cache
def _hlg_table() -> np.ndarray:
    signal = np.linspace(0, 1, _LEVELS)
    dark = signal**2 / 3
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, dark, bright).astype(np.float32)


@cache
def _gamma_table() -> np.ndarray:
    return np.round(255 * np.linspace(0, 1, _LEVELS) ** (1 / _DISPLAY_GAMMA)).astype(np.uint8)
