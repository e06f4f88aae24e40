"""`Filter3D`: rows out of range or out of sight go, with all that belongs to them."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from raydl import collate, sources
from raydl import transforms as T
from raydl.errors import ArgumentError
from tests.helpers.driving import (
    HEIGHT,
    RANGE,
    WIDTH,
    K,
    apply,
    batches,
    blank,
    box,
    cam,
    corners,
    pose,
    random_boxes,
    run,
)
from tests.helpers.support import encode, photo

FACES = [(0, 1, 3, 2), (4, 5, 7, 6), (0, 1, 5, 4), (2, 3, 7, 6), (0, 2, 6, 4), (1, 3, 7, 5)]
DECODE = T.Decode(intrinsics="K")
IN_SIGHT = T.Filter3D(visible=True, boxes="boxes", extrinsics="E")


def numbered(boxes, **more):
    return {"boxes": np.array(boxes, float), "labels": np.arange(len(boxes)), **more}


def is_in_view(box, projection, width=WIDTH, height=HEIGHT):
    """Clips each face of the box against the walls of the view, and looks whether any is left."""
    walls = np.array([(1, 0, 0), (0, 1, 0), (-1, 0, width), (0, -1, height)])
    for face in apply(projection, corners(box))[np.array(FACES)]:
        for wall in walls:
            kept = []
            for start, stop in zip(face, [*face[1:], *face[:1]], strict=True):
                if start @ wall >= 0:
                    kept.append(start)
                if (start @ wall) * (stop @ wall) < 0:
                    kept.append(start + (stop - start) * (start @ wall) / ((start - stop) @ wall))
            face = kept
        if face:
            return True
    return False


def test_rows_out_of_range_go_with_their_fields():
    boxes = [box(0, 0), box(20, 0), box(-20, 19.9), box(0, 0, 4.5), box(np.nan, 0)]
    points = np.array([[0, 0, 0, 7], [0, -21, 0, 8], [1, 1, -4, np.nan], [1, 1, 4, 9]], np.float32)
    records = [{"id": number} for number in range(5)]
    sample = numbered(boxes, names=list("abcde"), records=records, points=points, seg=[5, 6, 7, 8])
    names = {"boxes": "boxes", "points": "points", "per_box": ["names", "records"]}
    after = run(T.Filter3D(RANGE, **names, per_point="seg"), sample)
    assert after["labels"].tolist() == [0, 2] and after["boxes"].tolist() == [boxes[0], boxes[2]]
    assert after["names"] == ["a", "c"] and after["records"] == [{"id": 0}, {"id": 2}]
    np.testing.assert_array_equal(after["points"], points[[0, 2]])
    assert after["seg"].tolist() == [5, 7]
    without_z = run(T.Filter3D((-20, -20, 20, 20), **names, per_point="seg"), sample)
    assert without_z["labels"].tolist() == [0, 2, 3]


def test_a_later_step_knows_the_names_and_the_origin():
    sample = numbered([box(0, 0, 3.5), box(0, 0, -4.5), box(15, 0)], ids=[7, 8, 9])
    turn = T.RandomScene3D(scale=(1, 1), boxes="boxes", per_box="ids", box_origin="bottom")
    after = run([turn, T.Filter3D((-9, -9, -4, 9, 9, 4))], sample)
    assert after["ids"].tolist() == [8] and after["boxes"][0, 2] == -4.5


def test_each_sensor_keeps_its_own_values():
    lidar = {"points": [[0, 0, 0], [30, 0, 0]], "seg": [1, 2]}
    radar = {"points": [[30, 0, 0], [0, 0, 0]], "seg": [3, 4]}
    after = run(T.Filter3D(RANGE, points="points", per_point="seg"), {"a": lidar, "b": radar})
    assert (after["a"]["seg"].tolist(), after["b"]["seg"].tolist()) == ([1], [4])


@pytest.mark.parametrize("count", [0, 3])
def test_a_field_that_would_be_left_behind_is_refused_although_nothing_is_dropped(count):
    sample = numbered([box(0, 0)] * count, track=["a"] * count)
    with pytest.raises(ArgumentError, match=r"'track' seems to.*per_box=.*ignore='track'"):
        batches(T.Filter3D(RANGE, boxes="boxes"), [sample])
    run(T.Filter3D(RANGE, boxes="boxes", ignore="track"), sample)
    with pytest.raises(ArgumentError, match="per_point="):
        batches(T.Filter3D(RANGE, points="p"), [{"p": np.ones((count, 3)), "ring": [1] * count}])


def test_a_length_that_fits_by_chance_stops_no_run():
    rig = np.stack([pose(60 * number) for number in range(6)])
    samples = [
        numbered([box(30, 0)] * count, position=[1, 2, 3], E=rig, K=np.stack([K] * 6))
        for count in (6, 3)
    ]
    (batch,) = batches(T.Filter3D(RANGE, boxes="boxes"), samples)
    assert batch["position"].tolist() == [[1, 2, 3]] * 2 and batch["boxes"].shape == (2, 0, 7)


def test_a_per_box_field_of_another_length():
    with pytest.raises(ArgumentError, match=r"'ids'.*each of the 2 boxes"):
        batches(
            T.Filter3D(RANGE, boxes="boxes", per_box="ids"), [numbered([box(0, 0)] * 2, ids=[1])]
        )


@pytest.mark.parametrize("decode_first", [True, False])
def test_2d_and_3d_boxes_with_the_same_names(decode_first):
    cams = [cam(boxes=[[1, 1, 9, 9], [0, 0, 0, 0]], labels=[4, 5]), cam(boxes=[], labels=[])]
    sample = numbered([box(30, 0), box(5, 0), box(6, 0)], cams=cams)
    flat = [T.Decode(boxes="boxes", per_box="labels"), T.SanitizeBoundingBoxes()]
    solid = [T.RandomScene3D(boxes="boxes", extrinsics="E", per_box="labels"), T.Filter3D(RANGE)]
    after = run(flat + solid if decode_first else solid + flat, sample)
    assert after["labels"].tolist() == [1, 2]
    assert after["cams"][0]["labels"].tolist() == [4]
    assert after["cams"][0]["boxes"].tolist() == [[1, 1, 9, 9]]


def test_2d_and_3d_boxes_that_go_row_for_row():
    flat = [[1, 1, 9, 9], [0, 0, 0, 0], [2, 2, 9, 9]]
    sample = numbered([box(30, 0), box(5, 0), box(6, 0)], image=blank(), flat=flat)
    steps = [T.Filter3D(RANGE, boxes="boxes", per_box="labels"), T.SanitizeBoundingBoxes()]
    after = run([T.Decode(boxes="flat", per_box=["labels", "boxes"]), *steps], sample)
    assert after["labels"].tolist() == [2] and after["flat"].tolist() == [flat[2]]
    assert after["boxes"].tolist() == [box(6, 0)]
    with pytest.raises(ArgumentError, match=r"Decode\(per_box"):
        batches([T.Decode(boxes="flat", per_box="labels"), *steps], [sample])


@pytest.mark.parametrize("layout", [list, np.array, lambda frames: list(map(np.array, frames))])
def test_each_frame_of_a_window_is_filtered_by_itself(layout):
    boxes = layout([[box(30, 0), box(1, 0)], [box(2, 0), box(3, 0)]])
    sample = {"boxes": boxes, "labels": layout([[0, 1], [2, 1]])}
    steps = [T.RandomScene3D(flip=(1, 0), boxes="boxes"), T.Filter3D(RANGE)]
    after = run([*steps, T.Cast("int32", "labels"), T.Heatmap(num_classes=3, stride=1)], sample)
    assert [frame[:, 0].tolist() for frame in after["boxes"]] == [[-1], [-2, -3]]
    assert [frame.tolist() for frame in after["labels"]] == [[1], [2, 1]]
    assert after["heatmap"].shape == (2, 3, 40, 40)
    assert after["heatmap_mask"].sum(1).tolist() == [1, 2]


@pytest.mark.parametrize("flip", [0, 1])
def test_boxes_in_and_out_of_sight(flip):
    cases = [
        (box(10, 0), True),
        (box(-10, 0), False),  # Dividing by its depth would put it into the image.
        (box(10, 20), False),
        (box(-3, 2, size=(14, 1, 1)), True),  # Its centre is behind the camera.
        (box(-3, 9, size=(14, 1, 1)), False),
        (box(5, 0, size=(1, 90, 90)), True),  # No corner or edge is in view.
        (box(0, 0, size=(9, 90, 90)), True),  # The camera is inside.
        (box(-2, 0, size=(0.1, 90, 1), yaw=0.5), False),  # It reaches past each wall of the view.
        (box(10, 0, size=(0, 0, 0)), True),
    ]
    sample = numbered([each for each, _ in cases], image=blank(), K=K, E=pose())
    after = run([DECODE, T.RandomHorizontalFlip(flip), IN_SIGHT], sample)
    assert after["labels"].tolist() == [number for number, case in enumerate(cases) if case[1]]


@pytest.mark.parametrize("seed", range(6))
def test_sight_agrees_with_clipping_each_face(seed):
    chance = np.random.default_rng(seed)
    boxes = random_boxes(chance, 120, reach=7)
    boxes[:, 2] *= 3
    steps = [
        DECODE,
        T.RandomResizedCrop((HEIGHT, WIDTH), (0.05, 0.5), shared=False),
        T.RandomVerticalFlip(),
        T.RandomScene3D(180, (0.5, 2), 1, 0.5, boxes="boxes", extrinsics="E"),
    ]
    sample = numbered(boxes, cams=[cam(0), cam(130)])
    moved = run(steps, sample, seed)
    views = [each["K"] @ each["E"][:3] for each in moved["cams"]]
    expected = [any(is_in_view(each, view) for view in views) for each in moved["boxes"]]
    after = run([*steps, T.Filter3D(visible=True)], sample, seed)
    assert after["labels"].tolist() == np.flatnonzero(expected).tolist()
    assert 5 < sum(expected) < 115


@pytest.mark.parametrize("seed", range(4))
def test_padding_and_the_corners_that_a_turn_adds_show_nothing(seed):
    """Tiny boxes are kept exactly where the delivered image has pixels from the camera."""
    chance = np.random.default_rng(seed)
    boxes = [box(10, *place, size=(1e-3,) * 3) for place in chance.uniform(-9, 9, (400, 2))]
    steps = [DECODE, T.RandomCrop(36), T.Pad(6), T.RandomRotation(60), T.RandomCrop(40)]
    sample = numbered(boxes, image=blank() + 255, K=K, E=pose())
    after = run([*steps, IN_SIGHT], sample, seed)
    canvas = np.pad(after["image"][0].numpy(), 100)
    projected = apply(after["K"] @ pose()[:3], np.array(boxes))
    clear = 0
    for number, (x, y) in enumerate((projected[:, :2] / projected[:, 2:] + 100).astype(int)):
        around = canvas[y - 1 : y + 2, x - 1 : x + 2]
        if around.min() == around.max():
            assert (number in after["labels"]) == bool(around.max())
            clear += 1
    assert clear > 300 and len(after["labels"]) > 30


RIG = np.stack([pose(0), pose(90), pose(180)])


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"image": [blank()] * 3, "K": np.stack([K] * 3), "E": RIG}, {}),
        ({"image": [blank()] * 3, "K": K, "E": list(RIG)}, {}),
        ({"image": [blank()] * 3, "K": K, "E": np.linalg.inv(RIG)}, {"camera_to_scene": True}),
        ({"image": [blank()] * 3, "K": np.eye(4, 3) @ K @ np.eye(3, 4), "E": RIG[:, :3]}, {}),
        ({"image": [blank()] * 3, "K": K @ RIG[:, :3]}, {"extrinsics": "K"}),
        ({"cams": [{"image": blank(), "K": K}] * 3, "E": RIG}, {}),
        ({"cams": [cam(0), cam(90), cam(180)], "ego": np.eye(4)}, {"extrinsics": ["ego", "E"]}),
        (
            {
                "image": dict.fromkeys("abc", blank()),
                "K": dict.fromkeys("abc", K),
                "E": dict(zip("abc", RIG, strict=True)),
            },
            {},
        ),
    ],
)
def test_layouts_of_cameras(fields, options):
    sample = numbered([box(15, 0), box(0, -15), box(0, 15), box(-15, 0)], **fields)
    step = T.Filter3D(visible=True, boxes="boxes", **{"extrinsics": "E", **options})
    assert run([DECODE, step], sample)["labels"].tolist() == [0, 2, 3]


def test_the_boxes_of_a_frame_are_seen_by_the_cameras_of_that_frame():
    frames = [[cam(0), cam(0), cam(0)], [cam(180), cam(180), cam(180)]]
    sample = {"cams": frames, "boxes": [[box(15, 0), box(-15, 0)]] * 2, "labels": [[0, 1]] * 2}
    assert [each.tolist() for each in run([DECODE, IN_SIGHT], sample)["labels"]] == [[0], [1]]


@pytest.mark.parametrize("stored_as", ["lists", "arrays", "table"])
def test_windows_with_empty_frames(stored_as):
    counts = [0, 2, 1, 0]
    rows = [
        {
            "image": encode(photo(HEIGHT, WIDTH)),
            "K": K.tolist(),
            "E": pose().tolist(),
            "boxes": [box(9.0, 0), box(-9.0, 0)][:count],
            "labels": [1, 0][:count],
            "names": ["ahead", "behind"][:count],
        }
        for count in counts
    ]
    source = sources.Table(pa.Table.from_pylist(rows)) if stored_as == "table" else rows
    if stored_as == "arrays":
        source = [{**row, "boxes": np.array(row["boxes"])} for row in rows]
    windows = sources.Windows(source, [4], dict.fromkeys(rows[0], (-1, 0)))
    steps = [
        DECODE,
        T.RandomScene3D(30, boxes="boxes", extrinsics="E", per_box="names"),
        T.Filter3D(RANGE, visible=True),
        T.Heatmap(num_classes=2, stride=1),
    ]
    padded = {"boxes": collate.Padded(), "labels": collate.Padded(), "names": collate.List()}
    made = batches(steps, windows, collate=padded)
    (batch,) = made
    expected = [[0, 0], [0, 1], [1, 1], [1, 0]]
    assert batch["boxes_mask"].sum(-1).tolist() == batch["labels"].sum(-1).tolist() == expected
    assert batch["heatmap_mask"].sum(-1).tolist() == expected
    assert batch["labels"].dtype == torch.int64 and batch["names"][2] == [["ahead"], ["ahead"]]
    assert made.show(4).width > 3 * 224


def test_the_mask_of_a_window_and_a_null_are_no_obstacle():
    sample = numbered([box(0, 0)] * 2, image_is_pad=np.array([True, False]))
    assert run(T.Filter3D(RANGE, boxes="boxes"), sample)["image_is_pad"].tolist() == [True, False]
    steps = [
        T.Filter3D(RANGE, boxes="boxes", per_box="ids"),
        T.Heatmap("boxes", "ids", num_classes=1, stride=1),
    ]
    assert not run(steps, {"boxes": None, "ids": None})["heatmap"].any()


def test_sight_needs_cameras():
    with pytest.raises(ArgumentError, match=r"Decode\(intrinsics"):
        batches([T.Decode(), IN_SIGHT], [numbered([], **cam())])
    sample = numbered([box(1, 1)], cams=[{"image": blank(), "K": K}] * 2, E=RIG)
    with pytest.raises(ArgumentError, match="same axes"):
        batches([DECODE, IN_SIGHT], [sample])


@pytest.mark.parametrize("range", [None, (0, 1, 2), (-5, 5, -5, 5), (-5, 5, -5, 5, -1, 1)])
def test_bad_ranges(range):
    with pytest.raises(ArgumentError, match="range"):
        T.Filter3D(range)


@pytest.mark.parametrize("time_first", [True, False])
def test_two_frames_of_three_cameras_with_a_crop_for_each_camera(time_first):
    """The car turns round between the frames, and each camera keeps its intrinsics."""
    poses = np.array([[pose(turn + 20 * n) for n in (-1, 0, 1)] for turn in (0, 180)])
    if not time_first:
        poses = poses.swapaxes(0, 1)
    sample = {
        "image": [[blank()] * poses.shape[1]] * poses.shape[0],
        "K": np.stack([K] * 3),
        "E": poses,
        "boxes": np.array([[box(15, 0), box(-15, 0), box(-9, 0)]] * 2),
        "labels": np.array([[0, 1, 2]] * 2),
    }
    steps = [
        DECODE,
        T.RandomCrop((40, 50), shared="image" if time_first else "image.*"),
        T.RandomScene3D(180, boxes="boxes", extrinsics="E"),
        T.Filter3D(RANGE, visible=True),
        T.Heatmap(num_classes=3, stride=1),
    ]
    padded = {"boxes": collate.Padded(), "labels": collate.Padded(value=-1, mask=False)}
    made = batches(steps, [sample] * 2, collate={"image": collate.Images(), **padded})
    (batch,) = made
    assert batch["image"].shape == (2, *poses.shape[:2], 3, 40, 50)
    assert batch["labels"].tolist() == [[[0, -1], [1, 2]]] * 2
    assert batch["boxes"].shape == (2, 2, 2, 7) and batch["heatmap"].shape == (2, 2, 3, 40, 40)
    assert made.show(1).width > 7 * 224


def test_two_fields_with_equally_many_boxes_keep_their_own_values():
    sample = numbered([box(30, 0), box(3, 0)], pred_boxes=[box(3, 0), box(30, 0)])
    sample["pred_scores"] = [7, 8]
    step = T.Filter3D(RANGE, boxes=["pred_boxes", "boxes"], per_box="pred_scores")
    after = run(step, sample)
    assert (after["labels"].tolist(), after["pred_scores"].tolist()) == ([1], [7])

    clouds = {"radar": [[0, 0, 0], [30, 0, 0]], "lidar": [[30, 0, 0], [0, 0, 0]], "seg": [1, 2]}
    step = T.Filter3D(RANGE, points=["lidar", "radar"], per_point="seg")
    assert run(step, clouds)["seg"].tolist() == [2]
    with pytest.raises(ArgumentError, match=r"2 points in 'lidar'.*begin its name"):
        batches(step, [{**clouds, "seg": [1]}])


def test_labels_of_another_length():
    sample = {"boxes": [box(30, 0), box(3, 0), box(4, 0)], "labels": [2, 1]}
    with pytest.raises(ArgumentError, match=r"each of the 3 boxes.*ignore='labels'"):
        batches(T.Filter3D(RANGE, boxes="boxes"), [sample])
    after = run(T.Filter3D(RANGE, boxes="boxes", ignore="labels"), sample)
    assert after["labels"] == [2, 1]


def test_an_empty_first_scene_hides_no_nested_field():
    samples = [numbered([box(30, 0)] * count, more={"ids": [7] * count}) for count in (0, 2)]
    with pytest.raises(ArgumentError, match=r"'more\.ids' seems to"):
        batches(T.Filter3D(RANGE, boxes="boxes"), samples)


def test_intrinsics_that_fit_both_the_cameras_and_the_frames():
    poses = np.array([[pose(0)] * 2, [pose(180)] * 2])
    sample = numbered([box(9, 0)], image=[[blank()] * 2] * 2, K=np.stack([K] * 2), E=poses)
    with pytest.raises(ArgumentError, match="in just one way"):
        batches([DECODE, IN_SIGHT], [sample])


def test_windows_of_as_many_frames_as_cameras():
    lenses = [np.array([[focal, 0, 40], [0, focal, 30], [0, 0, 1.0]]) for focal in (50, 90)]
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    image[..., 0] = np.arange(WIDTH)

    def cropped(intrinsics):
        rows = [{"image": [image] * 2, "K": intrinsics}] * 4
        windows = sources.Windows(rows, [4], {"image": [-1, 0], "K": [-1, 0]})
        steps = [DECODE, T.RandomCrop(16, shared="image.*")]
        return batches(steps, windows, collate={"image": collate.Images()})

    with pytest.raises(ArgumentError, match="unclear which of its axes"):
        cropped(np.stack(lenses))
    (batch,) = cropped(lenses)
    assert batch["K"][..., 0, 0].tolist() == [[[50, 50], [90, 90]]] * 4
    assert batch["K"][..., 0, 2].equal(40 - batch["image"][..., 0, 0, 0].double())


@pytest.mark.parametrize("cameras", [1, 2])
def test_two_frames_of_a_window_are_not_taken_for_two_cameras(cameras):
    """The car turns round between the frames."""
    rows = [
        numbered([box(15, 0), box(-15, 0)], cams=[cam(turn)] * cameras) for turn in (0, 180, 0, 180)
    ]
    windows = sources.Windows(rows, [4], dict.fromkeys(rows[0], (-1, 0)))
    (batch,) = batches([DECODE, IN_SIGHT], windows)
    assert batch["labels"].flatten(1).tolist() == [[0, 0], [0, 1], [1, 0], [0, 1]]
