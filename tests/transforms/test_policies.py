"""Tone, rotation and the random policies, against torchvision for the same parameters."""

import io
import math
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from raydl import transforms as T
from raydl.core.randomness import Draws
from raydl.errors import MissingExtraError
from raydl.imaging import ops
from raydl.transforms.internal.policy import _NAMES
from tests.helpers.pixels import (
    NEEDS_LANCZOS,
    apply,
    as_pillow_shows,
    assert_close,
    images,
    on_both_paths,
    recorded,
)
from tests.helpers.support import encode, loader, photo

FILE = encode(photo(60, 90).point(lambda level: 30 + level * 2 // 3), quality=95)
PIXELS = as_pillow_shows(FILE)
TONES = {
    "RandomGrayscale": (),
    "RandomInvert": (),
    "RandomSolarize": (0.4,),
    "RandomPosterize": (3,),
    "RandomEqualize": (),
    "RandomAutocontrast": (),
    "RandomAdjustSharpness": (2.5,),
}


@pytest.mark.parametrize("name", TONES)
@pytest.mark.parametrize("form", ["colour", "grey", "float"])
@on_both_paths
def test_tone(name, form, path):
    given = (102,) if name == "RandomSolarize" and form != "float" else TONES[name]
    before = [T.Decode(mode="L" if form == "grey" else "RGB"), *[T.ToFloat()] * (form == "float")]
    (plain,), (ours,) = (
        images([*before, getattr(T, name)(*given, p=p)], [FILE], path) for p in (0, 1)
    )
    level = 1 / 255 if form == "float" else 1
    assert_close(ours, getattr(v2, name)(*given, p=1)(plain), 0.05 * level, level)
    assert torch.equal(ours, plain) == (name == "RandomGrayscale" and form == "grey")


@pytest.mark.parametrize("degrees", [-170, -33.3, 12, 90])
@pytest.mark.parametrize("options", [{}, {"expand": True}, {"center": (20, 10), "fill": 99}])
@pytest.mark.parametrize("filter", ["nearest", "bilinear"])
@on_both_paths
def test_rotation(degrees, options, filter, path):
    (ours,) = images(
        [T.Decode(), T.RandomRotation((degrees, degrees), filter, **options)], [FILE], path
    )
    theirs = F.rotate(PIXELS, degrees, v2.InterpolationMode(filter), **options)
    assert_close(ours, theirs, 1 if filter == "nearest" else 2)


@pytest.mark.parametrize("policy", ["RandAugment", "TrivialAugmentWide"])
@pytest.mark.parametrize("number", range(14))
def test_each_step_of_a_policy_at_each_magnitude(policy, number, monkeypatch):
    names = ["ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color"]
    names += [
        "Contrast",
        "Sharpness",
        "Posterize",
        "Solarize",
        "AutoContrast",
        "Equalize",
        "Identity",
    ]
    theirs = getattr(v2, policy)()
    assert set(names) == theirs._AUGMENTATION_SPACE.keys() and len(_NAMES) == 14
    magnitudes, is_signed = theirs._AUGMENTATION_SPACE[names[number]]
    for magnitude, sign in ((0, 1), (9, 1), (17, -1), (30, 1), (30, -1)):
        monkeypatch.setattr(Draws, "below", lambda _, n, m=magnitude: number if n == 14 else m)
        monkeypatch.setattr(Draws, "chance", lambda *_, sign=sign: sign < 0)
        step = T.RandAugment(1, magnitude) if policy == "RandAugment" else T.TrivialAugmentWide()
        scale = magnitudes(31, 60, 90)
        value = 0.0 if scale is None else float(scale[magnitude]) * (sign if is_signed else 1)
        expected = theirs._apply_image_or_video_transform(
            PIXELS, names[number], value, theirs.interpolation, theirs._fill
        )
        assert_close(images([T.Decode(), step], [FILE])[0], expected, 1)


def assert_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test, at a level of one in a thousand."""
    ours, theirs = np.sort(ours), np.sort(theirs)
    both = np.concatenate([ours, theirs])
    gap = np.abs(
        np.searchsorted(ours, both, "right") / len(ours)
        - np.searchsorted(theirs, both, "right") / len(theirs)
    ).max()
    assert gap < 1.95 * math.sqrt(1 / len(ours) + 1 / len(theirs))


BOXES = np.array([[5, 5, 40, 50], [30, 20, 85, 55], [70, 2, 80, 12]], np.float32)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("ScaleJitter", ((100, 50),)),
        ("RandomZoomOut", ()),
        ("RandomIoUCrop", ()),
        ("RandomRotation", (40,)),
        ("RandomGrayscale", (0.3,)),
        ("RandAugment", ()),
        ("TrivialAugmentWide", ()),
    ],
)
def test_the_draws_have_torchvision_s_distribution(name, given):
    torch.manual_seed(0)
    sample = {"image": FILE, "boxes": BOXES}
    ours = apply([T.Decode(boxes="boxes"), getattr(T, name)(*given)], [sample] * 400)
    typed = {"image": tv_tensors.Image(PIXELS)}
    if "Augment" not in name:
        typed["boxes"] = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(60, 90))
    theirs = [getattr(v2, name)(*given)(typed) for _ in range(400)]
    measures = [lambda s: s["image"].shape[1], lambda s: s["image"].shape[2]]
    measures += [lambda s: round(float(s["image"][0].float().mean()))]
    measures += [
        lambda s, n=n: round(float(s["boxes"].flatten()[n])) for n in range(8) if "boxes" in typed
    ]
    for measure in measures:
        assert_same_distribution(list(map(measure, ours)), list(map(measure, theirs)))


@pytest.mark.parametrize("alpha", [0.05, 0.8, 1, 4])
def test_beta(alpha):
    ours = [round(Draws(key, 0).beta(alpha), 6) for key in range(3000)]
    assert_same_distribution(ours, np.random.default_rng(0).beta(alpha, alpha, 3000).round(6))


def test_containers_choose_as_often_as_they_should_and_draw_apart():
    steps = [
        T.Decode(),
        T.RandomChoice([T.RandomInvert(1), [T.Pad(1), T.Pad(1)], T.Pad(0)], [1, 3, 0]),
    ]
    counts = Counter(len(recorded(steps, FILE, key)) for key in range(1000))
    assert counts.keys() == {1, 2} and counts[2] == pytest.approx(750, abs=45)

    flip = T.RandomApply([T.RandomHorizontalFlip()], 0.5)
    counts = Counter(str(recorded([T.Decode(), flip, flip], FILE, key)) for key in range(1600))
    flipped, kept = ops.Flip(True, False), ops.Flip(False, False)
    assert counts["()"] == pytest.approx(400, abs=60)
    assert counts[str((flipped, kept))] == pytest.approx(100, abs=35)


def test_compose_is_the_same_as_a_list():
    steps = [T.RandomResizedCrop(20), T.ColorJitter(0.4)]
    nested = T.Compose([T.Decode(), T.Compose(steps)])
    assert torch.equal(images(nested, [FILE])[0], images([T.Decode(), *steps], [FILE])[0])
    assert nested({"image": FILE}, np.random.default_rng(0))["image"].shape == (3, 20, 20)
    with pytest.raises(ValueError, match=r"RandomApply: transforms\[0\], Resize: .*no field 'x'"):
        apply([T.Decode(), T.RandomApply([T.Resize(3, field="x")], 1)], [{"image": FILE}])


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"interpolation": v2.InterpolationMode.LANCZOS}, marks=NEEDS_LANCZOS),
        {"antialias": None},
    ],
)
@pytest.mark.parametrize("size", [23, 100])
def test_lanczos_and_no_antialiasing(options, size):
    steps = [T.Decode(), T.Resize(size, **options), T.CenterCrop(20)]
    assert_close(images(steps, [FILE])[0], F.center_crop(F.resize(PIXELS, size, **options), 20))


@pytest.mark.parametrize("size", [(23, 31), (100, 140)])
def test_lanczos_of_bytes_agrees_with_pillow_on_any_torch(size):
    (ours,) = images([T.Decode(), T.Resize(size, "lanczos")], [FILE])
    theirs = F.to_pil_image(PIXELS).resize(size[::-1], Image.Resampling.LANCZOS)
    assert_close(ours, F.pil_to_tensor(theirs), mean=0.05, most=2)


def test_a_torch_without_lanczos_is_named_and_no_sample_is_blamed(monkeypatch):
    def interpolate(*arguments, mode, antialias):
        raise ValueError("Anti-alias option is restricted to bilinear and bicubic modes")

    monkeypatch.setattr(torch.nn.functional, "interpolate", interpolate)
    steps = [T.Decode(), T.ToFloat(), T.Map(torch.clone, "image"), T.Resize(23, "lanczos")]
    with pytest.raises(MissingExtraError, match="Lanczos.*Upgrade torch"):
        list(loader([{"image": FILE}] * 4, 2, transform=steps, on_error="replace"))


DEEP = np.random.default_rng(0).integers(0, 65536, (30, 40, 3)).astype(np.uint16)


@on_both_paths
def test_sixteen_bits_are_kept(path):
    import cv2

    colour, grey = (
        cv2.imencode(".png", each)[1].tobytes() for each in (DEEP[..., ::-1], DEEP[..., 0])
    )
    planes, decode = torch.from_numpy(DEEP).permute(2, 0, 1), T.Decode(dtype="uint16")
    sources = [colour, DEEP, grey, Image.open(io.BytesIO(grey)), FILE, encode(photo(), "GIF")]
    decoded = images([decode], sources, path)
    assert all(each.dtype == torch.uint16 for each in decoded)
    assert torch.equal(decoded[0], planes) and torch.equal(decoded[1], planes)
    assert torch.equal(decoded[2], planes[:1].expand(3, -1, -1)) and torch.equal(*decoded[2:4])
    assert torch.equal(decoded[4].int(), PIXELS.int() * 257)

    steps = [
        decode,
        T.Resize(17),
        T.Pad(2, fill=60000),
        T.RandomVerticalFlip(1),
        T.GaussianBlur(3, 1),
    ]
    expected = F.pad(F.resize(planes, 17).int(), 2, 60000).flip(1).to(torch.uint16)
    assert_close(images(steps, [colour], path)[0], F.gaussian_blur(expected, 3, 1.0), 0.6, 2)
    scaled = images([decode, T.ToFloat()], [colour], path)[0]
    assert_close(scaled, F.to_dtype(planes, scale=True), 1e-7)
    brighter = images([decode, T.ColorJitter((1.5, 1.5))], [colour], path)[0]
    assert_close(brighter, (planes.double() * 1.5).clip(0, 65535).floor().to(torch.uint16), 0.1, 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda: T.RandomPosterize(9),
        lambda: T.RandAugment(magnitude=31),
        lambda: T.RandomChoice([]),
        lambda: T.RandomChoice([T.Pad(1)], p=[1, 2]),
        lambda: T.RandomApply([T.Pad(1)], p=2),
        lambda: T.RandomZoomOut(side_range=(0.5, 2)),
        lambda: T.MixUp(0, num_classes=3),
        lambda: T.Decode(keypoints="k", flip_pairs=[(0, 1), (1, 2)]),
        lambda: T.Decode(flip_pairs=[(0, 1)]),
        lambda: T.Views({"a": [T.MixUp(num_classes=3)]}),
    ],
)
def test_bad_arguments(build):
    with pytest.raises(ValueError):
        build()
