"""Colour, blur, erasing and modes against torchvision, in levels of 255."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as F

from raydl import transforms as T
from tests.helpers.pixels import as_pillow_shows, assert_close, images, on_both_paths, recorded
from tests.helpers.support import encode, photo

FILES = [encode(photo(61, 83, seed)) for seed in range(6)]
ADJUST = {"black": F.adjust_brightness, "mean": F.adjust_contrast, "grey": F.adjust_saturation}
in_both_dtypes = pytest.mark.parametrize("prefix", [[], [T.ToFloat()]], ids=["uint8", "float32"])


def start(file, prefix):
    return as_pillow_shows(file) / 255 if prefix else as_pillow_shows(file)


def assert_levels(ours, theirs, mean, most):
    level = 1 if ours.dtype == torch.uint8 else 1 / 255
    assert_close(ours, theirs, mean * level, most * level)


@on_both_paths
@in_both_dtypes
def test_color_jitter(prefix, path):
    steps = [T.Decode(), *prefix, T.ColorJitter(0.4, (0.5, 1.5), 0.6, 0.5)]
    for key, image in enumerate(images(steps, FILES, path)):
        expected = start(FILES[key], prefix)
        for op in recorded(steps, FILES[key], key)[len(prefix) :]:
            is_hue = hasattr(op, "shift")
            expected = (
                F.adjust_hue(expected, op.shift)
                if is_hue
                else ADJUST[op.towards](expected, op.factor)
            )
        assert_levels(image, expected, mean=0.5, most=3)


def test_color_jitter_takes_every_order_and_only_what_was_asked():
    steps = [T.Decode(), T.ColorJitter(0.1, 0.1, 0.1)]
    draws = [recorded(steps, FILES[0], key) for key in range(100)]
    assert len({tuple(op.towards for op in ops) for ops in draws}) == 6
    assert all(0.9 <= op.factor <= 1.1 for ops in draws for op in ops)


@on_both_paths
@in_both_dtypes
def test_grayscale_and_blur(prefix, path):
    for step, reference in [
        (T.Grayscale(), lambda image: F.rgb_to_grayscale(image)),
        (T.Grayscale(3), lambda image: F.rgb_to_grayscale(image, 3)),
        (T.GaussianBlur((3, 9), 1.7), lambda image: F.gaussian_blur(image, [3, 9], [1.7, 1.7])),
        (T.GaussianBlur(23, 0.3), lambda image: F.gaussian_blur(image, [23, 23], [0.3, 0.3])),
    ]:
        (image,) = images([T.Decode(), *prefix, step], FILES[:1], path)
        assert_levels(image, reference(start(FILES[0], prefix)), mean=0.05, most=1)


@on_both_paths
@in_both_dtypes
@pytest.mark.parametrize("value", [0, (1, 0, 1), "random"])
def test_random_erasing(value, prefix, path):
    steps, erased = [T.Decode(), *prefix, T.RandomErasing(0.6, value=value)], 0
    for key, image in enumerate(images(steps, FILES, path)):
        expected = start(FILES[key], prefix)
        for op in recorded(steps, FILES[key], key)[len(prefix) :]:
            window, patch = op.window, torch.tensor(op.patch).permute(2, 0, 1)
            assert 0.015 < window.height * window.width / (61 * 83) < 0.35
            if value == "random":
                assert patch.float().std() == pytest.approx(1 if prefix else 74, rel=0.15)
            else:
                patch = torch.tensor(value, dtype=image.dtype).reshape(-1, 1, 1)
            expected = F.erase(
                expected, window.top, window.left, window.height, window.width, patch
            )
            erased += 1
        assert_levels(image, expected, mean=0.001, most=0.001)
    assert 0 < erased < len(FILES)


@on_both_paths
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_modes(format, path):
    original = photo().convert("RGBA" if format == "PNG" else "RGB")
    if format == "PNG":
        original.putalpha(photo(seed=1).convert("L"))
    file = encode(original, format)
    rgb, bgr, rgba, grey = (
        images([T.Decode(mode=mode)], [file], path)[0] for mode in ("RGB", "BGR", "RGBA", "grey")
    )
    assert bgr.equal(rgb.flip(0)) and rgba[:3].equal(rgb)
    assert np.array_equal(rgba[3], np.asarray(original.convert("RGBA"))[..., 3])
    assert_close(grey, F.pil_to_tensor(F.to_pil_image(rgb).convert("L")), mean=0.2)
    for mode, whole in (("RGBA", rgba), ("L", grey)):
        (small,) = images([T.Decode(mode=mode), T.Resize(20)], [file], path)
        assert_close(small, F.resize(whole, 20), mean=1)


def test_colour_steps_know_the_channel_order():
    steps = [T.ColorJitter(0.3, 0.3, 0.9, 0.3), T.Grayscale(3)]
    for count in (1, 2):
        rgb, bgr = (
            images([T.Decode(mode=m), *steps[:count]], FILES[:1])[0] for m in ("RGB", "BGR")
        )
        assert_close(bgr.flip(0), rgb, mean=0.1, most=2)
    (grey,) = images([T.Decode(mode="L"), *steps], FILES[:1])
    assert grey.shape[0] == 3


def test_images_that_are_already_decoded():
    pixels = np.array(photo())
    forms = [photo(), pixels, torch.tensor(pixels).permute(2, 0, 1), pixels.transpose(2, 0, 1)]
    expected = F.resize(torch.tensor(pixels).permute(2, 0, 1), [9, 7])
    for steps in ([T.Resize((9, 7))], [T.Decode(), T.Resize((9, 7))]):
        assert all(image.equal(expected) for image in images(steps, forms))
    assert all(
        image.equal(expected.flip(0))
        for image in images([T.Decode(mode="BGR"), T.Resize((9, 7))], forms)
    )
    assert images([T.Decode()], [Image.new("L", (3, 2)), np.zeros((2, 3), np.uint8)])[1].shape == (
        3,
        2,
        3,
    )
