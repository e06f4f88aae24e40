"""Random operations of each kind, as transforms record them. It needs only NumPy."""

from collections.abc import Callable

import numpy as np

from raydl.imaging import ops
from raydl.imaging.fusion import Frame

LUMA = (0.2989, 0.587, 0.114)
NORMALIZE = ops.Levels((0.0171, 0.0175, 0.0174), (-2.118, -2.036, -1.804))
Make = Callable[[np.random.Generator, np.ndarray], ops.Op]  # Given the HWC image that it is for.


def window_in(chance: np.random.Generator, image: np.ndarray) -> ops.Crop:
    height, width = (int(chance.integers(side // 3, side + 1)) for side in image.shape[:2])
    top, left = (int(chance.integers(n + 1)) for n in np.subtract(image.shape[:2], (height, width)))
    return ops.Crop(top, left, height, width)


def resized_crop(side: int, filter: str = "bilinear", antialias: bool = True) -> Make:
    def make(chance: np.random.Generator, image: np.ndarray) -> Frame:
        resize, flips = ops.Resize(side, side, filter, antialias), (chance.random(2) < 0.5).tolist()
        return Frame(window_in(chance, image), resize, ops.Crop(0, 0, side, side), *flips)

    return make


def _affine(filter: str) -> Make:
    def make(chance: np.random.Generator, image: np.ndarray) -> ops.Op:
        matrix = np.eye(3)
        matrix[:2] += chance.uniform(-0.3, 0.3, (2, 3)) * [1, 1, 20]
        return ops.Affine(matrix, filter, (ops.white(image.dtype), 0, 0))

    return make


def _blend(towards: str) -> Make:
    return lambda c, image: ops.Blend(towards, c.uniform(0.2, 1.8), LUMA, image.dtype == np.uint8)


def _pad(mode: str) -> Make:
    return lambda c, image: ops.Pad(1, 2, 3, 4, mode, (0, ops.white(image.dtype), 0))


def _erase(chance: np.random.Generator, image: np.ndarray) -> ops.Op:
    window = window_in(chance, image)
    noise = window.cut(image[::-1])
    return ops.Cover(
        window, noise if chance.random() < 0.5 else np.broadcast_to(noise[0], noise.shape)
    )


KINDS: dict[str, Make] = {
    "brightness": _blend("black"),
    "contrast": _blend("mean"),
    "saturation": _blend("grey"),
    "hue": lambda c, image: ops.Hue(c.uniform(-0.5, 0.5), image.dtype == np.uint8),
    "grey": lambda c, image: ops.Grey(LUMA, 3, image.dtype == np.uint8),
    "solarize": lambda c, image: ops.Curve("solarize", c.random() * ops.white(image.dtype)),
    "posterize": lambda c, image: ops.Curve("posterize", int(c.integers(9))),
    "equalize": lambda c, image: ops.Equalize(),
    "autocontrast": lambda c, image: ops.Autocontrast(),
    "sharpen": lambda c, image: ops.Sharpen(c.uniform(0, 2)),
    "blur": lambda c, image: ops.Blur((9, 23), c.uniform(0.1, 2)),
    "nearest warp": _affine("nearest"),
    "bilinear warp": _affine("bilinear"),
    "erase": _erase,
    "mixup": lambda c, image: ops.Mix(c.random(), image[::-1], None),
    "cutmix": lambda c, image: ops.Mix(0.5, image[::-1], None, window_in(c, image)),
    "normalize": lambda c, image: NORMALIZE,
    **{f"{mode} padding": _pad(mode) for mode in ("constant", "edge", "reflect", "symmetric")},
    **{f"{name} resize": resized_crop(24, name) for name in ("bilinear", "bicubic", "nearest")},
    "aliased resize": resized_crop(24, antialias=False),
    "quarter turn": lambda c, image: Frame(
        ops.Crop(1, 2, 20, 30), horizontal=True, transposed=True
    ),
}
