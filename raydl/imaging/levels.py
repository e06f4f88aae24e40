"""Applies a change of levels, such as normalizing, on the CPU."""

import numpy as np

from raydl.imaging import native, ops
from raydl.imaging.fusion import Frame


def apply_levels(images: np.ndarray, levels: ops.Levels, out: np.ndarray) -> None:
    """Writes the result to `out`. Both arrays are (N, H, W, C) views, of any layout."""
    if native.IS_BUILT and len(images) and native.can_read(images[0]):
        whole = Frame.whole(images.shape[1:3])
        pairs = zip(images, out, strict=True)
        native.kernels().render([native.task(image, whole, own, levels) for image, own in pairs])
        return
    gain = np.array(levels.gain, np.float32)
    addends = np.array(levels.addends, np.float32)
    for image, own in zip(images, out, strict=True):  # One image fits the CPU's cache.
        np.copyto(own, image)
        # Two roundings on every machine; a fused multiply-add would give other bytes on some.
        own *= gain
        own += addends


def with_levels(pixels: np.ndarray, levels: ops.Levels) -> np.ndarray:
    """Returns the result as a new HWC view of planar memory."""
    out = ops.empty_planes(pixels.shape, np.float32)
    apply_levels(pixels[None], levels, out[None])
    return out
