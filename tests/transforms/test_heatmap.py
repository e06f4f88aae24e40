"""`Heatmap` against a plain reading of "Objects as Points" and of CenterPoint."""

import math

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

from raydl import collate
from raydl import transforms as T
from raydl.errors import ArgumentError, SampleError
from tests.helpers.driving import HEIGHT, RANGE, WIDTH, batches, blank, box, cam, random_boxes, run

DECODE = T.Decode(boxes="boxes", per_box="labels")
IN_IMAGE = T.Heatmap(num_classes=3, stride=4)
FROM_ABOVE = T.Heatmap("boxes", "labels", num_classes=3, stride=0.8, range=RANGE)


def radius_as_published(width, height, overlap):
    """CornerNet's three cases as a·r² - b·r + c = 0, solved as the detectors' code solves them."""
    area, sides = width * height, width + height
    cases = [
        (1, sides, area * (1 - overlap) / (1 + overlap)),
        (4, 2 * sides, area * (1 - overlap)),
        (4 * overlap, -2 * overlap * sides, area * (overlap - 1)),
    ]
    return int(min((b + math.sqrt(b * b - 4 * a * c)) / 2 for a, b, c in cases))


def plain_heatmap(shape, peaks):
    heat = np.zeros(shape)
    for label, x, y, radius in peaks:
        sigma = (2 * radius + 1) / 6
        for row in range(shape[1]):
            for column in range(shape[2]):
                dx, dy = column - int(x), row - int(y)
                if max(abs(dx), abs(dy)) <= radius:
                    value = math.exp(-(dx * dx + dy * dy) / (2 * sigma * sigma))
                    heat[label, row, column] = max(heat[label, row, column], value)
    return heat


@pytest.mark.parametrize(("stride", "shape"), [(1, (48, 64)), (2, (24, 32)), (5, (10, 13))])
def test_in_an_image(stride, shape):
    chance = np.random.default_rng(stride)
    boxes = np.sort(chance.uniform(0, (WIDTH, HEIGHT), (14, 2, 2)), axis=1).reshape(-1, 4)
    boxes[:2] = [[0, 0, WIDTH, HEIGHT], [WIDTH - 1, HEIGHT - 1, WIDTH, HEIGHT]]
    labels = chance.integers(3, size=14)
    step = T.Heatmap(num_classes=3, stride=stride)
    after = run([DECODE, step], {"image": blank(), "boxes": boxes, "labels": labels})

    peaks = []
    for number, (left, top, right, bottom) in enumerate(boxes / stride):
        x, y, width, height = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        radius = radius_as_published(math.ceil(width), math.ceil(height), 0.7)
        peaks.append((labels[number], x, y, radius))
        assert after["heatmap_cell"][number].tolist() == [int(x), int(y)]
        assert after["heatmap_offset"][number] == pytest.approx([x % 1, y % 1], abs=1e-6)
        assert after["heatmap_size"][number] == pytest.approx([width, height])
        assert after["heatmap"][labels[number], int(y), int(x)] == 1
    np.testing.assert_allclose(after["heatmap"], plain_heatmap((3, *shape), peaks), atol=1e-7)
    assert after["heatmap_mask"].tolist() == [True] * 14 + [False] * 114
    assert after["heatmap_label"][:14].tolist() == labels.tolist()


@pytest.mark.parametrize(("origin", "stride"), [("center", 0.8), ("bottom", 0.4)])
def test_from_above(origin, stride):
    chance = np.random.default_rng(0)
    boxes = random_boxes(chance, 16, reach=9)
    boxes[2, 7:] = np.nan
    labels = chance.integers(3, size=16)
    crop = T.Filter3D((-12.8, -9.6, 16, 9.6), boxes="boxes", box_origin=origin)
    step = T.Heatmap(num_classes=3, stride=stride)
    after = run([crop, step], {"boxes": boxes, "labels": labels})

    peaks = []
    for number, (x, y, z, length, width, height, yaw, *velocity) in enumerate(boxes):
        column, row = (x + 12.8) / stride, (y + 9.6) / stride
        radius = max(radius_as_published(length / stride, width / stride, 0.1), 2)
        peaks.append((labels[number], column, row, radius))
        expected = {
            "cell": [int(column), int(row)],
            "offset": [column % 1, row % 1],
            "size": [length, width, height],
            "z": [z + height / 2 * (origin == "bottom")],
            "yaw": [math.sin(yaw), math.cos(yaw)],
            "velocity": [0, 0] if number == 2 else velocity,
            "velocity_mask": number != 2,
        }
        for name, value in expected.items():
            np.testing.assert_allclose(after[f"heatmap_{name}"][number], value, atol=1e-5)
    shape = (3, round(19.2 / stride), round(28.8 / stride))
    np.testing.assert_allclose(after["heatmap"], plain_heatmap(shape, peaks), atol=1e-7)
    assert len({radius for *_, radius in peaks}) > 1
    assert after["heatmap_mask"].sum() == 16 and after["heatmap_velocity_mask"].sum() == 15


def test_a_peak_that_is_larger_than_the_map():
    step = T.Heatmap("boxes", num_classes=1, stride=4, range=RANGE, min_radius=70)
    after = run(step, {"boxes": [box(-15, 9)], "labels": [0]})
    np.testing.assert_allclose(after["heatmap"], plain_heatmap((1, 10, 10), [(0, 1, 7, 70)]), 1e-6)


def test_centres_at_the_limits_of_the_range_stay_in_the_grid():
    limit = np.float32(51.2)
    boxes = np.array([box(-limit, -limit), box(*[np.nextafter(limit, -limit)] * 2)], np.float32)
    steps = [
        T.Filter3D((-51.2, -51.2, 51.2, 51.2), boxes="boxes"),
        T.Heatmap(num_classes=1, stride=0.8),
    ]
    after = run(steps, {"boxes": boxes, "labels": [0, 0]})
    assert after["heatmap"].shape == (1, 128, 128)
    assert after["heatmap_cell"][:2].tolist() == [[0, 0], [127, 127]]


def test_boxes_in_one_cell_keep_their_rows_and_ignored_ones_have_none():
    boxes = [box(0.1, 0.1), box(99, 99, size=(0, 0, 0)), box(0.2, 0.2, size=(1, 1, 1))]
    after = run(FROM_ABOVE, {"boxes": boxes, "labels": [1, -1, 1]})
    assert after["heatmap_mask"][:4].tolist() == [True, False, True, False]
    assert after["heatmap_size"][:3, 0].tolist() == [4, 0, 1]
    assert (after["heatmap"] == 1).sum() == 1 and after["heatmap"].max() == 1
    assert not after["heatmap_velocity_mask"].any()


def test_a_box_that_a_crop_has_removed_has_no_peak():
    sample = {"image": blank(), "boxes": [[0, 0, 9, 9], [20, 20, 60, 40]], "labels": [0, 1]}
    after = run([DECODE, T.Crop(16, 16, 32, 32), IN_IMAGE], sample)
    assert after["heatmap_mask"][:2].tolist() == [False, True] and not after["heatmap"][0].any()
    assert after["heatmap_size"][1].tolist() == [7, 5]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": [3]}, "label 3 does not fit num_classes=3"),
        ({"labels": [-2]}, "label -2"),
        ({"labels": ["car"]}, "Lookup"),
        ({"labels": [0, 1]}, "1 boxes have labels"),
        ({"boxes": [box(20, 0)]}, "outside.*Filter3D"),
        ({"boxes": [box(0, 0)] * 501, "labels": [0] * 501}, "max_objects=500"),
        ({"boxes": [[1] * 6]}, r"\(N, 7\)"),
    ],
)
def test_no_object_is_lost_silently(fields, message):
    good = {"boxes": [box(0, 0)], "labels": [0]}
    with pytest.raises(ArgumentError, match=message):
        batches(FROM_ABOVE, [good | fields])
    with pytest.raises(SampleError, match=message):
        list(batches(FROM_ABOVE, [good, good | fields]))


def test_a_box_of_nan_makes_a_bad_sample():
    with pytest.raises(SampleError, match="NaN"):
        list(batches(FROM_ABOVE, [{"boxes": [box(0, 0, np.nan)], "labels": [0]}]))


def test_steps_that_would_outdate_a_heatmap():
    flat = {"image": blank(), "boxes": [[1, 1, 9, 9]], "labels": [0]}
    with pytest.raises(ArgumentError, match="Put Heatmap after"):
        batches([DECODE, IN_IMAGE, T.RandomHorizontalFlip()], [flat])
    run([DECODE, IN_IMAGE, T.ColorJitter(0.1), T.Normalize(0.5, 0.5)], flat)
    solid = {"boxes": [box(0, 0)], "labels": [0]}
    for later in (T.RandomScene3D(10), T.Filter3D(RANGE)):
        with pytest.raises(ArgumentError, match="Put Heatmap after"):
            batches([FROM_ABOVE, later], [solid])
    with pytest.raises(ArgumentError, match="Put Filter3D after"):
        batches([T.Filter3D(RANGE, boxes="boxes"), T.RandomScene3D(10), IN_IMAGE], [solid])
    with pytest.raises(ArgumentError, match="overwrite"):
        batches([FROM_ABOVE, FROM_ABOVE], [solid])


def test_each_camera_and_the_scene_get_their_own_maps():
    def sample(count):
        cams = [cam(boxes=[[8, 8, 24, 24]] * n, labels=[n] * n) for n in (count, 0)]
        return {"cams": cams, "boxes": [box(5, 0)] * count, "labels": [0] * count}

    before = [DECODE, T.Filter3D(RANGE, boxes="boxes")]
    steps = [
        T.Heatmap("cams.boxes", num_classes=3, stride=4),
        T.Heatmap("boxes", num_classes=1, stride=2),
        T.Select(["cams.heatmap", "cams.heatmap_mask", "heatmap", "heatmap_mask"]),
    ]
    (batch,) = batches(before + steps, [sample(1), sample(2)])
    front, back = batch["cams"]
    assert front["heatmap"][:, :, 4, 4].tolist() == [[0, 1, 0], [0, 0, 1]]
    assert back["heatmap"].shape == (2, 3, 12, 16) and not back["heatmap_mask"].any()
    assert batch["heatmap"].shape == (2, 1, 20, 20)
    assert batch["heatmap_mask"].sum(1).tolist() == [1, 2]
    with pytest.raises(ArgumentError, match=r"2D and 3D.*'cams\.boxes', 'boxes'"):
        batches([*before, IN_IMAGE], [sample(1)])


def test_a_list_and_a_dict_of_images():
    boxes, labels = [[[8, 8, 24, 24]], []], [[2], []]
    after = run([DECODE, IN_IMAGE], {"image": [blank()] * 2, "boxes": boxes, "labels": labels})
    assert after["heatmap"].shape == (2, 3, 12, 16) and after["heatmap"][0, 2, 4, 4] == 1
    assert after["heatmap_mask"].sum(1).tolist() == [1, 0]

    lists = {"image": [blank()] * 2, "boxes": boxes, "labels": labels}
    dicts = {name: dict(zip("ab", values, strict=True)) for name, values in lists.items()}
    after = run([DECODE, IN_IMAGE], dicts)
    assert after["heatmap"]["a"][2, 4, 4] == 1 and not after["heatmap"]["b"].any()


def test_typed_boxes_need_no_decode_and_other_labels_no_name():
    boxes = tv_tensors.BoundingBoxes([[8, 8, 16, 16]], format="XYWH", canvas_size=(HEIGHT, WIDTH))
    sample = (torch.zeros(3, HEIGHT, WIDTH), {"boxes": boxes, "labels": torch.tensor([1])})
    assert run(IN_IMAGE, sample)[1]["heatmap"][1, 4, 4] == 1
    sample = {"image": blank(), "bbox": [[8, 8, 24, 24]], "kind": [2]}
    assert run([T.Decode(boxes="bbox", per_box="kind"), IN_IMAGE], sample)["heatmap"][2, 4, 4] == 1
    with pytest.raises(ArgumentError, match=r"Decode\(boxes"):
        batches(T.Heatmap("bbox", "kind", num_classes=3, stride=4), [sample])


def test_images_of_several_sizes():
    samples = [
        {"image": blank()[:height, :width], "boxes": [[8, 8, 24, 24]], "labels": [1]}
        for height, width in ((32, 64), (48, 40))
    ]
    padded = {"image": collate.Padded(), "heatmap": collate.Padded(mask=False, dims=[1, 2])}
    (batch,) = batches([DECODE, IN_IMAGE], samples, collate=padded)
    x, y = batch["heatmap_cell"][:, 0].T
    assert batch["heatmap"][[0, 1], 1, y, x].tolist() == [1, 1]


def test_stacked_cameras_and_frames():
    boxes = [[np.array([[8.0, 8, 24, 24]] * count).reshape(-1, 4) for count in (1, 0, 2)]] * 2
    labels = [[np.full(count, count) for count in (1, 0, 2)]] * 2
    sample = {"image": [[blank()] * 3] * 2, "boxes": boxes, "labels": labels}
    steps = [DECODE, IN_IMAGE, T.Select("image", "heatmap", "heatmap_mask")]
    (batch,) = batches(steps, [sample], collate={"image": collate.Images()})
    assert batch["heatmap"].shape == (1, 2, 3, 3, 12, 16)
    assert batch["heatmap_mask"].sum(-1).tolist() == [[[1, 0, 2]] * 2]


def test_labels_come_before_the_only_per_box_field():
    flat = {"image": blank(), "boxes": [[8, 8, 30, 30]], "labels": [2], "iscrowd": [0]}
    after = run([T.Decode(boxes="boxes", per_box="iscrowd"), IN_IMAGE], flat)
    assert after["heatmap_label"][0] == 2

    solid = {"boxes": [box(3, 3)], "labels": [2], "occluded": [0]}
    turn = T.RandomScene3D(boxes="boxes", per_box="occluded")
    after = run([turn, T.Heatmap(num_classes=3, stride=1, range=RANGE)], solid)
    assert after["heatmap_label"][0] == 2
