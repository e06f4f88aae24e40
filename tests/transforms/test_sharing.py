"""A draw is shared along the lists that `shared` names, and differs along all others."""

import inspect

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from raydl import collate, samplers
from raydl import transforms as T
from raydl.errors import ArgumentError
from tests.helpers.support import encode, loader, photo

CAMERAS, FRAMES, HEIGHT, WIDTH = 6, 2, 40, 56
FILE = encode(photo(HEIGHT, WIDTH), "PNG")
# Each pixel says where it was.
PLACES = np.dstack([*np.mgrid[:HEIGHT, :WIDTH][::-1], np.ones((HEIGHT, WIDTH))]).astype(np.uint8)
K = np.array([[50.0, 0, 28], [0, 50, 20], [0, 0, 1]])


def grid(item, outer=CAMERAS, inner=FRAMES):
    return [[item] * inner for _ in range(outer)]


def first(sample, steps, count=2, **options):
    made = loader(
        [sample] * count, count, transform=steps, sampler=samplers.Sequential(), **options
    )
    return next(iter(made))


def distinct(images):
    """Counts the different images along the first two axes, and in all."""

    def count(own):
        return len({image.numpy().tobytes() for image in own})

    return max(map(count, images.unbind(1))), max(map(count, images)), count(images.flatten(0, 1))


LAYOUTS = {
    "frames of cameras": ({"cams": [{"image": own} for own in grid(FILE)]}, "image", (6, 1, 6)),
    "a dotted name": ({"cams": [{"image": own} for own in grid(FILE)]}, "cams.image", (6, 1, 6)),
    "across cameras": ({"cams": [{"image": own} for own in grid(FILE)]}, "cams", (1, 2, 2)),
    "cameras of frames": (
        {"frames": [{"cams": own} for own in grid({"image": FILE}, FRAMES, CAMERAS)]},
        "frames",
        (1, 6, 6),
    ),
    "a dict of frames": ({"image": {"then": [FILE] * 6, "now": [FILE] * 6}}, "image", (1, 6, 6)),
    "the outer list": ({"image": grid(FILE)}, "image", (1, 2, 2)),
    "the inner list": ({"image": grid(FILE)}, "image.*", (6, 1, 6)),
    "both": ({"image": grid(FILE)}, ["image", "image.*"], (1, 1, 1)),
    "an array": ({"image": np.array(grid(PLACES))}, "image.*", (6, 1, 6)),
    "all": ({"image": grid(FILE)}, True, (1, 1, 1)),
    "none": ({"image": grid(FILE)}, False, (6, 2, 12)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_two_frames_of_six_cameras(name):
    sample, shared, expected = LAYOUTS[name]
    steps = [T.Decode(), T.RandomResizedCrop(16, shared=shared)]
    batch = first(sample, steps, collate={next(iter(sample)): collate.Images()})
    while isinstance(batch, dict):
        (batch,) = batch.values()
    assert [distinct(row) for row in batch] == [expected] * 2
    assert not torch.equal(*batch)


def albumentations(shared):
    library = pytest.importorskip("albumentations")
    return T.Albumentations(library.RandomCrop(20, 20), shared=shared)


MOVES = {
    "crop": lambda shared: T.RandomCrop(20, shared=shared),
    "apply": lambda shared: T.RandomApply(T.RandomHorizontalFlip(1), shared=shared),
    "choice": lambda shared: T.RandomChoice(
        [T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1), []], shared=shared
    ),
    "torchvision": lambda shared: T.Map(v2.RandomCrop(20), "image", shared=shared),
    "albumentations": albumentations,
    "iou": lambda shared: T.RandomIoUCrop(0.6, sampler_options=[0], shared=shared),
}


@pytest.mark.parametrize("name", MOVES)
def test_labels_that_serve_both_frames_follow(name):
    cam = {"image": [PLACES] * FRAMES, "mask": PLACES[..., 0], "boxes": [[20, 15, 30, 25]], "K": K}
    sample = {"cams": [cam] * CAMERAS}
    has_matrices = name not in ("torchvision", "albumentations")
    decode = T.Decode(masks="mask", boxes="boxes", intrinsics="K" if has_matrices else None)
    steps = [decode, MOVES[name]("image"), T.CenterCrop(16)]
    cams = first(sample, steps, collate={"cams": collate.Images(), "boxes": collate.Padded()})[
        "cams"
    ]
    for images in cams["image"]:
        across_cameras, over_time, _ = distinct(images)
        assert across_cameras > 1 and over_time == 1
    assert torch.equal(cams["mask"], cams["image"][:, :, 1, 0])
    if has_matrices:
        places = cams["image"][:, :, 1, :, 3, 5] + torch.tensor([0.5, 0.5, 0], dtype=float)
        rays = torch.linalg.solve(torch.tensor(K), places[..., None])
        assert torch.allclose((cams["K"] @ rays)[..., 0], torch.tensor([5.5, 3.5, 1], dtype=float))

    with pytest.raises(ArgumentError, match=r"serves several images.*shared="):
        first(sample, [decode, MOVES[name](False)], count=4, collate=list)


@pytest.mark.parametrize("cameras_first", [True, False])
@pytest.mark.parametrize("for_each_frame", [False, True])
def test_matrices_beside_a_list_of_lists(cameras_first, for_each_frame):
    shape = (CAMERAS, FRAMES) if cameras_first else (FRAMES, CAMERAS)
    matrices = np.array(grid(K, *shape) if for_each_frame else [K] * CAMERAS)
    crop = T.RandomCrop(20, shared="image.*" if cameras_first else "image")
    steps = [T.Decode(intrinsics="K"), T.Map(dict), crop]
    sample = {"image": grid(PLACES, *shape), "K": matrices}
    batch = first(sample, steps, collate={"image": collate.Images()})
    assert batch["K"].shape == (2, *matrices.shape)
    corners = batch["image"][..., :2, 0, 0]
    if not for_each_frame:
        corners = corners.select(2 if cameras_first else 1, 1)
    assert torch.equal(
        batch["K"][..., :2, 2] + corners, torch.tensor([28.0, 20]).expand_as(corners)
    )


def test_a_function_is_seeded_alike_along_the_list():
    sample = {"frames": [{"cams": own} for own in grid({"image": PLACES}, FRAMES, CAMERAS)]}
    noise = T.Map(lambda image: torch.rand(3, 8, 8), "image", shared="frames")
    batch = first(sample, noise, collate={"frames": collate.Images()})
    assert distinct(batch["frames"]["cams"]["image"][0]) == (1, 6, 6)


def test_lists_of_paths_are_lists(tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    steps = [T.Decode(root=tmp_path), T.Resize(32), T.RandomCrop(8, shared="image.*")]
    batch = first({"image": grid("a.png")}, steps, collate={"image": collate.Images()})
    assert distinct(batch["image"][0]) == (6, 1, 6)


@pytest.mark.parametrize("name", MOVES)
@pytest.mark.parametrize("shared", ["frames", "image", "others", ["cams", "cams.*.*"]])
def test_a_name_that_is_no_list_of_the_images_is_refused(name, shared):
    sample = {"cams": [{"image": FILE}] * 2, "others": [{"x": 1}]}
    with pytest.raises(ArgumentError, match=r"names no list .*'cams\.0\.image'"):
        loader([sample], 1, transform=[T.Decode(), MOVES[name](shared)])


def test_what_cannot_be_chosen_for_one_image_is_refused():
    for step in (T.MixUp(num_classes=2), T.Map(dict), T.Views({"a": []}), T.Rename({"a": "b"})):
        with pytest.raises(ArgumentError, match="whole sample"):
            T.RandomApply(T.RandomChoice([step]), shared="image")
    with pytest.raises(ArgumentError, match="needs field="):
        T.Map(dict, shared="image")
    with pytest.raises(TypeError, match="names of lists"):
        T.ColorJitter(0.1, shared=[])


def test_every_random_image_transform_takes_it():
    random = [name for name in T.__all__ if name.startswith("Rand") and name != "RandomScene3D"]
    for name in [*random, "ColorJitter", "GaussianBlur", "ScaleJitter", "TrivialAugmentWide"]:
        assert "shared" in inspect.signature(getattr(T, name)).parameters, name


def test_the_draws_of_true_and_false_are_as_released():
    corners = {}
    for shared in (True, False):
        batch = first({"image": [PLACES] * 2}, T.RandomCrop(8, shared=shared))
        corners[shared] = [image[:, :2, 0, 0].tolist() for image in batch["image"]]
    assert corners == {
        True: [[[23, 28], [7, 3]], [[23, 28], [7, 3]]],
        False: [[[2, 21], [40, 17]], [[45, 25], [3, 11]]],
    }
