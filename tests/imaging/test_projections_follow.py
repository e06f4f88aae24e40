"""After any chain of 2D and 3D steps, what is projected lands where its pixels have gone.

Each image has one spot in each colour channel: at a lidar point, at a corner on a box's front, and
at where that box's centre will be in a second. The spots' centres of mass are measured. Every
step interpolates, since "nearest" itself shifts pixels by up to half of one.
"""

import numpy as np
import pytest
from PIL import Image

from raydl import transforms as T
from tests.helpers.driving import apply, corners, pose, run
from tests.helpers.support import encode

HEIGHT, WIDTH, SIGMA = 181, 243, 3.5
LENS = np.array([[150.0, 0, 118.3], [0, 155, 93.7], [0, 0, 1]])
HEADINGS = (10, 140)


def image_steps(chance):
    apart = {"shared": bool(chance.integers(2))}
    return [
        T.RandomResizedCrop((120, 170), (0.7, 1), **apart),
        T.RandomCrop(140, pad_if_needed=True, **apart),
        T.CenterCrop((150, 190)),
        T.Resize(chance.integers(130, 220, 2).tolist()),
        T.Resize(150, interpolation="bicubic"),
        T.ScaleJitter((180, 180), (0.8, 1.3), **apart),
        T.RandomHorizontalFlip(0.7, **apart),
        T.RandomVerticalFlip(0.7, **apart),
        T.Rotate90(),
        T.RandomRotation(40, "bilinear", expand=bool(chance.integers(2)), **apart),
        T.RandomAffine(20, (0.05, 0.05), (0.8, 1.2), 10, "bilinear", **apart),
        T.Pad(chance.integers(0, 15, 4).tolist()),
        T.PadToMultiple(32),
    ]


def landmarks(sample, camera):
    """Returns the candidates for each spot. A mirror swaps the corners on the left and right."""
    box = np.asarray(sample["boxes"][camera], np.float64)
    soon = box[:3] + np.append(box[7:], 0)
    return [sample["points"][camera : camera + 1, :3], corners(box)[[7, 5]], soon[None]]


def pixels_of(projection, points):
    projected = apply(projection, points)
    return projected[:, :2] / projected[:, 2:]


def make_sample(chance):
    poses = [pose(heading, chance.uniform(-1, 1, 3)) for heading in HEADINGS]
    boxes, points = [], []
    for matrix in poses:
        centre, point = apply(
            np.linalg.inv(matrix), chance.uniform((-2, -1, 12), (2, 1, 16), (2, 3))
        )
        boxes.append([*centre, 4, 2, 1.5, chance.uniform(-3, 3), *chance.uniform(-2, 2, 2)])
        points.append([*point, 0.5])
    sample = {"boxes": np.float32(boxes), "points": np.float32(points), "cams": []}
    y, x = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    for camera, matrix in enumerate(poses):
        spots = [pixels_of(LENS @ matrix[:3], each)[0] for each in landmarks(sample, camera)]
        planes = [np.exp(-((x - u) ** 2 + (y - v) ** 2) / (2 * SIGMA**2)) for u, v in spots]
        image = Image.fromarray((np.dstack(planes) * 240).round().astype(np.uint8))
        exif = Image.Exif()
        exif[0x0112] = int(chance.integers(1, 9))
        options = {"format": "PNG"} if camera else {"quality": 100, "subsampling": 0}
        file = encode(image, exif=exif, **options)
        cam = {"image": file, "K": LENS, "E": matrix, "C": np.linalg.inv(matrix)[:3]}
        sample["cams"].append({**cam, "P": LENS @ matrix[:3]})
    return sample


def errors_of(seed):
    chance = np.random.default_rng(seed)
    wild = {"rotate": 180, "scale": (0.7, 1.4), "translate": 3, "flip": (0.5, 0.5)}
    names = {"boxes": "boxes", "points": "points", "extrinsics": ["E", "C", "P"]}
    choices = [*image_steps(chance), T.RandomScene3D(**wild), T.Filter3D((-99, -99, 99, 99))]
    steps = [
        choices[number] for number in chance.integers(len(choices), size=chance.integers(1, 6))
    ]
    is_3d = [isinstance(step, T.RandomScene3D | T.Filter3D) for step in steps]
    first = chance.integers([*is_3d, True].index(True) + 1)
    steps.insert(first, T.RandomScene3D(**wild, **names, camera_to_scene="C"))
    decode = T.Decode(intrinsics=["K", "P"], max_side=(None, None, 200)[seed % 3])
    after = run([decode, *steps], make_sample(chance), seed)

    for camera, cam in enumerate(after["cams"]):
        from_pose = np.linalg.inv(np.vstack([cam["C"], (0, 0, 0, 1)]))
        projections = [cam["K"] @ cam["E"][:3], cam["K"] @ from_pose[:3], cam["P"]]
        whole = 240 * 2 * np.pi * SIGMA**2 * abs(np.linalg.det(cam["K"]) / np.linalg.det(LENS))
        for plane, candidates in zip(cam["image"].numpy(), landmarks(after, camera), strict=True):
            plane = np.where(plane > 3, plane, 0).astype(float)  # Without a JPEG's noise.
            if plane.sum() < 0.96 * whole:  # A crop has cut the spot.
                continue
            y, x = np.indices(plane.shape) + 0.5
            found = np.array([(plane * x).sum(), (plane * y).sum()]) / plane.sum()
            distances = [
                np.linalg.norm(pixels_of(each, candidates) - found, axis=1) for each in projections
            ]
            yield max(each.min() for each in distances)


@pytest.mark.parametrize("first_seed", range(0, 90, 30))
def test_projections_land_on_their_pixels(first_seed):
    measured = 0
    for seed in range(first_seed, first_seed + 30):
        errors = list(errors_of(seed))
        assert max(errors, default=0) < 0.5, seed
        measured += len(errors)
    assert measured > 0.8 * 30 * 6
