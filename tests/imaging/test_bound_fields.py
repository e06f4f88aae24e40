"""Boxes, masks, keypoints and camera matrices, against torchvision and against the pixels."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors
from torchvision.ops import box_convert
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from raydl import collate
from raydl import transforms as T
from tests.helpers.pixels import apply, as_pillow_shows, assert_close, on_both_paths
from tests.helpers.support import encode, loader, photo

HEIGHT, WIDTH = 60, 90
FILE = encode(photo(HEIGHT, WIDTH))
BOXES = np.array([[5, 6, 30, 40], [50, 10, 88, 58], [0, 0, 4, 3]], np.float32)
MASKS = np.zeros((3, HEIGHT, WIDTH), np.uint8)
for plane, (left, top, right, bottom) in zip(MASKS, BOXES.astype(int), strict=True):
    plane[top:bottom, left:right] = 1
SAMPLE = {"image": FILE, "boxes": BOXES, "masks": MASKS, "labels": ["a", "b", "c"]}
DECODE = T.Decode(boxes="boxes", masks="masks", per_box=["labels", "masks"])


def affine(angle, scale, shear, interpolation, **options):
    fixed = {"scale": (scale, scale), "shear": (shear[0], shear[0], shear[1], shear[1])}
    return [
        cls((angle, angle), interpolation=v2.InterpolationMode(interpolation), **fixed, **options)
        for cls in (T.RandomAffine, v2.RandomAffine)
    ]


PAIRS = {
    "resize": (T.Resize(41), v2.Resize(41)),
    "nearest-exact": (
        T.Resize(41, "nearest-exact"),
        v2.Resize(41, v2.InterpolationMode.NEAREST_EXACT),
    ),
    "shortest": (T.RandomShortestSize([70], 100), v2.RandomShortestSize([70], 100)),
    "crop": (T.Crop(10, 20, 30, 40), lambda x: F.crop(x, 10, 20, 30, 40)),
    "crop outside": (T.Crop(-5, 60, 40, 50), lambda x: F.crop(x, -5, 60, 40, 50)),
    "centre": (T.CenterCrop((70, 41)), v2.CenterCrop((70, 41))),
    "pad": (T.Pad((1, 2, 3, 4)), v2.Pad((1, 2, 3, 4))),
    "multiple": (T.PadToMultiple(32), v2.Pad((0, 0, 6, 4))),
    "horizontal": (T.RandomHorizontalFlip(1), v2.RandomHorizontalFlip(1)),
    "vertical": (T.RandomVerticalFlip(1), v2.RandomVerticalFlip(1)),
    **{
        f"turn {k}": (T.Rotate90(k), lambda x, k=k: F.rotate(x, 90 * k, expand=True))
        for k in (1, 2, -1)
    },
    "affine": affine(17, 1.1, (5, -8), "nearest"),
    "affine bilinear": affine(-33, 0.8, (0, 0), "bilinear", center=(30, 20)),
}


@on_both_paths
@pytest.mark.parametrize("name", PAIRS)
def test_agrees_with_torchvision(name, path):
    ours, theirs = PAIRS[name]
    (result,) = apply([DECODE, ours], [SAMPLE], path)
    assert_close(result["image"], theirs(as_pillow_shows(FILE)), mean=1)
    # Older releases resize a `Mask` by "nearest", whatever the interpolation.
    masks = torch.from_numpy(MASKS) if name == "nearest-exact" else tv_tensors.Mask(MASKS)
    assert_close(result["masks"], theirs(masks), mean=0.001 * name.startswith("affine"))
    boxes = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(HEIGHT, WIDTH))
    assert np.allclose(result["boxes"], theirs(boxes), atol=1e-3)


@on_both_paths
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_pad_modes_and_fills(mode, path):
    fill = (7, 8, 9) if mode == "constant" else 0
    (result,) = apply([DECODE, T.Pad((9, 3), fill, mode)], [SAMPLE], path)
    assert_close(result["image"], v2.Pad((9, 3), fill, mode)(as_pillow_shows(FILE)))
    assert_close(result["masks"], v2.Pad((9, 3), 0, mode)(tv_tensors.Mask(MASKS)))


@on_both_paths
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_affine_fill(interpolation, path):
    ours, theirs = affine(40, 0.5, (0, 0), interpolation, fill=(255, 0, 100))
    (result,) = apply([T.Decode(), ours], [SAMPLE], path)
    assert_close(result["image"], theirs(as_pillow_shows(FILE)), mean=1)


STEPS = [
    T.Resize(75),
    T.Resize((100, 70), "bicubic"),
    T.RandomResizedCrop((80, 96), scale=(0.7, 1)),
    T.RandomCrop(56, padding=3, pad_if_needed=True),
    T.CenterCrop((64, 72)),
    T.Pad((3, 1, 0, 7)),
    T.PadToMultiple(16),
    T.RandomHorizontalFlip(),
    T.RandomVerticalFlip(),
    T.Rotate90(),
    T.RandomAffine(25, (0.05, 0.05), (0.9, 1.2), 6, "bilinear"),
    T.RandomShortestSize([64, 80, 96], 140),
]


@on_both_paths
@given(steps=st.lists(st.sampled_from(STEPS), max_size=4), orientation=st.integers(1, 8))
def test_a_3d_point_stays_on_its_pixel(steps, orientation, path):
    camera, point = np.array([[70, 0, 45], [0, 80, 30], [0, 0, 1.0]]), np.array([0.11, -0.07, 3])
    x, y, _ = camera @ point / point[2]
    rows, columns = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    spot = 255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 6)
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encode(Image.fromarray(spot.round().astype(np.uint8)), quality=100, exif=exif)
    sample = {
        "image": file,
        "K": camera,
        "points": [[x, y, 2]],
        "box": [x - 1, y - 1, x + 1, y + 1],
    }
    decode = T.Decode(intrinsics="K", keypoints="points", boxes="box")
    for result in apply([decode, *steps], [sample] * 2, path):
        light = np.where(result["image"][0] > 4, result["image"][0], 0).astype(float)
        projected = (result["K"] @ point / point[2])[:2]
        assert np.allclose(result["points"], [[*projected, 2]], atol=1e-3)
        if (projected > 12).all() and (projected < np.array(light.shape[::-1]) - 12).all():
            centre = [
                (light * (at + 0.5)).sum() / light.sum() for at in np.indices(light.shape)[::-1]
            ]
            assert np.allclose(projected, centre, atol=0.15)
            assert np.allclose(result["box"].reshape(2, 2).mean(0), projected, atol=1e-3)


@pytest.mark.parametrize("format", ["xywh", "cxcywh"])
def test_box_formats(format):
    given = box_convert(torch.tensor(BOXES), "xyxy", format)
    steps = [T.Rotate90(), T.Resize(30)]
    (plain,) = apply([T.Decode(boxes="boxes"), *steps], [SAMPLE])
    (other,) = apply(
        [T.Decode(boxes="boxes", box_format=format), *steps], [{**SAMPLE, "boxes": given}]
    )
    assert np.allclose(box_convert(torch.tensor(other["boxes"]), format, "xyxy"), plain["boxes"])


def test_boxes_that_leave_are_dropped_with_their_entries():
    nothing = {"image": FILE, "boxes": [], "masks": [], "labels": []}
    steps = [DECODE, T.Crop(5, 0, 50, 45), T.Pad(20), T.SanitizeBoundingBoxes()]
    kept, empty = apply(steps, [SAMPLE, nothing])
    assert (kept["boxes"].tolist(), kept["labels"]) == ([[25, 21, 50, 55]], ["a"])
    assert kept["masks"].shape == (1, 90, 85) and kept["masks"].sum() == 25 * 34
    assert (empty["boxes"].shape, empty["masks"].shape, empty["labels"]) == (
        (0, 4),
        (0, 90, 85),
        [],
    )

    steps += [T.Lookup(["c", "b", "a"], "labels"), T.Cast(bool, "masks")]
    how = {name: collate.Padded() for name in ("boxes", "masks", "labels")}
    (batch,) = loader([SAMPLE, nothing], 2, transform=steps, collate=how, sampler=[0, 1])
    assert batch["labels"].tolist() == [[2], [0]] and batch["boxes_mask"].tolist() == [
        [True],
        [False],
    ]
    assert (batch["masks"].shape, batch["masks"].dtype) == ((2, 1, 90, 85), torch.bool)


def test_a_palette_png_is_a_mask_of_labels():
    labels = Image.fromarray(MASKS[0] * 7 + MASKS[1] * 200).convert("P")
    labels.putpalette(list(range(255, -1, -1)) * 3)
    file = encode(labels, "PNG")
    samples = [{"image": FILE, "mask": mask} for mask in (file, Image.open(io.BytesIO(file)))]
    (batch,) = loader(
        samples, 2, transform=[T.Decode(masks="mask"), T.Resize((33, 50)), T.Normalize(0, 1)]
    )
    assert batch["mask"].shape == (2, 33, 50) and batch["mask"].unique().tolist() == [0, 7, 200]


def test_each_view_and_each_copy_has_its_own_labels():
    views = {"cams": [SAMPLE, SAMPLE], "pair": (FILE, {"boxes": BOXES})}
    steps = [
        T.Decode(["image", "pair.0"], boxes="boxes"),
        T.Resize(30, field="cams.1.image"),
        T.Resize(15, field="pair.0"),
    ]
    (result,) = apply(steps, [views])
    found = [result["cams"][0]["boxes"], result["cams"][1]["boxes"], result["pair"][1]["boxes"]]
    assert [boxes[1, 3] for boxes in found] == [58, 29, 14.5]

    copies = T.Rename({"image": ["large", "small"], "boxes": ["large_boxes", "small_boxes"]})
    (result,) = apply([T.Decode(boxes="boxes"), copies, T.Resize(30, field="small")], [SAMPLE])
    assert (result["large_boxes"][1, 3], result["small_boxes"][1, 3]) == (58, 29)


def test_bindings_outlast_a_map():
    def shift(sample):
        return {**sample, "boxes": sample["boxes"] + 2, "image": 255 - sample["image"]}

    steps = [DECODE, T.Map(shift), T.Map(F.invert, "image"), T.Resize(30)]
    (result,) = apply(steps, [SAMPLE])
    assert result["boxes"][1].tolist() == [26, 6, 45, 30] and result["masks"].shape == (3, 30, 45)
    # Not by F.resize, since older releases round in another way on processors with AVX-512.
    pixels = as_pillow_shows(FILE)[None]
    resized = torch.nn.functional.interpolate(pixels, (30, 45), mode="bilinear", antialias=True)
    assert_close(result["image"], resized[0])
    with pytest.raises(ValueError, match="cannot follow"):
        apply([DECODE, T.Map(lambda image: F.resize(image, 9), "image")], [SAMPLE])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[1, 2, 3]]}, r"'boxes' beside 'image'.*\(N, 4\), not \(1, 3\)"),
        ({"masks": MASKS[:, :9]}, "do not fit an image of 60x90"),
        ({"labels": ["a"]}, "1 entries for 3 boxes"),
    ],
)
def test_labels_that_do_not_fit(change, message):
    with pytest.raises(ValueError, match=message):
        apply([DECODE, T.SanitizeBoundingBoxes()], [{**SAMPLE, **change}])
