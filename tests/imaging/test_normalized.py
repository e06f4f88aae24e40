"""Boxes and keypoints as shares of the image's size, and numbers that contradict their format."""

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision import tv_tensors as tv
from torchvision.ops import box_convert
from torchvision.transforms import v2

from raydl import transforms as T
from tests.helpers.pixels import apply
from tests.helpers.support import loader
from tests.helpers.torchvision_features import NEEDS_KEYPOINTS
from tests.imaging.test_bound_fields import BOXES, FILE, HEIGHT, PAIRS, WIDTH

FLIP = T.RandomHorizontalFlip(1)
SHARES = BOXES / np.float32([WIDTH, HEIGHT] * 2)


def in_format(corners, format, size):
    corners, order = torch.as_tensor(corners), format.removeprefix("normalized_")
    if order != format:
        corners = corners / torch.tensor(size[::-1] * 2)
    return corners[:, [1, 0, 3, 2]] if order == "yxyx" else box_convert(corners, "xyxy", order)


@pytest.mark.parametrize(
    "format", ["yxyx", *(f"normalized_{order}" for order in ("xyxy", "xywh", "cxcywh", "yxyx"))]
)
@pytest.mark.parametrize("name", ["horizontal", "crop outside", "turn 1", "resize", "affine"])
def test_boxes_move_as_their_pixels_do_in_torchvision(name, format):
    ours, theirs = PAIRS[name]
    sample = {"image": FILE, "boxes": in_format(BOXES, format, (HEIGHT, WIDTH))}
    moved = theirs(tv.BoundingBoxes(BOXES, format="XYXY", canvas_size=(HEIGHT, WIDTH)))
    expected = in_format(moved, format, tuple(moved.canvas_size))
    decode = T.Decode(boxes="boxes", box_format=format)
    for step in [ours, T.Map(theirs)] if isinstance(theirs, v2.Transform) else [ours]:
        (result,) = apply([decode, step], [sample])
        assert result["boxes"].dtype == np.float32
        assert np.allclose(result["boxes"], expected, atol=1e-4)


def test_boxes_that_nothing_moves_arrive_as_stored():
    stored = np.random.default_rng(0).uniform(0.01, 0.5, (200, 4)).astype(np.float32)
    decode = T.Decode(boxes="boxes", box_format="normalized_cxcywh")
    (result,) = apply([decode, T.Map(dict)], [{"image": FILE, "boxes": stored}])
    assert np.array_equal(result["boxes"], stored)


def test_sanitizing_counts_in_pixels():
    decode = T.Decode(boxes="boxes", box_format="normalized_xyxy")
    (result,) = apply([decode, T.SanitizeBoundingBoxes(5)], [{"image": FILE, "boxes": SHARES}])
    assert np.allclose(result["boxes"], SHARES[:2])


@pytest.mark.parametrize(
    "step",
    [
        FLIP,
        pytest.param(T.Map(v2.RandomHorizontalFlip(1)), marks=NEEDS_KEYPOINTS),
        T.Albumentations(A.HorizontalFlip(1)),
    ],
)
def test_keypoints(step):
    decode = T.Decode(keypoints="points", keypoint_format="normalized_xy")
    sample = {"image": FILE, "points": [[0.25, 0.5, 2], [0.9, 0.1, 1]]}
    (result,) = apply([decode, step, T.Pad((0, 0, WIDTH, 0))], [sample])
    assert np.allclose(result["points"], [[0.375, 0.5, 2], [0.05, 0.1, 1]], atol=1e-6)


TYPED = tv.BoundingBoxes(SHARES, format="XYXY", canvas_size=(HEIGHT, WIDTH))


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (SHARES, {"boxes": "x"}, "box_format='normalized_xyxy'"),
        (
            [[0.5, 0.5, 1.001, 1], [-1] * 4],
            {"boxes": "x", "box_format": "cxcywh"},
            "box_format='normalized_cxcywh'",
        ),
        ([[0, 0, 0.5, 0.5]], {"boxes": "x"}, "box_format='normalized_xyxy'"),
        (TYPED, {}, "box_format='normalized_xyxy'"),
        (BOXES, {"boxes": "x", "box_format": "normalized_xywh"}, "reach 88.*box_format='xywh'"),
        ([[0.2, 0.4, 2]], {"keypoints": "x"}, "keypoint_format='normalized_xy'"),
        ([[9, 9], [0, 0]], {"keypoints": "x", "keypoint_format": "normalized_xy"}, "='xy'"),
        ([[0.9, 0, 0.5], [0, 1.2, 0.5], [0, 0, 1]], {"intrinsics": "x"}, "must be in pixels"),
    ],
)
def test_other_units_than_declared_are_refused_when_the_loader_is_built(value, options, message):
    with pytest.raises(ValueError, match=message):
        loader([{"image": FILE, "x": value}], 1, transform=[T.Decode(**options), FLIP])


def test_box_format_can_say_that_typed_boxes_are_normalized():
    decode = T.Decode(boxes="boxes", box_format="normalized_xyxy")
    (result,) = apply([decode, FLIP], [{"image": FILE, "boxes": TYPED}])
    assert np.allclose(result["boxes"][:, 0], 1 - SHARES[:, 2], atol=1e-6)


@pytest.mark.parametrize(
    ("value", "options"),
    [
        ([], {"boxes": "x"}),
        (np.zeros((5, 4)), {"boxes": "x"}),
        (np.full((5, 4), -1.0), {"boxes": "x"}),
        (np.full((5, 4), np.nan), {"boxes": "x"}),
        ([[0.0, 0, 1, 1]], {"boxes": "x"}),
        ([[0, 0, 0.6, 0]], {"boxes": "x"}),  # What the dataset's own crop has left.
        (tv.wrap(torch.tensor([[0, 0, 0.6, 0.3]]), like=TYPED), {}),
        ([[0.2, 0.2, 0.9, 0.9], [5, 5, 20, 20]], {"boxes": "x"}),
        ([[-0.2, 0, 2.5, 1], [0.1, 0, 1, 1]], {"boxes": "x", "box_format": "normalized_xyxy"}),
        (np.zeros((5, 4)), {"boxes": "x", "box_format": "normalized_xyxy"}),
        ([], {"keypoints": "x"}),
        ([[0, 0, 0.5]] * 17, {"keypoints": "x"}),
        ([], {"keypoints": "x", "keypoint_format": "normalized_xy"}),
        (np.eye(3), {"intrinsics": "x"}),
    ],
)
def test_padding_and_placeholders_are_ordinary(value, options):
    assert apply([T.Decode(**options), FLIP], [{"image": FILE, "x": value}])


def test_a_map_may_normalize_boxes_after_the_last_move():
    sample = {"image": FILE, "boxes": BOXES}
    start = [T.Decode(boxes="boxes"), T.Map(lambda boxes: boxes / 100, "boxes")]
    assert np.allclose(apply([*start, T.ToFloat()], [sample])[0]["boxes"], BOXES / 100)
    for step in (FLIP, T.SanitizeBoundingBoxes(), T.Map(v2.RandomHorizontalFlip())):
        with pytest.raises(ValueError, match="changed the units"):
            loader([sample], 1, transform=[*start, step])
    sliver = T.Map(lambda boxes: np.array([[0, 0, 0.5, 0.5]]), "boxes")
    assert apply([start[0], sliver, FLIP], [sample])
