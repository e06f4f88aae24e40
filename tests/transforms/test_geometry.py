"""Geometric steps against torchvision: exact on the tuned path, within a level on the graph."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import raydl
from raydl import sources
from raydl import transforms as T
from raydl.core.randomness import Draws
from tests.helpers.pixels import as_pillow_shows, assert_close, images, on_both_paths, recorded
from tests.helpers.support import encode, photo, real_data

FILES = [encode(photo(*size, seed=1)) for size in [(97, 131), (150, 61), (64, 64), (33, 200)]]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def as_torchvision_s(argument):
    """Old releases take no filter by its name."""
    return F.InterpolationMode(argument) if isinstance(argument, str) else argument


@on_both_paths
@pytest.mark.parametrize(
    "steps",
    [
        [("Resize", 40)],
        [("Resize", (30, 171))],
        [("Resize", [48], "bicubic")],
        [("Resize", 50, "bilinear", 90)],
        [("Resize", None, "bilinear", 77)],
        [("Resize", (41, 50), "bilinear", None, False)],
        [("Resize", (41, 53), F.InterpolationMode.NEAREST)],
        [("Resize", (41, 53), "nearest-exact")],
        [("CenterCrop", 32)],
        [("CenterCrop", (101, 70))],
        [("Resize", 48), ("CenterCrop", 41)],
        [("RandomHorizontalFlip", 1), ("CenterCrop", 30), ("Resize", 45), ("CenterCrop", (20, 33))],
        [("RandomHorizontalFlip", 1), ("Resize", (41, 53), "nearest")],
        [("Resize", 50), ("RandomHorizontalFlip", 1), ("CenterCrop", 45), ("Resize", 20)],
    ],
    ids=str,
)
def test_fixed_steps(steps, path):
    ours = images([T.Decode(), *(getattr(T, name)(*args) for name, *args in steps)], FILES, path)
    theirs = v2.Compose([getattr(v2, name)(*map(as_torchvision_s, args)) for name, *args in steps])
    for image, file in zip(ours, FILES, strict=True):
        assert_close(image, theirs(as_pillow_shows(file)), mean=0.01 if path == "cpu" else 1)


def check_random_resized_crops(files, path):
    steps = [T.Decode(), T.RandomResizedCrop(56), T.RandomHorizontalFlip()]
    for key, image in enumerate(images(steps, files, path)):
        crop, _, flip = recorded(steps, files[key], key)
        window = (crop.top, crop.left, crop.height, crop.width)
        expected = F.resized_crop(as_pillow_shows(files[key]), *window, [56, 56])
        expected = expected.flip(2) if flip.horizontal else expected
        assert_close(image, expected, mean=0 if path == "cpu" else 1)


@on_both_paths
def test_random_resized_crop(path):
    check_random_resized_crops(FILES * 20, path)  # More than one DALI run holds.


@on_both_paths
def test_random_resized_crop_of_real_photos(path):
    flowers = sources.ImageFolder(real_data("flowers"))
    check_random_resized_crops([flowers[n]["image"] for n in range(0, len(flowers), 4)], path)


@pytest.mark.parametrize("size", [(300, 400), (20, 400), (400, 20)])
def test_windows_are_distributed_as_torchvision_s(size):
    torch.manual_seed(0)
    ours = [T.RandomResizedCrop(8)._choose(*size, Draws(key, 0)) for key in range(3000)]
    ours = np.array([(crop.top, crop.left, crop.height, crop.width) for crop in ours])
    image, reference = torch.empty(3, *size), v2.RandomResizedCrop(8)
    theirs = np.array([list(reference.make_params([image]).values()) for _ in range(3000)])
    quantiles = [np.quantile(draws, [0.1, 0.5, 0.9], axis=0) for draws in (ours, theirs)]
    assert np.abs(quantiles[0] - quantiles[1]).max() < 12


@on_both_paths
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_random_crop(mode, path):
    steps = [T.Decode(), T.RandomCrop((50, 60), (1, 2, 3, 4), True, (9, 8, 7), mode)]
    for key, image in enumerate(images(steps, FILES, path)):
        pad, crop = recorded(steps, FILES[key], key)
        fill = [9, 8, 7] if mode == "constant" else None
        whole = F.pad(
            as_pillow_shows(FILES[key]), [pad.left, pad.top, pad.right, pad.bottom], fill, mode
        )
        assert_close(image, F.crop(whole, crop.top, crop.left, 50, 60))


def test_random_crop_reaches_every_place_and_flips_follow_p():
    steps = [T.Decode(), T.RandomCrop((62, 63)), T.RandomHorizontalFlip(0.25)]
    draws = [recorded(steps, FILES[2], key) for key in range(1000)]
    assert {(crop.top, crop.left) for crop, _ in draws} == {
        (y, x) for y in range(3) for x in range(2)
    }
    assert 200 < sum(flip.horizontal for _, flip in draws) < 300
    with pytest.raises(ValueError, match="64x64, too small.*pad_if_needed"):
        images([T.Decode(), T.RandomCrop(65)], FILES[2:3])


def test_a_fixed_step_changes_no_draw():
    random = [T.RandomResizedCrop(8), T.RandomHorizontalFlip()]
    plain = recorded([T.Decode(), *random], FILES[0], 5)
    assert recorded([T.Decode(), T.ToFloat(), *random], FILES[0], 5)[1:] == plain


@on_both_paths
def test_to_float_and_normalize(path):
    scaled = as_pillow_shows(FILES[0]) / 255
    normalized = F.normalize(scaled, MEAN, STD)
    for steps, expected in [
        ([T.ToFloat()], scaled),
        ([T.Normalize(MEAN, STD)], normalized),
        ([T.ToFloat(), T.ToFloat(), T.Normalize(torch.tensor(MEAN), STD)], normalized),
        ([T.Normalize(MEAN, STD), T.CenterCrop(120)], F.center_crop(normalized, 120)),
    ]:
        assert_close(images([T.Decode(), *steps], FILES[:1], path)[0], expected, 1e-6, 1e-5)
    (resized,) = images([T.Decode(), T.ToFloat(), T.Resize(40)], FILES[:1], path)
    assert_close(resized, F.resize(scaled, 40), mean=1 / 255)


@pytest.mark.parametrize(
    "steps",
    [
        [T.Decode(), T.Normalize(127, 64)],
        [T.Decode(), T.Normalize(0, 255)],
        [T.Decode(dtype="uint16"), T.Normalize(127, 64)],
        [T.Decode(), T.ToFloat(), T.CenterCrop(8), T.Normalize(127, 64)],
    ],
)
def test_a_mean_for_values_up_to_255_is_refused(photos, steps):
    with pytest.raises(ValueError, match="divide both by 255"):
        raydl.Loader(photos, global_batch_size=2, transform=steps)


def test_unscaled_floats_take_a_mean_for_values_up_to_255():
    (ours,) = images([T.Decode(), T.Cast("float32"), T.Normalize(127, 64)], FILES[:1])
    assert_close(ours, (as_pillow_shows(FILES[0]).float() - 127) / 64, 1e-5)
    assert images([T.Decode(), T.Normalize(0.5, 0.01), T.Normalize(3, 20)], FILES[:1])


@pytest.mark.parametrize(
    "build",
    [
        lambda: T.Resize(0),
        lambda: T.Resize((8, 8), max_size=16),
        lambda: T.Resize(8, "hamming"),
        lambda: T.Resize(8, "lanczos", antialias=False),
        lambda: T.CenterCrop((1, 2, 3)),
        lambda: T.RandomResizedCrop(8, scale=(1, 0.5)),
        lambda: T.RandomHorizontalFlip(1.5),
        lambda: T.Normalize(0, 0),
        lambda: T.Decode(mode="HSV"),
    ],
)
def test_bad_arguments(build):
    with pytest.raises(ValueError):
        build()


@given(st.integers(0, 10**6), st.sampled_from(["bilinear", "bicubic", "nearest"]), st.booleans())
def test_decoding_only_what_a_trim_needs_changes_no_pixel(seed, filter, antialias):
    chance = np.random.default_rng(seed)
    file = encode(photo(*chance.integers(30, 400, 2).tolist(), seed))
    resize = T.Resize(chance.integers(20, 300, 2).tolist(), filter, antialias=antialias)
    steps = [
        T.Decode(),
        T.RandomCrop(28) if seed % 5 == 0 else T.RandomVerticalFlip(),
        resize,
        T.RandomCrop(17),
    ]
    (ours,), (whole,) = images(steps, [file]), images(steps, [as_pillow_shows(file)])
    assert ours.equal(whole)
